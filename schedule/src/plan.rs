//! Where a schedule's workspace buffers lie, and how many bytes it needs, as functions of its dims.
//!
//! Invariant: buffers share a slot only if no step lies within the lives of both, and a slot is as
//! large as the largest of them whatever the dims are. [`MemoryPlan::verify`] checks it.
//! Running, reporting and fitting all go through [`Arena::place`].

use super::{BufferId, DeviceId, Role, Schedule};
use tensmith_ir::{Arrange, Bindings, Dim, DimError};

/// Every buffer that a device allocates starts at a multiple of this, and takes a multiple of it.
pub const ALIGNMENT_BYTES: u64 = 256;

/// The memory of one schedule.
#[derive(Clone, Debug, Default)]
pub struct MemoryPlan {
    /// The workspace.
    pub arenas: Vec<Arena>,
    /// Everything else, for each device.
    pub residents: Vec<Residents>,
    /// One for each of [`Schedule::nested`].
    pub nested: Vec<MemoryPlan>,
}

/// One allocation: the workspace buffers of one device whose sizes are known from one stage on.
#[derive(Clone, Debug)]
#[allow(missing_docs)]
pub struct Arena {
    pub device: DeviceId,
    /// See [`super::Stages`].
    pub stage: usize,
    pub slots: Vec<Slot>,
}

/// Buffers that take turns in the same bytes. A slot with none is a guard, which no step may write.
#[derive(Clone, Debug, Default)]
#[allow(missing_docs)]
pub struct Slot {
    pub buffers: Vec<BufferId>,
    /// The distinct sizes of the buffers.
    pub sizes_bytes: Vec<Dim>,
}

/// The buffers of one device that have bytes of their own.
#[derive(Clone, Debug, Default)]
pub struct Residents {
    /// The constants that runs read.
    pub weights_bytes: u64,
    /// The most that `prepare` holds at once.
    pub preparation_bytes: u64,
    /// The size of each state buffer.
    pub state_bytes: Vec<Dim>,
    /// The size of each output.
    pub outputs_bytes: Vec<Dim>,
}

/// The bytes that one instance of a program needs on one device. The caller's inputs are not counted.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Footprint {
    /// Constants that runs read. Instances share them.
    pub weights: u64,
    /// The most that loading holds at once, the finished weights included.
    pub preparation: u64,
    /// Buffers that keep their contents between runs.
    pub state: u64,
    /// Buffers that live within one run.
    pub workspace: u64,
    /// The outputs.
    pub outputs: u64,
}

impl Footprint {
    /// The most that is held at any time.
    pub fn total(&self) -> u64 {
        [self.state, self.workspace, self.outputs]
            .into_iter()
            .fold(self.weights, u64::saturating_add)
            .max(self.preparation)
    }
}

/// The room that a buffer of `bytes` takes. A negative size is an empty one.
pub fn padded_bytes(bytes: i64) -> u64 {
    (bytes.max(0) as u64).next_multiple_of(ALIGNMENT_BYTES)
}

impl Arena {
    /// Tells `put` each slot's offset in bytes, and gives the arena's size, or `u64::MAX` if that overflows.
    pub fn place(&self, bindings: &Bindings, mut put: impl FnMut(&Slot, u64)) -> Result<u64, DimError> {
        self.slots.iter().try_fold(0u64, |offset, slot| {
            put(slot, offset);
            let largest = slot
                .sizes_bytes
                .iter()
                .try_fold(0, |largest, &size| Ok(bindings.eval(size)?.max(largest)))?;
            Ok(offset.saturating_add(padded_bytes(largest)))
        })
    }
}

