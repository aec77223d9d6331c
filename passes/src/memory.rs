//! Gives each workspace buffer a slot in an arena, so that a run allocates once.
//!
//! Invariant: two buffers share a slot only if their lives do not overlap, so the plan is right for
//! every value of the dims. The typical sizes decide only how tight it is.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use tensmith_ir::{Arrange, Bindings};
use tensmith_schedule::{
    Arena, BufferId, DeviceId, MemoryPlan, Residents, Role, Schedule, Slot, padded_bytes,
};

/// How many slots a buffer tries before it gets a new one. This keeps planning linear.
const SLOTS_TRIED: usize = 256;

/// Plans the memory of `schedule`, whose transfers are already in place.
pub fn plan_memory(schedule: &Schedule, typical: &Bindings) -> MemoryPlan {
    let (lives, stages) = (schedule.lives(&schedule.steps), schedule.stages());
    let mut tenants = Vec::new();
    for (position, buffer) in schedule.buffers.iter().enumerate() {
        if let (Role::Workspace, Some(life)) = (&buffer.role, lives[position]) {
            let bytes = typical.eval(buffer.size_bytes()).unwrap_or(i64::MAX);
            let arena = (stages.of(buffer.len), buffer.device);
            tenants.push(Tenant { buffer: BufferId(position), arena, life, bytes });
        }
    }
    // The largest buffers choose first, so that a smaller one never makes a slot grow.
    tenants.arrange_by_key(|tenant| (tenant.arena, Reverse(tenant.bytes), tenant.life, tenant.buffer));
    let arena = |tenants: &[Tenant]| {
        let (stage, device) = tenants[0].arena;
        Arena { device, stage, slots: share_slots(schedule, tenants) }
    };
    MemoryPlan {
        arenas: tenants.chunk_by(|a, b| a.arena == b.arena).map(arena).collect(),
        residents: residents(schedule, &lives),
        nested: schedule.nested().map(|nested| plan_memory(nested, typical)).collect(),
    }
}

struct Tenant {
    buffer: BufferId,
    /// Its stage and its device.
    arena: (usize, DeviceId),
    life: (usize, usize),
    bytes: i64,
}

fn share_slots(schedule: &Schedule, tenants: &[Tenant]) -> Vec<Slot> {
    // Each slot comes with the lives of its buffers, as a map from first step to last.
    let mut slots: Vec<(Slot, BTreeMap<usize, usize>)> = Vec::new();
    for &Tenant { buffer, life: (first, last), .. } in tenants {
        let is_free =
            |&slot: &usize| slots[slot].1.range(..=last).next_back().is_none_or(|(_, &end)| end < first);
        let chosen =
            (slots.len().saturating_sub(SLOTS_TRIED)..slots.len()).find(is_free).unwrap_or(slots.len());
        if chosen == slots.len() {
            slots.push(Default::default());
        }
        let ((slot, lives), size) = (&mut slots[chosen], schedule.buffers[buffer.0].size_bytes());
        lives.insert(first, last);
        slot.buffers.push(buffer);
        if !slot.sizes_bytes.contains(&size) {
            slot.sizes_bytes.push(size);
        }
    }
    slots.into_iter().map(|(slot, _)| slot).collect()
}

fn residents(schedule: &Schedule, lives: &[Option<(usize, usize)>]) -> Vec<Residents> {
    let mut devices = vec![Residents::default(); schedule.targets.len()];
    // For each device and step of `prepare`, the change in the bytes that are held.
    let mut changes = vec![vec![0i128; schedule.prepare.len() + 1]; devices.len()];
    for ((buffer, life), prepared) in
        schedule.buffers.iter().zip(lives).zip(schedule.lives(&schedule.prepare))
    {
        let (residents, changes) = (&mut devices[buffer.device.0], &mut changes[buffer.device.0]);
        let bytes = padded_bytes(buffer.size_bytes().as_const().unwrap_or(i64::MAX));
        match buffer.role {
            Role::State(_) => residents.state_bytes.push(buffer.size_bytes()),
            Role::Output(_) => residents.outputs_bytes.push(buffer.size_bytes()),
            Role::Weight(_) | Role::Prepared if life.is_some() => {
                residents.weights_bytes = residents.weights_bytes.saturating_add(bytes);
            }
            _ => {}
        }
        if let Some((first, last)) = prepared.filter(|_| !matches!(buffer.role, Role::Weight(_))) {
            changes[first] += i128::from(bytes);
            changes[last + 1] -= if life.is_some() { 0 } else { i128::from(bytes) };
        }
    }
    for (residents, changes) in devices.iter_mut().zip(changes) {
        let (_, peak) =
            changes.iter().fold((0, 0), |(held, peak), change| (held + change, peak.max(held + change)));
        residents.preparation_bytes = u64::try_from(peak).unwrap_or(u64::MAX);
    }
    devices
}

#[cfg(test)]
mod tests {
    use tensmith_ir::{Builder, DType, Numerics, Symbol, dims};

    use super::*;
    use crate::lower::{Fusion, LowerOptions, lower};

    /// Forty matmuls in a row on `[n, 64]`, the first of which is read again at the end.
    fn chain() -> (Schedule, MemoryPlan) {
        let g = Builder::new();
        let w = g.input("w", DType::F32, [64, 64]);
        let first = g.input("x", DType::F32, dims!["n", 64]).matmul(w);
        g.output("y", (1..40).fold(first, |x, _| x.matmul(w)) + first);
        let graph = g.finish().unwrap();
        let options = LowerOptions {
            numerics: Numerics::Exact,
            fusion: Fusion::Off,
            ..LowerOptions::new(vec![tensmith_codegen::backends::cpu()])
        };
        let schedule = lower(&graph, &vec![DeviceId::HOST; graph.len()], &options).unwrap();
        let plan = plan_memory(&schedule, &graph.typical_sizes(&[]));
        (schedule, plan)
    }

    #[test]
    fn a_chain_takes_three_buffers_at_any_size() {
        let (schedule, plan) = chain();
        plan.verify(&schedule).unwrap();
        for rows in [0, 1, 1000, 1 << 40] {
            let mut sizes = Bindings::new();
            sizes.bind(Symbol::new("n"), rows).unwrap();
            let host = plan.footprint(&sizes).unwrap()[0];
            assert_eq!([host.workspace, host.outputs], [3 * 256 * rows as u64, 256 * rows as u64]);
        }
    }

    #[test]
    fn the_verifier_names_what_is_wrong_with_a_plan() {
        type Damage = fn(&mut Vec<Slot>);
        let cases: [(&str, Damage); 4] = [
            ("share bytes while both are live", |slots| {
                let moved = slots[0].buffers.pop();
                slots[1].buffers.extend(moved);
            }),
            ("has no slot", |slots| drop(slots.pop())),
            ("may be too small", |slots| slots[0].sizes_bytes = vec![256.into()]),
            ("in two slots", |slots| slots.push(slots[0].clone())),
        ];
        for (expected, damage) in cases {
            let (schedule, mut plan) = chain();
            damage(&mut plan.arenas[0].slots);
            let error = plan.verify(&schedule).unwrap_err();
            assert!(error.contains(expected), "{error}");
        }
    }
}
