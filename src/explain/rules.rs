//! The report's account of the rules.
//!
//! Invariant: a line that stands for several places says only what holds at all of them, or says which it
//! speaks of. The user's rules and those that were kept always get their lines; of the library's others, a few do.

use std::cmp::Reverse;
use std::fmt::{self, Write};
use std::mem::discriminant;

use tensmith_ir::Arrange;
use tensmith_passes::rewrite::{Application, NearMiss, Outcome, Refused};

use super::text::{at_most, places, section, times};
use super::{Explanation, grouped};

/// The most lines that each section gives to built-in rules that changed nothing.
const BUILT_IN_SHOWN: usize = 5;

/// Applications of one rule that ended alike.
pub(super) struct Firings<'a>(Vec<&'a Application>);

impl Firings<'_> {
    pub(super) fn first(&self) -> &Application {
        self.0[0]
    }

    pub(super) fn count(&self) -> usize {
        self.0.len()
    }

    /// What became of them all.
    pub(super) fn outcome(&self) -> String {
        let margins = self.0.iter().filter_map(|fired| match fired.outcome {
            Outcome::Costlier { by_picoseconds } => Some(by_picoseconds),
            _ => None,
        });
        let (Some(least), Some(most)) = (margins.clone().min(), margins.max()) else {
            return self.first().outcome.to_string();
        };
        let [low, high] =
            [least, most].map(|by_picoseconds| Outcome::Costlier { by_picoseconds }.to_string());
        if low == high {
            return low;
        }
        let microseconds = |picoseconds: u64| picoseconds as f64 / 1e6;
        format!(
            "not kept: the other form was cheaper by {:.3} to {:.3} µs",
            microseconds(least),
            microseconds(most)
        )
    }
}

impl Explanation {
    /// Those that were kept come first, and last those that were never in question.
    pub(super) fn firings(&self) -> Vec<Firings<'_>> {
        let groups = grouped(&self.plan.trace.applications, |fired| {
            let is_tie = fired.outcome == Outcome::Costlier { by_picoseconds: 0 };
            (&*fired.rule, discriminant(&fired.outcome), is_tie)
        });
        let mut firings: Vec<Firings<'_>> = groups.into_values().map(Firings).collect();
        firings.arrange_by_key(|same| match same.first().outcome {
            Outcome::Kept => 0,
            Outcome::Superseded => 2,
            Outcome::Stranded => 3,
            _ => 1,
        });
        firings
    }

    pub(super) fn write_rules(&self, f: &mut dyn Write) -> fmt::Result {
        section(f, "Rules that fired", self.lines_of_firings())?;
        section(f, "Rules that were refused", self.lines_of_refusals())?;
        section(f, "Where the closest match of other rules broke off", self.lines_of_misses())
    }

    fn is_own(&self, rule: &str) -> bool {
        self.plan.own_rules.iter().any(|own| **own == *rule)
    }

    fn lines_of_firings(&self) -> impl Iterator<Item = String> {
        let is_shown =
            |same: &Firings<'_>| same.first().outcome == Outcome::Kept || self.is_own(&same.first().rule);
        let (shown, others): (Vec<_>, Vec<_>) = self.firings().into_iter().partition(is_shown);
        let describe = |same: Firings<'_>| {
            let nodes = places(same.0.iter().map(|fired| fired.nodes.first()));
            format!("{}{}: {}, at {nodes}", same.first().rule, times(same.count()), same.outcome())
        };
        let others = at_most(BUILT_IN_SHOWN, others.into_iter().map(describe).collect());
        shown.into_iter().map(describe).chain(others)
    }

    fn lines_of_refusals(&self) -> impl Iterator<Item = String> {
        let groups = grouped(&self.plan.trace.refusals, |refused| (&*refused.rule, &*refused.guard));
        let (own, mut others): (Vec<_>, Vec<_>) =
            groups.into_values().partition(|same| self.is_own(&same[0].rule));
        // An option lifts a refusal for the class. A guard that refuses all over the model is only sorting matches.
        others.arrange_by_key(|same| (&*same[0].guard != "numerics", same.len()));
        let describe = |same: Vec<&Refused>| {
            let Refused { rule, node, guard, reason, .. } = same[0];
            let nodes = places(same.iter().map(|refused| &*refused.node));
            let is_shared = same.iter().all(|refused| refused.reason == *reason);
            let place = if is_shared { String::new() } else { format!("at `{node}`, ") };
            format!("{rule}{}: at {nodes}\n      {guard}: {place}{reason}", times(same.len()))
        };
        let others = at_most(BUILT_IN_SHOWN, others.into_iter().map(describe).collect());
        own.into_iter().map(describe).chain(others)
    }

    fn lines_of_misses(&self) -> impl Iterator<Item = String> {
        let (own, mut others): (Vec<_>, Vec<_>) =
            self.plan.trace.near_misses.iter().partition(|miss| self.is_own(&miss.rule));
        others.arrange_by_key(|miss| Reverse(miss.matched));
        let describe = |miss: &NearMiss| format!("{}: at `{}`, {}", miss.rule, miss.node, miss.reason);
        let unmatched =
            self.unmatched_rules().map(|rule| format!("{rule}: nothing matches the root of its pattern"));
        let others = at_most(BUILT_IN_SHOWN, others.into_iter().map(describe).collect());
        own.into_iter().map(describe).chain(unmatched).chain(others)
    }
}
