//! Finds what made an answer wrong, by bisection.
//!
//! If the rewritten graph is already wrong in the interpreter, the search is over how many rule
//! applications are allowed. Otherwise it is over how much of that graph is compiled.

use tensmith_ir::interpret::{self, Comparison, Tolerance, compare_tensors};
use tensmith_ir::{Graph, Output, Tensor, Value, distinct};
use tensmith_passes::rewrite::{Application, Outcome, RewriteOptions, Trace};
use tensmith_patterns::FUSE_ATTENTION;
use tensmith_patterns::check::Leeway;

use super::interpreter_failed;
use crate::Result;
use crate::explain::label;
use crate::plan::{Compilation, Planner};

#[derive(Clone, Debug)]
pub(super) enum Blame {
    Rule { rule: String, node: String },
    Kernel { node: String, op: &'static str, step: String, comparison: Comparison },
}

/// A run whose outputs did not match.
pub(super) struct Inquiry<'a> {
    pub(super) planner: &'a Planner,
    pub(super) plan: &'a Compilation,
    pub(super) inputs: &'a [Tensor],
    /// The interpreter's outputs for the graph as it was given.
    pub(super) expected: &'a [Tensor],
    /// What the numerics allow beyond those, where a NaN or an infinity is met.
    pub(super) leeway: Option<Leeway>,
    pub(super) tolerance: Tolerance,
}

impl Inquiry<'_> {
    /// `compile_and_run` takes a graph through every stage after rewriting, and runs it on the inputs.
    pub(super) fn blame(&self, compile_and_run: &dyn Fn(&Graph) -> Result<Vec<Tensor>>) -> Result<Blame> {
        if !self.rewrites().is_empty() && self.is_wrong(&self.plan.optimized) {
            Ok(self.blame_rule())
        } else {
            self.blame_kernel(compile_and_run)
        }
    }

    /// The applications that changed the graph. Attention is fused later, and is traced after them.
    fn rewrites(&self) -> &[Application] {
        let all = &self.plan.trace.applications;
        &all[..all.partition_point(|application| *application.rule != *FUSE_ATTENTION)]
    }

    fn is_wrong(&self, graph: &Graph) -> bool {
        let Ok(run) = interpret::run(graph, self.inputs) else { return true };
        let is_excused =
            |leeway: &Leeway| self.mismatch(&leeway.excused(&run.outputs), leeway.expected()).is_none();
        self.mismatch(&run.outputs, self.expected).is_some() && !self.leeway.as_ref().is_some_and(is_excused)
    }

    fn mismatch(&self, actual: &[Tensor], expected: &[Tensor]) -> Option<Comparison> {
        let mut comparisons = actual.iter().zip(expected).map(|(a, e)| compare_tensors(a, e, self.tolerance));
        comparisons.find(|comparison| !comparison.agrees())
    }

    fn blame_rule(&self) -> Blame {
        let applications = self.rewrites();
        let up_to = |last: usize, force: Option<&str>| {
            let mut options =
                RewriteOptions { application_limit: Some(last + 1), ..self.planner.rewrite_options() };
            options.nonempty.extend(&self.plan.trace.assumed_nonempty);
            options.forced.extend(force.map(str::to_owned));
            self.planner.rewrite(&self.plan.source, &options)
        };
        let last = first_true(applications.len(), |last| self.is_wrong(&up_to(last, None).0));

        // That application may only have made an earlier, wrong one worth keeping.
        let is_kept =
            |trace: &Trace, at: usize| trace.applications.get(at).is_some_and(|x| x.outcome == Outcome::Kept);
        let (before, after) = (up_to(last.saturating_sub(1), None).1, up_to(last, None).1);
        let mut newly_kept = (0..last).filter(|&at| is_kept(&after, at) && !is_kept(&before, at));
        let guilty = newly_kept.find(|&at| self.is_wrong(&up_to(at, Some(&applications[at].rule)).0));
        let application = &applications[guilty.unwrap_or(last)];
        Blame::Rule { rule: application.rule.to_string(), node: application.nodes.first().into() }
    }

    fn blame_kernel(&self, compile_and_run: &dyn Fn(&Graph) -> Result<Vec<Tensor>>) -> Result<Blame> {
        let graph = &self.plan.optimized;
        let mismatch_up_to = |last: usize| -> Result<Option<Comparison>> {
            let prefix = prefix(graph, Value(last));
            let expected = interpret::run(&prefix, self.inputs).map_err(interpreter_failed)?.outputs;
            Ok(self.mismatch(&compile_and_run(&prefix)?, &expected))
        };
        let first = first_true(graph.len(), |last| !matches!(mismatch_up_to(last), Ok(None)));
        let (node, schedule) = (&graph[Value(first)], &self.plan.schedule);
        let name = node.origins.first();
        let steps =
            || schedule.prepare.iter().chain(&schedule.steps).filter(|step| step.action.is_computation());
        let has_node =
            |step: &&tensmith_schedule::Step| step.origins.names().iter().any(|other| **other == *name);
        let step = steps()
            .filter(has_node)
            .find(|step| step.ops.contains(&node.op.name()))
            .or_else(|| steps().find(has_node));
        Ok(Blame::Kernel {
            node: name.into(),
            op: node.op.name(),
            step: step.map_or("the step that reads it".into(), |step| label(schedule, step)),
            comparison: mismatch_up_to(first)?.unwrap_or_default(),
        })
    }
}

