//! The outermost machine of a run: takes the caller's tensors by name, and holds the state.
//!
//! Invariant: steps start only after every input has been checked against its declaration, so a
//! caller's mistake leaves the state as it was.

mod blank;
mod callers_states;
mod resident;

use std::time::Duration;

use blank::Blank;
pub use resident::Resident;
use rustc_hash::FxHashMap;
use tensmith_ir::{Arrange, Bindings, Input, Recycler, Symbol, Tensor, TensorMut, TensorRef};

use super::machine::{Outputs, RoutineState, Run, copy_bindings};
use super::queues::HOST;
use super::routine::Routine;
use super::signature::{self, Described};
use super::{RunError, RunOptions};
use crate::device::{Contents, DeviceSlice, Memory};

/// The names by which a caller refers to the parts of a routine.
pub(super) struct Names {
    inputs: Directory,
    states: Directory,
    outputs: Directory,
    symbols: Vec<Symbol>,
    /// The inputs for which [`signature::complete`] has something to do.
    compound: Vec<usize>,
    takes_host_tensors: bool,
}

impl Names {
    pub fn new(routine: &Routine) -> Names {
        let inputs = routine.schedule.inputs.iter().map(|(input, _)| input).enumerate();
        let named = |is_state: bool| {
            inputs
                .clone()
                .filter(move |(at, _)| routine.is_state(*at) == is_state)
                .map(|(at, x)| (x.name.clone(), at))
        };
        let mut symbols = routine.free_symbols();
        symbols.arrange();
        symbols.dedup_by_key(|symbol| symbol.name());
        Names {
            inputs: Directory::new("input", named(false)),
            states: Directory::new("state", named(true)),
            outputs: Directory::new(
                "output",
                routine.schedule.outputs.iter().map(|output| output.name.clone()).zip(0..),
            ),
            compound: inputs
                .clone()
                .filter(|(_, input)| signature::is_compound(input))
                .map(|(at, _)| at)
                .collect(),
            symbols,
            takes_host_tensors: routine.schedule.callers_device().0 == HOST,
        }
    }

    /// Whether some state is not among the places that have these names.
    pub fn has_state_apart_from<'a>(&self, places: impl Iterator<Item = &'a str>) -> bool {
        !self.states.entries.is_empty()
            && places.filter(|name| self.callers_state(name).is_some()).count() < self.states.entries.len()
    }

    /// The state that a place of this name is, unless it is for an output.
    fn callers_state(&self, name: &str) -> Option<usize> {
        self.states.positions.get(name).copied().filter(|_| !self.outputs.positions.contains_key(name))
    }

    pub fn state(&self, name: &str) -> Result<usize, RunError> {
        self.states.find(name, 0)
    }

    pub fn symbol(&self, name: &str) -> Result<Symbol, RunError> {
        let found = self.symbols.iter().find(|symbol| symbol.name() == name).copied();
        found.ok_or_else(|| RunError::unknown("dim", name, self.symbols.iter().map(|symbol| symbol.name())))
    }
}

struct Directory {
    kind: &'static str,
    entries: Vec<(String, usize)>,
    positions: FxHashMap<String, usize>,
}

impl Directory {
    fn new(kind: &'static str, entries: impl Iterator<Item = (String, usize)>) -> Directory {
        let entries: Vec<_> = entries.collect();
        Directory { kind, positions: entries.iter().cloned().collect(), entries }
    }

    /// The position of `name`, which is most likely that of the entry `guess`.
    #[inline]
    fn find(&self, name: &str, guess: usize) -> Result<usize, RunError> {
        let guessed =
            self.entries.get(guess).filter(|(entry, _)| entry == name).map(|(_, position)| position);
        let found = guessed.or_else(|| self.positions.get(name)).copied();
        found.ok_or_else(|| {
            RunError::unknown(self.kind, name, self.entries.iter().map(|(name, _)| name.as_str()))
        })
    }

