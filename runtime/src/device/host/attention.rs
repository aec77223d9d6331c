//! Hands an attention step to the library, and rounds its `f32` result if the output is narrower.

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};
use tensmith_ir::schedule::{AttentionCall, Operand};
use tensmith_ir::{AttentionSpec, DType, Schedule, View};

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
    /// For an output of half floats, the row-major layout in which the library writes.
    widened: Option<Strided>,
    spec: AttentionSpec,
}

impl AttentionStep {
    pub fn new(call: &AttentionCall, schedule: &Schedule, sizes: &mut Sizes) -> AttentionStep {
        let mut strided = |operand: &Operand| Strided::new(operand, schedule, sizes);
        let [q, k, v, out] = [&call.q, &call.k, &call.v, &call.out].map(&mut strided);
        let dense =
            Operand { buffer: out.buffer, layout: View::contiguous(&call.out.layout.shape).top().clone() };
        let widened = out.dtype.is_half().then(|| strided(&dense));
        AttentionStep { q, k, v, mask: call.mask.as_ref().map(strided), out, widened, spec: call.spec }
    }

    /// # Safety
    /// As for [`crate::device::Code::launch`].
    pub unsafe fn run(
        &self,
        library: &Library,
        frame: Frame<'_>,
        batch: &mut Vec<BatchAxis<5>>,
        sums: &mut Vec<f32>,
    ) {
        let AttentionStep { q, k, v, mask, spec, .. } = self;
        let (written, count) = (self.widened.as_ref().unwrap_or(&self.out), self.out.count(frame));
        if count == 0 {
            return;
        }
        batch.clear();
        batch.extend((0..q.shape.len() - 3).map(|axis| {
            let stride =
                |operand: Option<&Strided>| operand.map_or(0, |operand| frame.stride(operand.strides[axis]));
            BatchAxis {
                size: frame.count(q.shape[axis]),
                strides: [Some(q), Some(k), Some(v), mask.as_ref(), Some(written)].map(stride),
            }
        }));
        let heads_of = |operand: &Strided| {
            let (mut first, [head_stride, _, _]) = (matrix(operand, frame), operand.last_strides(frame));
            // A single column has stride 0 in the schedule, and the library is faster if columns adjoin.
            first.col_stride = if operand.last_sizes(frame) == [1] { 1 } else { first.col_stride };
            Heads { first, head_stride }
        };
        let mut out = heads_of(written);
        if self.widened.is_some() {
            sums.resize(count, 0.0);
            (out.first.data, out.first.dtype) = (sums.as_mut_ptr().cast(), DType::F32);
        }
        let ([heads, lq, d], [kv_heads, lk, _]) = (q.last_sizes(frame), v.last_sizes(frame));
        // A row of `v` may be blocks, whose size counts bytes.
        let [dv] = written.last_sizes(frame);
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
            out,
            scale,
            visibility,
            nan_rows,
        };
        // SAFETY: these are the step's operands, and `sums` has room for the whole result.
        unsafe { library.attention(&call) };

        if self.widened.is_some() {
            let (first, outer) =
                (self.out.start(frame).host_pointer().cast::<u16>(), self.out.shape.len() - 1);
            for (position, row) in sums.chunks_exact(dv).enumerate() {
                // SAFETY: a row of the output is contiguous and aligned, and only this step has it.
                let bits = unsafe {
                    std::slice::from_raw_parts_mut(
                        first.offset(self.out.offset_of(position, outer, frame)),
                        dv,
                    )
                };
                match self.out.dtype {
                    DType::F16 => bytemuck::cast_slice_mut::<_, f16>(bits).convert_from_f32_slice(row),
                    _ => bytemuck::cast_slice_mut::<_, bf16>(bits).convert_from_f32_slice(row),
                }
            }
        }
    }
}