/// The graph up to `last`, whose outputs are the values that the rest of it reads.
fn prefix(graph: &Graph, last: Value) -> Graph {
    let later = graph.nodes().skip(last.0 + 1).flat_map(|(_, node)| node.operands.iter().copied());
    let mut live = distinct(later.chain(graph.results()).filter(|&value| value <= last).collect());
    let constant = graph.constant_values();
    // Copies of the weights would be large, and only a region's results are tensors.
    live.retain(|&value| graph[value].op.regions().is_empty() && (!constant[value.0] || value == last));
    let mut prefix = graph.clone();
    prefix.outputs = live.into_iter().map(|value| Output { name: format!("%{}", value.0), value }).collect();
    prefix.updates.iter_mut().for_each(|(state, next)| *next = *state);
    prefix.compacted()
}

/// A position in `0..len` where `test` turns true, given that it is true at the last.
fn first_true(len: usize, test: impl Fn(usize) -> bool) -> usize {
    let (mut low, mut high) = (0, len.saturating_sub(1));
    while low < high {
        let middle = low + (high - low) / 2;
        if test(middle) { high = middle } else { low = middle + 1 }
    }
    low
}

#[cfg(test)]
mod tests {
    use tensmith_ir::{Node, Op, UnaryOp};

    use super::*;
    use crate::{Model, Options, compile};

    #[test]
    fn a_wrong_kernel_is_found() {
        let text = "fn main(x: f32[4, 8], w: f32[8, 8]) {\n a = exp(x)\n b = matmul(a, w)\n c = sin(b)\n d = matmul(c, w)\n return d + a\n}";
        let program = compile(Model::parse(text).unwrap(), &Options::new()).unwrap();
        let (inputs, version) = (program.sample_inputs(1).unwrap(), program.version(&[]).unwrap());
        let tensors: Vec<Tensor> = inputs.iter().map(|(_, tensor)| tensor.clone()).collect();
        let expected = interpret::run(&version.plan.source, &tensors).unwrap().outputs;
        let back_end_that_takes_cos_for_sin = |graph: &Graph| {
            let mut faulty = Graph::default();
            for (_, node) in graph.nodes() {
                let op = if node.op == Op::Unary(UnaryOp::Sin) {
                    Op::Unary(UnaryOp::Cos)
                } else {
                    node.op.clone()
                };
                faulty.push_typed(Node { op, ..node.clone() });
            }
            faulty.outputs = graph.outputs.clone();
            Ok(compile(faulty, &Options::new())?
                .run(&inputs.as_inputs())?
                .into_iter()
                .map(|(_, x)| x)
                .collect())
        };
        let (planner, tolerance) = (&program.0.planner, Tolerance::Relative(1e-3));
        let inquiry = Inquiry {
            planner,
            plan: &version.plan,
            inputs: &tensors,
            expected: &expected,
            leeway: None,
            tolerance,
        };
        let Blame::Kernel { node, op, step, comparison } =
            inquiry.blame(&back_end_that_takes_cos_for_sin).unwrap()
        else {
            panic!("a rule was blamed");
        };
        assert_eq!((node.as_str(), op, comparison.agrees()), ("c", "sin", false));
        assert!(step.contains("sin"), "{step}");
    }
}
