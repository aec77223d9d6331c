//! Chooses how to do a matmul, once its sizes and addresses are known.
//!
//! Invariant: every way adds the bias in `f32`, before the product is rounded.

use std::sync::Arc;

use tensmith_codegen::cuda::MatMulParts;
use tensmith_ir::schedule::{Destination, MatMulCall, Matrices, Operand};
use tensmith_ir::{Dim, Numerics, Schedule, UnaryOp};

use super::blas::{Addend, Layout, Problem};
use super::code::Launch;
use super::compiler::Module;
use super::driver::Gpu;
use super::hopper;
use super::queue::Launcher;
use crate::device::frame::Strided;
use crate::device::{DeviceError, Frame, SizeId, Sizes};

/// Some of the library's kernels lay the batch along an axis of the grid that ends at 65,535.
const MAX_BATCH: usize = 1 << 15;

pub(super) struct MatMul {
    /// The number of products, and `m`, `n` and `k`.
    sizes: [SizeId; 4],
    a: Batch,
    b: Batch,
    bias: Option<Batch>,
    out: Batch,
    scales: [f32; 2],
    allows_tf32: bool,
    library_activation: Option<UnaryOp>,
    fused: Option<Arc<Module>>,
    without_terms: Launch,
    fill: Option<Launch>,
    activate: Option<Launch>,
}

struct Batch {
    operand: Strided,
    stride: SizeId,
    pitch: SizeId,
    is_column_major: bool,
}

impl Batch {
    fn address(&self, frame: Frame<'_>, product: usize) -> u64 {
        self.operand.start(frame).address
            + (product * frame.count(self.stride) * self.operand.dtype.size_bytes()) as u64
    }

    fn layout(&self, frame: Frame<'_>) -> Layout {
        let (stride, pitch) = (frame.sizes[self.stride.0], frame.sizes[self.pitch.0]);
        let starts = self.address(frame, 0) | self.address(frame, 1) | 16;
        Layout {
            stride,
            pitch,
            is_column_major: self.is_column_major,
            alignment: 1 << starts.trailing_zeros(),
        }
    }
}

impl MatMul {
    /// The call, unless it was lowered for another kind of device.
    pub fn new(
        gpu: &'static Gpu,
        call: &MatMulCall,
        schedule: &Schedule,
        sizes: &mut Sizes,
    ) -> Option<MatMul> {
        let (Destination::Memory(out), parts) = (&call.out, MatMulParts::of(call, schedule)?) else {
            return None;
        };
        let [products @ .., m, k] = &call.a.layout.shape[..] else { return None };
        let dims = [Dim::product(products), *m, *out.layout.shape.last()?, *k];
        let mut batch = |operand: &Operand, matrices: Option<Matrices>| {
            let Matrices { stride, pitch, is_column_major } = matrices?;
            Some(Batch {
                operand: Strided::new(operand, schedule, sizes),
                stride: sizes.id(stride),
                pitch: sizes.id(pitch),
                is_column_major,
            })
        };
        let [a, b, out] = [&call.a, &call.b, out].map(|operand| batch(operand, operand.layout.as_factor()));
        let bias = match &call.bias {
            Some((bias, _)) => Some(batch(bias, bias.layout.as_addend())?),
            None => None,
        };
        let may_pay = hopper::pays(gpu, dims.map(|dim| dim.as_const().map_or(1 << 12, |size| size as usize)));
        Some(MatMul {
            sizes: dims.map(|dim| sizes.id(dim)),
            a: a?,
            b: b?,
            bias,
            out: out?,
            scales: [call.alpha.get() as f32, call.bias.as_ref().map_or(0.0, |(_, beta)| beta.get() as f32)],
            allows_tf32: schedule.numerics >= Numerics::Approximate,
            library_activation: parts.library_activation,
            fused: parts.fused.filter(|_| may_pay).map(|function| Module::of(gpu, function)),
            without_terms: Launch::new(gpu, parts.without_terms, sizes),
            fill: parts.fill.map(|call| Launch::new(gpu, call, sizes)),
            activate: parts.activate.map(|call| Launch::new(gpu, call, sizes)),
        })
    }

