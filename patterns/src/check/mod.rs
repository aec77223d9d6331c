//! Tests rules with no test written: makes programs that match, and runs both sides in the interpreter.
//!
//! `instance` builds a program from a pattern and a set of `choices`, and `solve` searches for choices that meet one of
//! the `goals` in a rule's guards. A `campaign` varies what was found, and `stretch` takes it to extremes. Each `trial`
//! is held to the rule's class by `judge`, and to exact arithmetic by `field`. `site` does the same in a real model.
//!
//! Invariant: the search is seeded, and counts attempts and work and not time, so a rule's report never changes.

mod attempt;
mod calls;
mod campaign;
mod choices;
mod coverage;
mod field;
mod goals;
mod inputs;
mod instance;
mod judge;
mod leaves;
mod leeway;
mod palette;
mod random;
mod range;
mod rebuild;
mod report;
mod residue;
mod rounding;
mod samples;
mod site;
mod solve;
mod stretch;
mod structure;
mod trial;
mod views;
mod windows;

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};

use attempt::{Maker, SMALL_WORK};
use choices::Choices;
pub(crate) use goals::Testimony;
pub use judge::difference;
pub use leeway::Leeway;
pub use report::{GuardRole, RuleCheck};
pub use site::Sites;
use tensmith_ir::{Bindings, Graph};

use crate::Rule;

/// How much is done for each rule.
#[derive(Clone, Copy)]
struct Effort {
    /// The programs to draw. About as many again are stretched.
    programs: usize,
    /// The work, in elements, of the programs that are not small: of those drawn, and of each kind of stretched ones.
    work: u64,
    /// Attempts to make one program in which a rule fires, or does by one arm, before it is taken never to.
    patience: usize,
    /// Whether to ask what each guard is there for.
    inquires: bool,
}

impl Effort {
    const WORK_PER_PROGRAM: u64 = 8192;
    const PATIENCE: usize = 20_000;

    /// Attempts at what may well not exist: an arm that holds alone, or a guard that refuses alone.
    fn brief_patience(self) -> usize {
        self.programs.saturating_mul(4).min(self.patience)
    }

    fn new(programs: usize) -> Effort {
        let work = Effort::WORK_PER_PROGRAM.saturating_mul(programs as u64);
        Effort { programs, work, patience: Effort::PATIENCE, inquires: true }
    }
}

/// Checks each rule on up to `programs` programs in which it fires, and on extremes of those, using every core.
pub fn check(rules: &[Arc<Rule>], programs: usize) -> Vec<RuleCheck> {
    check_with(rules, Effort::new(programs))
}

fn check_with(rules: &[Arc<Rule>], effort: Effort) -> Vec<RuleCheck> {
    on_every_core(rules, |rule| campaign::check(rule, effort))
}

/// The result of `job` for each item, in order.
fn on_every_core<T: Sync, R: Send + Sync>(items: &[T], job: impl Fn(&T) -> R + Sync) -> Vec<R> {
    let next = AtomicUsize::new(0);
    let results: Vec<OnceLock<R>> = items.iter().map(|_| OnceLock::new()).collect();
    let work = || {
        while let Some((item, slot)) = items.iter().zip(&results).nth(next.fetch_add(1, Ordering::Relaxed)) {
            slot.get_or_init(|| job(item));
        }
    };
    std::thread::scope(|scope| {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        (0..cores.min(items.len())).for_each(|_| drop(scope.spawn(work)));
    });
    results.into_iter().filter_map(OnceLock::into_inner).collect()
}

/// A small seeded program in the shape of the rule's pattern, if this seed gives one. The guards may refuse it.
pub fn program_like(rule: &Rule, seed: u64) -> Option<(Graph, Bindings)> {
    let program = Maker::new(rule).attempt(&Choices::default(), Some(seed)).program.ok()?;
    (program.work <= SMALL_WORK).then_some((program.graph, program.sizes))
}

#[cfg(test)]
mod tests;
