//! Rewrites a graph: rules add equal forms to an e-graph, and the extractor picks the cheapest.
//!
//! Invariant: the result has the signature and the outputs of the input, and unless a rule is forced
//! its estimated cost is no higher, but for the few copies that dropping padding adds to a batch that has none.
//! In a large graph whose moves are all plain gains, only their surroundings are estimated.

mod extract;
mod fold;
mod narrow;
mod normal;
mod options;
mod outcomes;
mod rebuild;
mod saturate;
mod stages;
mod tables;
mod trace;

use extract::selection::{Pick, Selection};
use extract::{Extractor, Requests};
pub use options::RewriteOptions;
use saturate::Logged;
pub use stages::NO_EMPTY_INPUT;
use tensmith_ir::{Arrange, Bindings, Graph, Node, Op, Region};
use tensmith_patterns::{FUSE_ATTENTION, Forms, RuleSet};
use tensmith_schedule::DeviceId;
pub use trace::{Application, NearMiss, Outcome, Refused, Trace};

use crate::decompose::decompose;
use crate::padding;

/// The cheapest form of a verified graph that `rules` lead to, and the record of how it was found.
pub fn optimize(graph: &Graph, rules: &RuleSet, options: &RewriteOptions) -> (Graph, Trace) {
    let mut trace = Trace::default();
    let sizes = graph.typical_sizes(&options.typical_sizes);
    let rewriter = Rewriter { rules, options, sizes: &sizes };
    let mut optimized = rewriter.nested(graph, &mut trace);
    stages::check_assumptions(&mut optimized, &trace);
    let optimized = padding::drop_padding(&optimized, options, &mut trace).unwrap_or(optimized);
    let sizes = padding::typical_sizes(&optimized, &options.typical_sizes);
    Rewriter { rules, options, sizes: &sizes }.trace_attention(&optimized, &mut trace);
    // A rule that fired in one region has no near miss in another, and only the closest is told.
    let Trace { applications, refusals, near_misses, .. } = &mut trace;
    near_misses.arrange_by(|a, b| (&a.rule, b.matched).cmp(&(&b.rule, a.matched)));
    near_misses.dedup_by(|a, b| a.rule == b.rule);
    if graph.nodes().any(|(_, node)| !node.op.regions().is_empty()) {
        near_misses.retain(|miss| {
            !applications
                .iter()
                .map(|x| &x.rule)
                .chain(refusals.iter().map(|x| &x.rule))
                .any(|x| *x == miss.rule)
        });
    }
    (optimized, trace)
}

struct Rewriter<'a> {
    rules: &'a RuleSet,
    options: &'a RewriteOptions,
    sizes: &'a Bindings,
}

impl Rewriter<'_> {
    /// Rewrites the regions of `graph`, and then `graph`. The verifier bounds the recursion.
    fn nested(&self, graph: &Graph, trace: &mut Trace) -> Graph {
        if graph.nodes().all(|(_, node)| node.op.regions().is_empty()) {
            return self.staged(graph, trace);
        }
        let mut outer = Graph::default();
        for (_, node) in graph.nodes() {
            let mut op = node.op.clone();
            for region in op.regions_mut() {
                *region = Region::new(region.name(), self.nested(region, trace));
            }
            outer.push_typed(Node { op, ..node.clone() });
        }
        (outer.inputs, outer.outputs) = (graph.inputs.clone(), graph.outputs.clone());
        (outer.updates, outer.checks) = (graph.updates.clone(), graph.checks.clone());
        self.staged(&outer, trace)
    }

    fn flat(&self, graph: &Graph, trace: &mut Trace) -> Graph {
        let mut forms = Forms::new(graph);
        let log = saturate::saturate(&mut forms, self.rules, self.options, trace);
        let selection = Selection::new(&forms);
        let results: Vec<Vec<Pick>> = log.iter().map(|logged| picks(&selection, logged)).collect();
        let requests = requests(&selection, &log, &results);
        let was_live: Vec<bool> =
            (0..selection.classes.len()).map(|class| selection.is_live(class)).collect();
        let mut extractor = Extractor::new(selection, &requests, self.options, self.sizes);
        extractor.improve();

        let emit = |selection: &Selection<'_>| {
            selection.graph(&|form| saturate::origins(&forms, &log, form).clone()).compacted()
        };
        let mut best = emit(&extractor.selection);
        // Each move helped in its window. Only the whole can show that they help together.
        let is_checked = extractor.moves > 0 && extractor.is_in_doubt && requests.forced.is_empty();
        if is_checked && extractor.is_costlier(&best, graph) {
            extractor.start_over(Selection::new(&forms));
            best = emit(&extractor.selection);
        }
        let outcomes = outcomes::outcomes(&mut extractor, &log, &results, &was_live);
        let applications = log.into_iter().zip(outcomes);
        trace.applications.extend(applications.map(|(x, outcome)| Application {
            rule: x.rule,
            nodes: x.nodes,
            outcome,
        }));
        best
    }

    /// Lowering finds attention by its structure. This tells of that as of a rule that fired last.
    fn trace_attention(&self, graph: &Graph, trace: &mut Trace) {
        for region in graph.nodes().flat_map(|(_, node)| node.op.regions()) {
            self.trace_attention(region, trace);
        }
        let has_softmax = graph.nodes().any(|(_, node)| matches!(node.op, Op::Softmax { .. }));
        if !has_softmax || !self.options.finds_attention() {
            return;
        }
        let targets = std::slice::from_ref(&self.options.target);
        let Ok(placed) = decompose(graph, &|_| DeviceId::HOST, targets, self.sizes, self.options.freedoms())
        else {
            return;
        };
        for (value, node) in placed.graph.nodes() {
            if let Some(attention) = placed.attention(value).filter(|attention| attention.is_found) {
                let mut nodes = node.origins.clone();
                nodes.merge(&attention.origins);
                trace.applications.push(Application {
                    rule: FUSE_ATTENTION.into(),
                    nodes,
                    outcome: Outcome::Kept,
                });
            }
        }
    }
}

/// The forms that an application added at its roots.
fn picks(selection: &Selection<'_>, logged: &Logged) -> Vec<Pick> {
    logged
        .roots
        .iter()
        .zip(&logged.results)
        .filter_map(|((root, _), form)| selection.pick(*root, form.as_ref()?))
        .collect()
}

fn requests(selection: &Selection<'_>, log: &[Logged], results: &[Vec<Pick>]) -> Requests {
    let mut requests = Requests {
        groups: results.iter().filter(|picks| picks.len() > 1).cloned().collect(),
        ..Requests::default()
    };
    for (logged, picks) in log.iter().zip(results) {
        // What a later rule makes of a forced form is as good as that form.
        let is_forced = |(root, form): &(_, _)| {
            selection.pick(*root, form).is_some_and(|pick| requests.forced.contains(&pick))
        };
        if logged.is_forced || (!requests.forced.is_empty() && logged.roots.iter().any(is_forced)) {
            requests.forced.extend(picks);
        }
    }
    requests
}

#[cfg(test)]
mod tests;