    /// What to compile ahead. The rest is compiled if it is ever needed.
    pub fn likely_modules(&self) -> Vec<&Arc<Module>> {
        let second_pass = self.activate.iter().filter(|_| self.library_activation.is_none());
        self.fused.iter().chain(second_pass.map(|launch| &launch.module)).collect()
    }

    /// # Safety
    /// As for [`crate::device::Code::launch`], with the context entered.
    pub unsafe fn start(&self, frame: Frame<'_>, launcher: &mut Launcher) -> Result<(), DeviceError> {
        let sizes = self.sizes.map(|size| frame.count(size));
        let [a, b, out] = [&self.a, &self.b, &self.out].map(|batch| batch.layout(frame));
        let bias = self.bias.as_ref().map(|bias| bias.layout(frame));
        let problem = Problem {
            sizes,
            factors: self.a.operand.dtype,
            result: self.out.operand.dtype,
            allows_tf32: self.allows_tf32,
            a,
            b,
            out,
            addend: bias.map_or(Addend::None, Addend::Matrices),
            activation: None,
        };
        // SAFETY: the layouts and the addresses come from the frame, which the caller vouches for.
        unsafe {
            match &self.fused {
                _ if sizes.contains(&0) => return self.without_terms.start(frame, 0, launcher),
                Some(module) if hopper::pays(launcher.gpu, sizes) && hopper::takes(&problem) => {
                    return hopper::start(
                        module,
                        &problem,
                        self.addresses(frame, 0, self.bias.as_ref()),
                        launcher,
                    );
                }
                _ => {}
            }

            // From the fewest passes to the most.
            let is_plain_row = |bias: &Layout| {
                bias.pitch == 0 && bias.alignment == 16 && self.scales[1] == 1.0 && sizes[2] > 1
            };
            let as_row = bias.filter(is_plain_row).map(|bias| Addend::Row { stride: bias.stride });
            let activations = self.library_activation.map(Some).into_iter().chain([None]);
            for activation in activations {
                for addend in as_row.into_iter().chain([problem.addend]) {
                    if self.multiply(
                        Problem { addend, activation, ..problem },
                        self.bias.as_ref(),
                        frame,
                        launcher,
                    )? {
                        return self
                            .activate
                            .iter()
                            .filter(|_| activation.is_none())
                            .try_for_each(|pass| pass.start(frame, 0, launcher));
                    }
                }
            }
            if let Some(fill) = &self.fill {
                fill.start(frame, 0, launcher)?;
                if self.multiply(
                    Problem { addend: Addend::Matrices(out), ..problem },
                    Some(&self.out),
                    frame,
                    launcher,
                )? {
                    return self.activate.iter().try_for_each(|pass| pass.start(frame, 0, launcher));
                }
            }
        }
        let [count, m, n, k] = sizes;
        Err(launcher.gpu.failed(format!(
            "cuBLASLt has no algorithm for {0}[{count}, {m}, {k}] @ {0}[{count}, {k}, {n}]",
            problem.factors
        )))
    }

    fn addresses(&self, frame: Frame<'_>, product: usize, addend: Option<&Batch>) -> [u64; 4] {
        [Some(&self.a), Some(&self.b), addend, Some(&self.out)]
            .map(|batch| batch.map_or(0, |batch| batch.address(frame, product)))
    }

    /// Whether the library took all of the problem.
    ///
    /// # Safety
    /// As for [`MatMul::start`], and the problem has the layouts of the operands and of `addend`.
    unsafe fn multiply(
        &self,
        mut problem: Problem,
        addend: Option<&Batch>,
        frame: Frame<'_>,
        launcher: &mut Launcher,
    ) -> Result<bool, DeviceError> {
        let count = problem.sizes[0];
        for first in (0..count).step_by(MAX_BATCH) {
            problem.sizes[0] = MAX_BATCH.min(count - first);
            // SAFETY: these products are among the caller's.
            if !unsafe { problem.start(self.addresses(frame, first, addend), self.scales, launcher) }? {
                return Ok(false);
            }
        }
        Ok(true)
    }
}
