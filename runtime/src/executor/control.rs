//! Runs `if` and `loop` steps, each nested schedule in a machine of its own.
//!
//! A nested run writes into parcels that its machine keeps, since the sizes of its results may be
//! known only afterwards. Where they are known before, a branch writes the results themselves.
//!
//! Invariant: a result reaches its buffer only if it has that buffer's size.

use tensmith_ir::Bindings;
use tensmith_schedule::{Action, IfCall, LoopCall, Port, Schedule};

use super::machine::{Outputs, RoutineState, Run, copy_bindings, grow};
use super::queues::HOST;
use super::routine::{Instruction, Routine};
use super::signature::{self, Described};
use super::{RunError, RunOptions};
use crate::device::{DeviceError, DeviceSlice, Memory};

/// A row-major tensor in host memory, which is its own if it has any.
#[derive(Default)]
struct Parcel {
    shape: Vec<usize>,
    slice: DeviceSlice,
    memory: Option<Memory>,
}

impl Parcel {
    fn point_at(&mut self, shape: &[usize], slice: DeviceSlice) {
        self.shape.clear();
        self.shape.extend_from_slice(shape);
        self.slice = slice;
    }
}

/// Places each output in its parcel's own memory, unless `in_place` has a slice of its size.
struct Parcels<'a> {
    parcels: &'a mut [Parcel],
    routine: &'a Routine,
    in_place: &'a dyn Fn(usize) -> Option<DeviceSlice>,
}

impl Outputs for Parcels<'_> {
    fn place(&mut self, position: usize, shape: &[usize], bytes: u64) -> Result<DeviceSlice, RunError> {
        let parcel = &mut self.parcels[position];
        let slice = match (self.in_place)(position) {
            Some(slice) if slice.bytes == bytes => slice,
            _ => grow(&mut parcel.memory, self.routine, HOST, bytes)?,
        };
        parcel.point_at(shape, slice);
        Ok(slice)
    }
}

/// The machine of a nested schedule, with the values on their way in and out.
pub(super) struct Nested {
    pub machine: RoutineState,
    given: Bindings,
    inputs: Vec<Parcel>,
    outputs: Vec<Parcel>,
    /// For each output of a loop's body that is stacked, its elements and shape so far.
    stacks: Vec<(Vec<u8>, Vec<usize>)>,
}

impl Nested {
    pub fn new(routine: &Routine) -> Result<Nested, RunError> {
        let Schedule { inputs, outputs, .. } = &*routine.schedule;
        Ok(Nested {
            machine: RoutineState::new(routine)?,
            given: Bindings::new(),
            inputs: inputs.iter().map(|_| Parcel::default()).collect(),
            outputs: outputs.iter().map(|_| Parcel::default()).collect(),
            stacks: vec![Default::default(); outputs.len()],
        })
    }

    pub fn held_bytes(&self) -> u64 {
        let parcels = self
            .inputs
            .iter()
            .chain(&self.outputs)
            .flat_map(|parcel| &parcel.memory)
            .map(|memory| memory.slice().bytes);
        parcels.chain(self.stacks.iter().map(|(stack, _)| stack.capacity() as u64)).sum::<u64>()
            + self.machine.held_bytes()
    }

