//! A tensor program: nodes in an order in which they can run.
//!
//! Invariant: a node comes after its operands, and after the node that binds any symbol it mentions.
//! [`Graph::verify`] checks this and the types.

use std::fmt;
use std::ops::Index;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use crate::dim::Dims;
use crate::{Bindings, DType, Dim, DimCheck, Input, Op, Symbol, TypeError, distinct};

/// A dtype and a shape.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[non_exhaustive]
pub struct Type {
    /// The element type.
    pub dtype: DType,
    /// The size of each axis.
    pub shape: Vec<Dim>,
}

impl Type {
    /// The type with this dtype and shape.
    pub fn new(dtype: DType, shape: impl IntoIterator<Item = impl Into<Dim>>) -> Type {
        Type { dtype, shape: shape.into_iter().map(Into::into).collect() }
    }

    /// The type of rank 0.
    pub fn scalar(dtype: DType) -> Type {
        Type { dtype, shape: Vec::new() }
    }

    /// The number of axes.
    pub fn rank(&self) -> usize {
        self.shape.len()
    }

    /// The number of elements.
    pub fn element_count(&self) -> Dim {
        Dim::product(&self.shape)
    }
}

impl fmt::Display for Type {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", self.dtype, Dims(&self.shape))
    }
}

/// The result of the node at this position of its graph.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Value(pub usize);

/// The names of the nodes of the user's model that something came from, without repeats. Cheap to clone.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Origins(Arc<Vec<Arc<str>>>);

impl Origins {
    /// More names than this tell a reader nothing, and would make merging quadratic.
    const LIMIT: usize = 64;

    /// One name.
    pub fn named(name: impl Into<Arc<str>>) -> Origins {
        Origins(Arc::new(vec![name.into()]))
    }

    /// Adds the names of `other` that are new.
    pub fn merge(&mut self, other: &Origins) {
        for name in other.names() {
            if self.0.len() < Origins::LIMIT && !self.0.contains(name) {
                Arc::make_mut(&mut self.0).push(name.clone());
            }
        }
    }

    /// The names, oldest first.
    pub fn names(&self) -> &[Arc<str>] {
        &self.0
    }

    /// The first name, for a message that has room for one.
    pub fn first(&self) -> &str {
        self.0.first().map_or("<unnamed>", |name| name)
    }
}

/// An op applied to operands.
#[derive(Clone, Debug)]
#[allow(missing_docs)]
pub struct Node {
    pub op: Op,
    pub operands: Vec<Value>,
    /// The result's type. That of an `if` or a `loop` is `bool[0]`: only [`Op::Result`] reads them.
    pub ty: Type,
    pub origins: Origins,
}

/// A named result of a graph.
#[derive(Clone, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct Output {
    pub name: String,
    pub value: Value,
}

/// A tensor program.
#[derive(Clone, Debug, Default)]
pub struct Graph {
    nodes: Vec<Node>,
    /// The input nodes, in the order of the signature.
    pub inputs: Vec<Value>,
    /// The results.
    pub outputs: Vec<Output>,
    /// Inputs that are state, each with the value that it holds after a run. They are not outputs.
    pub updates: Vec<(Value, Value)>,
    /// Conditions on sizes. Each is tested as soon as all of its symbols are bound.
    pub checks: Vec<DimCheck>,
}

impl Index<Value> for Graph {
    type Output = Node;
    fn index(&self, value: Value) -> &Node {
        &self.nodes[value.0]
    }
}

impl Graph {
    /// Appends a node and infers its type. An [`Op::Input`] joins the signature.
    pub fn push(&mut self, op: Op, operands: Vec<Value>, origins: Origins) -> Result<Value, TypeError> {
        let ty = op.infer(&self.types(&operands))?;
        Ok(self.push_typed(Node { op, operands, ty, origins }))
    }

    /// Appends a node whose type is already known.
    pub fn push_typed(&mut self, node: Node) -> Value {
        let value = Value(self.nodes.len());
        if matches!(node.op, Op::Input(_)) {
            self.inputs.push(value);
        }
        self.nodes.push(node);
        value
    }

    /// The number of nodes.
    pub fn len(&self) -> usize {
        self.nodes.len()
    }

    /// Whether there are no nodes.
    pub fn is_empty(&self) -> bool {
        self.nodes.is_empty()
    }

    /// The nodes in order, each with its value.
    pub fn nodes(&self) -> impl DoubleEndedIterator<Item = (Value, &Node)> + ExactSizeIterator {
        self.nodes.iter().enumerate().map(|(position, node)| (Value(position), node))
    }

    /// The types of `values`.
    pub fn types(&self, values: &[Value]) -> Vec<&Type> {
        values.iter().map(|&value| &self[value].ty).collect()
    }

    /// The declarations of the inputs, in order.
    pub fn signature(&self) -> impl Iterator<Item = &Arc<Input>> {
        self.inputs.iter().filter_map(|&value| match &self[value].op {
            Op::Input(input) => Some(input),
            _ => None,
        })
    }

