//! Runs a contraction: one of the library's main loops, with the generated kernels around it.

use tensmith_codegen::backends::cpu::{CpuBackend, CpuMethod};
use tensmith_codegen::{FailedCheck, Module};
use tensmith_ir::{Bindings, DType, View};
use tensmith_schedule::{
    AtMost, BufferId, Choice, Contraction, Encoding, Kind, Load, Operand, Product, Query,
};

use super::attention::AttentionStep;
use super::coded::CodedStep;
use super::convolution::ConvStep;
use super::kernel::KernelCall;
use super::matmul::MatMulStep;
use super::packing::Packer;
use super::{HostQueue, Translator};
use crate::device::frame::Strided;
use crate::device::{Frame, SizeId, Use};
use crate::library::{Destination, Library, LibraryError};

pub(super) struct ContractionStep {
    /// Each with the pairs of sizes that must be in order for it to run. The last has none.
    main_loops: Vec<(MainLoop, Vec<[SizeId; 2]>)>,
    output: Output,
}

enum MainLoop {
    MatMul(MatMulStep),
    Coded(Box<CodedStep>),
    Conv(ConvStep),
    Attention(Box<AttentionStep>),
}

enum Output {
    /// The library stores the sums itself, since that is all that the epilogue does.
    Memory(Strided),
    Epilogue(KernelCall),
}

impl ContractionStep {
    pub fn new(
        contraction: &Contraction,
        translator: &mut Translator<'_>,
    ) -> Result<ContractionStep, String> {
        let schedule = translator.schedule;
        let product = &contraction.product;
        let stored = contraction.plain_store(&schedule.kernels[contraction.epilogue.kernel.0]);
        let output = match stored.filter(|stored| library_can_store(product, stored)) {
            Some(stored) => Output::Memory(Strided::new(&stored, schedule, translator.sizes)),
            None => Output::Epilogue(translator.launch(&contraction.epilogue)),
        };
        let mut main_loops = Vec::new();
        for (method, guards) in methods(contraction, translator)? {
            let main_loop = match &product.kind {
                Kind::Matmul if product.right.scaling.is_some() => {
                    MainLoop::Coded(Box::new(CodedStep::new(product, translator)?))
                }
                Kind::Matmul => MainLoop::MatMul(MatMulStep::new(product, method, translator)),
                Kind::Convolution(windows) => {
                    // A GPU's scratch memory is for its own methods.
                    let is_own =
                        contraction.methods.iter().all(|x| x.method.downcast::<CpuMethod>().is_some());
                    let scratch = contraction.scratch.filter(|_| is_own);
                    MainLoop::Conv(ConvStep::new(product, windows, method, scratch, translator))
                }
                Kind::Attention(attention) => {
                    MainLoop::Attention(Box::new(AttentionStep::new(product, attention, method, translator)))
                }
            };
            let guards = guards.iter().map(|guard| [guard.0, guard.1].map(|size| translator.sizes.id(size)));
            main_loops.push((main_loop, guards.collect()));
        }
        Ok(ContractionStep { main_loops, output })
    }

