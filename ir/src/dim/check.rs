//! Conditions on sizes that could not be proved while building, and are tested when dims bind.

use std::fmt;
use std::sync::Arc;

use super::poly::Atom;
use super::{Answer, Bindings, Dim, DimError};

/// How the two sides of a [`DimCheck`] compare.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Relation {
    /// `left == right`
    Equal,
    /// `left <= right`
    AtMost,
}

/// A condition that a run's sizes must meet.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub struct DimCheck {
    pub left: Dim,
    pub relation: Relation,
    pub right: Dim,
    /// The user's node that needs it.
    pub node: Arc<str>,
    /// Whether the graph's structure rests on it, so that it is tested even if no result needs its sizes.
    pub is_guess: bool,
}

impl DimCheck {
    /// The check in its plainest form: `min(n, 512) == n` becomes `n <= 512`, which names the limit.
    pub fn new(left: Dim, relation: Relation, right: Dim, node: Arc<str>) -> DimCheck {
        let as_limit = |atom: Dim, other: Dim| match atom.as_atom()? {
            Atom::Min(kept, limit) | Atom::Min(limit, kept) if kept == other => Some((kept, limit)),
            Atom::Max(kept, limit) | Atom::Max(limit, kept) if kept == other => Some((limit, kept)),
            _ => None,
        };
        match as_limit(left, right).or_else(|| as_limit(right, left)).filter(|_| relation == Relation::Equal)
        {
            Some((left, right)) => {
                DimCheck { left, relation: Relation::AtMost, right, node, is_guess: false }
            }
            None => DimCheck { left, relation, right, node, is_guess: false },
        }
    }

    /// Whether the condition holds for all sizes, for none, or depends on them.
    pub fn answer(&self) -> Answer {
        match self.relation {
            Relation::Equal => self.left.equals(self.right),
            Relation::AtMost => self.left.at_most(self.right),
        }
    }

    /// Whether `bindings` has a value for every symbol of the condition.
    pub fn is_bound_by(&self, bindings: &Bindings) -> bool {
        self.left.symbols().iter().chain(self.right.symbols()).all(|&symbol| bindings.get(symbol).is_some())
    }

    /// Tests the condition.
    pub fn test(&self, bindings: &Bindings) -> Result<(), DimError> {
        let (left, right) = (bindings.eval(self.left)?, bindings.eval(self.right)?);
        if left == right || (self.relation == Relation::AtMost && left < right) {
            return Ok(());
        }
        let mut involved = Bindings::new();
        for &symbol in self.left.symbols().iter().chain(self.right.symbols()) {
            involved.bind(symbol, bindings.eval(symbol.into())?)?;
        }
        Err(DimError::CheckFailed {
            node: self.node.to_string(),
            needs: self.to_string(),
            given: involved.to_string(),
        })
    }
}

impl fmt::Display for DimCheck {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let relation = if self.relation == Relation::Equal { "==" } else { "<=" };
        write!(f, "{} {relation} {}", self.left, self.right)
    }
}
