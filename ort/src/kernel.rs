//! A partition as a node of ONNX Runtime's graph: compiles it, and runs it on the runtime's tensors.
//!
//! Invariant: a run never writes to memory that it also reads.

use std::collections::HashMap;
use std::ffi::c_void;
use std::ops::Range;
use std::ptr::null_mut;
use std::sync::{Arc, Mutex};

use tensmith::{CancelToken, DType, Program, RunOptions, TensorMut, TensorRef};

use crate::abi::{API_VERSION, OrtKernelContext, OrtNodeComputeContext, OrtNodeComputeInfo, OrtStatusPtr};
use crate::api::Api;
use crate::blueprint::{Blueprint, Input, cannot_pass};
use crate::graph::Node;
use crate::provider::{Session, lock};
use crate::signature::{Signature, typical_shapes};
use crate::value::{Tensor, dtype};
use crate::weights::trim_heap;
use crate::{Error, Result, hidden};

/// Trimming walks the whole heap, so it is not done for each small partition.
const TRIMMED_FROM_BYTES: usize = 4 << 20;

#[repr(C)]
pub struct Kernel {
    table: OrtNodeComputeInfo,
    session: Arc<Session>,
    blueprint: Blueprint,
    inputs: Vec<Input>,
    /// The position of each input among those of the fused node.
    input_positions: Vec<usize>,
    /// In the order of the fused node's.
    outputs: Vec<(String, DType)>,
    /// One for each combination of the inputs' ranks.
    programs: Mutex<Vec<(Signature, Program)>>,
    terminate: CancelToken,
}

impl Kernel {
    pub fn new(
        session: Arc<Session>,
        blueprint: Blueprint,
        inputs: Vec<Input>,
        fused: Node<'_>,
    ) -> Result<Kernel> {
        let mut positions = HashMap::new();
        for (position, value) in fused.inputs()?.into_iter().enumerate() {
            positions.insert(value.map(|value| value.name()).transpose()?, position);
        }
        let position = |input: &Input| {
            let missing = || {
                Error::Unsupported(format!("ONNX Runtime does not pass `{}` to its partition", input.name))
            };
            positions.get(&Some(input.name.as_str())).copied().ok_or_else(missing)
        };
        let mut outputs = Vec::new();
        for value in fused.outputs()?.into_iter().flatten() {
            let name = value.name()?;
            outputs.push((
                name.into(),
                value.dtype()?.ok_or_else(|| Error::Unsupported(cannot_pass("output", name)))?,
            ));
        }
        Ok(Kernel {
            table: TABLE,
            input_positions: inputs.iter().map(position).collect::<Result<_>>()?,
            programs: Mutex::default(),
            terminate: CancelToken::when(hidden::is_terminated),
            session,
            blueprint,
            inputs,
            outputs,
        })
    }

    /// Compiles, unless that has to wait for a run. ONNX Runtime has freed its weights by now.
    fn load(&self) -> Result<()> {
        self.session.report_once();
        typical_shapes(&self.inputs).map_or(Ok(()), |shapes| self.program_for(&shapes).map(drop))
    }

    fn program_for(&self, shapes: &[Vec<usize>]) -> Result<Program> {
        let mut programs = lock(&self.programs);
        let signature = match programs.iter().find(|(signature, _)| signature.has_ranks_of(shapes)) {
            Some((signature, program)) if signature.admits(shapes) => return Ok(program.clone()),
            Some((signature, _)) => signature.widened(shapes),
            None => Signature::first(&self.inputs, shapes),
        };
        // The old program lives until the new one has taken over its packed weights.
        let program = self.compile(&signature)?;
        programs.retain(|(signature, _)| !signature.has_ranks_of(shapes));
        programs.push((signature, program.clone()));
        Ok(program)
    }

    fn compile(&self, signature: &Signature) -> Result<Program> {
        let trim = || (self.blueprint.weight_bytes() >= TRIMMED_FROM_BYTES).then(trim_heap);
        trim();
        let program = self.session.compile(|| self.blueprint.model(&signature.apply(&self.inputs)));
        trim();
        program
    }

