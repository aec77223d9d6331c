//! NumPy's broadcasting, on sizes that may be symbolic.
//!
//! Two sizes that are not known to be 1 are taken to be equal, and each run tests that. A broadcast is
//! then a view. [`Broadcasting::AtRunTime`] drops the assumption, at the price of a gather.

use super::{Builder, Expr};
use crate::dim::Dims;
use crate::{Answer, Dim, Relation, Symbol, View};

/// When a symbolic size may be 1, and repeat along another.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Broadcasting {
    /// Only if it is never more than 1.
    #[default]
    Strict,
    /// Also if it cannot equal the other, as `n` cannot equal `n + 2`.
    Lenient,
    /// In any run in which it is 1.
    AtRunTime,
}

impl Dim {
    /// Whether the size is 1 in some runs, and not in others.
    fn is_sometimes_one(self) -> bool {
        self.as_const().is_none() && self.equals(1) != Answer::No
    }

    /// How far apart two sizes are.
    pub fn distance(self, other: Dim) -> Dim {
        (self - other).maximum(other - self)
    }
}

impl Builder {
    /// The shape that all of `shapes` broadcast to.
    #[track_caller]
    pub fn broadcast_shapes(&self, shapes: &[Vec<Dim>]) -> Option<Vec<Dim>> {
        let mut common = vec![Dim::ONE; shapes.iter().map(Vec::len).max().unwrap_or(0)];
        for shape in shapes {
            for (common, &size) in common.iter_mut().rev().zip(shape.iter().rev()) {
                *common = self.broadcast_sizes(*common, size)?;
            }
        }
        Some(common)
    }

    #[track_caller]
    fn broadcast_sizes(&self, a: Dim, b: Dim) -> Option<Dim> {
        if a == b || b == Dim::ONE {
            return Some(a);
        }
        if a == Dim::ONE {
            return Some(b);
        }
        match (self.run_decides(a), self.run_decides(b)) {
            (true, true) => {
                let size = self.size(a).eq(1).select(self.size(b), a);
                Some(self.bind_dim("size", size, 0..=Symbol::LARGEST))
            }
            (true, false) => Some(b),
            (false, true) => Some(a),
            (false, false) if self.stretches(b, a) => Some(a),
            (false, false) if self.stretches(a, b) => Some(b),
            (false, false) => self.unify(a, b),
        }
    }

    /// Whether an axis of this `size` can only be meant to repeat along one of the size `other`.
    /// The size of `x[-1:]` is not 1, since `x` may be empty, but it is never more.
    fn stretches(&self, size: Dim, other: Dim) -> bool {
        if size == other || size.as_const().is_some() {
            return false;
        }
        if size.at_most(1).is_yes() && !other.at_most(1).is_yes() {
            return true;
        }
        self.state.borrow().broadcasting != Broadcasting::Strict
            && size.is_sometimes_one()
            && other != Dim::ONE
            && (size + 1).at_most(other).is_yes()
    }

    /// Whether it is left to each run to find out if an axis of this size repeats.
    fn run_decides(&self, size: Dim) -> bool {
        self.state.borrow().broadcasting == Broadcasting::AtRunTime && size.is_sometimes_one()
    }
}

impl<'g> Expr<'g> {
    /// Repeats along axes of size 1 and along new leading axes, to fill `shape`.
    #[track_caller]
    pub fn broadcast(self, shape: impl IntoIterator<Item = impl Into<Dim>>) -> Expr<'g> {
        let shape: Vec<Dim> = shape.into_iter().map(Into::into).collect();
        let mut sizes = self.shape();
        if shape == sizes {
            return self;
        }
        let g = self.builder;
        let mut source = self;
        let mut fits = sizes.len() <= shape.len();
        for ((axis, from), &to) in sizes.iter_mut().enumerate().rev().zip(shape.iter().rev()) {
            if !fits || *from == Dim::ONE || *from == to {
                continue;
            }
            if g.run_decides(*from) {
                let misfit = from.distance(Dim::ONE).minimum(from.distance(to));
                fits = g.require(misfit, Relation::Equal, Dim::ZERO);
                source = source.take(axis as isize, g.iota(to).minimum(*from - 1));
                *from = to;
            } else {
                let assumed = if g.stretches(*from, to) { Dim::ONE } else { to };
                fits = g.require(*from, Relation::Equal, assumed);
                *from = assumed;
            }
        }
        if !fits {
            return self.fail(format!("cannot broadcast {} to {}", self.ty(), Dims(&shape)));
        }
        source.view(View::broadcast(&sizes, &shape))
    }
}
