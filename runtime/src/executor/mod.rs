//! Runs schedules. An [`Executable`] is immutable and shared; an [`Instance`] has all that changes.
//!
//! Invariant: a run that fails leaves both usable, and one that has the same dims as the last and a
//! place for each output allocates nothing.

mod control;
mod error;
mod guards;
mod machine;
mod options;
mod prepare;
mod queues;
mod routine;
mod session;
mod signature;
mod staging;

use std::fmt;
use std::sync::{Arc, MutexGuard};
use std::time::Duration;

pub use error::RunError;
pub use options::{CancelToken, Limits, RunOptions};
use routine::Routine;
pub use session::Resident;
use session::{Names, Session};
use tensmith_ir::fork::PerProcess;
use tensmith_ir::{Dim, Recycler, Tensor, TensorError, TensorMut, TensorRef};
use tensmith_schedule::{MemoryPlan, Schedule};

use crate::device::{Device, DeviceError};

/// A loaded schedule, which any number of threads may run at once. Cheap to clone.
#[derive(Clone)]
pub struct Executable(Arc<Loaded>);

struct Loaded {
    // Dropped first: its queues may refer to the routine's code.
    idle: PerProcess<Idle>,
    idle_limit_bytes: u64,
    outputs: Recycler,
    routine: Routine,
    names: Names,
}

/// Sessions between runs, each with its size, the most recently used last.
#[derive(Default)]
struct Idle {
    sessions: Vec<(Box<Session>, u64)>,
    bytes: u64,
}

impl Executable {
    /// Compiles the kernels of `schedule`, runs its `prepare` and packs its weights.
    /// There is one device for each of its targets.
    ///
    /// # Safety
    /// The steps keep [`Schedule`]'s invariant, as those that are lowered from a verified graph do.
    pub unsafe fn load(
        schedule: Arc<Schedule>,
        plan: MemoryPlan,
        devices: &[Arc<dyn Device>],
        limits: &Limits,
    ) -> Result<Executable, RunError> {
        plan.verify(&schedule).map_err(RunError::BadSchedule)?;
        let limit = |(position, device): (usize, &Arc<dyn Device>)| {
            limits.memory_bytes.get(position).copied().flatten().unwrap_or_else(|| device.capacity_bytes())
        };
        let limits_bytes: Vec<u64> = devices.iter().enumerate().map(limit).collect();
        let routine =
            Routine::load(schedule, plan, devices, &limits_bytes, limits.shares_equal_weights, &[])?;
        let names = Names::new(&routine);
        Ok(Executable(Arc::new(Loaded {
            routine,
            names,
            idle: PerProcess::default(),
            outputs: Recycler::new(),
            idle_limit_bytes: limits.idle_bytes,
        })))
    }

    /// The schedule that was loaded.
    pub fn schedule(&self) -> &Arc<Schedule> {
        &self.0.routine.schedule
    }

    /// Its memory plan.
    pub fn plan(&self) -> &MemoryPlan {
        &self.0.routine.plan
    }

