//! The record of what the rules did and did not do, in the names of the user's model.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use tensmith_ir::Origins;
use tensmith_patterns::check::Sites;

/// What happened while one graph, with its regions, was rewritten.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Trace {
    /// Every time that a rule added a form, in order.
    pub applications: Vec<Application>,
    /// The places where a pattern matched and the rule still did not fire: one for each rule and node.
    pub refusals: Vec<Refused>,
    /// For each rule whose pattern matched nowhere but began to, the attempt that got furthest.
    pub near_misses: Vec<NearMiss>,
    /// Limits that were hit and replacements that were ill-typed, each naming its rule.
    pub warnings: Vec<String>,
    /// The firings of the rules that were [watched](super::RewriteOptions::watched).
    pub sites: Sites,
    /// The sizes that guards took to be at least 1.
    pub assumed_nonempty: Vec<tensmith_ir::Symbol>,
}

/// One firing of a rule.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Application {
    /// The rule's name.
    pub rule: Arc<str>,
    /// The user's nodes that the pattern covered, its root first.
    pub nodes: Origins,
    /// What became of the replacement.
    pub outcome: Outcome,
}

/// What the extractor made of a replacement.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Outcome {
    /// It is in the program, or later rules turned it into something that is.
    Kept,
    /// The program computes the value in a form that is cheaper, or as cheap.
    Costlier {
        /// What it would add to the estimated cost of a run, with the charges for weights.
        by_picoseconds: u64,
    },
    /// The program no longer computes the value that it would have replaced.
    Superseded,
    /// The model did not have the value, and only forms that were not chosen need it.
    Stranded,
    /// No way was found to compute it without the value that it replaces.
    Circular,
    /// It would displace the result of a forced rule.
    Overruled,
    /// It is cheaper among its neighbours, but the search ended without it: moves undid each other, or
    /// together made the whole graph costlier.
    Abandoned,
}

/// A match that was turned down.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Refused {
    /// The rule's name.
    pub rule: Arc<str>,
    /// The user's node at the root of the match.
    pub node: Arc<str>,
    /// The guard as the rule spells it; `numerics` for the rule's class; `rewrite` for the replacement.
    pub guard: Arc<str>,
    /// Why, with the values that were seen.
    pub reason: String,
}

/// Where a pattern broke off.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct NearMiss {
    /// The rule's name.
    pub rule: Arc<str>,
    /// The user's node at the root of the attempt.
    pub node: Arc<str>,
    /// How many parts of the pattern had matched.
    pub matched: usize,
    /// What the pattern wanted next, and what was there.
    pub reason: String,
}

impl Trace {
    /// How often each rule fired, whether or not its result was kept.
    pub fn fired(&self) -> BTreeMap<&str, usize> {
        count(self.applications.iter())
    }

    /// How often each rule's result was kept.
    pub fn kept(&self) -> BTreeMap<&str, usize> {
        count(self.applications.iter().filter(|application| application.outcome == Outcome::Kept))
    }
}

fn count<'a>(applications: impl Iterator<Item = &'a Application>) -> BTreeMap<&'a str, usize> {
    let mut counts = BTreeMap::new();
    applications.for_each(|application| *counts.entry(&*application.rule).or_default() += 1);
    counts
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Outcome::Kept => f.write_str("kept"),
            Outcome::Costlier { by_picoseconds: 0 } => f.write_str("not kept: the other form was as cheap"),
            Outcome::Costlier { by_picoseconds: ..1000 } => {
                f.write_str("not kept: the other form was cheaper by less than 1 ns")
            }
            Outcome::Costlier { by_picoseconds } => {
                write!(f, "not kept: the other form was cheaper by {:.3} µs", by_picoseconds as f64 / 1e6)
            }
            Outcome::Superseded => f.write_str("not kept: another rewrite removed the value"),
            Outcome::Stranded => f.write_str("not kept: only forms that were not chosen need the value"),
            Outcome::Circular => {
                f.write_str("not kept: no way was found to compute it without the value that it replaces")
            }
            Outcome::Overruled => f.write_str("not kept: it would displace a forced rule"),
            Outcome::Abandoned => f.write_str("not kept: it looks cheaper, but the search ended without it"),
        }
    }
}
