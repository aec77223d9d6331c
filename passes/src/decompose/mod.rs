//! Rewrites a graph into the ops that its devices run: primitives, and library calls taken whole.
//!
//! Invariant of the result: no view has a view as its operand, no computed value is certainly empty,
//! and each output and each new state has a node of its own to fill its buffer.

mod composites;
mod products;
mod prologues;

use rustc_hash::{FxHashMap, FxHashSet};
use tensmith_ir::schedule::DeviceId;
use tensmith_ir::{
    BlockFormat, BuildError, Builder, Dim, Expr, Graph, Node, Op, ReduceOp, ReducedDim, Target, Type, Value,
    View,
};

/// A decomposed graph, with the device of each node. It may hold dead nodes.
pub(crate) struct Placed<'a> {
    pub graph: Graph,
    pub devices: Vec<DeviceId>,
    pub targets: &'a [Target],
}

impl Placed<'_> {
    pub fn target(&self, value: Value) -> &Target {
        &self.targets[self.devices[value.0].0]
    }

    /// The computed value or source under `value`, and the view that leads to it, if any.
    pub fn under_view(&self, value: Value) -> (Value, Option<&View>) {
        match &self.graph[value].op {
            Op::View(view) => (self.graph[value].operands[0], Some(view)),
            _ => (value, None),
        }
    }
}

pub(crate) fn decompose<'a>(
    graph: &Graph,
    device_of: &dyn Fn(Value) -> DeviceId,
    targets: &'a [Target],
) -> Result<Placed<'a>, BuildError> {
    let g = Builder::new();
    let (mut built, mut devices): (Vec<Expr<'_>>, _) = (Vec::with_capacity(graph.len()), Vec::new());
    let mut blocks = FxHashMap::default();
    for (value, node) in graph.nodes() {
        g.set_origins(node.origins.clone());
        let operands: Vec<Expr<'_>> = node.operands.iter().map(|operand| built[operand.0]).collect();
        let decomposer = Decomposer { g: &g, target: &targets[device_of(value).0], blocks: &blocks };
        let result = decomposer.node(node, &operands);
        if let (Op::Dequantize(format), Some(expanded)) = (&node.op, result.value()) {
            blocks.insert(expanded, (operands[0], *format));
        }
        built.push(result);
        devices.resize(g.inspect(Graph::len), device_of(value));
    }
    graph.outputs.iter().for_each(|output| g.output(&output.name, built[output.value.0]));
    graph.updates.iter().for_each(|(state, next)| g.update_state(built[state.0], built[next.0]));
    let mut placed = Placed { graph: g.into_graph()?, devices, targets };
    give_results_their_own_nodes(&mut placed);
    Ok(placed)
}

struct Decomposer<'g, 'a> {
    g: &'g Builder,
    target: &'a Target,
    /// For each expansion of quantized blocks, those blocks.
    blocks: &'a FxHashMap<Value, (Expr<'g>, BlockFormat)>,
}

