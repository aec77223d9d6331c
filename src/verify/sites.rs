//! Tests rules where they fire in a program's model.

use tensmith_passes::rewrite::optimize;
use tensmith_patterns::RuleSet;

use super::{interpreter_failed, interpreter_inputs};
use crate::{Inputs, Program, Result, RuleCheck};

impl Program {
    pub(crate) fn check_rules(&self, tested: &RuleSet, inputs: Inputs<'_>) -> Result<Vec<RuleCheck>> {
        // A run settles which version of the model these inputs need, and explains what is wrong with them.
        let keys = self.0.keys.for_run();
        let (version, _) = self.run_version(inputs, &keys, |version, inputs| {
            version.instance()?.run(inputs, &mut [], &Default::default())
        })?;
        let (planner, source) = (&self.0.planner, &version.plan.source);
        let mut options = planner.rewrite_options();
        options.watched = tested.rules().iter().map(|rule| rule.name.to_string()).collect();
        options.allowed.extend_from_slice(&options.watched);
        let (_, trace) = optimize(source, &planner.rules.overridden_by(tested), &options);
        version.with_inputs(inputs, &keys, |inputs| {
            trace
                .sites
                .check(tested.rules(), &interpreter_inputs(&version.plan, inputs)?)
                .map_err(interpreter_failed)
        })
    }
}
