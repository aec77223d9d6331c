//! Runs on tensors that are already on the device, in the order of a stream of the caller's.
//!
//! Invariant: no element of an input or an output passes through the host.

use tensmith_ir::{Bindings, DType, Type};

use super::{Names, Session};
use crate::device::DeviceSlice;
use crate::executor::machine::{Outputs, Run, grow};
use crate::executor::routine::Routine;
use crate::executor::signature::{self, Described};
use crate::executor::{Instance, Loaded, RunError, RunOptions};

/// What the widest access of any kernel needs.
const ALIGNMENT_BYTES: u64 = tensmith_codegen::cuda::ALIGNMENT_BYTES;

/// A tensor in the memory of the device that a schedule has its inputs and outputs on.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub struct Resident<'a> {
    pub dtype: DType,
    pub shape: &'a [usize],
    /// In elements, unless it is row-major.
    pub strides: Option<&'a [usize]>,
    pub address: u64,
}

impl<'a> Resident<'a> {
    fn described(&self) -> Described<'a> {
        Described { dtype: self.dtype, shape: self.shape, strides: self.strides }
    }
}

impl Instance {
    /// As [`Instance::run`], with a place for every output. Given a stream, it may return before the
    /// work is done.
    ///
    /// # Safety
    /// Each tensor is live memory of the device that the schedule has it on, until the work is done.
    /// So is `workspace`. Neither it nor an output overlaps another tensor. `stream` is a live stream of that device.
    pub unsafe fn run_resident(
        &mut self,
        inputs: &[(&str, Resident<'_>)],
        outputs: &[(&str, Resident<'_>)],
        workspace: Option<DeviceSlice>,
        stream: Option<usize>,
        options: &RunOptions<'_>,
    ) -> Result<(), RunError> {
        let (Loaded { routine, names, .. }, session) = (&*self.executable.0, &mut *self.session);
        let device = routine.schedule.callers_device().0;
        // SAFETY: this is the caller's promise.
        unsafe {
            session.machine.queues.follow(device, stream)?;
            let result = session.run_resident((routine, names), inputs, outputs, workspace, options);
            session.machine.queues.follow(device, None)?;
            result
        }
    }

    /// How large a workspace [`Instance::run_resident`] needs for inputs of these shapes.
    pub fn workspace_bytes(
        &mut self,
        inputs: &[(&str, Resident<'_>)],
        options: &RunOptions<'_>,
    ) -> Result<u64, RunError> {
        let (Loaded { routine, names, .. }, session) = (&*self.executable.0, &mut *self.session);
        names.inputs.assign(inputs.iter().map(|(name, _)| *name), &mut session.given_inputs)?;
        session.bind(routine, names, options, &|index| inputs[index].1.described())?;
        let mut bytes: u64 = 0;
        for arena in routine.plan.arenas.iter().filter(|arena| routine.is_lendable(arena)) {
            bytes = bytes.saturating_add(arena.place(&session.given, |_, _| {})?);
        }
        Ok(bytes)
    }
}

impl Session {
    /// # Safety
    /// As for [`Instance::run_resident`].
    unsafe fn run_resident(
        &mut self,
        (routine, names): (&Routine, &Names),
        inputs: &[(&str, Resident<'_>)],
        places: &[(&str, Resident<'_>)],
        workspace: Option<DeviceSlice>,
        options: &RunOptions<'_>,
    ) -> Result<(), RunError> {
        names.inputs.assign(inputs.iter().map(|(name, _)| *name), &mut self.given_inputs)?;
        names.outputs.assign(places.iter().map(|(name, _)| *name), &mut self.given_places)?;
        self.bind(routine, names, options, &|index| inputs[index].1.described())?;
        self.place(routine, names, workspace)?;

        self.aligned_inputs.resize_with(self.given_inputs.len(), || None);
        for &(_, position) in &names.inputs.entries {
            let (input, buffer) = &routine.schedule.inputs[position];
            let Some(index) = self.given_inputs[position] else { continue };
            let tensor = &inputs[index].1;
            if !signature::has_declared_layout(input, tensor.described(), &self.given)? {
                return Err(RunError::Mismatch {
                    kind: "input",
                    name: input.name.clone(),
                    expected: format!("laid out as {}", input.layout()),
                    given: tensor
                        .strides
                        .map_or_else(|| "row-major".into(), |strides| format!("at the strides {strides:?}")),
                    help: "copy it to that layout, or declare its strides in the model".into(),
                });
            }
            let (device, bytes) = (routine.device_of(*buffer), self.machine.size_bytes(routine, *buffer));
            let mut slice = DeviceSlice { address: tensor.address, bytes };
            if !slice.address.is_multiple_of(ALIGNMENT_BYTES) {
                let aligned = grow(&mut self.aligned_inputs[position], routine, device, bytes)?;
                // SAFETY: the caller vouches for the input, and the copy is this session's.
                unsafe { self.machine.queues.copy((device, slice), (device, aligned)) }?;
                slice = aligned;
            }
            self.machine.buffers[buffer.0] = slice;
        }
        let mut outputs = Places { routine, given: &self.given_places, places };
        // SAFETY: `place` entered the states. Each input is aligned, and has its declared shape and layout.
        unsafe { self.machine.execute(routine, &mut Run { options, outputs: &mut outputs, times: None }) }
    }
}

struct Places<'a> {
    routine: &'a Routine,
    given: &'a [Option<usize>],
    places: &'a [(&'a str, Resident<'a>)],
}

impl Outputs for Places<'_> {
    fn place(&mut self, position: usize, shape: &[usize], bytes: u64) -> Result<DeviceSlice, RunError> {
        let output = &self.routine.schedule.outputs[position];
        let expected = || Type::new(output.ty.dtype, shape.iter().copied());
        let refuse = |expected: String, given: &str, help: &str| {
            Err(RunError::Mismatch {
                kind: "output",
                name: output.name.clone(),
                expected,
                given: given.into(),
                help: help.into(),
            })
        };
        let Some((_, place)) = self.given[position].map(|index| &self.places[index]) else {
            return refuse(expected().to_string(), "missing", "on the device, every output needs a place");
        };
        if place.dtype != output.ty.dtype || !place.shape.iter().eq(shape) {
            return Err(signature::mismatch(
                "output",
                &output.name,
                &expected(),
                place.described(),
                &Bindings::new(),
            ));
        }
        let is_dense = |strides: &[usize]| {
            (0..shape.len())
                .all(|axis| shape[axis] == 1 || strides[axis] == shape[axis + 1..].iter().product::<usize>())
        };
        if bytes > 0 && !(place.address.is_multiple_of(ALIGNMENT_BYTES) && place.strides.is_none_or(is_dense))
        {
            return refuse(
                format!("row-major, at a multiple of {ALIGNMENT_BYTES} bytes"),
                "not",
                "give it an allocation of its own",
            );
        }
        Ok(DeviceSlice { address: place.address, bytes })
    }
}