    fn run(&self, context: &Context) -> Result<()> {
        let given: Vec<Tensor<'_>> =
            self.input_positions.iter().map(|&position| context.input(position)).collect::<Result<_>>()?;
        let sizes = |tensor: &Tensor<'_>| tensor.shape.iter().map(|&size| size as usize).collect();
        let shapes: Vec<Vec<usize>> = given.iter().map(sizes).collect();
        let mut inputs = Vec::with_capacity(given.len());
        for ((Input { name, .. }, tensor), shape) in self.inputs.iter().zip(&given).zip(&shapes) {
            let dtype =
                dtype(tensor.element).ok_or_else(|| Error::Unsupported(cannot_pass("input", name)))?;
            inputs.push((name.as_str(), TensorRef::from_bytes(dtype, shape, tensor.bytes)?));
        }
        let program = self.program_for(&shapes)?;

        // ONNX Runtime allocates an output only once it is told the shape. The others are copied afterwards.
        let output_shapes = program.output_shapes(&inputs).unwrap_or_default();
        let mut in_use: Vec<Range<*const u8>> =
            given.iter().map(|tensor| tensor.bytes.as_ptr_range()).collect();
        let mut places = Vec::with_capacity(output_shapes.len());
        for (position, ((name, dtype), shape)) in self.outputs.iter().zip(&output_shapes).enumerate() {
            let place = context.output(position, shape)?;
            let range = place.cast::<u8>().cast_const()..place.cast::<u8>().wrapping_add(place.len());
            // A caller can bind an output to the memory of an input, as for a cache of keys and values.
            if in_use.iter().all(|other| other.end <= range.start || range.end <= other.start) {
                in_use.push(range);
                // SAFETY: the memory is the output's until this returns, and no other tensor of the run has
                // it.
                places.push((name.as_str(), TensorMut::from_bytes(*dtype, shape, unsafe { &mut *place })?));
            }
        }
        let made = program.run_with(&inputs, &mut places, &RunOptions::new().cancel(&self.terminate))?;
        if made.is_empty() {
            return Ok(());
        }
        // The run may have compiled a version of its own.
        self.session.pass_on_notes(&program);
        for (position, (name, dtype)) in self.outputs.iter().enumerate() {
            if let Some(tensor) = made.get(name) {
                // SAFETY: the memory is the output's, and the inputs and places are not used again.
                let place = unsafe { &mut *context.output(position, tensor.shape())? };
                if tensor.dtype() != *dtype || tensor.size_bytes() != place.len() {
                    let cause =
                        format!("ONNX Runtime takes `{name}` to be {dtype}, and tensmith {}", tensor.dtype());
                    return Err(Error::Unsupported(cause));
                }
                place.copy_from_slice(tensor.bytes());
            }
        }
        Ok(())
    }
}

/// The tensors of one run of a fused node. It is valid for as long as it exists.
struct Context {
    api: Api,
    raw: *mut OrtKernelContext,
}

impl Context {
    fn input(&self, position: usize) -> Result<Tensor<'_>> {
        let Context { api, raw } = *self;
        // SAFETY: the context holds its inputs, in the memory of the provider's device, which is the host.
        unsafe { Tensor::of(api, api.get(|out| api.KernelContext_GetInput(raw, position, out))?) }
    }

    /// The memory of an output, which is allocated by the first call.
    fn output(&self, position: usize, shape: &[usize]) -> Result<*mut [u8]> {
        let Context { api, raw } = *self;
        let shape: Vec<i64> = shape.iter().map(|&size| size as i64).collect();
        // SAFETY: the context is valid, and holds the value that it gives.
        unsafe {
            let value =
                api.get(|out| api.KernelContext_GetOutput(raw, position, shape.as_ptr(), shape.len(), out))?;
            if value.is_null() {
                return Err(Error::Runtime(format!("ONNX Runtime has no place for output {position}")));
            }
            let size_bytes = api.get(|out| api.GetTensorSizeInBytes(value, out))?;
            let data = match size_bytes {
                0 => std::ptr::dangling_mut::<u64>().cast(),
                _ => api.get(|out| api.GetTensorMutableData(value, out))?,
            };
            Ok(std::ptr::slice_from_raw_parts_mut(data.cast(), size_bytes))
        }
    }
}

const TABLE: OrtNodeComputeInfo = OrtNodeComputeInfo {
    ort_version_supported: API_VERSION,
    CreateState: load,
    Compute: compute,
    ReleaseState: release_state,
};

unsafe extern "C" fn load(
    kernel: *mut OrtNodeComputeInfo,
    _: *mut OrtNodeComputeContext,
    state: *mut *mut c_void,
) -> OrtStatusPtr {
    // SAFETY: the kernel is one of ours, and ONNX Runtime gives a place for the state.
    let kernel = unsafe {
        state.write(null_mut());
        &*kernel.cast::<Kernel>()
    };
    kernel.session.host.api.guard(|| kernel.load())
}

unsafe extern "C" fn compute(
    kernel: *mut OrtNodeComputeInfo,
    _state: *mut c_void,
    context: *mut OrtKernelContext,
) -> OrtStatusPtr {
    // SAFETY: the kernel is one of ours.
    let kernel = unsafe { &*kernel.cast::<Kernel>() };
    let api = kernel.session.host.api;
    api.guard(|| kernel.run(&Context { api, raw: context }))
}

extern "C" fn release_state(_: *mut OrtNodeComputeInfo, _: *mut c_void) {}
