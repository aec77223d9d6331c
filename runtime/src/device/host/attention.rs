//! Hands an attention step to the library.

use tensmith_ir::schedule::{AttentionCall, Operand};
use tensmith_ir::{AttentionSpec, Schedule};

use super::matrix;
use crate::device::frame::Strided;
use crate::device::{Frame, Sizes};
use crate::library::{Attention, BatchAxis, Heads, Library, Masking, NanRows, Visibility};

pub(super) struct AttentionStep {
    q: Strided,
    k: Strided,
    v: Strided,
    mask: Option<Strided>,
    out: Strided,
    spec: AttentionSpec,
}

impl AttentionStep {
    pub fn new(call: &AttentionCall, schedule: &Schedule, sizes: &mut Sizes) -> AttentionStep {
        let mut strided = |operand: &Operand| Strided::new(operand, schedule, sizes);
        let [q, k, v, out] = [&call.q, &call.k, &call.v, &call.out].map(&mut strided);
        AttentionStep { q, k, v, mask: call.mask.as_ref().map(strided), out, spec: call.spec }
    }

    /// # Safety
    /// As for [`crate::device::Code::launch`].
    pub unsafe fn run(&self, library: &Library, frame: Frame<'_>, batch: &mut Vec<BatchAxis<5>>) {
        let AttentionStep { q, k, v, mask, out, spec } = self;
        if out.count(frame) == 0 {
            return;
        }
        batch.clear();
        batch.extend((0..q.shape.len() - 3).map(|axis| {
            let stride =
                |operand: Option<&Strided>| operand.map_or(0, |operand| frame.stride(operand.strides[axis]));
            BatchAxis {
                size: frame.count(q.shape[axis]),
                strides: [Some(q), Some(k), Some(v), mask.as_ref(), Some(out)].map(stride),
            }
        }));
        let heads_of = |operand: &Strided| {
            let (mut first, [head_stride, _, _]) = (matrix(operand, frame), operand.last_strides(frame));
            // A single column has stride 0 in the schedule, and the library is faster if columns adjoin.
            first.col_stride = if operand.last_sizes(frame) == [1] { 1 } else { first.col_stride };
            Heads { first, head_stride }
        };
        let ([heads, lq, d], [kv_heads, lk, _]) = (q.last_sizes(frame), v.last_sizes(frame));
        // A row of `v` may be blocks, whose size counts bytes.
        let [dv] = out.last_sizes(frame);
        let (q, k, v, mask) = (heads_of(q), heads_of(k), heads_of(v), mask.as_ref().map(heads_of));
        let visibility = if spec.causal { Visibility::Causal } else { Visibility::Full };
        let nan_rows = if spec.zero_nan_rows { NanRows::ZeroWeights } else { NanRows::Propagate };
        let scale = spec.scale.get() as f32;
        let call = Attention {
            batch,
            heads,
            kv_heads,
            lq,
            lk,
            d,
            dv,
            q,
            k,
            v,
            mask,
            masking: if spec.mask_fills { Masking::Fill } else { Masking::Add },
            out: heads_of(out),
            scale,
            visibility,
            nan_rows,
        };
        // SAFETY: these are the step's operands, which the caller vouches for.
        unsafe { library.attention(&call) };
    }
}
