//! Builds graphs from expressions that read like the maths.
//!
//! ```
//! use tensmith_ir::{Builder, DType, dims};
//!
//! let g = Builder::new();
//! let x = g.input("x", DType::F32, dims!["batch", 4]);
//! let w = g.input("w", DType::F32, [4, 8]);
//! let b = g.input("b", DType::F32, [8]);
//! g.output("y", (x.matmul(w) + b).gelu());
//! let graph = g.finish()?;
//! # Ok::<(), tensmith_ir::BuildError>(())
//! ```
//!
//! No method returns a `Result`. The first mistake is kept with the caller's line, whatever is built
//! on it is a placeholder of rank 0, and [`Builder::finish`] reports it.
//!
//! Invariant: equal nodes are built once, and a view of a view is one view.

mod arithmetic;
mod broadcast;
mod caller;
mod defined;
pub mod expand;
mod expr;
mod internal;
mod layers;
mod movement;
mod quantize;

use std::cell::RefCell;
use std::panic::Location;
use std::sync::Arc;

pub use broadcast::Broadcasting;
pub use expr::{Expr, IntoExpr};
pub use layers::ReducedDim;
pub use quantize::{expand_blocks, round_to_scaled_bytes};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::registry::{Datum, Function, Item, Language};
use crate::text::{Definitions, nearest_name};
use crate::{
    Constant, DType, Dim, Graph, Input, Op, Origins, Output, Region, Relation, Scalar, Tensor, Type, Value,
};

/// The first mistake made while building a graph.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{place}: {cause}")]
pub struct BuildError {
    place: String,
    cause: String,
}

impl BuildError {
    /// The caller's file, line and column, or the node named by [`Builder::set_origin`].
    pub fn place(&self) -> &str {
        &self.place
    }

    /// What was wrong.
    pub fn cause(&self) -> &str {
        &self.cause
    }
}

/// A graph under construction.
#[derive(Default)]
pub struct Builder {
    state: RefCell<State>,
}

#[derive(Default)]
struct State {
    graph: Graph,
    built: FxHashMap<(Op, Vec<Value>), Value>,
    checked: FxHashSet<(Dim, Relation, Dim)>,
    names: FxHashMap<String, usize>,
    origin: Option<Origins>,
    /// The line that called the expansion that is being built.
    caller: Option<&'static Location<'static>>,
    definitions: Definitions,
    broadcasting: Broadcasting,
    error: Option<BuildError>,
    declined: Option<String>,
}

impl Builder {
    /// An empty graph.
    pub fn new() -> Builder {
        Builder::default()
    }

    /// Goes on building `graph`, for example to append pooling to an imported model.
    pub fn from_graph(graph: Graph) -> Builder {
        let mut state = State::default();
        for (value, node) in graph.nodes() {
            state.built.insert((node.op.clone(), node.operands.clone()), value);
            let weight = if let Op::Constant(constant) = &node.op { Some(constant.name()) } else { None };
            let regions = node.op.regions().into_iter().map(Region::name);
            let names = regions.chain(weight).chain(node.op.binds().iter().map(|symbol| symbol.name()));
            state.names.extend(names.map(|name| (name.to_owned(), 1)));
        }
        Builder { state: RefCell::new(State { graph, ..state }) }
    }

