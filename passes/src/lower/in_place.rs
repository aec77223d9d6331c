//! Lets a step write over a buffer that it is the last to read, and a new state lie where the old one did.
//!
//! A copy onto itself is then dropped, so an update, a scatter or a change of state moves only what changes.
//!
//! Invariant: a kernel loads from a buffer that it overwrites only the element that the same point stores.

use indexmap::IndexSet;
use tensmith_ir::Dim;
use tensmith_schedule::kernel::{Address, InstrKind};
use tensmith_schedule::{BufferId, Contraction, Kernel, KernelId, Kind, Role, Schedule, Step};

/// The steps from `write_backs` on each copy a new state over the old one.
pub(super) fn reuse_buffers(schedule: &mut Schedule, write_backs: usize) {
    let mut homes: Vec<BufferId> = (0..schedule.buffers.len()).map(BufferId).collect();
    share_workspace(schedule, &mut homes);
    move_into_states(schedule, write_backs, &mut homes);
    if homes.iter().enumerate().any(|(position, home)| home.0 != position) {
        merge(schedule, &homes);
    }
}

fn share_workspace(schedule: &Schedule, homes: &mut [BufferId]) {
    let lives = schedule.lives(&schedule.steps);
    let life = |id: BufferId| lives[id.0].filter(|_| schedule.buffers[id.0].role == Role::Workspace);
    for (position, step) in schedule.steps.iter().enumerate() {
        let mut paired = Vec::new();
        for (old, new) in overwritable(schedule, step) {
            let abut = life(old).is_some_and(|life| life.1 == position)
                && life(new).is_some_and(|life| life.0 == position);
            if abut && !paired.contains(&old) && !paired.contains(&new) {
                paired.extend([old, new]);
                homes[new.0] = homes[old.0];
            }
        }
    }
}

fn move_into_states(schedule: &Schedule, write_backs: usize, homes: &mut [BufferId]) {
    let (steps, write_backs) = schedule.steps.split_at(write_backs);
    let (lives, mut moved) = (schedule.lives(steps), homes.to_vec());
    for (next, state) in write_backs.iter().flat_map(|step| overwritable(schedule, step)) {
        let first = homes[next.0];
        let Some((written, _)) = lives[first.0] else { continue };
        let is_free = lives[state.0].is_none_or(|(_, read)| {
            read < written
                || (read == written && overwritable(schedule, &steps[read]).contains(&(state, first)))
        });
        if is_free && schedule.buffers[first.0].role == Role::Workspace {
            moved[first.0] = state;
        }
    }
    homes.iter_mut().for_each(|home| *home = moved[home.0]);
}

/// The pairs of a buffer that `step` reads and one that it writes which could be the same memory.
fn overwritable(schedule: &Schedule, step: &Step) -> Vec<(BufferId, BufferId)> {
    let Some(launch) = step.action.launch() else { return Vec::new() };
    let kernel = &schedule.kernels[launch.kernel.0];
    if schedule.targets[step.device.0].is_gpu() && step.action.contraction().is_some_and(may_run_twice) {
        return Vec::new();
    }
    let multiplied = step.action.contraction().map_or_else(Vec::new, Contraction::product_buffers);
    let stores_to =
        |buffer: usize| kernel.stores.iter().filter(|store| store.address.buffer == buffer).count();
    let mut pairs = Vec::new();
    for store in kernel.stores.iter().filter(|store| store.combine.is_none()) {
        let Address { buffer: written, affine, indirect } = &store.address;
        let mut loops = kernel.extents().zip(&affine.strides);
        let once_each = loops.all(|(extent, &stride)| stride != Dim::ZERO || extent == Dim::ONE);
        if !once_each || indirect.is_some() || stores_to(*written) > 1 {
            continue;
        }
        for read in (0..launch.buffers.len()).filter(|&read| stores_to(read) == 0) {
            let ids = [read, *written].map(|position| launch.buffers[position]);
            let [old, new] = ids.map(|id| &schedule.buffers[id.0]);
            let are_alike = (old.dtype, old.len, old.device) == (new.dtype, new.len, new.device);
            let mut own_loads = kernel.loads().filter(|load| load.buffer == read);
            if are_alike
                && old.device == step.device
                && !multiplied.contains(&ids[0])
                && own_loads.all(|load| load.affine == *affine && load.indirect.is_none())
            {
                pairs.push((ids[0], ids[1]));
            }
        }
    }
    pairs
}

/// See [`tensmith_schedule::Windows::skips_padding`].
fn may_run_twice(contraction: &Contraction) -> bool {
    matches!(&contraction.product.kind, Kind::Convolution(windows) if windows.skips_padding)
}

/// Replaces each buffer by its home, and drops the buffers, steps and kernels that this makes useless.
fn merge(schedule: &mut Schedule, homes: &[BufferId]) {
    let kept: IndexSet<usize> = (0..homes.len()).filter(|&position| homes[position].0 == position).collect();
    let rename =
        |id: &mut BufferId| id.0 = kept.get_index_of(&homes[id.0].0).expect("a home is its own home");
    schedule.buffers = kept.iter().map(|&position| schedule.buffers[position].clone()).collect();
    schedule.inputs.iter_mut().for_each(|(_, buffer)| rename(buffer));
    schedule.outputs.iter_mut().for_each(|output| rename(&mut output.buffer));

    let mut kernels = IndexSet::new();
    for steps in [&mut schedule.prepare, &mut schedule.steps] {
        steps.retain_mut(|step| {
            step.action.buffers_mut().into_iter().for_each(rename);
            let is_contraction = step.action.contraction().is_some();
            for launch in step.action.launches_mut() {
                let kernel = with_distinct_buffers(&schedule.kernels[launch.kernel.0], &mut launch.buffers);
                if !is_contraction && changes_nothing(&kernel) {
                    return false;
                }
                launch.kernel = KernelId(kernels.insert_full(kernel).0);
            }
            true
        });
    }
    schedule.kernels = kernels.into_iter().collect();
}

/// Whether a kernel only copies elements onto themselves.
fn changes_nothing(kernel: &Kernel) -> bool {
    let ([only], [store]) = (&kernel.body[..], &kernel.stores[..]) else { return false };
    store.combine.is_none() && only.kind == InstrKind::Load(store.address.clone())
}

/// A device may assume that a kernel's buffers do not overlap, so each is passed once.
fn with_distinct_buffers(kernel: &Kernel, buffers: &mut Vec<BufferId>) -> Kernel {
    let passed: Vec<_> = buffers.iter().copied().zip(kernel.buffers.iter().copied()).collect();
    let mut distinct = IndexSet::new();
    let positions: Vec<usize> = passed.into_iter().map(|buffer| distinct.insert_full(buffer).0).collect();
    let mut kernel = kernel.clone();
    for instr in &mut kernel.body {
        if let InstrKind::Load(address) = &mut instr.kind {
            address.buffer = positions[address.buffer];
        }
    }
    kernel.stores.iter_mut().for_each(|store| store.address.buffer = positions[store.address.buffer]);
    (*buffers, kernel.buffers) = distinct.into_iter().unzip();
    kernel
}