    /// The values that a run must produce: the outputs, then the new states.
    pub fn results(&self) -> impl Iterator<Item = Value> + '_ {
        self.outputs.iter().map(|output| output.value).chain(self.updates.iter().map(|&(_, next)| next))
    }

    /// For each value, the nodes that read it, once for each operand.
    pub fn users(&self) -> Vec<Vec<Value>> {
        let mut users = vec![Vec::new(); self.len()];
        for (value, node) in self.nodes() {
            node.operands.iter().for_each(|operand| users[operand.0].push(value));
        }
        users
    }

    /// For each value, whether it depends on constants alone, and so can be computed once.
    pub fn constant_values(&self) -> Vec<bool> {
        let mut constant = Vec::with_capacity(self.len());
        self.extend_constant_values(&mut constant);
        constant
    }

    /// Brings [`Graph::constant_values`] up to date with the nodes that were added since.
    pub fn extend_constant_values(&self, constant: &mut Vec<bool>) {
        for node in &self.nodes[constant.len()..] {
            let varies = matches!(node.op, Op::Input(_) | Op::BindDim(_) | Op::If(_) | Op::Loop(_));
            constant.push(!varies && node.operands.iter().all(|x| constant[x.0]) && !node.op.has_symbols());
        }
    }

    /// Every symbol that the graph mentions, in order of name.
    pub fn symbols(&self) -> Vec<Symbol> {
        let mut symbols: Vec<Symbol> = self.nodes.iter().flat_map(|node| node.op.symbols()).collect();
        symbols.extend(self.nodes.iter().flat_map(|node| node.op.binds()));
        symbols.extend(
            self.checks.iter().flat_map(|check| [check.left.symbols(), check.right.symbols()].concat()),
        );
        distinct(symbols)
    }

    /// A plausible value for every symbol, for costs and for sample inputs. Those not in `given` get
    /// 1 if they lead an input of several axes that has no other symbol first, like a batch, and
    /// otherwise 64; then the nearest value that their range and their simple checks allow.
    pub fn typical_sizes(&self, given: &[(String, i64)]) -> Bindings {
        let leads = |symbol: Symbol, shape: &[Dim]| shape.len() > 1 && shape[0].as_symbol() == Some(symbol);
        let follows =
            |symbol: Symbol, shape: &[Dim]| shape.iter().skip(1).any(|dim| dim.symbols().contains(&symbol));
        let mut sizes = Bindings::new();
        for symbol in self.symbols() {
            let anywhere =
                |test: &dyn Fn(Symbol, &[Dim]) -> bool| self.signature().any(|x| test(symbol, &x.ty.shape));
            let mut size = if anywhere(&leads) && !anywhere(&follows) { 1 } else { 64 };
            for check in &self.checks {
                match (check.left.as_const(), check.right.as_const()) {
                    (_, Some(most)) if check.left.as_symbol() == Some(symbol) => size = size.min(most),
                    (Some(least), _) if check.right.as_symbol() == Some(symbol) => size = size.max(least),
                    _ => {}
                }
            }
            let size = given.iter().find(|(name, _)| name == symbol.name()).map_or(size, |&(_, size)| size);
            sizes.bind(symbol, size.clamp(symbol.least(), symbol.greatest())).expect("clamped to the range");
        }
        sizes
    }

    /// The graph without the nodes that no result or guess needs, in an order that meets the invariant.
    /// The inputs come first; other nodes keep their order where they can.
    ///
    /// This accepts nodes that come before the binder of one of their symbols, as extraction leaves them.
    pub fn compacted(&self) -> Graph {
        let binders: FxHashMap<Symbol, Value> = self
            .nodes()
            .flat_map(|(value, node)| node.op.binds().iter().map(move |&symbol| (symbol, value)))
            .collect();
        let needs = |value: Value| {
            let symbols = if binders.is_empty() { Vec::new() } else { self[value].op.symbols() };
            let bound = symbols.into_iter().filter_map(|symbol| binders.get(&symbol).copied());
            self[value].operands.iter().copied().chain(bound.filter(move |&binder| binder != value))
        };
        let mut live = vec![false; self.len()];
        let mut pending: Vec<Value> = self.results().collect();
        for guess in self.checks.iter().filter(|check| check.is_guess) {
            let symbols = guess.left.symbols().iter().chain(guess.right.symbols());
            pending.extend(symbols.filter_map(|symbol| binders.get(symbol)));
        }
        while let Some(value) = pending.pop() {
            if !std::mem::replace(&mut live[value.0], true) {
                pending.extend(needs(value));
            }
        }

        let mut compact = Graph::default();
        let (mut moved, mut entered) = (vec![None; self.len()], vec![false; self.len()]);
        pending.extend((0..self.len()).rev().map(Value).filter(|value| live[value.0]));
        pending.extend(self.inputs.iter().rev());
        while let Some(&value) = pending.last() {
            if !std::mem::replace(&mut entered[value.0], true) {
                pending.extend(needs(value).filter(|need| !entered[need.0]));
                continue;
            }
            pending.pop();
            if moved[value.0].is_none() {
                let operands = self[value].operands.iter().filter_map(|operand| moved[operand.0]).collect();
                moved[value.0] = Some(compact.push_typed(Node { operands, ..self[value].clone() }));
            }
        }
        let new = |value: Value| moved[value.0].expect("results and inputs are kept");
        compact.outputs =
            self.outputs.iter().map(|output| Output { value: new(output.value), ..output.clone() }).collect();
        compact.updates = self.updates.iter().map(|&(state, next)| (new(state), new(next))).collect();
        let is_bound = |symbol: &Symbol| binders.get(symbol).is_none_or(|binder| live[binder.0]);
        let applies =
            |check: &&DimCheck| check.left.symbols().iter().chain(check.right.symbols()).all(is_bound);
        compact.checks = self.checks.iter().filter(applies).cloned().collect();
        compact
    }
}
