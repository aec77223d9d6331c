//! Turns outputs that are the next run's inputs into state, so that a run writes only what changes.
//!
//! A value that grows, such as a cache of keys, becomes the start of a state that has room for a capacity.
//! Invariant: the length of that start is the input's own named size, which an empty input now has
//! as an axis. The caller gives it with each run.

use indexmap::IndexSet;
use rustc_hash::{FxHashMap, FxHashSet};
use tensmith_ir::{
    BuildError, Builder, DType, Dim, DimCheck, Expr, Graph, Node, Op, Relation, Slide, Symbol, Value,
};

/// How the name of such an empty input starts.
pub const LENGTH_PREFIX: &str = "the carried length ";

/// An output, and the input that it is in the next run.
#[derive(Clone, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct Carry {
    pub output: String,
    pub input: String,
}

/// A graph in which the carried values are state.
pub struct Carried {
    /// It has neither their inputs nor their outputs, and each state has the name of its input.
    pub graph: Graph,
    /// Each size that grows, with its value in the next run. In the first run it is 0.
    pub lengths: Vec<(Symbol, Dim)>,
}

/// Why values cannot be carried.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[allow(missing_docs)]
pub enum CarryError {
    #[error("`{}` cannot be carried to `{}`: {cause}", .carry.output, .carry.input)]
    Pair { carry: Carry, cause: String },
    #[error(transparent)]
    Build(#[from] BuildError),
}

/// A carry, as values of the graph.
struct Pair {
    input: Value,
    output: Value,
    growth: Option<Growth>,
}

#[derive(Clone, Copy)]
struct Growth {
    axis: usize,
    length: Symbol,
    next_length: Dim,
    capacity: Dim,
}

/// Makes state of each of `carries`. Those that grow get room for `capacity` positions.
pub fn carry(graph: &Graph, carries: &[Carry], capacity: Option<i64>) -> Result<Carried, CarryError> {
    let graph = &with_required_sizes(graph)?;
    let (mut pairs, mut lengths, mut limits) = (Vec::new(), Vec::<(Symbol, Dim)>::new(), Vec::new());
    for carry in carries {
        let refuse = |cause: String| CarryError::Pair { carry: carry.clone(), cause };
        let pair = Pair::find(graph, carry, capacity).map_err(refuse)?;
        if let Some(Growth { length, next_length, capacity, .. }) = pair.growth {
            match lengths.iter().find(|(known, _)| *known == length) {
                Some(&(_, other)) if other != next_length => {
                    return Err(refuse(format!(
                        "it makes `{}` {next_length}, and another {other}",
                        length.name()
                    )));
                }
                Some(_) => {}
                None => {
                    lengths.push((length, next_length));
                    limits.push(limit(carry, next_length, capacity));
                }
            }
        }
        pairs.push(pair);
    }
    let mut carried = rebuilt(graph, &pairs, carries)?;
    carried.checks.splice(0..0, limits.into_iter().chain(graph.checks.iter().cloned()));
    Ok(Carried { graph: carried.compacted(), lengths })
}

/// A check that is made whether or not any step needs the size.
fn limit(carry: &Carry, size: Dim, capacity: Dim) -> DimCheck {
    let name = format!("the capacity of {}", carry.input);
    DimCheck { is_guess: true, ..DimCheck::new(size, Relation::AtMost, capacity, name.into()) }
}

/// The graph without the named sizes that can have only one value, since no input may be left to give them.
fn with_required_sizes(graph: &Graph) -> Result<Graph, BuildError> {
    let mut required = FxHashMap::default();
    for check in graph.checks.iter().filter(|check| check.relation == Relation::Equal && !check.is_guess) {
        for (size, value) in [(check.left, check.right), (check.right, check.left)] {
            required.extend(size.as_symbol().zip(value.as_const()).map(|(size, value)| (size.name(), value)));
        }
    }
    let bound_late = graph.nodes().flat_map(|(_, node)| node.op.binds());
    bound_late.for_each(|symbol| _ = required.remove(symbol.name()));
    match required.is_empty() {
        true => Ok(graph.clone()),
        false => graph.with_dims(&|symbol| required.get(symbol.name()).map(|&value| value.into())),
    }
}

impl Pair {
    fn find(graph: &Graph, carry: &Carry, capacity: Option<i64>) -> Result<Pair, String> {
        let declared = graph.signature().zip(&graph.inputs).find(|(input, _)| input.name == carry.input);
        let (declared, &input) = declared.ok_or("the input has a default, which a run may leave it at")?;
        let output =
            graph.outputs.iter().find(|output| output.name == carry.output).ok_or("it is no output")?.value;
        let (before, after) = (&declared.ty, &graph[output].ty);
        if before.dtype != after.dtype || before.rank() != after.rank() || declared.strides.is_some() {
            return Err(format!("it is {after}, and the input must be row-major {before}"));
        }
        let changing: Vec<usize> =
            (0..before.rank()).filter(|&axis| before.shape[axis] != after.shape[axis]).collect();
        let growth = match changing[..] {
            [] => None,
            [axis] if let Some(length) = before.shape[axis].as_symbol() => {
                let capacity =
                    capacity.ok_or(format!("it grows along `{}`\nhelp: give a capacity", length.name()))?;
                Some(Growth { axis, length, next_length: after.shape[axis], capacity: capacity.into() })
            }
            _ => {
                return Err(format!(
                    "it is {after} and the input {before}, but only one named size may change"
                ));
            }
        };
        Ok(Pair { input, output, growth })
    }
}

fn rebuilt(graph: &Graph, pairs: &[Pair], carries: &[Carry]) -> Result<Graph, BuildError> {
    let g = Builder::new();
    let growing = growing_values(graph, pairs);
    let mut built: Vec<Option<Expr<'_>>> = vec![None; graph.len()];
    let lengths: IndexSet<Symbol> = pairs.iter().filter_map(|pair| Some(pair.growth?.length)).collect();
    for length in lengths {
        g.input(&format!("{LENGTH_PREFIX}{}", length.name()), DType::U8, [length.into(), Dim::ZERO]);
    }
    // For each growing value, the whole that it is the start of.
    let mut wholes: FxHashMap<Value, Expr<'_>> = FxHashMap::default();
    // The order of the inputs is part of the signature.
    for (value, node) in graph.inputs.iter().map(|&input| (input, &graph[input])).chain(graph.nodes()) {
        if built[value.0].is_some() {
            continue;
        }
        g.set_origins(node.origins.clone());
        let operands: Vec<Expr<'_>> = node.operands.iter().filter_map(|operand| built[operand.0]).collect();
        built[value.0] = Some(match (growing.get(&value), &node.op) {
            (Some(&growth), _) => {
                let beneath = node.operands.first().map(|first| wholes[first]);
                let whole = in_whole(&g, node, &operands, beneath, growth);
                wholes.insert(value, whole);
                whole.slice(growth.axis as isize, 0, node.ty.shape[growth.axis])
            }
            (None, Op::View(view)) => operands[0].view(view.clone()),
            (None, op) => g.apply_typed(op.clone(), &operands, node.ty.clone()),
        });
    }

    let built: Vec<Expr<'_>> = built.into_iter().flatten().collect();
    let is_carried = |name: &str| carries.iter().any(|carry| carry.output == name);
    for output in graph.outputs.iter().filter(|output| !is_carried(&output.name)) {
        g.output(&output.name, built[output.value.0]);
    }
    graph.updates.iter().for_each(|(state, next)| g.update_state(built[state.0], built[next.0]));
    for &Pair { input, output, growth } in pairs {
        g.set_origins(graph[output].origins.clone());
        let Some(growth) = growth else {
            g.update_state(built[input.0], built[output.0]);
            continue;
        };
        let state = wholes[&input];
        let next = match origin(graph, output, growth.axis) == input {
            true => wholes[&output],
            false => state.update(growth.axis as isize, 0, built[output.0]),
        };
        g.update_state(state, next);
    }
    g.into_graph()
}

/// The inputs that grow, and the values on the way to their outputs that only add to them or write over them.
fn growing_values(graph: &Graph, pairs: &[Pair]) -> FxHashMap<Value, Growth> {
    let mut growing = FxHashMap::default();
    for pair in pairs {
        let Some(growth) = pair.growth else { continue };
        let mut on_the_way: FxHashSet<Value> = [pair.input].into_iter().collect();
        if origin(graph, pair.output, growth.axis) == pair.input {
            on_the_way.extend(ancestry(graph, pair.output, growth.axis));
        }
        growing.extend(on_the_way.into_iter().map(|value| (value, growth)));
    }
    growing
}

fn origin(graph: &Graph, value: Value, axis: usize) -> Value {
    ancestry(graph, value, axis).last().unwrap_or(value)
}

/// `value`, what it extends along `axis`, what that extends, and so on.
fn ancestry(graph: &Graph, value: Value, axis: usize) -> impl Iterator<Item = Value> {
    std::iter::successors(Some(value), move |&value| {
        let extends = match &graph[value].op {
            &Op::Concat { axis: own } | &Op::Update { axis: own, .. } | &Op::Scatter { axis: own, .. } => {
                own == axis
            }
            Op::Pad { widths } => {
                let is_unpadded =
                    |(at, &width): (usize, &(Dim, Dim))| at == axis || width == Slide::DENSE.pad;
                widths[axis].0 == Dim::ZERO && widths.iter().enumerate().all(is_unpadded)
            }
            _ => false,
        };
        extends.then(|| graph[value].operands[0])
    })
}

/// Does a node of an [`ancestry`] on the whole that its first operand is the start of.
fn in_whole<'g>(
    g: &'g Builder,
    node: &Node,
    operands: &[Expr<'g>],
    beneath: Option<Expr<'g>>,
    Growth { axis, capacity, .. }: Growth,
) -> Expr<'g> {
    let with_length = |length: Dim| {
        let mut shape = node.ty.shape.clone();
        shape[axis] = length;
        shape
    };
    let along = axis as isize;
    match (&node.op, beneath) {
        (Op::Input(input), _) => g.input(&input.name, node.ty.dtype, with_length(capacity)),
        (Op::Concat { .. }, Some(mut whole)) => {
            let mut end = operands[0].dim(along);
            for &piece in &operands[1..] {
                whole = whole.update(along, end, piece);
                end = end + piece.dim(along);
            }
            whole
        }
        (Op::Pad { widths }, Some(whole)) => {
            whole.update(along, operands[0].dim(along), operands[1].broadcast(with_length(widths[axis].1)))
        }
        (&Op::Update { start, .. }, Some(whole)) => {
            let length = node.ty.shape[axis];
            if !g.require(start + operands[1].dim(along), Relation::AtMost, length) {
                return g.fail("the patch ends beyond what it is written over");
            }
            whole.update(along, start, operands[1])
        }
        (op, Some(whole)) => {
            // An index counts from the end of what is in use, and one beyond that must still fail the run.
            let length = node.ty.shape[axis];
            let given = operands[1].cast(DType::I64);
            let index = if operands[1].dtype().is_signed() {
                given.lt(0).select(given + length, given)
            } else {
                given
            };
            let index = (index.ge(0) & index.lt(length)).select(index, capacity);
            g.apply(op.clone(), &[whole, index, operands[2]])
        }
        (op, None) => unreachable!("`{}` extends no operand", op.name()),
    }
}
