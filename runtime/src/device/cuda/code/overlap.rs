//! Finds the launches that need not wait for those before them, because they share no memory that either writes.
//!
//! Invariant: when a function is started, every launch that may still be running is in [`Running`].

use tensmith_schedule::{BufferId, Schedule, Step};

use crate::device::{DeviceSlice, Frame};

/// More launches side by side than this would gain little, and each is compared with all of them.
const MOST_LAUNCHES: usize = 8;

/// The buffers of one step.
#[derive(Default)]
pub(super) struct Accesses {
    reads: Vec<BufferId>,
    writes: Vec<BufferId>,
}

/// The steps of the launches that may be running. None are listed where that is not known.
#[derive(Default)]
pub(super) struct Running<'a>(Vec<&'a Accesses>);

impl Accesses {
    pub fn of(schedule: &Schedule, step: &Step) -> Accesses {
        Accesses { reads: schedule.reads(step), writes: schedule.writes(step) }
    }

    fn overwrites(&self, other: &Accesses, buffers: &[DeviceSlice]) -> bool {
        let overlap = |a: DeviceSlice, b: DeviceSlice| {
            a.address < b.address + b.bytes && b.address < a.address + a.bytes
        };
        let is_touched = |written: &BufferId| {
            other
                .reads
                .iter()
                .chain(&other.writes)
                .any(|touched| overlap(buffers[written.0], buffers[touched.0]))
        };
        self.writes.iter().any(is_touched)
    }
}

impl<'a> Running<'a> {
    /// Notes a launch of `step`, and says whether it can run beside the others. That is only tried if it `may`.
    pub fn admit(&mut self, step: &'a Accesses, may: bool, frame: Frame<'_>) -> bool {
        let is_apart = |other: &&Accesses| {
            !step.overwrites(other, frame.buffers) && !other.overwrites(step, frame.buffers)
        };
        let runs_beside = may && (1..MOST_LAUNCHES).contains(&self.0.len()) && self.0.iter().all(is_apart);
        if !runs_beside {
            self.0.clear();
        }
        self.0.push(step);
        runs_beside
    }

    /// Notes a launch that may let the next start before it has itself waited.
    pub fn lose_track(&mut self) {
        self.0.clear();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_launch_waits_unless_it_is_apart_from_all_that_run() {
        // The last buffer reuses bytes of the first.
        let buffers = [0, 100, 200, 300, 400, 50]
            .map(|address| DeviceSlice { address, bytes: 50 + 50 * u64::from(address != 50) });
        let frame = Frame { buffers: &buffers, sizes: &[] };
        let step = |read: usize, write: usize| Accesses {
            reads: vec![BufferId(read)],
            writes: vec![BufferId(write)],
        };
        let series = [
            (step(0, 1), false),
            (step(0, 2), true),
            (step(0, 3), true),
            // It reads what the first writes.
            (step(1, 4), false),
            (step(0, 2), true),
            (step(3, 5), false),
            (step(3, 5), false),
        ];
        let mut running = Running::default();
        for (position, (step, expected)) in series.iter().enumerate() {
            assert_eq!(running.admit(step, true, frame), *expected, "step {position}");
        }
        running.lose_track();
        assert!(!running.admit(&series[3].0, true, frame));
    }
}
