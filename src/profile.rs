//! Where the time of a run goes, beside what the machine could do at best.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use serde_json::{Value, json};
use tensmith_ir::Arrange;
use tensmith_runtime::library::{Ceilings, Library, host_isa};
use tensmith_schedule::{Action, DeviceId, Step};

use crate::explain::{grouped, label, origins};
use crate::plan::Compilation;
use crate::{Elapsed, Error, ErrorKind, Inputs, Program, Result};

/// The time of each step of a program. It prints as a table, slowest first, with equal steps on one line.
pub struct Profile {
    plan: Arc<Compilation>,
    steps: Vec<Work>,
    ceilings: Ceilings,
}

#[derive(Clone, Copy, Default)]
struct Work {
    time: Duration,
    flops: u64,
    bytes: u64,
}

impl Program {
    /// Times each step as the median of `runs` runs after one to warm up. It then measures the peak
    /// arithmetic and memory speed of the host, which takes about 0.5 s and 256 MiB.
    pub fn profile(&self, inputs: Inputs<'_>, runs: usize) -> Result<Profile> {
        let keys = self.0.keys.for_run();
        let (version, _) = self.run_version(inputs, &keys, |version, inputs| {
            version.instance()?.run(inputs, &mut [], &Default::default())
        })?;
        let mut instance = version.instance()?;
        let mut run = || {
            version
                .with_inputs(inputs, &keys, |inputs| instance.profile(inputs, &mut [], &Default::default()))
                .map_err(Error::from)
        };
        let warm_up = run()?;
        let runs = (0..runs.max(1)).map(|_| run()).collect::<Result<Vec<_>>>()?;
        let steps = warm_up.iter().enumerate().map(|(position, step)| {
            let mut times: Vec<Duration> = runs.iter().map(|run| run[position].time).collect();
            times.arrange();
            Work { time: times[times.len() / 2], flops: step.flops, bytes: step.bytes }
        });
        let ceilings = host_isa().and_then(|isa| Library::new(isa, self.0.pool.clone())?.ceilings());
        let ceilings = ceilings.map_err(|cause| Error::new(ErrorKind::Device, cause))?;
        Ok(Profile { plan: version.plan.clone(), steps: steps.collect(), ceilings })
    }
}

impl Profile {
    /// The time of each of [`Explanation::launches`](crate::Explanation::launches).
    pub fn times(&self) -> Vec<Duration> {
        self.steps.iter().map(|work| work.time).collect()
    }

    pub(crate) fn is_of(&self, plan: &Arc<Compilation>) -> bool {
        Arc::ptr_eq(&self.plan, plan)
    }

    /// One line of JSON, with the ceilings and an entry for each step.
    pub fn to_json(&self) -> String {
        let steps = self.plan.schedule.steps.iter().zip(&self.steps).map(|(step, work)| {
            json!({
                "step": label(&self.plan.schedule, step),
                "nodes": step.origins.names().iter().map(|name| &**name).collect::<Vec<_>>(),
                "median_ms": work.time.as_secs_f64() * 1e3,
                "flops": work.flops,
                "bytes": work.bytes,
                "share_of_ceiling": self.share(step, *work),
            })
        });
        let Ceilings { flops_per_second, byte_operations_per_second, bytes_per_second } = self.ceilings;
        let ceilings = json!({
            "flops_per_second": flops_per_second,
            "int8_operations_per_second": byte_operations_per_second,
            "bytes_per_second": bytes_per_second,
        });
        json!({ "ceilings": ceilings, "steps": Value::from_iter(steps) }).to_string()
    }

    /// The time that the tighter ceiling allows, over the time taken. Only the host's are measured.
    fn share(&self, step: &Step, work: Work) -> Option<f64> {
        let peak = match &step.action {
            Action::Contraction(contraction) if !contraction.product.accumulator.is_float() => {
                self.ceilings.byte_operations_per_second
            }
            _ => self.ceilings.flops_per_second,
        };
        let arithmetic = work.flops as f64 / peak;
        let traffic = work.bytes as f64 / self.ceilings.bytes_per_second;
        (step.device == DeviceId::HOST).then(|| arithmetic.max(traffic) / work.seconds())
    }
}

impl Work {
    fn seconds(self) -> f64 {
        self.time.as_secs_f64().max(1e-9)
    }

    fn sum(all: impl Iterator<Item = Work>) -> Work {
        all.fold(Work::default(), |sum, work| Work {
            time: sum.time + work.time,
            flops: sum.flops.saturating_add(work.flops),
            bytes: sum.bytes.saturating_add(work.bytes),
        })
    }
}

impl fmt::Display for Profile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (schedule, total) = (&self.plan.schedule, Work::sum(self.steps.iter().copied()));
        let groups = grouped(schedule.steps.iter().zip(&self.steps), |(step, _)| label(schedule, step));
        let mut lines: Vec<_> =
            groups.iter().map(|group| (Work::sum(group.1.iter().map(|(_, work)| **work)), group)).collect();
        lines.arrange_by_key(|(work, _)| std::cmp::Reverse(work.time));

        let row = |work: Work, count: usize, share: Option<f64>, what: &str| {
            let (percent, rate) = (100.0 * work.seconds() / total.seconds(), |amount: u64| {
                amount as f64 / work.seconds() / 1e9
            });
            let share = share.map_or(String::new(), |share| format!("{:.0}%", 100.0 * share));
            let (time, flops, bytes) = (Elapsed(work.time), rate(work.flops), rate(work.bytes));
            format!("{time:>9} {percent:5.1}% {count:5} {flops:8.1} {bytes:7.1} {share:>7}  {what}")
        };
        writeln!(f, "     time  share count  GFLOP/s    GB/s ceiling  step")?;
        for (work, (label, same)) in lines {
            writeln!(f, "{}", row(work, same.len(), self.share(same[0].0, work), label))?;
            writeln!(f, "{:50}from {}", "", origins(&same[0].0.origins))?;
        }
        writeln!(f, "{}", row(total, self.steps.len(), None, "in all"))?;
        let (flops, bytes) = (self.ceilings.flops_per_second / 1e9, self.ceilings.bytes_per_second / 1e9);
        let integer = self.ceilings.byte_operations_per_second / 1e9;
        writeln!(
            f,
            "The host's ceilings are {flops:.0} GFLOP/s ({integer:.0} in int8) and {bytes:.1} GB/s; data in cache can exceed the latter."
        )
    }
}
