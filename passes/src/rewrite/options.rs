//! What a caller can choose about rewriting.

use tensmith_ir::{Numerics, Symbol};
use tensmith_patterns::{ATTENTION_FAMILY, FUSE_ATTENTION, Rule};
use tensmith_schedule::Target;

use crate::decompose::Freedoms;

/// The settings of [`optimize`](super::optimize). A name that no rule has is ignored here: test
/// names with [`RuleSet::find`](tensmith_patterns::RuleSet::find), whose error gives the nearest one.
#[derive(Clone, Debug)]
pub struct RewriteOptions {
    /// The device that guards see and that forms are costed for.
    pub target: Target,
    /// The loosest class of rule that may fire.
    pub numerics: Numerics,
    /// Whether a half-precision bias may leave its product, which rounds twice.
    pub unfuse_half: bool,
    /// The sizes at which symbolic dims are costed, where the usual guess will not do.
    pub typical_sizes: Vec<(String, i64)>,
    /// The sizes that guards may take to be at least 1. A run in which one of them is 0 may then fail the check
    /// [`NO_EMPTY_INPUT`](super::NO_EMPTY_INPUT), and needs a graph that was rewritten without them.
    pub nonempty: Vec<Symbol>,
    /// Rules, or families of rules, that never fire.
    pub disabled: Vec<String>,
    /// Rules whose replacements are kept whatever they cost. Their guards still hold.
    pub forced: Vec<String>,
    /// Rules that may fire although their class is beyond `numerics`.
    pub allowed: Vec<String>,
    /// Rules whose firings are recorded in the trace, to be checked.
    pub watched: Vec<String>,
    /// Stops after this many applications. They come in a fixed order, so a search over the limit
    /// finds the first one that changes an answer: the last of that run's trace.
    pub application_limit: Option<usize>,
}

impl RewriteOptions {
    /// The defaults for `target`.
    pub fn new(target: Target) -> RewriteOptions {
        RewriteOptions {
            target,
            numerics: Numerics::default(),
            unfuse_half: false,
            typical_sizes: Vec::new(),
            nonempty: Vec::new(),
            disabled: Vec::new(),
            forced: Vec::new(),
            allowed: Vec::new(),
            watched: Vec::new(),
            application_limit: None,
        }
    }

    /// Whether attention that a model spells out may become one step. Its sums are then rounded otherwise.
    pub fn finds_attention(&self) -> bool {
        let is_among =
            |names: &[String]| names.iter().any(|name| [FUSE_ATTENTION, ATTENTION_FAMILY].contains(&&**name));
        !is_among(&self.disabled) && (self.numerics >= Numerics::Reassociate || is_among(&self.allowed))
    }

    pub(super) fn freedoms(&self) -> Freedoms {
        Freedoms { numerics: self.numerics, finds_attention: self.finds_attention() }
    }

    /// Whether the limit allows an application after this many.
    pub(crate) fn has_room_after(&self, applications: usize) -> bool {
        self.application_limit.is_none_or(|limit| applications < limit)
    }

    pub(super) fn disables(&self, rule: &Rule) -> bool {
        self.disabled.iter().any(|name| rule.answers_to(name))
    }

    pub(super) fn forces(&self, rule: &Rule) -> bool {
        self.forced.iter().any(|name| rule.answers_to(name))
    }

    pub(super) fn allows(&self, rule: &Rule) -> bool {
        rule.numerics <= self.numerics || self.allowed.iter().any(|name| rule.answers_to(name))
    }
}
