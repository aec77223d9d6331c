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

    fn writes_in(&self, buffer: BufferId, buffers: &[DeviceSlice]) -> bool {
        let overlap = |a: DeviceSlice, b: DeviceSlice| {
            a.address < b.address + b.bytes && b.address < a.address + a.bytes
        };
        self.writes.iter().any(|written| overlap(buffers[written.0], buffers[buffer.0]))
    }

    fn overwrites(&self, other: &Accesses, buffers: &[DeviceSlice]) -> bool {
        other.reads.iter().chain(&other.writes).any(|&touched| self.writes_in(touched, buffers))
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

    /// Whether it is known that none of them writes in `buffer`.
    pub fn leave_alone(&self, buffer: BufferId, frame: Frame<'_>) -> bool {
        !self.0.is_empty() && !self.0.iter().any(|step| step.writes_in(buffer, frame.buffers))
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
        let left_alone = [0, 3, 5].map(|buffer| running.leave_alone(BufferId(buffer), frame));
        assert_eq!(left_alone, [false, true, false]);
        running.lose_track();
        assert!(!running.leave_alone(BufferId(3), frame));
        assert!(!running.admit(&series[3].0, true, frame));
    }
}
