//! A set of rules, with the guards that they may name.
//!
//! Invariant: names are unique, and every rule in a set has been resolved against the set's guards.

use std::sync::Arc;

use tensmith_ir::Refusal;
use tensmith_ir::fork::Lazy;
use tensmith_ir::text::Definitions;

use crate::guards::{self, Arguments, Guard, Parameter};
use crate::{Rule, parse};

macro_rules! families {
    ($($family:literal),*) => { [$((concat!($family, ".rules"), include_str!(concat!("../rules/", $family, ".rules")))),*] };
}

const LIBRARY: &[(&str, &str)] = &families![
    "activations",
    "attention",
    "bias",
    "branches",
    "casts",
    "convolution",
    "identities",
    "matmul",
    "monotone",
    "normalization",
    "projections",
    "reductions",
    "slices",
    "sparse",
    "views"
];

/// The name under which constant folding, which is not written as a rule, is traced and disabled.
pub const FOLD_CONSTANTS: &str = "fold_constants";
/// The name under which the search for attention, which is not written as a rule either, is traced and steered.
pub const FUSE_ATTENTION: &str = "fuse_attention";
/// The family that it belongs to.
pub const ATTENTION_FAMILY: &str = "attention";
/// The name under which the pass that leaves out padded tokens is traced and steered.
pub const DROP_PADDING: &str = "drop_padding";
/// The name of the pass that computes only the part of each value that is read.
pub const NARROW_TO_DEMAND: &str = "narrow_to_demand";
/// The family that it belongs to.
pub const SLICES_FAMILY: &str = "slices";
const BUILT_INTO_PASSES: [&str; 4] = [FOLD_CONSTANTS, FUSE_ATTENTION, NARROW_TO_DEMAND, DROP_PADDING];

/// A mistake in a rule or in the name of one. It shows the line with a caret, where there is a line.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct RuleError(pub(crate) String);

/// Rules and guards. Cloning is cheap.
#[derive(Clone, Debug)]
pub struct RuleSet {
    rules: Vec<Arc<Rule>>,
    guards: Vec<Guard>,
    definitions: Definitions,
}

impl RuleSet {
    /// The built-in guards, and no rules.
    pub fn empty() -> RuleSet {
        RuleSet { rules: Vec::new(), guards: guards::builtin(), definitions: Definitions::default() }
    }

    /// The built-in guards and rules.
    pub fn builtin() -> RuleSet {
        static BUILTIN: Lazy<RuleSet> = Lazy::new(|| {
            let mut set = RuleSet::empty();
            for (file, text) in LIBRARY {
                set.add_text(file, text).unwrap_or_else(|error| panic!("a built-in rule is wrong: {error}"));
            }
            set.rules.iter_mut().for_each(|rule| Arc::make_mut(rule).is_built_in = true);
            set
        });
        BUILTIN.clone()
    }

    /// Adds the rules in `text`, or none of them, and returns them. Errors name `file`, and its stem
    /// is the family of the rules. One that has the name of a built-in rule takes its place, so that a file goes on
    /// loading as the library grows.
    pub fn add_text(&mut self, file: &str, text: &str) -> Result<&[Arc<Rule>], RuleError> {
        let (added, definitions) = parse::rules(file, text, self)?;
        self.definitions = definitions;
        self.rules.retain(|rule| !rule.is_built_in || added.iter().all(|own| own.name != rule.name));
        let first = self.rules.len();
        self.rules.extend(added.into_iter().map(Arc::new));
        Ok(&self.rules[first..])
    }

    /// Adds a guard that rules added later can name. It gets one argument for each of `parameters`.
    /// To those rules it hides a built-in guard of the same name.
    pub fn add_guard(
        &mut self,
        name: &str,
        parameters: &[Parameter],
        test: impl Fn(&Arguments<'_>) -> Result<(), Refusal> + Send + Sync + 'static,
    ) -> Result<(), RuleError> {
        // Only the built-in guards say what they are about.
        self.guards.retain(|guard| guard.name() != name || guard.about().is_empty());
        if self.guards.iter().any(|guard| guard.name() == name) {
            return Err(RuleError(format!(
                "there is already a guard named `{name}`\nhelp: choose another name"
            )));
        }
        self.guards.push(Guard::new(name, parameters, "", Arc::new(test)));
        Ok(())
    }

    /// The rules, in the order in which they were added.
    pub fn rules(&self) -> &[Arc<Rule>] {
        &self.rules
    }

    /// The ops that the texts so far have defined, which rules added later can call.
    pub fn definitions(&self) -> &Definitions {
        &self.definitions
    }

    /// The guards, in the order in which they were added.
    pub fn guards(&self) -> &[Guard] {
        &self.guards
    }

    /// These rules and those of `other`, which take the place of any with the same names.
    pub fn overridden_by(&self, other: &RuleSet) -> RuleSet {
        let kept = self.rules.iter().filter(|rule| other.rules.iter().all(|other| other.name != rule.name));
        RuleSet {
            rules: kept.chain(&other.rules).cloned().collect(),
            guards: self.guards.clone(),
            definitions: self.definitions.clone(),
        }
    }

    /// The same guards, and the rules or families with these names, in that order.
    pub fn only<'a>(&self, names: impl IntoIterator<Item = &'a str>) -> Result<RuleSet, RuleError> {
        let mut rules: Vec<Arc<Rule>> = Vec::new();
        for name in names {
            for rule in self.find(name)? {
                if !rules.iter().any(|kept| Arc::ptr_eq(kept, rule)) {
                    rules.push(rule.clone());
                }
            }
        }
        Ok(RuleSet { rules, guards: self.guards.clone(), definitions: self.definitions.clone() })
    }

    /// The same guards, and the rules that `keep` picks.
    pub fn filtered(&self, keep: impl Fn(&Arc<Rule>) -> bool) -> RuleSet {
        RuleSet {
            rules: self.rules.iter().filter(|rule| keep(rule)).cloned().collect(),
            guards: self.guards.clone(),
            definitions: self.definitions.clone(),
        }
    }

    /// The rule or the family of rules with this name. Those that are built into passes, such as
    /// [`FUSE_ATTENTION`], are known, and hold none.
    pub fn find(&self, name: &str) -> Result<Vec<&Arc<Rule>>, RuleError> {
        let found: Vec<_> = self.rules.iter().filter(|rule| rule.answers_to(name)).collect();
        if !found.is_empty() || BUILT_INTO_PASSES.contains(&name) {
            return Ok(found);
        }
        let names = self.rules.iter().flat_map(|rule| [&*rule.name, &*rule.family]).chain(BUILT_INTO_PASSES);
        let nearest = names.min_by_key(|known| strsim::levenshtein(name, known)).unwrap_or(FOLD_CONSTANTS);
        Err(RuleError(format!("there is no rule named `{name}`\nhelp: the nearest name is `{nearest}`")))
    }
}