    /// Runs the program in a borrowed workspace. Each output goes to its entry in `places`; those
    /// that have none are allocated and returned, in the order of the schedule's outputs.
    /// An entry with the name of a state is that state for this run, and is updated where it lies.
    pub fn run(
        &self,
        inputs: &[(&str, TensorRef<'_>)],
        places: &mut [(&str, TensorMut<'_>)],
        options: &RunOptions<'_>,
    ) -> Result<Vec<Tensor>, RunError> {
        let Loaded { routine, names, idle_limit_bytes, outputs, .. } = &*self.0;
        if names.has_state_apart_from(places.iter().map(|(name, _)| *name)) {
            return Err(RunError::NeedsInstance);
        }
        let borrowed = self.idle().take(None);
        let mut session = borrowed.map_or_else(|| Session::new(routine).map(Box::new), Ok)?;
        let mut result = session.run((routine, names, outputs), inputs, places, options, None);
        // Workspace that was kept from earlier runs may be all that is in the way.
        if let Err(
            RunError::Device(DeviceError::OutOfMemory { .. })
            | RunError::Tensor(TensorError::TooLarge { .. }),
        ) = result
        {
            self.release_idle();
            *session = Session::new(routine)?;
            result = session.run((routine, names, outputs), inputs, places, options, None);
        }

        let bytes = session.machine.held_bytes();
        let mut idle = self.idle();
        if bytes <= *idle_limit_bytes {
            idle.sessions.push((session, bytes));
            idle.bytes += bytes;
            while idle.bytes > *idle_limit_bytes {
                idle.take(Some(0));
            }
        }
        let spare_bytes = idle_limit_bytes - idle.bytes;
        drop(idle);
        outputs.end_run(spare_bytes as usize);
        result
    }

    /// A workspace and state of the caller's own.
    pub fn instance(&self) -> Result<Instance, RunError> {
        Ok(Instance { session: Box::new(Session::new(&self.0.routine)?), executable: self.clone() })
    }

    /// The workspace, and the memory of dropped outputs, that is kept for later runs.
    pub fn idle_bytes(&self) -> u64 {
        let workspace_bytes = self.idle().bytes;
        workspace_bytes + self.0.outputs.idle_bytes() as u64
    }

    /// Gives that back.
    pub fn release_idle(&self) {
        *self.idle() = Idle::default();
        self.0.outputs.release();
    }

    fn idle(&self) -> MutexGuard<'_, Idle> {
        self.0.idle.lock()
    }
}

impl Idle {
    /// Removes the session at `position`, or the last.
    #[inline]
    fn take(&mut self, position: Option<usize>) -> Option<Box<Session>> {
        let (session, bytes) =
            position.map(|position| self.sessions.remove(position)).or_else(|| self.sessions.pop())?;
        self.bytes -= bytes;
        Some(session)
    }
}

/// One user of an [`Executable`], with its own workspace and state.
pub struct Instance {
    session: Box<Session>,
    executable: Executable,
}

/// What one step of a run did.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct StepProfile {
    /// How long it took, to the end of its work on the device.
    pub time: Duration,
    /// Its arithmetic operations.
    pub flops: u64,
    /// The bytes that it read and wrote.
    pub bytes: u64,
}

impl Instance {
    /// As [`Executable::run`]. State is not passed: it starts as zeros, and runs update it.
    /// A run that fails on its way may have updated some of it.
    pub fn run(
        &mut self,
        inputs: &[(&str, TensorRef<'_>)],
        places: &mut [(&str, TensorMut<'_>)],
        options: &RunOptions<'_>,
    ) -> Result<Vec<Tensor>, RunError> {
        let Loaded { routine, names, idle_limit_bytes, outputs, .. } = &*self.executable.0;
        let result = self.session.run((routine, names, outputs), inputs, places, options, None);
        // A run that allocates nothing shares nothing with other instances.
        if result.as_ref().is_ok_and(|made| !made.is_empty()) {
            let spare_bytes = idle_limit_bytes - self.executable.idle().bytes;
            outputs.end_run(spare_bytes as usize);
        }
        result
    }

    /// Runs the program, and measures each of the schedule's steps.
    pub fn profile(
        &mut self,
        inputs: &[(&str, TensorRef<'_>)],
        places: &mut [(&str, TensorMut<'_>)],
        options: &RunOptions<'_>,
    ) -> Result<Vec<StepProfile>, RunError> {
        let Loaded { routine, names, outputs, .. } = &*self.executable.0;
        let mut times = vec![Duration::ZERO; routine.schedule.steps.len()];
        self.session.run((routine, names, outputs), inputs, places, options, Some(&mut times))?;
        let profile = |(step, time)| {
            let work = routine.schedule.work(step);
            let [flops, bytes] = [work.flops, work.bytes]
                .map(|dim| self.session.machine.bindings.eval_size(dim).unwrap_or(0) as u64);
            StepProfile { time, flops, bytes }
        };
        Ok(routine.schedule.steps.iter().zip(times).map(profile).collect())
    }

    /// Gives a symbol its value for all later calls.
    pub fn set_dim(&mut self, name: &str, value: i64) -> Result<(), RunError> {
        Ok(self.session.fixed.bind(self.executable.0.names.symbol(name)?, value)?)
    }

    /// The value that `size` had in the last run.
    pub fn last_size(&self, size: Dim) -> Result<i64, RunError> {
        Ok(self.session.machine.bindings.eval(size)?.max(0))
    }

    /// Allocates the state, and the workspace that a run with these dims starts with.
    pub fn reserve(&mut self, dims: &[(&str, i64)]) -> Result<(), RunError> {
        let Loaded { routine, names, .. } = &*self.executable.0;
        self.session.reserve(routine, names, dims)
    }

    /// A copy of a state's contents.
    pub fn read_state(&mut self, name: &str) -> Result<Tensor, RunError> {
        let Loaded { routine, names, .. } = &*self.executable.0;
        self.session.read_state(routine, names.state(name)?)
    }

    /// Replaces a state's contents. Its shape binds symbols in later runs, as an input's does.
    pub fn write_state(&mut self, name: &str, tensor: TensorRef<'_>) -> Result<(), RunError> {
        let Loaded { routine, names, .. } = &*self.executable.0;
        self.session.write_state(routine, names.state(name)?, tensor)
    }

    /// Frees all state. The next run starts from zeros, of whatever size its dims say.
    pub fn reset_state(&mut self) {
        self.session.reset_state();
    }
}

impl fmt::Debug for Executable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Executable({} steps)", self.schedule().steps.len())
    }
}

impl fmt::Debug for Instance {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Instance of {:?}", self.executable)
    }
}