impl<'g> Decomposer<'g, '_> {
    fn node(&self, node: &Node, operands: &[Expr<'g>]) -> Expr<'g> {
        let is_source = matches!(node.op, Op::Input(_) | Op::If(_) | Op::Loop(_));
        if node.ty.shape.contains(&Dim::ZERO) && !is_source {
            return self.g.scalar(node.ty.dtype, 0.0).broadcast(&node.ty.shape);
        }
        if let Some(call) = self.with_prologue(node, operands) {
            return call;
        }
        match &node.op {
            Op::View(view) => operands[0].view(view.clone()),
            Op::Dequantize(format) => operands[0].expand_blocks(*format),
            Op::Reduce { op, axes } => self.reduce_in_stages(*op, operands[0], axes),
            Op::Scan { axis, .. } if node.ty.shape[*axis] == Dim::ONE => operands[0],
            op if op.is_pointwise() => self.pointwise(op, operands, &node.ty.shape),
            op => self.apply(op.clone(), operands).coerce(&node.ty.shape),
        }
    }

    /// `op` as it is if it is a primitive or the device takes it whole, and otherwise its parts.
    fn apply(&self, op: Op, operands: &[Expr<'g>]) -> Expr<'g> {
        let types: Vec<Type> = operands.iter().map(|operand| operand.ty()).collect();
        let types: Vec<&Type> = types.iter().collect();
        let Ok(result) = op.infer(&types) else { return self.g.apply(op, operands) };
        if self.target.has_library_call(&op, &types, &result) {
            return self.library_call(op, operands, result.dtype);
        }
        let parts = self.product(&op, operands).or_else(|| self.composite(&op, operands));
        parts.map_or_else(|| self.g.apply(op, operands), |parts| parts.cast(result.dtype))
    }

    /// Computes once what every operand repeats, and repeats the result instead.
    fn pointwise(&self, op: &Op, operands: &[Expr<'g>], shape: &[Dim]) -> Expr<'g> {
        let mut repeated: Vec<bool> = shape.iter().map(|&size| size != Dim::ONE).collect();
        for operand in operands {
            let Some((Op::View(view), _)) = operand.definition() else {
                return self.g.apply(op.clone(), operands);
            };
            repeated
                .iter_mut()
                .zip(&view.top().strides)
                .for_each(|(all, &stride)| *all &= stride == Dim::ZERO);
        }
        if repeated.contains(&true) {
            let narrow =
                shape.iter().zip(repeated).map(|(&size, repeats)| if repeats { Dim::ONE } else { size });
            let corner = View::strided(narrow.collect(), tensmith_ir::contiguous_strides(shape), Dim::ZERO);
            let narrowed: Vec<Expr<'g>> =
                operands.iter().map(|operand| operand.view(corner.clone())).collect();
            // An axis that may be empty can be all that keeps a view from reading an empty tensor.
            let is_safe = |x: &Expr<'g>| {
                x.value().is_some_and(|x| self.g.inspect(|graph| graph.bounds_checks(x).is_empty()))
            };
            if narrowed.iter().all(is_safe) {
                return self.g.apply(op.clone(), &narrowed).broadcast(shape);
            }
        }
        self.g.apply(op.clone(), operands)
    }

    fn reduce(&self, op: ReduceOp, x: Expr<'g>, axes: &[usize]) -> Expr<'g> {
        let mut shape = x.shape();
        let long: Vec<isize> =
            axes.iter().filter(|&&axis| shape[axis] != Dim::ONE).map(|&axis| axis as isize).collect();
        if shape.contains(&Dim::ZERO) {
            axes.iter().for_each(|&axis| shape[axis] = Dim::ONE);
            return self.g.literal(op.identity(x.dtype())).broadcast(shape);
        }
        x.reduce(op, &long, ReducedDim::Keep)
    }

    /// A row runs on one thread, so a few very long rows are first reduced in parts.
    fn reduce_in_stages(&self, op: ReduceOp, x: Expr<'g>, axes: &[usize]) -> Expr<'g> {
        const LONG_ROW: i64 = 1 << 17;
        let enough_rows = if self.target.is_gpu() { 512 } else { 32 };
        let mut shape = x.shape();
        let length = axes.iter().fold(Dim::ONE, |length, &axis| length * shape[axis]);
        let rows = Dim::product(&shape).exact_div(length).and_then(Dim::as_const).filter(|&rows| rows > 0);
        let first = axes.iter().position(|&axis| shape[axis] != Dim::ONE);
        if let (Some(rows), Some(first), Some(LONG_ROW..)) = (rows, first, length.as_const()) {
            let axis = axes[first];
            if let Some((parts, part)) =
                (2..=enough_rows / rows).rev().find_map(|n| Some((n, shape[axis].exact_div(n)?)))
            {
                shape.splice(axis..=axis, [parts.into(), part]);
                let inner: Vec<usize> = axes[first..].iter().map(|axis| axis + 1).collect();
                let partial = self.reduce(op, x.cast(x.dtype().widened()).reshape(shape), &inner);
                return self.reduce(op, partial.squeeze(axis as isize + 1), &[axis]).cast(x.dtype());
            }
        }
        self.reduce(op, x, axes)
    }
}

/// Puts a copy (a cast to the same dtype) in front of each result that is a source, a view that moves
/// elements, or another result's value. Fusion removes the copy wherever a kernel can do the store.
fn give_results_their_own_nodes(placed: &mut Placed<'_>) {
    let constant = placed.graph.constant_values();
    let mut taken = FxHashSet::default();
    let results: Vec<Value> = placed.graph.results().collect();
    for (position, result) in results.into_iter().enumerate() {
        let (base, view) = placed.under_view(result);
        let is_computed =
            !constant[base.0] && !matches!(placed.graph[base].op, Op::Input(_) | Op::BindDim(_));
        if is_computed
            && view.is_none_or(|view| view.is_reshape(&placed.graph[base].ty.shape))
            && taken.insert(base)
        {
            continue;
        }
        let node = &placed.graph[result];
        let copy = Node { op: Op::Cast(node.ty.dtype), operands: vec![result], ..node.clone() };
        let copy = placed.graph.push_typed(copy);
        placed.devices.push(placed.devices[result.0]);
        match position.checked_sub(placed.graph.outputs.len()) {
            None => placed.graph.outputs[position].value = copy,
            Some(update) => placed.graph.updates[update].1 = copy,
        }
    }
}
