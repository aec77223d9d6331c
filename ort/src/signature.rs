//! The shapes that a partition is compiled for. ONNX Runtime cannot infer all of them, and runs models whose
//! declarations are wrong.
//!
//! An unknown size is taken for the constant that the first run has. A constant that changes becomes a
//! symbol, which axes share for as long as they change alike. So widths stay constants, and a size of 1
//! broadcasts.
//!
//! Invariant: a new signature admits all that the old one did, and has more symbols or fewer constants. So
//! the number of compilations is bounded by the number of axes.

use std::collections::{HashMap, HashSet};

use crate::blueprint::Input;
use crate::value::Size;

/// What the shapes of the inputs have had in common, in the runs that gave them certain ranks.
#[derive(Clone, Debug, PartialEq)]
pub struct Signature {
    ranks: Vec<usize>,
    /// Those of all inputs, in order.
    axes: Vec<Axis>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Axis {
    Constant(usize),
    /// With the position of the first axis that has it.
    Symbol(usize),
}

/// Shapes that fit the declarations, unless those leave something for a run to tell.
pub fn typical_shapes(declared: &[Input]) -> Option<Vec<Vec<usize>>> {
    let typical = |size: &Size| match size {
        Size::Fixed(size) => Some(*size),
        Size::Named(_) => Some(1),
        Size::Unknown => None,
    };
    declared.iter().map(|input| input.ty.shape.as_ref()?.iter().map(typical).collect()).collect()
}

impl Signature {
    /// The narrowest that admits the `declared` inputs, and `shapes` for them.
    pub fn first(declared: &[Input], shapes: &[Vec<usize>]) -> Signature {
        let ranks: Vec<usize> = shapes.iter().map(Vec::len).collect();
        let mut first_with = HashMap::new();
        let sizes = declared_sizes(declared, &ranks).zip(shapes.iter().flatten());
        let axes = sizes.enumerate().map(|(position, (size, &given))| match size {
            Size::Fixed(size) => Axis::Constant(*size),
            Size::Named(name) => Axis::Symbol(*first_with.entry(name).or_insert(position)),
            Size::Unknown => Axis::Constant(given),
        });
        let axes = axes.collect();
        Signature { ranks, axes }.widened(shapes)
    }

    pub fn has_ranks_of(&self, shapes: &[Vec<usize>]) -> bool {
        self.ranks.iter().copied().eq(shapes.iter().map(Vec::len))
    }

    /// `shapes` has the signature's ranks.
    pub fn admits(&self, shapes: &[Vec<usize>]) -> bool {
        let sizes = shapes.concat();
        self.axes.iter().zip(&sizes).all(|(axis, &size)| match *axis {
            Axis::Constant(constant) => size == constant,
            Axis::Symbol(first) => size == sizes[first],
        })
    }

    /// The narrowest that also admits `shapes`, which has the same ranks.
    pub fn widened(&self, shapes: &[Vec<usize>]) -> Signature {
        let mut first_with = HashMap::new();
        let pairs = self.axes.iter().zip(shapes.iter().flatten());
        let axes = pairs.enumerate().map(|(position, pair)| match pair {
            (Axis::Constant(old), new) if old == new => Axis::Constant(*old),
            _ => Axis::Symbol(*first_with.entry(pair).or_insert(position)),
        });
        Signature { ranks: self.ranks.clone(), axes: axes.collect() }
    }

    /// The `declared` inputs with the signature's shapes. A name stays with its first axis.
    pub fn apply(&self, declared: &[Input]) -> Vec<Input> {
        let mut names = HashSet::new();
        let mut sizes: Vec<Size> = Vec::new();
        for (position, (axis, declared)) in
            self.axes.iter().zip(declared_sizes(declared, &self.ranks)).enumerate()
        {
            sizes.push(match (*axis, declared) {
                (Axis::Constant(size), _) => Size::Fixed(size),
                (Axis::Symbol(first), _) if first < position => sizes[first].clone(),
                (_, Size::Named(name)) if names.insert(name) => declared.clone(),
                _ => Size::Named(format!("unknown_size_{position}")),
            });
        }
        let mut sizes = sizes.into_iter();
        let mut inputs = declared.to_vec();
        for (input, &rank) in inputs.iter_mut().zip(&self.ranks) {
            input.ty.shape = Some(sizes.by_ref().take(rank).collect());
        }
        inputs
    }
}

/// Those of all inputs, in order. A shape of the wrong rank tells nothing.
fn declared_sizes<'a>(declared: &'a [Input], ranks: &'a [usize]) -> impl Iterator<Item = &'a Size> {
    declared.iter().zip(ranks).flat_map(|(input, &rank)| {
        let shape = input.ty.shape.as_ref().filter(|shape| shape.len() == rank);
        (0..rank).map(move |axis| shape.map_or(&Size::Unknown, |shape| &shape[axis]))
    })
}

#[test]
fn axes_share_a_symbol_while_they_change_alike() {
    let named = |name: &str| Size::Named(name.into());
    let input = |shape| Input { name: String::new(), ty: crate::value::TensorType { element: 1, shape } };
    let declared = [input(None), input(Some(vec![named("n"), named("n"), Size::Unknown]))];
    let sizes = |signature: &Signature| -> Vec<Size> {
        signature.apply(&declared).into_iter().flat_map(|input| input.ty.shape.unwrap()).collect()
    };

    let first = Signature::first(&declared, &[vec![7, 64], vec![2, 2, 7]]);
    assert_eq!(sizes(&first), [Size::Fixed(7), Size::Fixed(64), named("n"), named("n"), Size::Fixed(7)]);
    assert!(first.admits(&[vec![7, 64], vec![3, 3, 7]]));
    assert!(!first.admits(&[vec![7, 64], vec![3, 4, 7]]));

    let second = first.widened(&[vec![9, 64], vec![3, 4, 9]]);
    let length = named("unknown_size_0");
    assert_eq!(
        sizes(&second),
        [length.clone(), Size::Fixed(64), named("n"), named("unknown_size_3"), length]
    );
    assert!(second.admits(&[vec![5, 64], vec![2, 2, 5]]));
    assert!(!second.admits(&[vec![5, 64], vec![2, 2, 6]]));
}
