//! What the compiler did with a model, and why, in the names of the user's nodes.
//!
//! Invariant: an explanation is the same on every host, so any part of it can be a snapshot.

mod json;
mod listing;
mod memory;
mod page;
mod rules;
mod text;

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

pub use listing::{Listing, Processor};
pub use memory::MemoryUse;
use tensmith_ir::{Origins, distinct};
use tensmith_onnx::ImportOptions;
use tensmith_schedule::Step;
pub(crate) use text::{label, origins};

use crate::device::Purpose;
use crate::plan::{Compilation, Planner};
use crate::versions::{Needs, specialize};
use crate::{Error, ErrorKind, Inputs, Model, Options, Profile, Program, Result};

/// Says what [`compile`](crate::compile) would do. It opens no device, generates no code and allocates
/// no tensor, so it works for hardware that is not there and for models that do not fit.
pub fn explain(model: impl Into<Model>, options: &Options) -> Result<Explanation> {
    Explanation::for_inputs(model, options, &[])
}

/// The rules that fired and those that did not, the kernels, and the memory plan. It prints as a report.
#[derive(Clone)]
pub struct Explanation {
    planner: Arc<Planner>,
    plan: Arc<Compilation>,
    /// Whether the plan assumes nothing about the inputs.
    is_general: bool,
    /// The time of each launch, from a profile.
    measured: Option<Vec<Duration>>,
}

/// A place where a rule matched and still did not fire.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Refused {
    /// The rule's name.
    pub rule: String,
    /// The node at the root of the match.
    pub node: String,
    /// The guard that refused, as the rule spells it, or `numerics` for the rule's class.
    pub guard: String,
    /// Why, with the values that were seen.
    pub reason: String,
}

/// One step of a run: a fused kernel, a library call or a copy.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Launch {
    /// `kernel` for generated code; otherwise `matmul`, `conv`, `attention`, `copy` and so on.
    pub kind: &'static str,
    /// The name of the device.
    pub device: String,
    /// The ops that it does, in order.
    pub ops: Vec<&'static str>,
    /// The nodes of the model whose work it does.
    pub nodes: Vec<String>,
    /// How each operand of a product is stored, such as `f32` or `q4_0`. Other steps have none.
    pub encodings: Vec<&'static str>,
}

impl Explanation {
    pub(crate) fn new(
        planner: &Arc<Planner>,
        assumed: &ImportOptions,
        plan: Arc<Compilation>,
    ) -> Explanation {
        let is_general = assumed.input_values.is_empty()
            && assumed.input_shapes.is_empty()
            && assumed.given_defaults.is_empty()
            && assumed.wrong_guesses.is_empty()
            && !assumed.broadcasts_at_run_time;
        Explanation { planner: planner.clone(), plan, is_general, measured: None }
    }

    /// As [`explain`], for a model whose structure depends on its inputs.
    pub fn for_inputs(model: impl Into<Model>, options: &Options, inputs: Inputs<'_>) -> Result<Explanation> {
        let planner = Arc::new(Planner::new(model.into(), options, Purpose::Explain)?);
        let (assumed, plan) = specialize(&planner, inputs, &Needs::default())?;
        Ok(Explanation::new(&planner, &assumed, Arc::new(plan)))
    }

    /// As [`compile`](crate::compile) for the same model and options, without planning it again.
    pub fn compile(&self) -> Result<Program> {
        Program::new(self.planner.clone(), self.is_general.then(|| self.plan.clone()))
    }

    /// With the times of `profile`, which [the page](Explanation::to_html) then shows in place of estimates.
    pub fn with_profile(self, profile: &Profile) -> Result<Explanation> {
        if !profile.is_of(&self.plan) {
            let help = "help: call `explain_for` and `profile` on one program, with the same inputs";
            return Err(Error::new(ErrorKind::Options, format!("the profile is of another plan\n{help}")));
        }
        Ok(Explanation { measured: Some(profile.times()), ..self })
    }