impl MemoryPlan {
    /// The bytes on each device, in the order of [`Schedule::targets`]. `bindings` must also have
    /// values for the symbols that a run binds on its way.
    pub fn footprint(&self, bindings: &Bindings) -> Result<Vec<Footprint>, DimError> {
        let sum = |sizes: &[Dim]| {
            sizes
                .iter()
                .try_fold(0u64, |sum, &size| Ok(sum.saturating_add(padded_bytes(bindings.eval(size)?))))
        };
        let own = |residents: &Residents| {
            let (weights, preparation) = (residents.weights_bytes, residents.preparation_bytes);
            let (state, outputs) = (sum(&residents.state_bytes)?, sum(&residents.outputs_bytes)?);
            Ok(Footprint { weights, preparation, state, outputs, workspace: 0 })
        };
        let mut devices = self.residents.iter().map(own).collect::<Result<Vec<_>, DimError>>()?;
        for arena in &self.arenas {
            let workspace = &mut devices[arena.device.0].workspace;
            *workspace = workspace.saturating_add(arena.place(bindings, |_, _| {})?);
        }
        for nested in &self.nested {
            for (outer, inner) in devices.iter_mut().zip(nested.footprint(bindings)?) {
                outer.preparation = outer.preparation.max(outer.weights.saturating_add(inner.preparation));
                outer.weights = outer.weights.saturating_add(inner.weights);
                outer.workspace =
                    outer.workspace.saturating_add(inner.workspace).saturating_add(inner.outputs);
            }
        }
        Ok(devices)
    }

    /// Gives each buffer of `schedule`'s workspace a slot of its own, between guards of `bytes`.
    pub fn add_guards(&mut self, schedule: &Schedule, bytes: usize) {
        let guard = || Slot { buffers: Vec::new(), sizes_bytes: vec![bytes.into()] };
        let own = |&id: &BufferId| Slot {
            buffers: vec![id],
            sizes_bytes: vec![schedule.buffers[id.0].size_bytes()],
        };
        for arena in &mut self.arenas {
            let buffers = arena.slots.iter().flat_map(|slot| &slot.buffers);
            arena.slots = buffers.flat_map(|buffer| [guard(), own(buffer)]).chain([guard()]).collect();
        }
        self.nested
            .iter_mut()
            .zip(schedule.nested())
            .for_each(|(plan, nested)| plan.add_guards(nested, bytes));
    }

    /// Whether any slot of this schedule's own is a guard.
    pub fn has_guards(&self) -> bool {
        self.arenas.iter().flat_map(|arena| &arena.slots).any(|slot| slot.buffers.is_empty())
    }

    /// Checks that running `schedule` in this plan cannot mix up two buffers.
    pub fn verify(&self, schedule: &Schedule) -> Result<(), String> {
        let (mut lives, stages) = (schedule.lives(&schedule.steps), schedule.stages());
        for (arena, slot) in
            self.arenas.iter().flat_map(|arena| arena.slots.iter().map(move |slot| (arena, slot)))
        {
            let mut turns = Vec::new();
            for &id in &slot.buffers {
                let life = lives
                    .get_mut(id.0)
                    .and_then(Option::take)
                    .ok_or(format!("{id} is unused, or in two slots"))?;
                let buffer = &schedule.buffers[id.0];
                if buffer.role != Role::Workspace
                    || (buffer.device, stages.of(buffer.len)) != (arena.device, arena.stage)
                {
                    return Err(format!("{id} is in the wrong arena"));
                }
                if !slot.sizes_bytes.contains(&buffer.size_bytes()) {
                    return Err(format!("the slot of {id} may be too small for it"));
                }
                turns.push((life, id));
            }
            turns.arrange();
            if let Some([(_, first), (_, second)]) = turns.array_windows().find(|[(a, _), (b, _)]| a.1 >= b.0)
            {
                return Err(format!("{first} and {second} share bytes while both are live"));
            }
        }
        let is_left_out = |&id: &usize| lives[id].is_some() && schedule.buffers[id].role == Role::Workspace;
        if let Some(id) = (0..lives.len()).find(is_left_out) {
            return Err(format!("{} has no slot", BufferId(id)));
        }
        if self.nested.len() != schedule.nested().count() || self.residents.len() != schedule.targets.len() {
            return Err("the plan is for another schedule".into());
        }
        self.nested.iter().zip(schedule.nested()).try_for_each(|(plan, nested)| plan.verify(nested))
    }
}
