//! How much arithmetic and memory traffic a step stands for, so that a profile can give rates.

use tensmith_ir::Dim;

use crate::kernel::{Address, InstrKind};
use crate::{Action, BufferId, Launch, Operand, Schedule, Step};

/// The least that a step has to do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Work {
    /// Arithmetic operations. A multiply-add counts as two, and a function such as `exp` as one.
    pub flops: Dim,
    /// Bytes read and written, each element once.
    pub bytes: Dim,
}

impl Schedule {
    /// The work of `step`. That of a nested schedule is not known in advance, and counts as nothing.
    pub fn work(&self, step: &Step) -> Work {
        let (flops, operands) = match &step.action {
            Action::Contraction(contraction) => {
                (contraction.product.multiply_adds() * 2, contraction.product.operands())
            }
            Action::ArgSort { keys, indices, .. } => (Dim::ZERO, vec![keys.clone(), indices.clone()]),
            Action::Suppress(call) => (Dim::ZERO, call.operands()),
            Action::Copy { to, .. } => {
                return Work { flops: Dim::ZERO, bytes: self.buffers[to.0].size_bytes() };
            }
            _ => (Dim::ZERO, Vec::new()),
        };
        let mut total = Work { flops, bytes: Dim::ZERO };
        for Operand { buffer, layout } in operands {
            total.bytes =
                total.bytes + self.bytes_reached(buffer, layout.shape.into_iter().zip(layout.strides));
        }
        for work in step.action.launches().map(|launch| self.kernel_work(launch)) {
            total = Work { flops: total.flops + work.flops, bytes: total.bytes + work.bytes };
        }
        total
    }

    fn kernel_work(&self, launch: &Launch) -> Work {
        let kernel = &self.kernels[launch.kernel.0];
        let reached = |address: &Address| {
            // Where an index comes from memory, any loop may move it.
            let stride = |&stride: &Dim| if address.indirect.is_some() { Dim::ONE } else { stride };
            self.bytes_reached(
                launch.buffers[address.buffer],
                kernel.extents().zip(address.affine.strides.iter().map(stride)),
            )
        };
        let mut bytes = kernel.stores.iter().fold(Dim::ZERO, |sum, store| sum + reached(&store.address));
        let mut operations = 0;
        for instr in &kernel.body {
            match &instr.kind {
                InstrKind::Load(address) => bytes = bytes + reached(address),
                InstrKind::Unary(..)
                | InstrKind::Binary(..)
                | InstrKind::Reduce(..)
                | InstrKind::Scan(..) => {
                    operations += i64::from(instr.dtype.is_float());
                }
                _ => {}
            }
        }
        Work { flops: kernel.extents().fold(operations.into(), |count: Dim, extent| count * extent), bytes }
    }

    /// The bytes that loops of these sizes and strides reach in `buffer`.
    fn bytes_reached(&self, buffer: BufferId, axes: impl Iterator<Item = (Dim, Dim)>) -> Dim {
        let buffer = &self.buffers[buffer.0];
        let elements =
            axes.filter(|&(_, stride)| stride != Dim::ZERO).fold(Dim::ONE, |count, (size, _)| count * size);
        elements.minimum(buffer.len) * buffer.dtype.size_bytes()
    }
}