    /// Points the inputs from `first` on at `ports`.
    fn receive<'a>(
        &mut self,
        first: usize,
        ports: impl Iterator<Item = &'a Port>,
        outer: &Bindings,
        buffers: &[DeviceSlice],
    ) -> Result<(), RunError> {
        for (parcel, port) in self.inputs[first..].iter_mut().zip(ports) {
            parcel.point_at(&[], buffers[port.buffer.0]);
            for &dim in &port.ty.shape {
                parcel.shape.push(outer.eval_size(dim)?);
            }
        }
        Ok(())
    }

    /// Binds the routine's own symbols from the shapes of the inputs.
    fn bind(&mut self, routine: &Routine, outer: &Bindings) -> Result<(), RunError> {
        copy_bindings(outer, &mut self.given)?;
        for check in [signature::bind, signature::complete] {
            for ((input, _), parcel) in routine.schedule.inputs.iter().zip(&self.inputs) {
                check("input", input, Described::row_major(input.ty.dtype, &parcel.shape), &mut self.given)?;
            }
        }
        Ok(())
    }

    /// # Safety
    /// The inputs are live and aligned, and have the shapes that [`Nested::bind`] last saw. What `in_place`
    /// gives for an output is live, aligned, and apart from the inputs and the other outputs.
    unsafe fn run(
        &mut self,
        routine: &Routine,
        options: &RunOptions<'_>,
        in_place: &dyn Fn(usize) -> Option<DeviceSlice>,
    ) -> Result<(), RunError> {
        self.machine.bind(routine, &self.given)?;
        for ((_, buffer), parcel) in routine.schedule.inputs.iter().zip(&self.inputs) {
            self.machine.buffers[buffer.0] = parcel.slice;
        }
        let outputs = &mut Parcels { parcels: &mut self.outputs, routine, in_place };
        let mut run = Run { options, outputs, times: None };
        // SAFETY: the dims are bound, and the inputs were just entered.
        unsafe { self.machine.execute(routine, &mut run) }
    }

    /// Appends the output at `position` to its stack, which has `count` of them.
    fn stack(
        &mut self,
        routine: &Routine,
        position: usize,
        count: usize,
        node: &str,
    ) -> Result<(), RunError> {
        let (parcel, (stack, shape)) = (&self.outputs[position], &mut self.stacks[position]);
        if count == 0 {
            shape.clone_from(&parcel.shape);
        } else if *shape != parcel.shape {
            let cause = format!(
                "a stacked output has the shape {shape:?} in one iteration and {:?} in another",
                parcel.shape
            );
            return Err(RunError::ControlFlow { node: node.into(), cause });
        }
        // The stack may double, and is copied to the result at the end.
        let needed = stack.len() as u64 + parcel.slice.bytes;
        routine.check_limit(HOST, needed.saturating_mul(3))?;
        if stack.try_reserve(parcel.slice.bytes as usize).is_err() {
            *stack = Vec::new();
            let host = &routine.devices[HOST];
            let device = host.target().name.clone();
            return Err(DeviceError::OutOfMemory { device, needed, free: host.free_bytes() }.into());
        }
        // SAFETY: the parcel owns this memory, and the run that filled it has finished.
        stack.extend_from_slice(unsafe { parcel.slice.host_bytes() });
        Ok(())
    }
}

/// # Safety
/// `slice` is live host memory that holds a `bool`.
unsafe fn holds(slice: DeviceSlice) -> bool {
    // SAFETY: this is the caller's promise.
    unsafe { slice.host_pointer().read() != 0 }
}

impl RoutineState {
    /// # Safety
    /// The step's operands are placed and filled.
    pub(super) unsafe fn branch(
        &mut self,
        routine: &Routine,
        at: &Instruction,
        call: &IfCall,
        run: &mut Run<'_>,
    ) -> Result<(), RunError> {
        // SAFETY: the condition is an operand.
        let position = at.nested + usize::from(!unsafe { holds(self.buffers[call.condition.0]) });
        let (nested, branch) = (&mut self.nested[position], &routine.nested[position]);
        nested.receive(0, call.captured.iter(), &self.bindings, &self.buffers)?;
        nested.bind(branch, &self.bindings)?;
        // The results of a step that begins a stage have no places yet.
        let in_place =
            |result: usize| at.begins.is_none().then(|| self.buffers[call.results[result].buffer.0]);
        // SAFETY: the inputs are the step's operands, with which its results share no bytes.
        unsafe { nested.run(branch, run.options, &in_place) }?;
        self.deliver(routine, at, run, &|nested, result| &nested[position].outputs[result])
    }

