//! Counts what ran, what was compiled and what was declined.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use tensmith::Program;

use crate::ops::Refusal;
use crate::tensor::Tensor;

/// Without its counts, it records and prints nothing.
pub struct Report(Option<Mutex<Counts>>);

#[derive(Default)]
pub struct Counts {
    /// By op and the type of its first operand.
    ran: BTreeMap<(&'static str, &'static str), u64>,
    /// ggml asks about a node several times, so these are not counted.
    declined: BTreeMap<Refusal, BTreeSet<&'static str>>,
    notes: BTreeSet<String>,
    pub runs: u64,
    pub programs: u64,
    compile_time: Duration,
}

impl Report {
    pub fn new(is_wanted: bool) -> Report {
        Report(is_wanted.then(Mutex::default))
    }

    pub fn counts(&self) -> Option<MutexGuard<'_, Counts>> {
        self.0.as_ref().map(|counts| counts.lock().unwrap_or_else(PoisonError::into_inner))
    }

    pub fn ran(&self, nodes: &[Tensor<'_>]) {
        let Some(mut counts) = self.counts() else { return };
        counts.runs += 1;
        for node in nodes {
            *counts.ran.entry((node.op(), node.source(0).map_or("", Tensor::type_name))).or_default() += 1;
        }
    }

    pub fn compiled(&self, program: &Program, time: Duration) {
        let Some(mut counts) = self.counts() else { return };
        counts.programs += 1;
        counts.compile_time += time;
        counts.notes.extend(program.notes());
    }

    pub fn declined(&self, node: Tensor<'_>, refusal: Refusal) {
        if let Some(mut counts) = self.counts() {
            counts.declined.entry(refusal).or_default().insert(node.op());
        }
    }
}

impl fmt::Display for Counts {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Counts { runs, programs, .. } = self;
        let (nodes, seconds) = (self.ran.values().sum::<u64>(), self.compile_time.as_secs_f64());
        writeln!(f, "tensmith: nodes {nodes}, runs {runs}, programs compiled {programs} in {seconds:.2} s")?;
        for ((op, format), count) in &self.ran {
            writeln!(f, "tensmith: ran {op} {format}: {count}")?;
        }
        for (refusal, ops) in &self.declined {
            writeln!(f, "tensmith: declined {}: {refusal}", Vec::from_iter(ops.iter().copied()).join(", "))?;
        }
        self.notes.iter().try_for_each(|note| writeln!(f, "tensmith: {note}"))
    }
}
