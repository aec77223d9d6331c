//! Foresees the layout in which a value will be read, which lowering settles only later.
//!
//! Invariant: only speed depends on the answer.

use tensmith_ir::{Expr, Op, View};

use super::under_view;
use crate::axis_order::layout_like;

/// How many ops back a layout is followed.
const FURTHEST_PRODUCER: usize = 32;

/// From the indices of `x` to where its elements will lie. A stored value takes the order of what it is made from.
pub(super) fn likely_layout(x: Expr<'_>) -> View {
    layout_within(x, FURTHEST_PRODUCER)
}

fn layout_within(x: Expr<'_>, steps: usize) -> View {
    let Some((op, operands)) = x.definition().filter(|_| steps > 0) else {
        return View::contiguous(&x.shape());
    };
    let of = |operand: Expr<'_>| layout_within(operand, steps - 1);
    match op {
        Op::Input(input) => input.layout(),
        Op::View(view) => of(operands[0]).then(&view),
        Op::Reduce { .. } | Op::Scan { .. } | Op::Pad { .. } | Op::Concat { .. } => {
            layout_like(&x.shape(), &of(operands[0]))
        }
        op if op.is_pointwise() => {
            let whole = operands.into_iter().find(|&operand| !under_view(operand).1.repeats());
            whole.map_or_else(|| View::contiguous(&x.shape()), of)
        }
        _ => View::contiguous(&x.shape()),
    }
}
