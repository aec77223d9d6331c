//! The table of ops. An op is one row, and one short function that translates its attributes.
//!
//! Invariant: a row covers every opset from its `since` on. Its function asks `Node::opset` where
//! the meaning has changed.

/// Fails the import of the node unless the condition holds.
macro_rules! ensure {
    ($node:expr, $holds:expr, $($message:tt)*) => {
        let holds: bool = $holds;
        if !holds {
            return Err($node.error(format!($($message)*)));
        }
    };
}

mod attention;
mod constants;
mod control;
mod convolution;
mod detection;
mod indexing;
mod linear;
mod microsoft;
mod microsoft_attention;
mod microsoft_quantized;
mod norms;
mod pointwise;
mod quantized;
mod random;
mod recurrent;
mod reductions;
mod resize;
mod sequences;
mod shapes;
mod signal;

use rustc_hash::FxHashMap;
use tensmith_ir::fork::Lazy;
use tensmith_ir::{Arrange, Expr};

use crate::import::{Item, Node, Result};
use crate::proto::{NodeProto, canonical_domain};

const TABLES: &[&[Row]] = &[
    attention::OPS,
    constants::OPS,
    control::OPS,
    convolution::OPS,
    detection::OPS,
    indexing::OPS,
    linear::OPS,
    microsoft::OPS,
    microsoft_attention::OPS,
    microsoft_quantized::OPS,
    norms::OPS,
    pointwise::OPS,
    quantized::OPS,
    random::OPS,
    recurrent::OPS,
    reductions::OPS,
    resize::OPS,
    sequences::OPS,
    shapes::OPS,
    signal::OPS,
];

/// An op that can be imported.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub struct SupportedOp {
    /// Its domain, which is empty for the default one.
    pub domain: &'static str,
    /// Its name.
    pub name: &'static str,
    /// The first opset of its domain in which it is supported.
    pub since: i64,
}

/// Every op that can be imported, in order of domain and name.
pub fn supported_ops() -> Vec<SupportedOp> {
    let mut ops: Vec<SupportedOp> =
        rows().map(|((domain, name), row)| SupportedOp { domain, name, since: row.since }).collect();
    ops.arrange();
    ops
}

pub struct Row {
    /// After its domain and a dot, unless that is the default one.
    name: &'static str,
    pub since: i64,
    /// Whether it may ask for a random key.
    pub draws: bool,
    import: Import,
}

enum Import {
    One(for<'g> fn(&Node<'_, 'g>) -> Result<Expr<'g>>),
    Many(for<'g> fn(&Node<'_, 'g>) -> Result<Vec<Expr<'g>>>),
    Items(for<'g> fn(&Node<'_, 'g>) -> Result<Vec<Item<'g>>>),
}

/// An op that gives one tensor.
const fn one(name: &'static str, since: i64, import: for<'g> fn(&Node<'_, 'g>) -> Result<Expr<'g>>) -> Row {
    Row { name, since, draws: false, import: Import::One(import) }
}

/// An op that gives several. It may leave out the last ones if nothing reads them.
const fn many(
    name: &'static str,
    since: i64,
    import: for<'g> fn(&Node<'_, 'g>) -> Result<Vec<Expr<'g>>>,
) -> Row {
    Row { name, since, draws: false, import: Import::Many(import) }
}

/// An op that may give sequences, optionals or tensors of small types.
const fn items(
    name: &'static str,
    since: i64,
    import: for<'g> fn(&Node<'_, 'g>) -> Result<Vec<Item<'g>>>,
) -> Row {
    Row { name, since, draws: false, import: Import::Items(import) }
}

impl Row {
    const fn drawing(self) -> Row {
        Row { draws: true, ..self }
    }

    pub fn import<'g>(&self, node: &Node<'_, 'g>) -> Result<Vec<Item<'g>>> {
        match self.import {
            Import::One(import) => Ok(vec![Item::Tensor(import(node)?)]),
            Import::Many(import) => Ok(import(node)?.into_iter().map(Item::Tensor).collect()),
            Import::Items(import) => import(node),
        }
    }
}

type Key<'a> = (&'a str, &'a str);

fn rows() -> impl Iterator<Item = (Key<'static>, &'static Row)> {
    TABLES.iter().copied().flatten().map(|row| (row.name.rsplit_once('.').unwrap_or(("", row.name)), row))
}

pub fn find(node: &NodeProto) -> Option<&'static Row> {
    static ROWS: Lazy<FxHashMap<Key<'static>, &Row>> = Lazy::new(|| rows().collect());
    let rows: &FxHashMap<Key<'_>, &'static Row> = &ROWS;
    rows.get(&(canonical_domain(&node.domain), &node.op_type)).copied()
}