    /// # Safety
    /// The step's operands are placed and filled.
    pub(super) unsafe fn repeat(
        &mut self,
        routine: &Routine,
        at: &Instruction,
        call: &LoopCall,
        run: &mut Run<'_>,
    ) -> Result<(), RunError> {
        let (nested, body) = (&mut self.nested[at.nested], &routine.nested[at.nested]);
        let (carried, stacked) = (1..1 + call.carried.len(), 1 + call.carried.len()..1 + call.results.len());
        let node = routine.schedule.steps[at.steps.start].origins.first();
        // SAFETY: both are operands, of one element each.
        let (trips, mut goes_on) = unsafe {
            (
                self.buffers[call.trip_count.0].host_pointer().cast::<i64>().read_unaligned(),
                holds(self.buffers[call.condition.0]),
            )
        };
        nested.receive(1, call.carried.iter().chain(&call.captured), &self.bindings, &self.buffers)?;
        nested.stacks.iter_mut().for_each(|(stack, _)| stack.clear());
        let (mut iteration, mut is_bound) = (0i64, false);
        while goes_on && iteration < trips {
            run.options.may_go_on()?;
            if !is_bound {
                nested.bind(body, &self.bindings)?;
            }
            nested.inputs[0].slice = DeviceSlice::of_host(bytemuck::bytes_of(&iteration));
            // SAFETY: the inputs are the counter, the step's operands, and parcels that this run does not write.
            unsafe { nested.run(body, run.options, &|_| None) }?;
            // SAFETY: the body's first output is its condition.
            goes_on = unsafe { holds(nested.outputs[0].slice) };
            is_bound = true;
            for position in carried.clone() {
                is_bound &= nested.inputs[position].shape == nested.outputs[position].shape;
                std::mem::swap(&mut nested.inputs[position], &mut nested.outputs[position]);
            }
            stacked
                .clone()
                .try_for_each(|position| nested.stack(body, position, iteration as usize, node))?;
            iteration += 1;
        }

        for position in stacked {
            let ((stack, shape), parcel) = (&mut nested.stacks[position], &mut nested.outputs[position]);
            if iteration == 0 {
                shape.clear();
                shape.extend(
                    call.results[position - 1].ty.shape[1..]
                        .iter()
                        .map(|&dim| self.bindings.eval_size(dim).unwrap_or(0)),
                );
            }
            parcel.point_at(&[iteration as usize], DeviceSlice::of_host(stack));
            parcel.shape.extend_from_slice(shape);
        }
        self.deliver(routine, at, run, &|nested, result| {
            let Nested { inputs, outputs, .. } = &nested[at.nested];
            if carried.contains(&(result + 1)) { &inputs[result + 1] } else { &outputs[result + 1] }
        })
    }

    /// Binds the step's symbols from the shapes of its results, and copies those to their buffers.
    fn deliver(
        &mut self,
        routine: &Routine,
        at: &Instruction,
        run: &mut Run<'_>,
        result: &dyn Fn(&[Nested], usize) -> &Parcel,
    ) -> Result<(), RunError> {
        let step = &routine.schedule.steps[at.steps.start];
        let action: &Action = &step.action;
        let failed = |cause: String| RunError::ControlFlow { node: step.origins.first().into(), cause };
        for (position, port) in action.results().iter().enumerate() {
            for (dim, &size) in port.ty.shape.iter().zip(&result(&self.nested, position).shape) {
                if let Some(symbol) = dim.as_symbol().filter(|symbol| action.binds().contains(symbol)) {
                    self.bindings.bind(symbol, size as i64).map_err(|error| failed(error.to_string()))?;
                }
            }
        }
        self.begin_stage(routine, at, run)?;
        for (position, port) in action.results().iter().enumerate() {
            let (Parcel { shape, slice, .. }, to) =
                (result(&self.nested, position), self.buffers[port.buffer.0]);
            let agrees =
                port.ty.shape.iter().zip(shape).all(|(&dim, &size)| self.bindings.eval_size(dim) == Ok(size));
            if !agrees || slice.bytes != to.bytes {
                return Err(failed(format!(
                    "result {position} has the shape {shape:?}, but is declared {}",
                    port.ty
                )));
            }
            if slice.address != to.address {
                // SAFETY: the sizes are equal, and a result shares no bytes with an operand or another parcel.
                unsafe { self.queues.copy((HOST, *slice), (HOST, to)) }?;
            }
        }
        Ok(())
    }
}
