//! The ops that the plugin runs, by name: what each accepts, how its sizes relate, and what it computes.
//!
//! Invariant: whatever [`admit`] lets through can be built. A parameter or an operand that a row does
//! not know of is a reason to decline, since a newer ggml may have given it a meaning.

mod call;
mod movement;
mod pointwise;
mod pooling;
mod products;
mod rope;
mod rows;

use std::collections::HashMap;
use std::sync::LazyLock;

pub use call::{Call, Operand, Params, Shapes};
use tensmith::{DType, Expr};

use crate::abi;
use crate::batch::Threshold;
use crate::sizes::{Shape, Sizes};
use crate::tensor::{Format, Tensor};

/// Why a node stays with ggml.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, thiserror::Error)]
pub enum Refusal {
    #[error("the batch is under {0}")]
    Batch(usize),
    #[error("the op is not implemented")]
    Op,
    #[error("the type {0} is not supported there")]
    Type(&'static str),
    #[error("the strides split an element or a row of blocks")]
    Strides,
    #[error("an operand is missing, empty or unknown")]
    Operands,
    #[error("a parameter is unknown")]
    Params,
    #[error("{0}")]
    Form(&'static str),
}

/// What a source or a result may be.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Kind {
    Float,
    /// A float, or nothing.
    Optional,
    /// A float, or quantized blocks.
    Real,
    Index,
    /// Anything but blocks.
    Plain,
    Any,
    /// The tensor that is written, which is not read.
    Destination,
}

pub struct Op {
    pub name: &'static str,
    sources: &'static [Kind],
    result: Kind,
    /// How many of the parameters are understood.
    params: usize,
    check: fn(Tensor<'_>) -> Result<(), Refusal>,
    /// Ties the sizes of the operands to those of the result, and fixes those that `emit` must know.
    pub relate: fn(&mut Sizes, &Shapes<'_>, Shape),
    /// The result, in any dtype and in any shape with the right elements.
    emit: for<'g> fn(&Call<'g>) -> Expr<'g>,
}

impl Op {
    /// An op from floats to floats of the same shape.
    const fn new(name: &'static str, params: usize, emit: for<'g> fn(&Call<'g>) -> Expr<'g>) -> Op {
        let relate = |sizes: &mut Sizes, of: &Shapes<'_>, result: Shape| sizes.pair(&of[0], &result);
        Op { name, sources: &[Kind::Float], result: Kind::Float, params, check: |_| Ok(()), relate, emit }
    }

    /// The sources that the op reads.
    pub fn operands<'a>(&self, node: Tensor<'a>) -> impl Iterator<Item = Option<Tensor<'a>>> {
        let read = self.sources.iter().take_while(|&&kind| kind != Kind::Destination).count();
        (0..read).map(move |position| node.source(position))
    }
}

static OPS: LazyLock<HashMap<&str, &Op>> = LazyLock::new(|| {
    let tables = [movement::OPS, pointwise::OPS, pooling::OPS, products::OPS, rope::OPS, rows::OPS];
    tables.into_iter().flatten().map(|op| (op.name, op)).collect()
});

/// Whether to take a node. Views cost nothing and split no graph, so all are taken.
pub fn claim(node: Tensor<'_>, threshold: &Threshold) -> Result<(), Refusal> {
    match node.is_passive() {
        true => Ok(()),
        false if !threshold.admits(node) => Err(Refusal::Batch(threshold.tokens)),
        false => admit(node).map(drop),
    }
}

/// The op of a node, if it can be run.
pub fn admit(node: Tensor<'_>) -> Result<&'static Op, Refusal> {
    let op = *OPS.get(node.op()).ok_or(Refusal::Op)?;
    accept(node, op.result)?;
    for position in 0..abi::MAX_SRC {
        match (node.source(position), op.sources.get(position)) {
            (None, None | Some(Kind::Optional)) | (Some(_), Some(Kind::Destination)) => {}
            (Some(source), Some(&kind)) if !source.is_empty() => accept(source, kind)?,
            _ => return Err(Refusal::Operands),
        }
    }
    if node.params()[op.params..].iter().any(|&param| param != 0) {
        return Err(Refusal::Params);
    }
    (op.check)(node).map(|()| op)
}

pub fn emit<'g>(name: &str, call: &Call<'g>) -> Expr<'g> {
    (OPS[name].emit)(call)
}

fn accept(tensor: Tensor<'_>, kind: Kind) -> Result<(), Refusal> {
    let fits = |format: &Format| match (kind, *format) {
        (Kind::Any, _) | (Kind::Real, Format::Blocks(_)) | (Kind::Plain, Format::Plain(_)) => true,
        (Kind::Index, Format::Plain(dtype)) => matches!(dtype, DType::I32 | DType::I64),
        (_, Format::Plain(dtype)) => dtype.is_float(),
        (_, Format::Blocks(_)) => false,
    };
    tensor.format().filter(fits).ok_or_else(|| Refusal::Type(tensor.type_name()))?;
    tensor.layout().map(drop).ok_or(Refusal::Strides)
}

fn require(holds: bool, otherwise: &'static str) -> Result<(), Refusal> {
    if holds { Ok(()) } else { Err(Refusal::Form(otherwise)) }
}

/// The shape of a source, with sizes of 1 if there is none.
fn source_shape(node: Tensor<'_>, position: usize) -> [usize; 4] {
    node.source(position).map_or([1; 4], Tensor::shape)
}