    /// Notes in `given`, for each position, which of `names` it has.
    #[inline]
    fn assign<'a>(
        &self,
        names: impl Iterator<Item = &'a str>,
        given: &mut [Option<usize>],
    ) -> Result<(), RunError> {
        given.fill(None);
        for (index, name) in names.enumerate() {
            if given[self.find(name, index)?].replace(index).is_some() {
                return Err(RunError::Repeated { kind: self.kind, name: name.into() });
            }
        }
        Ok(())
    }
}

struct State {
    shape: Vec<usize>,
    memory: Memory,
}

pub(super) struct Session {
    pub machine: RoutineState,
    /// The dims that hold for every run.
    pub fixed: Bindings,
    given: Bindings,
    /// By input; none until it is first needed.
    states: Vec<Option<State>>,
    /// By input and by output: the position in the caller's list.
    given_inputs: Vec<Option<usize>>,
    given_places: Vec<Option<usize>>,
    /// By input: the copy of one that is misaligned on a device.
    aligned_inputs: Vec<Option<Memory>>,
}

impl Session {
    pub fn new(routine: &Routine) -> Result<Session, RunError> {
        let (inputs, outputs) = (routine.schedule.inputs.len(), routine.schedule.outputs.len());
        Ok(Session {
            machine: RoutineState::new(routine)?,
            fixed: Bindings::new(),
            given: Bindings::new(),
            states: (0..inputs).map(|_| None).collect(),
            given_inputs: vec![None; inputs],
            given_places: vec![None; outputs],
            aligned_inputs: Vec::new(),
        })
    }

