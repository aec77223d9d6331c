//! The shapes that a partition is compiled for, where ONNX Runtime cannot infer those of its inputs.
//!
//! The first run's sizes are taken for constants. One that changes becomes a symbol, which axes share for as
//! long as they change alike. So widths stay constants, and a size of 1 broadcasts.
//!
//! Invariant: a new signature admits all that the old one did, and has more symbols or fewer constants. So the
//! number of compilations is bounded by the number of axes.

use std::collections::HashMap;

use crate::blueprint::Input;
use crate::value::Size;

/// What the sizes of the unknown axes have had in common, for inputs of certain ranks.
#[derive(Clone, Debug, PartialEq)]
pub struct Signature {
    ranks: Vec<usize>,
    /// The unknown axes of all inputs, in order.
    axes: Vec<Axis>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Axis {
    Constant(usize),
    /// Named after the first axis that has it.
    Symbol(usize),
}

/// Whether a signature is needed.
pub fn is_open(inputs: &[Input]) -> bool {
    inputs.iter().any(|input| input.ty.shape.as_ref().is_none_or(|shape| shape.contains(&Size::Unknown)))
}

impl Signature {
    /// That of one run, in which the `declared` inputs have these `shapes`.
    pub fn of(declared: &[Input], shapes: &[Vec<usize>]) -> Signature {
        let mut axes = Vec::new();
        for (input, shape) in declared.iter().zip(shapes) {
            let sizes = with_rank(input, shape.len()).into_iter().zip(shape);
            axes.extend(
                sizes.filter(|(size, _)| *size == Size::Unknown).map(|(_, &size)| Axis::Constant(size)),
            );
        }
        Signature { ranks: shapes.iter().map(Vec::len).collect(), axes }
    }

    pub fn has_ranks_of(&self, other: &Signature) -> bool {
        self.ranks == other.ranks
    }

    /// The narrowest signature that admits both, which have the same ranks.
    pub fn widened(&self, other: &Signature) -> Signature {
        let mut first_with = HashMap::new();
        let axes = self.axes.iter().zip(&other.axes).enumerate().map(|(position, pair)| match pair {
            (Axis::Constant(old), Axis::Constant(new)) if old == new => Axis::Constant(*old),
            _ => Axis::Symbol(*first_with.entry(pair).or_insert(position)),
        });
        Signature { ranks: self.ranks.clone(), axes: axes.collect() }
    }

    /// The `declared` inputs with nothing unknown.
    pub fn apply(&self, declared: &[Input]) -> Vec<Input> {
        let mut axes = self.axes.iter();
        let mut inputs = declared.to_vec();
        for (input, &rank) in inputs.iter_mut().zip(&self.ranks) {
            let mut shape = with_rank(input, rank);
            for (size, axis) in shape.iter_mut().filter(|size| **size == Size::Unknown).zip(&mut axes) {
                *size = match *axis {
                    Axis::Constant(size) => Size::Fixed(size),
                    Axis::Symbol(position) => Size::Named(format!("unknown_size_{position}")),
                };
            }
            input.ty.shape = Some(shape);
        }
        inputs
    }
}

/// The declared shape, unless a run shows that it has the wrong rank.
fn with_rank(input: &Input, rank: usize) -> Vec<Size> {
    input.ty.shape.clone().filter(|shape| shape.len() == rank).unwrap_or_else(|| vec![Size::Unknown; rank])
}

#[test]
fn axes_share_a_symbol_while_they_change_alike() {
    use Axis::{Constant, Symbol};

    let input = |shape| Input { name: String::new(), ty: crate::value::TensorType { element: 1, shape } };
    let declared = [input(None), input(Some(vec![Size::Named("n".into()), Size::Unknown]))];
    let of = |first: &[usize], second: &[usize]| Signature::of(&declared, &[first.to_vec(), second.to_vec()]);

    let first = of(&[1, 7, 64], &[2, 7]);
    assert_eq!(first.widened(&of(&[1, 7, 64], &[3, 7])), first);
    let second = first.widened(&of(&[1, 9, 64], &[2, 9]));
    assert_eq!(second.axes, [Constant(1), Symbol(1), Constant(64), Symbol(1)]);
    assert_eq!(second.widened(&of(&[1, 5, 64], &[2, 5])), second);
    assert_eq!(
        second.widened(&of(&[1, 5, 64], &[2, 6])).axes,
        [Constant(1), Symbol(1), Constant(64), Symbol(3)]
    );

    let shapes: Vec<_> = second.apply(&declared).into_iter().map(|input| input.ty.shape.unwrap()).collect();
    let length = Size::Named("unknown_size_1".into());
    assert_eq!(shapes[0], [Size::Fixed(1), length.clone(), Size::Fixed(64)]);
    assert_eq!(shapes[1], [Size::Named("n".into()), length]);
}
