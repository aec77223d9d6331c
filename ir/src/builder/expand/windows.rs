//! Reductions over a [`Window`], for rules that move them.

use crate::ReducedDim::Keep;
use crate::{DType, Dim, Expr, Op, ReduceOp, View, WindowAxis, contiguous_strides};

/// How the elements of a window are combined.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Reduction {
    Mean,
    By(ReduceOp),
}

impl Reduction {
    /// The sum.
    pub const SUM: Reduction = Reduction::By(ReduceOp::Sum);

    /// The names of all.
    pub fn names() -> impl Iterator<Item = &'static str> {
        ["mean"].into_iter().chain(ReduceOp::ALL.iter().map(|op| op.name()))
    }

    /// The one with this name.
    pub fn from_name(name: &str) -> Option<Reduction> {
        if name == "mean" { Some(Reduction::Mean) } else { ReduceOp::from_name(name).map(Reduction::By) }
    }

    /// The axes that `op` reduces, if it is a reduction.
    pub fn axes_of(op: &Op) -> Option<&[usize]> {
        if let Op::Reduce { axes, .. } | Op::Mean { axes } = op { Some(axes) } else { None }
    }
}

/// A product with an operand of so many elements is worth keeping on a GPU's tensor cores.
const LARGE_OPERAND: i64 = 1 << 22;

impl<'g> Expr<'g> {
    /// Combines along `axes`, which stay with size 1.
    pub(crate) fn reduce_as(self, reduction: Reduction, axes: &[isize]) -> Expr<'g> {
        match reduction {
            Reduction::Mean => self.mean(axes, Keep),
            Reduction::By(op) => self.reduce(op, axes, Keep),
        }
    }

    /// Combines the elements of each window. The result has an axis of windows for each of this value's axes.
    pub(crate) fn pool(self, reduction: Reduction, axes: &[WindowAxis]) -> Expr<'g> {
        let mut shape = Vec::new();
        let mut strides = Vec::new();
        let mut offset = Dim::ZERO;
        let mut reduced = Vec::new();
        for (axis, unit) in axes.iter().zip(contiguous_strides(&self.shape())) {
            offset = offset + axis.start * unit;
            if axis.count != Dim::ONE || axis.taps == Dim::ONE {
                shape.push(axis.count);
                strides.push(axis.stride * unit);
            }
            if axis.taps != Dim::ONE {
                reduced.push(shape.len() as isize);
                shape.push(axis.taps);
                strides.push(axis.dilation * unit);
            }
        }
        let windows = self.view(View::strided(shape, strides, offset));
        windows.reduce_as(reduction, &reduced).reshape(axes.iter().map(|axis| axis.count))
    }

    /// `product` of this `f32` value and `other`, into `f32`. If one is large, and one was only widened from `bf16`, that
    /// one is read as it is stored. The other then becomes a sum of two `bf16` parts, which hold 16 of its bits.
    pub(crate) fn product_in_parts(
        self,
        other: Expr<'g>,
        product: impl Fn(Expr<'g>, Expr<'g>) -> Expr<'g>,
    ) -> Expr<'g> {
        let is_large = |x: Expr<'g>| x.ty().element_count().at_least(LARGE_OPERAND).is_yes();
        let parts = |wide: Expr<'g>| {
            let high = wide.cast(DType::BF16);
            [high, (wide - high.widen()).cast(DType::BF16)]
        };
        let [high, low] = match (self.before_widening(), other.before_widening()) {
            _ if !is_large(self) && !is_large(other) => return product(self, other),
            (Some(narrow), None) => parts(other).map(|part| product(narrow, part)),
            (None, Some(narrow)) => parts(self).map(|part| product(part, narrow)),
            _ => return product(self, other),
        };
        high + low
    }

    /// The `bf16` value that this is, if it was only widened from one and perhaps viewed.
    fn before_widening(self) -> Option<Expr<'g>> {
        match self.definition()? {
            (Op::Cast(DType::F32), operands) => {
                Some(operands[0]).filter(|narrow| narrow.dtype() == DType::BF16)
            }
            (Op::View(view), operands) => Some(operands[0].before_widening()?.view(view)),
            _ => None,
        }
    }

    /// [`Expr::pool`] with each window in `windows` on the axis that it is paired with, and none on the others.
    pub(crate) fn pool_along(self, reduction: Reduction, windows: &[(usize, WindowAxis)]) -> Expr<'g> {
        let mut axes: Vec<WindowAxis> = self.shape().into_iter().map(WindowAxis::elements).collect();
        for &(axis, window) in windows {
            axes[axis] = window;
        }
        self.pool(reduction, &axes)
    }
}
