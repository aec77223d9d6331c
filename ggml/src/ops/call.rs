//! What an op is given, and the two ways in which ggml repeats an operand.

use std::ops::Index;

use tensmith::{Builder, DType, Dim, Expr};

use crate::abi;
use crate::sizes::Shape;
use crate::tensor::Format;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Params(pub [i32; abi::MAX_PARAMS]);

impl Params {
    pub fn int(&self, position: usize) -> i32 {
        self.0[position]
    }

    /// A negative count reads as 0.
    pub fn count(&self, position: usize) -> usize {
        usize::try_from(self.0[position]).unwrap_or(0)
    }

    pub fn float(&self, position: usize) -> f64 {
        f32::from_bits(self.0[position].cast_unsigned()).into()
    }
}

/// The shapes of the operands. Indexing is for those that are not optional.
pub struct Shapes<'a>(pub &'a [Option<Shape>]);

impl Index<usize> for Shapes<'_> {
    type Output = Shape;
    fn index(&self, position: usize) -> &Shape {
        self.0[position].as_ref().expect("the node was admitted with this operand")
    }
}

#[derive(Clone, Copy)]
pub struct Operand<'g> {
    pub stored: Expr<'g>,
    pub format: Format,
}

impl<'g> Operand<'g> {
    /// The elements, with blocks expanded.
    pub fn decoded(self) -> Expr<'g> {
        match self.format {
            Format::Plain(_) => self.stored,
            Format::Blocks(format) => format.expand(self.stored),
        }
    }
}

/// One use of an op. Every operand has four axes.
pub struct Call<'g> {
    pub g: &'g Builder,
    pub operands: Vec<Option<Operand<'g>>>,
    pub params: Params,
    /// That of the result.
    pub shape: [Dim; 4],
}

impl<'g> Call<'g> {
    pub fn operand(&self, position: usize) -> Operand<'g> {
        self.operands[position].expect("the node was admitted with this operand")
    }

    /// An operand as `f32`, in which ggml does all of its arithmetic.
    pub fn x(&self, position: usize) -> Expr<'g> {
        self.operand(position).decoded().cast(DType::F32)
    }

    pub fn optional(&self, position: usize) -> Option<Expr<'g>> {
        self.operands[position].map(|_| self.x(position))
    }

    /// A vector that is part of the program.
    pub fn table<T: tensmith::Element>(&self, name: &str, elements: &[T]) -> Expr<'g> {
        self.g.weight(name, tensmith::Tensor::new(&[elements.len()], elements).expect("memory for a row"))
    }
}

/// The value of a size that was fixed.
pub fn fixed(size: Dim) -> usize {
    size.as_const().expect("the op fixes this size") as usize
}

/// `x` repeated as a whole along each axis, to fill `shape`: `a b a b`.
pub fn tile(x: Expr<'_>, shape: [Dim; 4]) -> Expr<'_> {
    (0..).zip(shape).fold(x, |x, (axis, size)| repeat(x, axis, size, axis))
}

/// `x` with each element repeated along `axis`, to fill `size`: `a a b b`.
pub fn spread(x: Expr<'_>, axis: usize, size: Dim) -> Expr<'_> {
    repeat(x, axis, size, axis + 1)
}

fn repeat(x: Expr<'_>, axis: usize, size: Dim, new_axis: usize) -> Expr<'_> {
    let (mut split, mut joined) = (x.shape(), x.shape());
    joined[axis] = size;
    if split[axis] == size || split[axis] == Dim::ONE {
        return x.broadcast(joined);
    }
    split.insert(new_axis, (fixed(size) / fixed(split[axis])).into());
    x.unsqueeze(new_axis as isize).broadcast(split).reshape(joined)
}