    /// Packs the right operand if it lies in `buffer`, and says how the step will still use the buffer.
    ///
    /// # Safety
    /// As for [`crate::device::Code::adopt`].
    pub unsafe fn adopt(
        &mut self,
        contraction: &Contraction,
        buffer: BufferId,
        packer: &Packer<'_>,
    ) -> Result<Use, LibraryError> {
        let product = &contraction.product;
        let mut reads_right = false;
        let is_parameter_of = |load: &'_ Load| {
            load.scaling.as_deref().is_some_and(|scaling| scaling.parameters().any(|x| x.buffer == buffer))
        };
        if product.right.buffer == buffer || is_parameter_of(&product.right) {
            for (main_loop, _) in &mut self.main_loops {
                // SAFETY: the caller vouches for the buffer.
                let is_packed = unsafe {
                    match main_loop {
                        MainLoop::MatMul(step) => step.pack(&product.right, packer)?,
                        MainLoop::Coded(step) => step.pack(buffer, packer)?,
                        MainLoop::Conv(step) => step.pack(&product.right, packer)?,
                        MainLoop::Attention(_) => false,
                    }
                };
                reads_right |= !is_packed;
            }
        }
        let values = product.attention().map(|attention| attention.values.buffer);
        if reads_right
            || product.left.buffer == buffer
            || is_parameter_of(&product.left)
            || values == Some(buffer)
        {
            return Ok(Use::Aligned);
        }
        let bounds = product.attention().into_iter().flat_map(|attention| attention.stored_bounds());
        let launches = contraction.score().into_iter().chain([&contraction.epilogue]);
        let mut others = launches.flat_map(|launch| &launch.buffers).chain(bounds.map(|bound| &bound.buffer));
        Ok(if others.any(|&other| other == buffer) { Use::Unaligned } else { Use::None })
    }

    /// # Safety
    /// As for [`crate::device::Code::launch`].
    pub unsafe fn run(
        &self,
        library: &Library,
        module: &Module,
        frame: Frame<'_>,
        queue: &mut HostQueue,
    ) -> Result<(), FailedCheck> {
        let holds = |&[size, limit]: &[SizeId; 2]| frame.sizes[size.0] <= frame.sizes[limit.0];
        let chosen = self.main_loops.iter().find(|(_, guards)| guards.iter().all(holds));
        let (main_loop, _) = chosen.expect("the last method has no guards");
        let memory = if let Output::Memory(out) = &self.output { Some(out) } else { None };
        let HostQueue { arguments, score_arguments, matmul_axes, attention_axes } = queue;
        // SAFETY: these are the step's operands, which the caller vouches for.
        let mut multiply = |out: Destination<'_>| unsafe {
            match main_loop {
                MainLoop::MatMul(step) => step.run(library, frame, matmul_axes, memory, out),
                MainLoop::Coded(step) => step.run(library, frame, matmul_axes, memory, out),
                MainLoop::Conv(step) => step.run(library, frame, out),
                MainLoop::Attention(step) => {
                    step.run(library, module, frame, (attention_axes, score_arguments), memory, out)
                }
            }
        };
        match &self.output {
            Output::Memory(out) => {
                let [row_stride, columns] =
                    [out.last_strides::<2>(frame)[0], out.last_sizes::<1>(frame)[0] as isize];
                // A convolution's rows run through all of its leading axes.
                let row_stride = if let MainLoop::Conv(_) = main_loop { columns } else { row_stride };
                multiply(Destination::Memory {
                    data: out.start(frame).host_pointer(),
                    row_stride,
                    col_stride: 1,
                });
                Ok(())
            }
            // SAFETY: the epilogue has the rows and columns of the result, and the caller vouches for its buffers.
            Output::Epilogue(call) => unsafe {
                call.run_after(&module.kernels()[call.kernel], frame, arguments, multiply)
            },
        }
    }
}

/// Generated kernels load from any address, and so does a matmul of floats of up to 32 bits.
pub(super) fn reads_unaligned(contraction: &Contraction, buffer: BufferId) -> bool {
    let product = &contraction.product;
    let is_plain = |load: &Load| {
        load.scaling.is_none()
            && matches!(load.encoding, Encoding::Plain(DType::F32 | DType::F16 | DType::BF16))
    };
    let is_plain_matmul = matches!(product.kind, Kind::Matmul) && product.loads().all(is_plain);
    (is_plain_matmul && product.left.buffer != buffer) || !contraction.product_buffers().contains(&buffer)
}

/// Whether the library's main loop can write its sums to this place by itself.
fn library_can_store(product: &Product, stored: &Operand) -> bool {
    let layout = &stored.layout;
    let view = View::strided(layout.shape.clone(), layout.strides.clone(), tensmith_ir::Dim::ZERO);
    match product.kind {
        Kind::Attention(_) => {
            product.accumulator == DType::F32 && tensmith_schedule::Need::Rows.is_met_by(&view)
        }
        _ => view.is_contiguous(),
    }
}

/// The schedule's methods. A soft device has those of the GPU that it stands for, and uses the host's own.
fn methods(
    contraction: &Contraction,
    translator: &Translator<'_>,
) -> Result<Vec<(CpuMethod, Vec<AtMost>)>, String> {
    let own = |choice: &Choice| Some((*choice.method.downcast::<CpuMethod>()?, choice.guards.clone()));
    if let Some(methods) = contraction.methods.iter().map(own).collect() {
        return Ok(methods);
    }
    // Nothing is packed on a soft device.
    let mut product = contraction.product.clone();
    product.right.is_constant = false;
    let numerics = translator.schedule.numerics;
    let query = Query { product: &product, epilogue: None, numerics, typical: &Bindings::new() };
    let listed = query.shortlist(&CpuBackend::default());
    if listed.is_empty() && CpuBackend::takes(&product) {
        return Ok(vec![(CpuMethod::Panels, Vec::new())]);
    }
    if listed.is_empty() {
        return Err(format!("the host has no main loop to stand in for this {}", product.name()));
    }
    Ok(listed.iter().filter_map(|candidate| own(&candidate.choice)).collect())
}
