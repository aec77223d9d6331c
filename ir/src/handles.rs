//! Attributes too large to compare by content: weights and nested graphs.
//!
//! Invariant: order and hash depend on names and contents alone, never on addresses, as long as
//! names are unique. The builder sees to that, so a model compiles the same way in every process.

use std::cmp::Ordering;
use std::fmt;
use std::hash::{Hash, Hasher};
use std::ops::Deref;
use std::sync::Arc;

use crate::{Graph, Symbol, Tensor};

/// A tensor that is part of the program: a small literal that rules can read, or an opaque weight.
#[derive(Clone)]
pub struct Constant(Arc<(String, Tensor)>);

impl Constant {
    /// Constants of at most this many elements are literals.
    pub const LITERAL_LIMIT: usize = 16;

    /// Wraps a tensor. A literal drops its name, since its contents identify it.
    pub fn new(name: &str, tensor: Tensor) -> Constant {
        let name = if tensor.len() <= Constant::LITERAL_LIMIT { "" } else { name };
        Constant(Arc::new((name.to_owned(), tensor)))
    }

    /// The name of a weight.
    pub fn name(&self) -> &str {
        &self.0.0
    }

    /// The elements.
    pub fn tensor(&self) -> &Tensor {
        &self.0.1
    }

    /// Whether this is compared by content, and visible to rules.
    pub fn is_literal(&self) -> bool {
        self.tensor().len() <= Constant::LITERAL_LIMIT
    }

    fn key(&self) -> impl Ord + Hash + '_ {
        let tensor = self.tensor();
        (self.name(), tensor.dtype(), tensor.shape(), self.is_literal().then(|| tensor.bytes()))
    }

    fn identity(&self) -> usize {
        if self.is_literal() { 0 } else { Arc::as_ptr(&self.0).addr() }
    }
}

/// A graph nested in an `if` or a `loop`.
#[derive(Clone)]
pub struct Region(Arc<(String, Graph, Vec<Symbol>)>);

impl Region {
    /// Wraps a graph. The name should be unique in the enclosing graph.
    pub fn new(name: &str, graph: Graph) -> Region {
        let symbols = graph.symbols();
        Region(Arc::new((name.to_owned(), graph, symbols)))
    }

    /// The name.
    pub fn name(&self) -> &str {
        &self.0.0
    }

    /// Every symbol that the graph mentions, its own and the outer ones.
    pub fn symbols(&self) -> &[Symbol] {
        &self.0.2
    }

    fn key(&self) -> impl Ord + Hash + '_ {
        self.name()
    }

    fn identity(&self) -> usize {
        Arc::as_ptr(&self.0).addr()
    }
}

impl Deref for Region {
    type Target = Graph;
    fn deref(&self) -> &Graph {
        &self.0.1
    }
}

macro_rules! compared_by_key {
    ($($handle:ident),*) => { $(
        impl Ord for $handle {
            fn cmp(&self, other: &Self) -> Ordering {
                self.key().cmp(&other.key()).then(self.identity().cmp(&other.identity()))
            }
        }

        impl PartialOrd for $handle {
            fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
                Some(self.cmp(other))
            }
        }

        impl PartialEq for $handle {
            fn eq(&self, other: &Self) -> bool {
                self.cmp(other).is_eq()
            }
        }

        impl Eq for $handle {}

        impl Hash for $handle {
            fn hash<H: Hasher>(&self, state: &mut H) {
                self.key().hash(state);
            }
        }
    )* };
}
compared_by_key!(Constant, Region);

impl fmt::Debug for Constant {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.is_literal() { self.tensor().fmt(f) } else { write!(f, "weight {:?}", self.name()) }
    }
}

impl fmt::Debug for Region {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "region {:?}", self.name())
    }
}
