//! The order of the work on one graph: tables of indices, narrowing, the rules on the model's own spelling, and the rules on the
//! [normal form](super::normal).

use std::sync::Arc;

use rustc_hash::FxHashSet;
use tensmith_ir::{Dim, DimCheck, Graph, Relation};
use tensmith_patterns::{NARROW_TO_DEMAND, Rule, RuleSet, SLICES_FAMILY};

use super::normal::{Normal, is_plain_addmm};
use super::{Application, Outcome, Rewriter, Trace, narrow, tables};
use crate::cost;

/// The name of the checks that test whether a size is at least 1, as guards were allowed to assume.
pub const NO_EMPTY_INPUT: &str = "no input is empty";

impl Rewriter<'_> {
    /// Rewrites a graph whose regions have been rewritten.
    pub(super) fn staged(&self, graph: &Graph, trace: &mut Trace) -> Graph {
        let solved = (!self.rules.rules().is_empty()).then(|| tables::solved(graph)).flatten();
        let graph = solved.as_ref().unwrap_or(graph);
        let narrowed = self.narrowed(graph, trace);
        let graph = narrowed.as_ref().unwrap_or(graph);
        let normal_form = |graph: &Graph| Normal::of(graph, self.options.numerics);
        let Some(normal) = normal_form(graph) else { return self.flat(graph, trace) };

        // The library is written for the normal form, but for its rules on `addmm`. A user's rule may be for either.
        let has_addmm = graph.nodes().any(|(_, node)| is_plain_addmm(node));
        let is_on_addmm = |rule: &Arc<Rule>| has_addmm && rule.is_built_in && rule.mentions("addmm");
        let early = self.rules.filtered(|rule| is_on_addmm(rule) || !rule.is_built_in);
        let late = self.rules.filtered(|rule| !is_on_addmm(rule));

        let first = (!early.rules().is_empty()).then(|| self.by(&early, graph, trace)).flatten();
        let normal = first.as_ref().map_or(Some(normal), normal_form);
        let graph = first.as_ref().unwrap_or(graph);
        let second = match &normal {
            Some(normal) => self.by(&late, &normal.graph, trace).map(|rewritten| normal.restored(rewritten)),
            None => self.by(&late, graph, trace),
        };
        tell_each_refusal_once(trace);
        second.unwrap_or_else(|| graph.clone())
    }

    /// What `rules` make of `graph`, if anything.
    fn by(&self, rules: &RuleSet, graph: &Graph, trace: &mut Trace) -> Option<Graph> {
        let earlier = trace.applications.len();
        let rewritten = Rewriter { rules, ..*self }.flat(graph, trace);
        trace.applications[earlier..].iter().any(|x| x.outcome == Outcome::Kept).then_some(rewritten)
    }

    fn narrowed(&self, graph: &Graph, trace: &mut Trace) -> Option<Graph> {
        let options = self.options;
        let is_among =
            |names: &[String]| names.iter().any(|name| [NARROW_TO_DEMAND, SLICES_FAMILY].contains(&&**name));
        let has_room = options.has_room_after(trace.applications.len());
        // A set of rules without that family asks for no slice to move.
        let is_wanted = self.rules.rules().iter().any(|rule| rule.answers_to(SLICES_FAMILY));
        if is_among(&options.disabled) || !has_room || !is_wanted {
            return None;
        }
        let (narrowed, shrunk) = narrow::narrowed(graph, self.sizes)?;
        let cost = |graph: &Graph| cost::estimate(graph, &options.target, self.sizes, options.freedoms());
        let excess = cost(&narrowed).checked_sub(cost(graph)).filter(|_| !is_among(&options.forced));
        let outcome = excess.map_or(Outcome::Kept, |by_picoseconds| Outcome::Costlier { by_picoseconds });
        let nodes = shrunk.into_iter().rev().reduce(|mut all, next| {
            all.merge(&next);
            all
        })?;
        trace.applications.push(Application { rule: NARROW_TO_DEMAND.into(), nodes, outcome });
        excess.is_none().then_some(narrowed)
    }
}

/// Has each run test what the guards assumed, before anything else, if a rewrite may rest on it.
pub(super) fn check_assumptions(graph: &mut Graph, trace: &Trace) {
    if trace.applications.iter().any(|application| application.outcome == Outcome::Kept) {
        let check =
            |&symbol| DimCheck::new(Dim::ONE, Relation::AtMost, Dim::from(symbol), NO_EMPTY_INPUT.into());
        let checks =
            trace.assumed_nonempty.iter().map(check).map(|check| DimCheck { is_guess: true, ..check });
        graph.checks.splice(0..0, checks);
    }
}

/// A rule that saw both spellings may have missed or been refused in one, and fired in the other.
fn tell_each_refusal_once(trace: &mut Trace) {
    let Trace { applications, refusals, near_misses, .. } = trace;
    let places =
        applications.iter().flat_map(|x| x.nodes.names().iter().map(|node| (x.rule.clone(), node.clone())));
    let mut told: FxHashSet<(Arc<str>, Arc<str>)> = places.collect();
    refusals.retain(|refusal| told.insert((refusal.rule.clone(), refusal.node.clone())));
    let matched: FxHashSet<&Arc<str>> = told.iter().map(|(rule, _)| rule).collect();
    near_misses.retain(|miss| !matched.contains(&miss.rule));
}
