//! The reference interpreter, which is the specification of every op.
//!
//! Invariant: it shares no arithmetic with the fast path. Floats are computed in `f64`, with `libm`
//! so that every host gives the same bits, and are rounded once for each op.

mod boxes;
mod compare;
mod control;
mod element;
mod movement;
mod ops;
mod products;
mod reference;
mod rows;
mod sample;
mod unrounded;

pub use compare::{Comparison, Difference, Tolerance, compare_tensors};
pub use element::{binary, compare, unary};
pub use ops::evaluate;
pub use reference::Reference;
pub use sample::{Values, lay_out, sample_inputs, sample_tensor};
pub use unrounded::unrounded;

use crate::{Bindings, DimError, Graph, Node, Op, Tensor, TensorError, Type, TypeError, Value};

/// Why one op has no result.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum Fault {
    #[error("the index {index} is out of range for an axis of size {size}")]
    IndexOutOfRange { index: i128, size: usize },
    #[error("an integer is divided by zero")]
    DivisionByZero,
    #[error("it reaches outside its operand")]
    OutOfBounds,
    #[error("expected {expected}, but found {found}")]
    WrongType { expected: String, found: String },
    #[error("`{0}` has a value only as part of a graph")]
    NeedsGraph(&'static str),
    #[error(transparent)]
    Dim(#[from] DimError),
    #[error(transparent)]
    Tensor(#[from] TensorError),
    #[error(transparent)]
    Type(#[from] TypeError),
}

/// Why a graph has no result.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum InterpretError {
    #[error("the program takes {takes} inputs, but {given} were given")]
    InputCount { takes: usize, given: usize },
    #[error("input `{name}`: {fault}")]
    Input { name: String, fault: Fault },
    #[error("node `{node}`: {fault}")]
    Node { node: String, fault: Fault },
    #[error(transparent)]
    Check(#[from] DimError),
}

/// What a run gives.
#[derive(Clone, Debug)]
pub struct Outcome {
    /// One tensor for each of [`Graph::outputs`].
    pub outputs: Vec<Tensor>,
    /// The new value of each of [`Graph::updates`].
    pub states: Vec<Tensor>,
    /// The sizes that the run bound.
    pub sizes: Bindings,
}

/// Runs a verified graph on one row-major tensor for each input of its signature, state included.
/// An input with strides is given by its elements, whatever their layout.
pub fn run(graph: &Graph, inputs: &[Tensor]) -> Result<Outcome, InterpretError> {
    run_observed(graph, inputs, &mut |_, _| {})
}

/// As [`run`], showing `observe` every tensor of the main graph as it is computed.
pub fn run_observed(
    graph: &Graph,
    inputs: &[Tensor],
    observe: &mut dyn FnMut(Value, &Tensor),
) -> Result<Outcome, InterpretError> {
    run_with(graph, inputs, Bindings::new(), &mut evaluate, observe)
}

/// What computes each op that needs no graph: [`evaluate`], or something wrapped around it.
type Evaluator<'a> = dyn FnMut(&Op, &[&Tensor], &Bindings) -> Result<Tensor, Fault> + 'a;

fn run_with(
    graph: &Graph,
    inputs: &[Tensor],
    mut sizes: Bindings,
    evaluator: &mut Evaluator<'_>,
    observe: &mut dyn FnMut(Value, &Tensor),
) -> Result<Outcome, InterpretError> {
    bind_inputs(graph, inputs, &mut sizes)?;
    test_checks(graph, &sizes)?;
    let last_use = last_uses(graph);
    // An `if` or a `loop` holds all of its results; any other node holds one tensor.
    let mut values: Vec<Vec<Tensor>> = vec![Vec::new(); graph.len()];
    for (input, tensor) in graph.inputs.iter().zip(inputs) {
        values[input.0].push(tensor.clone());
    }
    for (value, node) in graph.nodes() {
        for check in graph.bounds_checks(value).iter().filter(|check| check.is_bound_by(&sizes)) {
            check.test(&sizes)?;
        }
        values[value.0] = match &node.op {
            Op::Input(_) => std::mem::take(&mut values[value.0]),
            Op::Result { index, .. } => vec![values[node.operands[0].0][*index].clone()],
            _ => {
                let operands: Vec<&Tensor> = node.operands.iter().map(|x| &values[x.0][0]).collect();
                step(node, &operands, &mut sizes, evaluator)?
            }
        };
        if !node.op.binds().is_empty() {
            test_checks(graph, &sizes)?;
        }
        if node.op.regions().is_empty() {
            observe(value, &values[value.0][0]);
        }
        for dead in node.operands.iter().chain([&value]).filter(|x| last_use[x.0] == value.0) {
            values[dead.0].drain(..).for_each(|tensor| tensor.release());
        }
    }
    let mut outputs: Vec<Tensor> = graph.results().map(|value| values[value.0][0].clone()).collect();
    let states = outputs.split_off(graph.outputs.len());
    Ok(Outcome { outputs, states, sizes })
}

fn step(
    node: &Node,
    operands: &[&Tensor],
    sizes: &mut Bindings,
    evaluator: &mut Evaluator<'_>,
) -> Result<Vec<Tensor>, InterpretError> {
    let here = |fault: Fault| InterpretError::Node { node: node.origins.first().into(), fault };
    let results = match &node.op {
        Op::If(branches) => control::branch(branches, operands, sizes, evaluator)?,
        Op::Loop(spec) => control::repeat(spec, operands, sizes, evaluator, &here)?,
        Op::BindDim(symbol) => {
            sizes.bind(*symbol, operands[0].at(0).bits() as i64).map_err(|error| here(error.into()))?;
            return Ok(vec![operands[0].clone()]);
        }
        op => return Ok(vec![evaluator(op, operands, sizes).map_err(here)?]),
    };
    let declared = || node.op.results().iter().zip(&results);
    declared().try_for_each(|(ty, tensor)| bind_sizes(ty, tensor, sizes)).map_err(here)?;
    declared().try_for_each(|(ty, tensor)| check_type(ty, tensor, sizes)).map_err(here)?;
    Ok(results)
}

/// For each value, the position of the last node that needs it. Results are needed for good.
fn last_uses(graph: &Graph) -> Vec<usize> {
    let mut last_use: Vec<usize> = (0..graph.len()).collect();
    for (value, node) in graph.nodes() {
        node.operands.iter().for_each(|operand| last_use[operand.0] = value.0);
    }
    graph.results().for_each(|result| last_use[result.0] = usize::MAX);
    last_use
}

fn test_checks(graph: &Graph, sizes: &Bindings) -> Result<(), DimError> {
    graph.checks.iter().filter(|check| check.is_bound_by(sizes)).try_for_each(|check| check.test(sizes))
}

fn bind_inputs(graph: &Graph, inputs: &[Tensor], sizes: &mut Bindings) -> Result<(), InterpretError> {
    if inputs.len() != graph.inputs.len() {
        return Err(InterpretError::InputCount { takes: graph.inputs.len(), given: inputs.len() });
    }
    // All symbols bind before any shape is tested, since `n + 1` may come before `n`.
    let blame = |name: &str, fault| InterpretError::Input { name: name.into(), fault };
    for (input, tensor) in graph.signature().zip(inputs) {
        bind_sizes(&input.ty, tensor, sizes).map_err(|fault| blame(&input.name, fault))?;
    }
    for (input, tensor) in graph.signature().zip(inputs) {
        check_type(&input.ty, tensor, sizes).map_err(|fault| blame(&input.name, fault))?;
    }
    Ok(())
}

/// Gives a value to each symbol that is a whole axis of `ty` and has none yet.
fn bind_sizes(ty: &Type, tensor: &Tensor, sizes: &mut Bindings) -> Result<(), Fault> {
    if ty.rank() != tensor.shape().len() {
        return Err(wrong_type(ty.to_string(), tensor));
    }
    for (dim, &size) in ty.shape.iter().zip(tensor.shape()) {
        let Some(symbol) = dim.as_symbol() else { continue };
        match sizes.get(symbol) {
            // The name may have been bound with a wider range.
            Some(value) => symbol.admit(value)?,
            None => sizes.bind(symbol, size as i64)?,
        }
    }
    Ok(())
}

fn check_type(ty: &Type, tensor: &Tensor, sizes: &Bindings) -> Result<(), Fault> {
    if ty.dtype == tensor.dtype() && sizes.eval_shape(&ty.shape)? == tensor.shape() {
        return Ok(());
    }
    let is_static = ty.shape.iter().all(|dim| dim.as_const().is_some());
    Err(wrong_type(if is_static { ty.to_string() } else { format!("{ty} with {sizes}") }, tensor))
}

fn wrong_type(expected: String, found: &Tensor) -> Fault {
    Fault::WrongType { expected, found: type_of(found).to_string() }
}

fn type_of(tensor: &Tensor) -> Type {
    Type::new(tensor.dtype(), tensor.shape().iter().copied())
}

#[cfg(test)]
mod tests;