    /// How often each rule fired, whether or not its result was kept.
    pub fn fired(&self) -> BTreeMap<&str, usize> {
        self.plan.trace.fired()
    }

    /// How often each rule's result was kept, being the cheapest form.
    pub fn kept(&self) -> BTreeMap<&str, usize> {
        self.plan.trace.kept()
    }

    /// The matches that were turned down.
    pub fn refused(&self) -> Vec<Refused> {
        let describe = |refused: &tensmith_passes::rewrite::Refused| Refused {
            rule: refused.rule.to_string(),
            node: refused.node.to_string(),
            guard: refused.guard.to_string(),
            reason: refused.reason.clone(),
        };
        self.plan.trace.refusals.iter().map(describe).collect()
    }

    /// The steps of each run, in order. Work on weights alone, which is done once, is not among them.
    pub fn launches(&self) -> Vec<Launch> {
        let describe = |step: &Step| Launch {
            kind: step.action.kind(),
            device: self.plan.schedule.targets[step.device.0].name.clone(),
            ops: step.ops.clone(),
            nodes: names(&step.origins),
            encodings: encodings(step),
        };
        self.plan.schedule.steps.iter().map(describe).collect()
    }

    /// Each op that left the requested device, with its node, the reason and the bytes copied.
    pub fn fallbacks(&self) -> &[String] {
        &self.plan.fallbacks
    }

    /// The cost model's time for a step at the typical sizes.
    fn estimated_ms(&self, step: &Step) -> Option<f64> {
        let numerics = self.planner.options.numerics;
        let picoseconds =
            tensmith_passes::cost::of_step(&self.plan.schedule, step, &self.plan.typical, numerics)?;
        Some(picoseconds as f64 / 1e9)
    }

    /// The user's rules of which the trace says nothing.
    fn unmatched_rules(&self) -> impl Iterator<Item = &str> {
        let trace = &self.plan.trace;
        let fired = trace.applications.iter().map(|fired| &*fired.rule);
        let refused = trace.refusals.iter().map(|refused| &*refused.rule);
        let seen: HashSet<&str> =
            fired.chain(refused).chain(trace.near_misses.iter().map(|miss| &*miss.rule)).collect();
        let is_warned_of =
            |rule: &str| trace.warnings.iter().any(|warning| warning.contains(&format!("`{rule}`")));
        self.plan
            .own_rules
            .iter()
            .map(|rule| &**rule)
            .filter(move |rule| !seen.contains(rule) && !is_warned_of(rule))
    }

    /// For each step, the rules that were kept on any of its nodes.
    fn rules_by_step(&self) -> Vec<Vec<&str>> {
        let mut by_node: HashMap<&str, Vec<&str>> = HashMap::new();
        for application in &self.plan.trace.applications {
            if application.outcome == tensmith_passes::rewrite::Outcome::Kept {
                by_node.entry(application.nodes.first()).or_default().push(&application.rule);
            }
        }
        let rules = |step: &Step| {
            let of_nodes = step.origins.names().iter().filter_map(|node| by_node.get(&**node));
            distinct(of_nodes.flatten().copied().collect())
        };
        self.plan.schedule.steps.iter().map(rules).collect()
    }
}

fn encodings(step: &Step) -> Vec<&'static str> {
    let loads = step.action.contraction().into_iter().flat_map(|contraction| contraction.product.loads());
    loads.map(|load| load.encoding.name()).collect()
}

fn names(origins: &Origins) -> Vec<String> {
    origins.names().iter().map(ToString::to_string).collect()
}

/// The items that have equal keys, in order of first appearance.
pub(crate) fn grouped<T, Key: std::hash::Hash + Eq>(
    items: impl IntoIterator<Item = T>,
    key: impl Fn(&T) -> Key,
) -> indexmap::IndexMap<Key, Vec<T>> {
    let mut groups = indexmap::IndexMap::<Key, Vec<T>>::new();
    items.into_iter().for_each(|item| groups.entry(key(&item)).or_default().push(item));
    groups
}

impl std::fmt::Debug for Explanation {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.summary())
    }
}
