//! A matmul that the schedule gives to cuBLASLt, with where a frame has its arguments.

use tensmith_codegen::cuda::{LibraryCall, MatrixBatch};
use tensmith_ir::Dim;

use super::blas::{Addend, Layout, Problem};
use super::queue::Launcher;
use crate::device::{DeviceError, Frame, SizeId, Sizes};

pub(super) struct LibraryLaunch {
    call: LibraryCall,
    sizes: [SizeId; 4],
    a: Batch,
    b: Batch,
    addend: Option<Batch>,
    out: Batch,
}

struct Batch {
    matrices: MatrixBatch,
    offset: SizeId,
    stride: SizeId,
    pitch: SizeId,
}

impl Batch {
    fn new(matrices: MatrixBatch, sizes: &mut Sizes) -> Batch {
        Batch {
            matrices,
            offset: sizes.id(matrices.offset),
            stride: sizes.id(matrices.layout.stride),
            pitch: sizes.id(matrices.layout.pitch),
        }
    }

    fn address(&self, frame: Frame<'_>) -> u64 {
        let offset_bytes = frame.count(self.offset) * self.matrices.dtype.size_bytes();
        frame.buffers[self.matrices.buffer.0].address + offset_bytes as u64
    }

    fn layout(&self, frame: Frame<'_>) -> Layout {
        Layout {
            stride: frame.sizes[self.stride.0],
            pitch: frame.sizes[self.pitch.0],
            is_column_major: self.matrices.layout.is_column_major,
        }
    }
}

impl LibraryLaunch {
    pub fn new(call: LibraryCall, sizes: &mut Sizes) -> LibraryLaunch {
        LibraryLaunch {
            sizes: call.sizes.map(|size| sizes.id(size)),
            a: Batch::new(call.a, sizes),
            b: Batch::new(call.b, sizes),
            addend: call.addend.map(|addend| Batch::new(addend.matrices, sizes)),
            out: Batch::new(call.out, sizes),
            call,
        }
    }

    /// Every size that [`LibraryLaunch::start`] reads.
    pub fn size_ids(&self) -> impl Iterator<Item = SizeId> {
        let batches = [&self.a, &self.b, &self.out].into_iter().chain(&self.addend);
        batches.flat_map(|batch| [batch.offset, batch.stride, batch.pitch]).chain(self.sizes)
    }

    /// # Safety
    /// As for [`crate::device::Code::launch`], with the context entered.
    pub unsafe fn start(&self, frame: Frame<'_>, launcher: &mut Launcher) -> Result<(), DeviceError> {
        let sizes = self.sizes.map(|size| frame.count(size));
        // The guards rule out a depth of 0, so the result is empty.
        if sizes.contains(&0) {
            return Ok(());
        }
        let addend = match &self.addend {
            None => Addend::None,
            Some(row) if row.matrices.layout.pitch == Dim::ZERO => {
                Addend::Row { stride: row.layout(frame).stride }
            }
            Some(matrices) => Addend::Matrices(matrices.layout(frame)),
        };
        let problem = Problem {
            sizes,
            operands: self.call.a.dtype,
            result: self.call.out.dtype,
            allows_tf32: self.call.allows_tf32,
            a: self.a.layout(frame),
            b: self.b.layout(frame),
            out: self.out.layout(frame),
            addend,
            activation: self.call.activation,
        };
        let batches = [Some(&self.a), Some(&self.b), self.addend.as_ref(), Some(&self.out)];
        let addresses = batches.map(|batch| batch.map_or(0, |batch| batch.address(frame)));
        let beta = self.call.addend.map_or(0.0, |addend| addend.beta.get());
        // SAFETY: the layouts and the addresses come from the frame, which the caller vouches for.
        unsafe { problem.start(addresses, [self.call.alpha.get() as f32, beta as f32], launcher) }
    }
}
