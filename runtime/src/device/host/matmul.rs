//! Hands a matmul step to the library, with packed weights if its right operand is constant.

use std::sync::Arc;

use tensmith_ir::schedule::{BufferId, MatMulCall};
use tensmith_ir::{BlockFormat, DType, Dim, Numerics, Schedule};

use super::matrix;
use super::packing::{Form, Packed, Packer};
use crate::device::frame::Strided;
use crate::device::{Frame, Sizes, Use};
use crate::library::{BatchAxis, Destination, Library, LibraryError, Matmul, Rhs};

pub(super) struct MatMulStep {
    a: Strided,
    b: Strided,
    /// If `b` holds a row of blocks for each column of the result, their format.
    blocks: Option<BlockFormat>,
    /// With the stride of each batch axis, in matrices.
    packed: Option<(Arc<Packed>, Vec<isize>)>,
}

impl MatMulStep {
    pub fn new(call: &MatMulCall, schedule: &Schedule, sizes: &mut Sizes) -> MatMulStep {
        let [a, b] = [&call.a, &call.b].map(|operand| Strided::new(operand, schedule, sizes));
        let (values, bytes) =
            (call.a.layout.shape[a.shape.len() - 1], call.b.layout.shape[b.shape.len() - 2]);
        let is_quantized = a.dtype.is_float() && b.dtype == DType::U8;
        let blocks = is_quantized.then(|| BlockFormat::of_row(values, bytes)).flatten();
        MatMulStep { a, b, blocks, packed: None }
    }

    /// All the blocks of a quantized `b`, which adjoin.
    ///
    /// # Safety
    /// `frame` has the buffer of `b`, and its sizes.
    unsafe fn block_bytes<'a>(&self, frame: Frame<'_>) -> &'a [u8] {
        let [row_bytes, rows] = self.b.last_sizes(frame);
        // SAFETY: the caller's promise.
        unsafe { self.b.start(frame).part(0, (rows * row_bytes) as u64).host_bytes() }
    }

    /// Packs the right operand if that is `buffer`.
    ///
    /// # Safety
    /// As for [`crate::device::Code::adopt`].
    pub unsafe fn adopt(
        &mut self,
        call: &MatMulCall,
        buffer: BufferId,
        packer: &Packer<'_>,
    ) -> Result<Use, LibraryError> {
        if call.b.buffer == buffer {
            // Axes along which `b` repeats are left out, so their sizes need not be constant.
            let (frame, batch_rank, mut distinct) = (packer.frame, self.b.shape.len() - 2, call.b.clone());
            let (mut batch, mut strides, mut matrices) = (Vec::new(), vec![0; batch_rank], 1usize);
            for axis in (0..batch_rank).rev() {
                if call.b.layout.strides[axis] == Dim::ZERO {
                    distinct.layout.shape.remove(axis);
                    distinct.layout.strides.remove(axis);
                } else {
                    let size = frame.count(self.b.shape[axis]);
                    batch.insert(0, BatchAxis { size, strides: [frame.stride(self.b.strides[axis])] });
                    (strides[axis], matrices) = (matrices as isize, matrices.saturating_mul(size));
                }
            }
            let [k, n] = self.b.last_sizes(frame);
            // SAFETY: this runs only if the layout is constant, so the frame has its sizes; the caller vouches for the buffer.
            let pack = || unsafe {
                let Some(format) = self.blocks else {
                    return packer.library.pack(
                        matrix(&self.b, frame),
                        &batch,
                        k,
                        n,
                        packer.schedule.numerics,
                    );
                };
                let values = k / format.block_bytes() * BlockFormat::VALUES;
                packer.library.pack_quantized(self.block_bytes(frame), format, values, n)
            };
            let may_round = self.b.dtype.is_float() && packer.schedule.numerics >= Numerics::Approximate;
            let details = vec![self.blocks.map_or(0, BlockFormat::bits), may_round.into()];
            let packed = packer.pack(distinct, details, || pack().map(Form::Matrices))?;
            self.packed = packed.map(|packed| (packed, strides));
        }
        let is_read = call.a.buffer == buffer || (call.b.buffer == buffer && self.packed.is_none());
        Ok(if is_read { Use::Aligned } else { Use::None })
    }

    /// `memory` is the operand behind `out`, unless that is an epilogue.
    ///
    /// # Safety
    /// As for [`crate::device::Code::launch`].
    pub unsafe fn run(
        &self,
        library: &Library,
        frame: Frame<'_>,
        batch: &mut Vec<BatchAxis<3>>,
        memory: Option<&Strided>,
        out: Destination<'_>,
    ) {
        let MatMulStep { a, b, blocks, packed } = self;
        batch.clear();
        batch.extend((0..a.shape.len() - 2).map(|axis| {
            let stride = |operand: &Strided| frame.stride(operand.strides[axis]);
            let b_stride = packed.as_ref().map_or_else(|| stride(b), |(_, strides)| strides[axis]);
            BatchAxis {
                size: frame.count(a.shape[axis]),
                strides: [stride(a), b_stride, memory.map_or(0, stride)],
            }
        }));
        let ([m, k], [n]) = (a.last_sizes(frame), b.last_sizes(frame));
        let b = match (packed.as_ref().map(|(packed, _)| &packed.form), *blocks) {
            (Some(Form::Matrices(weights)), _) => Rhs::Packed(weights),
            // SAFETY: the caller vouches for the operand.
            (_, Some(format)) => Rhs::Blocks(unsafe { self.block_bytes(frame) }, format),
            _ => Rhs::Strided(matrix(b, frame)),
        };
        // SAFETY: these are the step's operands, which the caller vouches for.
        unsafe { library.matmul(&Matmul { batch, m, k, n, a: matrix(a, frame), b, out }) }
    }
}
