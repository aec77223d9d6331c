//! Inserts the copies that let each step find its buffers on its own device.
//!
//! A buffer gets a replica on each device that uses it. Invariant: a step sees only replicas that
//! hold the buffer's latest contents, and outputs and state are up to date at home when a run ends.
//! Constants are copied once, in `prepare`.

use tensmith_ir::Origins;
use tensmith_schedule::{Action, Buffer, BufferId, DeviceId, Role, Schedule, Step};

/// Makes every step of `schedule`, and of those nested in it, name only buffers of its own device.
pub fn insert_transfers(schedule: &mut Schedule) {
    let copies = |(position, buffer): (usize, &Buffer)| {
        let is_filled = matches!(buffer.role, Role::Input(_) | Role::State(_) | Role::Weight(_));
        Copies {
            all: vec![BufferId(position)],
            current: Vec::from_iter(is_filled.then_some(BufferId(position))),
        }
    };
    let copies = schedule.buffers.iter().enumerate().map(copies).collect();
    let (prepare, steps) = (std::mem::take(&mut schedule.prepare), std::mem::take(&mut schedule.steps));
    let mut router = Router { schedule, copies, uploads: Vec::new() };
    for step in prepare {
        let step = router.route(step);
        router.schedule.prepare.push(step);
    }
    for step in steps {
        let step = router.route(step);
        router.schedule.steps.push(step);
    }
    for position in 0..router.copies.len() {
        let Buffer { device, ref role, .. } = router.schedule.buffers[position];
        if matches!(role, Role::Output(_) | Role::State(_)) {
            router.fetch(BufferId(position), device, &Origins::default());
        }
    }
    router.schedule.steps.splice(..0, router.uploads);
}

/// The replicas of one of the original buffers.
struct Copies {
    all: Vec<BufferId>,
    /// Those that hold the latest contents; none before the first write.
    current: Vec<BufferId>,
}

struct Router<'a> {
    schedule: &'a mut Schedule,
    copies: Vec<Copies>,
    /// Copies of inputs. They go first, so that a device's launches form one unbroken series.
    uploads: Vec<Step>,
}

impl Router<'_> {
    fn route(&mut self, mut step: Step) -> Step {
        match &mut step.action {
            Action::If(call) => [&mut call.then, &mut call.otherwise].into_iter().for_each(insert_transfers),
            Action::Loop(call) => insert_transfers(&mut call.body),
            _ => {}
        }
        let is_copy = matches!(step.action, Action::Copy { .. });
        if !step.action.is_computation() && !is_copy {
            step.device = DeviceId::HOST;
        }
        let (written, mut overwritten) = (self.schedule.writes(&step), Vec::new());
        for buffer in step.action.buffers_mut() {
            let original = *buffer;
            let device = if is_copy { self.schedule.buffers[original.0].device } else { step.device };
            // A write may be partial, so it too needs what was there before.
            *buffer = self.fetch(original, device, &step.origins);
            if written.contains(&original) {
                overwritten.push((original, *buffer));
            }
        }
        for (original, replica) in overwritten {
            self.copies[original.0].current = vec![replica];
        }
        step
    }

    /// The replica of `original` on `device`, brought up to date.
    fn fetch(&mut self, original: BufferId, device: DeviceId, origins: &Origins) -> BufferId {
        let (buffers, copies) = (&mut self.schedule.buffers, &mut self.copies[original.0]);
        let home = buffers[original.0].clone();
        let is_constant = matches!(home.role, Role::Weight(_) | Role::Prepared);
        let to =
            copies.all.iter().copied().find(|replica| buffers[replica.0].device == device).unwrap_or_else(
                || {
                    buffers.push(Buffer {
                        device,
                        role: if is_constant { Role::Prepared } else { Role::Workspace },
                        ..home
                    });
                    copies.all.push(BufferId(buffers.len() - 1));
                    BufferId(buffers.len() - 1)
                },
            );
        if let Some(&from) = copies.current.first().filter(|_| !copies.current.contains(&to)) {
            copies.current.push(to);
            let device = if device == DeviceId::HOST { buffers[from.0].device } else { device };
            let step =
                Step { action: Action::Copy { from, to }, device, origins: origins.clone(), ops: Vec::new() };
            match home.role {
                _ if is_constant => self.schedule.prepare.push(step),
                Role::Input(_) => self.uploads.push(step),
                _ => self.schedule.steps.push(step),
            }
        }
        to
    }
}
