//! Reads a node back as a call, which is the inverse of building one.
//!
//! Most ops are one call. A view may be several, since it is only an index map: with axes of size 1,
//! one view can be a reshape, a transpose and a broadcast.

use super::{Datum, Function, Language};
use crate::{Dim, Layer, Op, Span, Type, View};

/// The values of a function's attributes, in each way to read a node as it.
pub(super) type Readings = Vec<Vec<Datum>>;
/// Takes the op and the type of its first operand.
pub(super) type ReadOp = fn(&Op, Option<&Type>) -> Readings;
/// Takes the view and the shape of its source.
pub(super) type ReadView = fn(&View, &[Dim]) -> Readings;

/// Which nodes may be calls of a function, and how they are read.
pub(super) enum Reader {
    SameName(ReadOp),
    Covering(fn(&Op) -> bool, ReadOp),
    Views(ReadView),
}

/// How the types of a function's operands follow from that of its result. The rule checker draws
/// operands by it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Fit {
    /// They have the result's type, or broadcast to it.
    Elementwise,
    /// The same, but they may have any dtype.
    Converting,
    View(Movement),
    /// The last two are multiplied, and any before them is a bias.
    Product(Batching),
    Convolution,
    Attention,
    /// Bytes that hold quantized blocks.
    Blocks,
    Concat,
    Gather,
    Scatter,
    Update,
    Pad,
}

/// What a view does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Movement {
    Reshape,
    Broadcast,
    Permute,
    Transpose,
    Unsqueeze,
    Squeeze,
    Flip,
    Slice,
    Repeat,
    /// Anything that keeps the last axis whole.
    Rows,
    /// Anything that one layer of strides can do.
    Strided,
    /// Anything, or nothing at all.
    Any,
}

/// Whether the right operand of a product is a batch of matrices.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Batching {
    Never,
    Sometimes,
    Always,
}

/// A function that is another one, with its operands rearranged.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Spelling {
    /// That function, with the two operands exchanged.
    Swapped(&'static str),
    /// That function, with the one operand twice.
    Doubled(&'static str),
}

impl Function {
    /// Whether `op` may be a call of this function. It is quick, and [`Function::read`] decides.
    pub fn may_read(&self, op: &Op) -> bool {
        match self.reader {
            Some(Reader::SameName(_)) => self.name == op.name(),
            Some(Reader::Covering(covers, _)) => covers(op),
            Some(Reader::Views(_)) => matches!(op, Op::View(_)),
            None => false,
        }
    }

    /// The attributes of each call of this function that builds `op`, whose first operand has the type
    /// `first`. `Absent` is what the function would work out.
    pub fn read(&self, op: &Op, first: Option<&Type>) -> Vec<Vec<Datum>> {
        match (&self.reader, op, first) {
            _ if !self.may_read(op) => Vec::new(),
            (Some(Reader::Views(read)), Op::View(view), Some(source)) => read(view, &source.shape),
            (Some(Reader::SameName(read) | Reader::Covering(_, read)), ..) => read(op, first),
            _ => Vec::new(),
        }
    }

    /// What it does, if it is a view that patterns can match.
    pub fn movement(&self) -> Option<Movement> {
        if let Some(Fit::View(movement)) = self.fit { Some(movement) } else { None }
    }
}

/// A function with a value for each of its attributes.
pub(crate) type Described = (&'static Function, Vec<Datum>);

/// A view is printed as the first of these that it is.
const PRINTED_VIEWS: &[&str] = &["reshape", "broadcast", "permute", "slice", "view"];

/// The call that `op` is printed as. Inputs, constants, control flow and views of several layers have none.
pub(crate) fn describe(op: &Op, first: Option<&Type>) -> Option<Described> {
    let as_call_of = |name: &str| {
        let function = Function::named(name, Language::Programs)?;
        Some((function, function.read(op, first).into_iter().next()?))
    };
    match op {
        Op::View(_) => PRINTED_VIEWS.iter().copied().find_map(as_call_of),
        _ => as_call_of(op.name()),
    }
}

/// One layer of a view as a call.
pub(crate) fn describe_layer(layer: &Layer) -> Described {
    let function = Function::named("view", Language::Programs).expect("the registry has it");
    (function, layer_attributes(layer))
}

pub(super) fn layer_attributes(layer: &Layer) -> Vec<Datum> {
    vec![sizes(&layer.shape), sizes(&layer.strides), layer.offset.into()]
}

/// The attributes of `slice`.
pub fn slice_attributes(axis: usize, span: Span) -> Vec<Datum> {
    vec![axis.into(), span.start.into(), span.len.into(), Datum::Integer(span.step.into())]
}

pub(super) fn sizes(dims: &[Dim]) -> Datum {
    Datum::list(dims.iter().copied())
}
