//! How much arithmetic and memory traffic a step stands for, so that a profile can give rates.

use super::{Action, BufferId, Destination, Launch, Operand, Schedule, Step};
use crate::Dim;
use crate::kernel::{Address, InstrKind};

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
        let last = |x: &Operand, back: usize| x.layout.shape[x.layout.shape.len() - back];
        let count = |x: &Operand| Dim::product(&x.layout.shape);
        let (flops, mut operands): (Dim, Vec<&Operand>) = match &step.action {
            Action::MatMul(call) => {
                let bias = call.bias.iter().map(|(bias, _)| bias);
                (count(&call.a) * last(&call.b, 1) * 2, [&call.a, &call.b].into_iter().chain(bias).collect())
            }
            Action::Conv(call) => {
                (Dim::product(&call.row_shape()) * count(&call.weights) * 2, vec![&call.x, &call.weights])
            }
            Action::Attention(call) => {
                let (queries, keys) = (last(&call.q, 2), last(&call.k, 2));
                // Twice the mean number of keys that a query sees.
                let seen = if call.spec.causal { (keys * 2 - queries + 1).maximum(0) } else { keys * 2 };
                let operands = [&call.q, &call.k, &call.v, &call.out].into_iter().chain(&call.mask);
                ((count(&call.q) + count(&call.out)) * seen, operands.collect())
            }
            Action::ArgSort { keys, indices, .. } => (Dim::ZERO, vec![keys, indices]),
            Action::Copy { to, .. } => {
                return Work { flops: Dim::ZERO, bytes: self.buffers[to.0].size_bytes() };
            }
            _ => (Dim::ZERO, Vec::new()),
        };
        if let Some(Destination::Memory(out)) = step.action.destination() {
            operands.push(out);
        }
        let bytes = operands.iter().fold(Dim::ZERO, |sum, Operand { buffer, layout }| {
            sum + self
                .bytes_reached(*buffer, layout.shape.iter().copied().zip(layout.strides.iter().copied()))
        });
        let kernel = step.action.launch().map(|launch| self.kernel_work(launch));
        kernel.map_or(Work { flops, bytes }, |work| Work {
            flops: flops + work.flops,
            bytes: bytes + work.bytes,
        })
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
