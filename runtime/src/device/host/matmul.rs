//! Hands a matmul step to the library, with packed weights if its right operand is constant.

use std::sync::Arc;

use tensmith_ir::schedule::{BufferId, MatMulCall};
use tensmith_ir::{Dim, Schedule};

use super::matrix;
use super::packing::{Form, Packed, Packer};
use crate::device::frame::Strided;
use crate::device::{Frame, Sizes, Use};
use crate::library::{BatchAxis, Destination, Library, LibraryError, Matmul, Rhs};

pub(super) struct MatMulStep {
    a: Strided,
    b: Strided,
    /// With the stride of each batch axis, in matrices.
    packed: Option<(Arc<Packed>, Vec<isize>)>,
}

impl MatMulStep {
    pub fn new(call: &MatMulCall, schedule: &Schedule, sizes: &mut Sizes) -> MatMulStep {
        MatMulStep {
            a: Strided::new(&call.a, schedule, sizes),
            b: Strided::new(&call.b, schedule, sizes),
            packed: None,
        }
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
            let pack =
                || unsafe { packer.library.pack(matrix(&self.b, frame), &batch, k, n) }.map(Form::Matrices);
            self.packed = packer.pack(distinct, Vec::new(), pack)?.map(|packed| (packed, strides));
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
        let MatMulStep { a, b, packed } = self;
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
        let b = match packed.as_ref().map(|(packed, _)| &packed.form) {
            Some(Form::Matrices(weights)) => Rhs::Packed(weights),
            _ => Rhs::Strided(matrix(b, frame)),
        };
        // SAFETY: these are the step's operands, which the caller vouches for.
        unsafe { library.matmul(&Matmul { batch, m, k, n, a: matrix(a, frame), b, out }) }
    }
}
