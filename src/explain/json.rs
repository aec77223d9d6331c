//! An explanation as JSON, for scripts.

use serde_json::{Value, json};
use tensmith_schedule::Contraction;

use super::{Explanation, names};
use crate::model::signature;
use crate::{DType, Dim, ValueInfo};

impl Explanation {
    /// One line of JSON. `fired` and `kept` map rules to counts; `refused` lists `rule`, `node`, `guard` and
    /// `reason`; `kernels` has an entry for each launch; `planned_bytes` is the total at the typical sizes.
    pub fn to_json(&self) -> String {
        self.json().to_string()
    }

    pub(super) fn json(&self) -> Value {
        let (plan, trace) = (&self.plan, &self.plan.trace);
        let applications = trace.applications.iter().map(
            |fired| json!({ "rule": *fired.rule, "nodes": names(&fired.nodes), "outcome": fired.outcome.to_string() }),
        );
        let refused = self.refused().into_iter().map(
            |refused| json!({ "rule": refused.rule, "node": refused.node, "guard": refused.guard, "reason": refused.reason }),
        );
        let near_misses = trace
            .near_misses
            .iter()
            .map(|miss| json!({ "rule": *miss.rule, "node": *miss.node, "reason": miss.reason }));
        let steps = self.launches().into_iter().zip(&plan.schedule.steps).zip(self.rules_by_step());
        let kernels = steps.map(|((launch, step), rules)| {
            json!({
                "kind": launch.kind,
                "device": launch.device,
                "ops": launch.ops,
                "nodes": launch.nodes,
                "rules": rules,
                "method": step.action.contraction().map(Contraction::describe_methods),
                "description": plan.schedule.describe(step),
                "estimated_ms": self.estimated_ms(step),
            })
        });
        // Sizes that overflow have no plan, and are null here.
        let uses = self.memory_at(&plan.typical).ok();
        let devices = uses.iter().flatten().map(|used| {
            json!({
                "device": used.device,
                "weights": used.weights,
                "state": used.state,
                "workspace": used.workspace,
                "outputs": used.outputs,
                "total": used.total,
            })
        });
        let (inputs, outputs) = signature(&plan.source);
        let describe = |value: &ValueInfo| {
            let size = |dim: &Dim| dim.as_const().map_or_else(|| dim.to_string().into(), Value::from);
            let shape = Value::from_iter(value.shape().into_iter().flatten().map(size));
            json!({ "name": value.name(), "dtype": value.dtype().map(DType::name), "shape": shape })
        };
        json!({
            "inputs": Value::from_iter(inputs.iter().map(describe)),
            "outputs": Value::from_iter(outputs.iter().map(describe)),
            "fired": self.fired(),
            "kept": self.kept(),
            "applications": Value::from_iter(applications),
            "refused": Value::from_iter(refused),
            "near_misses": Value::from_iter(near_misses),
            "unmatched": Value::from_iter(self.unmatched_rules()),
            "kernels": Value::from_iter(kernels),
            "fallbacks": plan.fallbacks,
            "notes": plan.notes,
            "dims": Value::from_iter(plan.typical.iter().map(|(symbol, size)| (symbol.name(), size))),
            "planned_bytes": uses.as_ref().map(|uses| uses.iter().fold(0u64, |sum, used| sum.saturating_add(used.total))),
            "devices": Value::from_iter(devices),
        })
    }
}