    /// Declares a row-major input. A name in the shape is a size that each run chooses.
    #[track_caller]
    pub fn input(
        &self,
        name: &str,
        dtype: DType,
        shape: impl IntoIterator<Item = impl Into<Dim>>,
    ) -> Expr<'_> {
        self.declare(Input { name: name.into(), ty: Type::new(dtype, shape), strides: None })
    }

    /// Declares an input laid out by `strides`, which count elements and may be 0.
    #[track_caller]
    pub fn strided_input(&self, name: &str, dtype: DType, shape: &[Dim], strides: &[Dim]) -> Expr<'_> {
        self.declare(Input {
            name: name.into(),
            ty: Type::new(dtype, shape),
            strides: Some(strides.to_vec()),
        })
    }

    #[track_caller]
    fn declare(&self, input: Input) -> Expr<'_> {
        if self.state.borrow().graph.signature().any(|other| other.name == input.name) {
            return self.fail(format!("there is already an input named `{}`", input.name));
        }
        self.apply(Op::Input(Arc::new(input)), &[])
    }

    /// A tensor that is part of the program. Its elements are shared, not copied.
    #[track_caller]
    pub fn weight(&self, name: &str, tensor: Tensor) -> Expr<'_> {
        if tensor.len() <= Constant::LITERAL_LIMIT
            && let Err(error) = tensor.keep()
        {
            return self.fail(error);
        }
        if tensor.shape().is_empty() {
            return self.literal(tensor.at(0));
        }
        if tensor.len() == 1 {
            return self.literal(tensor.at(0)).broadcast(tensor.shape().iter().copied());
        }
        let name =
            if tensor.len() > Constant::LITERAL_LIMIT { self.unique_name(name) } else { String::new() };
        self.apply(Op::Constant(Constant::new(&name, tensor)), &[])
    }

    /// A number of rank 0, converted to `dtype`.
    #[track_caller]
    pub fn scalar(&self, dtype: DType, value: f64) -> Expr<'_> {
        self.literal(Scalar::from_f64(dtype, value))
    }

    /// A number of rank 0, bit for bit.
    #[track_caller]
    pub fn literal(&self, value: Scalar) -> Expr<'_> {
        self.apply(Op::Scalar(value), &[])
    }

    /// `0, 1, 2, ...` as `i64`.
    #[track_caller]
    pub fn iota(&self, len: impl Into<Dim>) -> Expr<'_> {
        self.apply(Op::Iota(len.into()), &[])
    }

    /// The value of a dim, as `i64` of rank 0.
    #[track_caller]
    pub fn size(&self, dim: impl Into<Dim>) -> Expr<'_> {
        let dim = dim.into();
        match dim.as_const() {
            Some(value) => self.literal(Scalar::from_int(DType::I64, value.into())),
            None => self.apply(Op::Size(dim), &[]),
        }
    }

    /// The value of a dim in `dtype`. If that is an integer, each run tests that it holds the value.
    #[track_caller]
    pub(crate) fn size_as(&self, dim: Dim, dtype: DType) -> Expr<'_> {
        if dtype.is_integer() {
            let limits = [Scalar::least(dtype), Scalar::greatest(dtype)];
            let [least, most] = limits.map(|limit| i64::try_from(limit.as_int()?).ok());
            let fits = dtype == DType::I64
                || (least.is_none_or(|least| self.require(least.into(), Relation::AtMost, dim))
                    && most.is_none_or(|most| self.require(dim, Relation::AtMost, most.into())));
            if !fits {
                return self.fail(format!("{dim} is not a value of {dtype}; cast the other operand first"));
            }
        }
        self.size(dim).cast(dtype)
    }

    /// Makes `value` a result of the graph.
    #[track_caller]
    pub fn output(&self, name: &str, value: Expr<'_>) {
        if let Some(value) = self.own(value) {
            self.state.borrow_mut().graph.outputs.push(Output { name: name.into(), value });
        }
    }

    /// Removes the results declared so far, and returns them to build on.
    pub fn take_outputs(&self) -> Vec<(String, Expr<'_>)> {
        let outputs = std::mem::take(&mut self.state.borrow_mut().graph.outputs);
        outputs.into_iter().map(|output| (output.name, self.expr(output.value))).collect()
    }

    /// The input declared under `name`.
    #[track_caller]
    pub fn find_input(&self, name: &str) -> Expr<'_> {
        let found =
            self.inspect(|graph| graph.signature().position(|x| x.name == name).map(|at| graph.inputs[at]));
        found.map_or_else(|| self.fail(format!("there is no input named `{name}`")), |value| self.expr(value))
    }

    /// Turns the input `state` into state that lives between runs, and holds `next` after each.
    #[track_caller]
    pub fn update_state(&self, state: Expr<'_>, next: Expr<'_>) {
        if let (Some(state), Some(next)) = (self.own(state), self.own(next)) {
            self.state.borrow_mut().graph.updates.push((state, next));
        }
    }

    /// Calls a function of the text form, or an op that was [defined](Builder::define), by its name. Attributes are in the order of its signature, and
    /// those that are left out or [`Datum::Absent`] have their defaults.
    #[track_caller]
    pub fn call<'g>(&'g self, name: &str, operands: &[Expr<'g>], attributes: &[Datum]) -> Expr<'g> {
        if self.status().is_err() {
            return Expr::failed(self);
        }
        let _call = self.enter();
        let definitions = self.definitions();
        if let Some(definition) = definitions.get(name) {
            return self.call_defined(definition, operands, attributes);
        }
        let Some(function) = Function::named(name, Language::Programs) else {
            let built_in = Function::all(Language::Programs).map(|function| function.name);
            let nearest = nearest_name(name, definitions.names().chain(built_in.map(|name| name as &str)));
            let help = nearest.map(|nearest| format!("\nhelp: did you mean `{nearest}`?"));
            return self.fail(format!("there is no function `{name}`{}", help.unwrap_or_default()));
        };
        let operands: Vec<Item<'g>> = operands.iter().copied().map(Item::Tensor).collect();
        match function.build(self, &operands, attributes, name) {
            Ok(result) => result,
            Err(cause) => self.fail(cause),
        }
    }

    /// Names the node of the user's model that the next ops come from. Until then it is the caller's line.
    pub fn set_origin(&self, name: &str) {
        self.set_origins(Origins::named(name));
    }

    /// Drops what no output needs, verifies the rest, and reports the first mistake.
    #[track_caller]
    pub fn finish(&self) -> Result<Graph, BuildError> {
        self.status()?;
        let graph = self.inspect(Graph::compacted);
        graph
            .verify()
            .map_err(|error| BuildError { place: format!("node `{}`", error.node), cause: error.cause })?;
        Ok(graph)
    }

    /// The first mistake so far.
    pub fn status(&self) -> Result<(), BuildError> {
        self.state.borrow().error.clone().map_or(Ok(()), Err)
    }

    /// Forgets the first mistake and returns it, so that building can go on.
    pub fn take_error(&self) -> Option<BuildError> {
        self.state.borrow_mut().error.take()
    }

    /// The expression for what [`Expr::value`] gave, which must be of this builder.
    pub fn expr(&self, value: Value) -> Expr<'_> {
        Expr { builder: self, value: Some(value) }
    }
}

#[cfg(test)]
mod tests;