    pub fn run(
        &mut self,
        (routine, names, recycler): (&Routine, &Names, &Recycler),
        inputs: &[(&str, TensorRef<'_>)],
        places: &mut [(&str, TensorMut<'_>)],
        options: &RunOptions<'_>,
        times: Option<&mut [Duration]>,
    ) -> Result<Vec<Tensor>, RunError> {
        if !names.takes_host_tensors {
            return Err(RunError::NeedsDeviceTensors);
        }
        names.inputs.assign(inputs.iter().map(|(name, _)| *name), &mut self.given_inputs)?;
        self.assign_places(names, places, inputs.len())?;
        let described = |index: usize| match index.checked_sub(inputs.len()) {
            None => (&inputs[index].1).into(),
            Some(place) => Described::row_major(places[place].1.dtype(), places[place].1.shape()),
        };
        self.bind(routine, names, options, &described)?;
        self.place(routine, names, None)?;
        self.enter_callers_states(routine, names, places, inputs.len())?;

        let mut copies = Vec::new();
        for &(_, position) in &names.inputs.entries {
            let (input, buffer) = &routine.schedule.inputs[position];
            let Some(index) = self.given_inputs[position] else { continue };
            let tensor = &inputs[index].1;
            let (mut slice, bytes) =
                (DeviceSlice::of_host(tensor.bytes()), self.machine.size_bytes(routine, *buffer));
            let is_readable = slice.is_aligned_for(tensor.dtype()) || routine.may_be_unaligned[buffer.0];
            if !is_readable || !signature::has_declared_layout(input, tensor.into(), &self.given)? {
                routine.check_limit(HOST, bytes)?;
                let copy = signature::relaid(input, tensor, &self.given, bytes)?;
                slice = DeviceSlice::of_host(copy.bytes());
                copies.push(copy);
            }
            self.machine.buffers[buffer.0] = slice.part(0, bytes);
        }
        let mut outputs =
            CallersOutputs { routine, recycler, given: &self.given_places, places, allocated: Vec::new() };
        // SAFETY: each state is the session's or in `places`. Each input has its declared shape and layout, and
        // `inputs` or `copies` holds it until this returns.
        unsafe { self.machine.execute(routine, &mut Run { options, outputs: &mut outputs, times }) }?;
        // SAFETY: every step has run.
        Ok(unsafe { outputs.finish() })
    }

    /// Binds the dims. `described` gives the input at a position of the caller's list.
    #[inline]
    fn bind<'a>(
        &mut self,
        routine: &Routine,
        names: &Names,
        options: &RunOptions<'_>,
        described: &dyn Fn(usize) -> Described<'a>,
    ) -> Result<(), RunError> {
        self.bind_dims(names, options.dims)?;
        let declared = &routine.schedule.inputs;
        let tensor = |position: usize| match (self.given_inputs[position], &self.states[position]) {
            (Some(index), _) => Some(("input", described(index))),
            (None, state) => state
                .as_ref()
                .map(|state| ("state", Described::row_major(declared[position].0.ty.dtype, &state.shape))),
        };
        for (position, (input, _)) in declared.iter().enumerate() {
            match tensor(position) {
                Some((kind, given)) => signature::bind(kind, input, given, &mut self.given)?,
                None if routine.is_state(position) || signature::is_needless(input, &self.fixed) => {}
                None => {
                    return Err(RunError::Missing {
                        name: input.name.clone(),
                        expected: input.ty.to_string(),
                    });
                }
            }
        }
        for &position in &names.compound {
            if let Some((kind, given)) = tensor(position) {
                signature::complete(kind, &declared[position].0, given, &mut self.given)?;
            }
        }
        Ok(())
    }

    #[inline]
    fn bind_dims(&mut self, names: &Names, dims: &[(&str, i64)]) -> Result<(), RunError> {
        copy_bindings(&self.fixed, &mut self.given)?;
        dims.iter().try_for_each(|&(name, value)| Ok(self.given.bind(names.symbol(name)?, value)?))
    }

    /// Places the workspace and the states for the dims that are given.
    #[inline]
    fn place(&mut self, routine: &Routine, names: &Names, lent: Option<DeviceSlice>) -> Result<(), RunError> {
        self.machine.lend(routine, lent);
        self.machine.bind(routine, &self.given)?;
        for &(_, position) in names.states.entries.iter().filter(|(_, at)| self.given_inputs[*at].is_none()) {
            let (input, buffer) = &routine.schedule.inputs[position];
            let state = match &mut self.states[position] {
                Some(state) => state,
                none => {
                    none.insert(State::zeros(routine, position, self.given.eval_shape(&input.ty.shape)?)?)
                }
            };
            self.machine.buffers[buffer.0] = state.memory.slice();
        }
        Ok(())
    }

    pub fn reserve(
        &mut self,
        routine: &Routine,
        names: &Names,
        dims: &[(&str, i64)],
    ) -> Result<(), RunError> {
        self.bind_dims(names, dims)?;
        self.given_inputs.fill(None);
        let declared = &routine.schedule.inputs;
        for ((input, _), state) in declared.iter().zip(&self.states) {
            if let Some(state) = state {
                let held = Described::row_major(input.ty.dtype, &state.shape);
                signature::bind("state", input, held, &mut self.given)?;
            }
        }
        self.place(routine, names, None)?;
        let states = declared.iter().zip(&self.states);
        let states = states.filter_map(|((_, buffer), state)| {
            Some((routine.device_of(*buffer), state.as_ref()?.memory.slice()))
        });
        let arenas = routine.plan.arenas.iter().enumerate();
        for (device, slice) in
            states.chain(arenas.map(|(at, arena)| (arena.device.0, self.machine.arena(at))))
        {
            // SAFETY: the session owns this memory, and no run is under way.
            unsafe { routine.devices[device].make_resident(slice) };
        }
        Ok(())
    }

    pub fn read_state(&mut self, routine: &Routine, position: usize) -> Result<Tensor, RunError> {
        let (input, buffer) = &routine.schedule.inputs[position];
        let Some(state) = &self.states[position] else {
            return Ok(Tensor::zeros(input.ty.dtype, &self.fixed.eval_shape(&input.ty.shape)?)?);
        };
        let mut tensor = Tensor::zeros(input.ty.dtype, &state.shape)?;
        let to = DeviceSlice::of_host_mut(tensor.bytes_mut());
        // SAFETY: the tensor is new, and has the state's dtype and shape.
        unsafe { self.machine.queues.copy((routine.device_of(*buffer), state.memory.slice()), (HOST, to)) }?;
        Ok(tensor)
    }

    pub fn write_state(
        &mut self,
        routine: &Routine,
        position: usize,
        tensor: TensorRef<'_>,
    ) -> Result<(), RunError> {
        let (input, buffer): &(std::sync::Arc<Input>, _) = &routine.schedule.inputs[position];
        signature::bind("state", input, (&tensor).into(), &mut self.fixed.clone())?;
        let dense = tensor.strides().map(|_| tensor.to_tensor()).transpose()?;
        let from = DeviceSlice::of_host(dense.as_ref().map_or(tensor.bytes(), Tensor::bytes));
        if self.states[position].take_if(|state| state.shape != tensor.shape()).is_some() {
            self.machine.release();
        }
        let state = match &mut self.states[position] {
            Some(state) => state,
            none => none.insert(State::zeros(routine, position, tensor.shape().to_vec())?),
        };
        // SAFETY: the state has the tensor's dtype and shape, and is not the caller's to borrow.
        unsafe {
            self.machine.queues.copy((HOST, from), (routine.device_of(*buffer), state.memory.slice()))
        }?;
        Ok(self.machine.queues.finish()?)
    }

    pub fn reset_state(&mut self) {
        self.states.fill_with(|| None);
        self.machine.release();
    }
}

impl State {
    fn zeros(routine: &Routine, position: usize, shape: Vec<usize>) -> Result<State, RunError> {
        let (input, buffer) = &routine.schedule.inputs[position];
        let bytes = shape
            .iter()
            .fold(input.ty.dtype.size_bytes() as u64, |bytes, &size| bytes.saturating_mul(size as u64));
        routine.check_limit(routine.device_of(*buffer), bytes)?;
        Ok(State {
            shape,
            memory: routine.devices[routine.device_of(*buffer)].allocate(bytes, Contents::Zeros)?,
        })
    }
}

struct CallersOutputs<'a, 'n, 't> {
    routine: &'a Routine,
    recycler: &'a Recycler,
    given: &'a [Option<usize>],
    places: &'a mut [(&'n str, TensorMut<'t>)],
    /// The outputs that have no place, or a misaligned one, each with its position.
    allocated: Vec<(usize, Blank)>,
}

impl Outputs for CallersOutputs<'_, '_, '_> {
    fn place(&mut self, position: usize, shape: &[usize], _: u64) -> Result<DeviceSlice, RunError> {
        let output = &self.routine.schedule.outputs[position];
        if let Some(index) = self.given[position] {
            let place = &mut self.places[index].1;
            // Comparing slices would call `memcmp`, which is slow on the dangling address of an empty one.
            if place.dtype() != output.ty.dtype || !place.shape().iter().eq(shape) {
                let expected = tensmith_ir::Type::new(output.ty.dtype, shape.iter().copied());
                return Err(signature::mismatch(
                    "output",
                    &output.name,
                    &expected,
                    Described::row_major(place.dtype(), place.shape()),
                    &Bindings::new(),
                ));
            }
            let slice = DeviceSlice::of_host_mut(place.bytes_mut());
            if slice.is_aligned_for(output.ty.dtype) {
                return Ok(slice);
            }
        }
        let mut blank = Blank::new(output.ty.dtype, shape, self.recycler)?;
        let slice = blank.slice();
        self.allocated.push((position, blank));
        Ok(slice)
    }
}

impl CallersOutputs<'_, '_, '_> {
    /// The outputs that have no place, in order.
    ///
    /// # Safety
    /// The run has finished, and has not failed.
    #[inline]
    unsafe fn finish(mut self) -> Vec<Tensor> {
        let mut returned = Vec::new();
        self.allocated.sort_unstable_by_key(|(position, _)| *position);
        for (position, blank) in self.allocated {
            // SAFETY: a run writes every element of each output.
            let tensor = unsafe { blank.into_tensor(self.recycler) };
            match self.given[position] {
                Some(index) => self.places[index].1.bytes_mut().copy_from_slice(tensor.bytes()),
                None => returned.push(tensor),
            }
        }
        returned
    }
}
