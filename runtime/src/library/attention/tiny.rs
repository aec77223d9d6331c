//! Spares the multiplier an attention call's tiny operands, by changing the kernels' copies of them.
//!
//! Values are lifted. Tiny elements of queries and keys are dropped, as they move a score by far less
//! than its weight's rounding, unless they meet a huge one. So a huge one becomes NaN, and the rows that
//! it reaches are left to [`PreciseRow`](super::precise::PreciseRow), as are those that lifting overflows.

use super::{Attention, Head};
use crate::library::operands::Matrix;
use crate::library::simd::Machine;
use crate::library::subnormals::{Floats, LIFT, Sample, TINY, lifted, lowered, power_of_two};

/// Products of larger elements are normal numbers, with room to cancel.
const NEGLIGIBLE: f32 = power_of_two(-52);
/// Times a negligible element, a smaller one is under 2⁻³⁶.
const HUGE: f32 = power_of_two(16);

/// Which operands of a call were found to have tiny elements.
#[derive(Clone, Copy)]
pub(super) struct Tiny {
    pub queries_or_keys: bool,
    pub values: bool,
}

impl Tiny {
    /// # Safety
    /// The operands are readable.
    pub(super) unsafe fn of(machine: Machine, call: &Attention<'_>) -> Tiny {
        let finds = |operand: fn(Head) -> Matrix, [rows, cols]: [usize; 2], limit: f32| {
            let sample = Sample { multiply_adds: call.multiply_adds(), matrices: call.heads(), rows, cols };
            // SAFETY: each head's operand has this shape.
            unsafe { sample.finds_under(machine, limit, |head| operand(call.head(head))) }
        };
        Tiny {
            queries_or_keys: finds(|head| head.q, [call.lq, call.d], NEGLIGIBLE)
                || finds(|head| head.k, [call.lk, call.d], NEGLIGIBLE),
            values: finds(|head| head.v, [call.lk, call.dv], TINY),
        }
    }

    /// # Safety
    /// As for [`Floats::map`].
    pub(super) unsafe fn prepare_queries_or_keys(self, machine: Machine, copy: Floats) {
        let change = |element: f32| match element.abs() {
            ..NEGLIGIBLE => 0.0,
            ..HUGE => element,
            _ => f32::NAN,
        };
        if self.queries_or_keys {
            // SAFETY: the caller's promise is passed on.
            unsafe { copy.map(machine, change) }
        }
    }

    /// # Safety
    /// As for [`Floats::map`].
    pub(super) unsafe fn prepare_values(self, machine: Machine, copy: Floats) {
        if self.values {
            // SAFETY: the caller's promise is passed on.
            unsafe { copy.map(machine, lifted) }
        }
    }

    /// Undoes [`Tiny::prepare_values`] in the result.
    ///
    /// # Safety
    /// As for [`Floats::map`].
    pub(super) unsafe fn finish(self, machine: Machine, result: Floats) {
        if self.values {
            // SAFETY: the caller's promise is passed on.
            unsafe { result.map(machine, |sum| lowered(sum, LIFT)) }
        }
    }
}
