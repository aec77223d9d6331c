//! Rewrites a graph into the ops that its devices run: primitives, and the products that a back end takes.
//!
//! Invariant of the result: it is well typed, no view has a view as its operand, no computed value is certainly empty,
//! and each output and each new state has a node of its own to fill its buffer.

mod attention;
mod bytes;
mod codes;
mod composites;
mod encodings;
mod group_norm;
mod integers;
mod layouts;
mod parts;
mod products;
mod reductions;
mod scatters;
mod transposed;
mod variances;

use std::cell::RefCell;

use rustc_hash::{FxHashMap, FxHashSet};
use tensmith_ir::builder::expand::Reduction;
use tensmith_ir::builder::expand::suppress_in_steps;
use tensmith_ir::builder::expand_blocks;
use tensmith_ir::{
    Arrange, BinaryOp, Bindings, BlockFormat, BuildError, Builder, Dim, Expr, Graph, Node, Numerics, Op,
    Origins, Value, View,
};
use tensmith_schedule::{DeviceId, Kind, Need, Target};

use self::attention::Softmax;
use self::variances::Variances;
use crate::contraction::{Attention, Sources};
use crate::fusion::{self, Class};

/// What decomposition needs to know besides the graph and its devices.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Freedoms {
    pub numerics: Numerics,
    /// Whether attention that the model spells out becomes one step.
    pub finds_attention: bool,
}

/// A decomposed graph, with the device of each node. It may hold dead nodes.
pub(crate) struct Placed<'a> {
    pub graph: Graph,
    pub devices: Vec<DeviceId>,
    pub targets: &'a [Target],
    /// What the step for each product reads.
    pub sources: FxHashMap<Value, Sources>,
    /// The scatters whose equal indices follow each other.
    pub sorted_scatters: FxHashSet<Value>,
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

    /// The values that computing `value` reads: its operands, unless it is a product.
    pub fn reads(&self, value: Value) -> &[Value] {
        self.sources.get(&value).map_or(&self.graph[value].operands, |sources| &sources.reads)
    }

    /// Each of [`Placed::reads`] that has to be in memory, and the layout that it needs there.
    pub fn needs(&self, value: Value) -> impl Iterator<Item = (Value, Need)> {
        let op = &self.graph[value].op;
        let sources = self.sources.get(&value);
        let stored = self.reads(value).iter().enumerate().filter(|(at, _)| Class::reads_memory(op, *at));
        stored.map(move |(position, &operand)| match sources {
            Some(sources) => (operand, sources.needs[position]),
            None if Class::of(op) == Class::Control => (operand, Need::Whole),
            None => (operand, Need::Strided),
        })
    }

    /// The first value whose type does not follow from its operands. There is none, unless by a bug.
    pub fn ill_typed(&self) -> Option<Value> {
        let follows = |node: &Node| node.op.infer(&self.graph.types(&node.operands)).as_ref() == Ok(&node.ty);
        self.graph.nodes().find(|(_, node)| !follows(node)).map(|(value, _)| value)
    }

    /// The attention whose result `value` is.
    pub fn attention(&self, value: Value) -> Option<&Attention> {
        self.sources.get(&value)?.attention.as_ref()
    }

    /// Whether `value` is a product that pointwise ops may join.
    pub fn takes_epilogue(&self, value: Value) -> bool {
        self.sources.get(&value).is_some_and(|sources| sources.takes_epilogue)
    }
}

pub(crate) fn decompose<'a>(
    graph: &Graph,
    device_of: &dyn Fn(Value) -> DeviceId,
    targets: &'a [Target],
    typical: &Bindings,
    freedoms: Freedoms,
) -> Result<Placed<'a>, BuildError> {
    let g = Builder::new();
    let notes = RefCell::new(Notes::default());
    let is_constant = graph.constant_values();
    let variances = Variances::of(graph);
    let mut built: Vec<Expr<'_>> = Vec::with_capacity(graph.len());
    let mut devices = Vec::new();
    for (value, node) in graph.nodes() {
        g.set_origins(node.origins.clone());
        let operands: Vec<Expr<'_>> = node.operands.iter().map(|operand| built[operand.0]).collect();
        // A product by weights is faster by itself, since they are packed once.
        let ends_in_weights = node.operands.last().is_some_and(|last| is_constant[last.0]);
        let decomposer = Decomposer {
            g: &g,
            target: &targets[device_of(value).0],
            device: device_of(value),
            devices: &devices,
            typical,
            numerics: freedoms.numerics,
            finds_attention: freedoms.finds_attention && !ends_in_weights,
            notes: &notes,
        };
        let from_parts = variances.decompose(&decomposer, graph, value, &built);
        built.push(from_parts.unwrap_or_else(|| decomposer.node(node, &operands)));
        devices.resize(g.inspect(Graph::len), device_of(value));
    }
    graph.outputs.iter().for_each(|output| g.output(&output.name, built[output.value.0]));
    graph.updates.iter().for_each(|(state, next)| g.update_state(built[state.0], built[next.0]));

    let Notes { sources, unfused, sorted_scatters, .. } = notes.into_inner();
    let mut placed = Placed { graph: g.into_graph()?, devices, targets, sources, sorted_scatters };
    give_results_their_own_nodes(&mut placed);
    unfuse_where_scores_are_read(&mut placed, unfused);
    Ok(placed)
}

/// What later nodes need to know of those that have been decomposed.
#[derive(Default)]
struct Notes<'g> {
    /// For each value that is an expansion of quantized blocks, those blocks.
    blocks: FxHashMap<Value, (Expr<'g>, BlockFormat)>,
    /// The same, by the value under the expansion's view, if that is a reshape.
    expansions: FxHashMap<Value, (Expr<'g>, BlockFormat)>,
    /// By their results.
    softmaxes: FxHashMap<Value, Softmax<'g>>,
    sources: FxHashMap<Value, Sources>,
    sorted_scatters: FxHashSet<Value>,
    /// For the second product of each attention, what it would read by itself.
    unfused: Vec<(Value, Sources)>,
    /// Whether each value depends on constants alone, as far as anyone has asked.
    is_constant: Vec<bool>,
}

struct Decomposer<'g, 'a> {
    g: &'g Builder,
    target: &'a Target,
    device: DeviceId,
    /// Of the values that earlier nodes became.
    devices: &'a [DeviceId],
    /// The sizes that work is shared out for.
    typical: &'a Bindings,
    numerics: Numerics,
    finds_attention: bool,
    notes: &'a RefCell<Notes<'g>>,
}

impl<'g> Decomposer<'g, '_> {
    fn node(&self, node: &Node, operands: &[Expr<'g>]) -> Expr<'g> {
        let is_source = matches!(node.op, Op::Input(_) | Op::If(_) | Op::Loop(_));
        if node.ty.shape.contains(&Dim::ZERO) && !is_source {
            return self.g.scalar(node.ty.dtype, 0.0).broadcast(&node.ty.shape);
        }
        if let Some(axes) = Reduction::axes_of(&node.op)
            && let Some(&[once]) = self.without_repeats_but(axes, operands, &operands[0].shape()).as_deref()
            && let Ok(ty) = node.op.infer(&[&once.ty()])
        {
            // Rows that are copies of each other have one result.
            return self.node(&Node { ty, ..node.clone() }, &[once]).broadcast(&node.ty.shape);
        }
        match &node.op {
            Op::View(view) => operands[0].view(view.clone()),
            Op::Dequantize(format) => self.expand(operands[0], *format),
            Op::ConvTransposed(spec) => self.conv_transposed(operands, spec).coerce(&node.ty.shape),
            Op::Suppress { most } if self.target.is_gpu() => {
                suppress_in_steps(std::array::from_fn(|position| operands[position]), *most)
            }
            Op::Conv(spec) if self.reads_planes(operands, spec) => self.by_planes(operands, spec),
            Op::Reduce { op, axes } => self.reduce_in_stages(*op, operands[0], axes),
            Op::Scan { axis, .. } if node.ty.shape[*axis] == Dim::ONE => operands[0],
            Op::Scan { op, axis } => self.scan_in_stages(*op, operands[0], *axis),
            Op::Scatter { axis, .. } if self.sorting_pays(operands[1], *axis) => {
                self.sorted_scatter(&node.op, operands, *axis)
            }
            Op::Binary(BinaryOp::Add) if let Some(fused) = self.log_total(operands[0], operands[1]) => fused,
            op if op.is_pointwise() => self.pointwise(op, operands, &node.ty.shape),
            op => self.apply(op.clone(), operands).coerce(&node.ty.shape),
        }
    }

    /// `op` as it is if it is a primitive or the device takes it whole, and otherwise its parts.
    fn apply(&self, op: Op, operands: &[Expr<'g>]) -> Expr<'g> {
        let types: Vec<_> = operands.iter().map(|operand| operand.ty()).collect();
        let Ok(result) = op.infer(&types.iter().collect::<Vec<_>>()) else {
            return self.g.apply(op, operands);
        };
        if let Some(scaled_sums) = self.in_bytes(&op, operands) {
            return scaled_sums;
        }
        if let Some(whole) = self.contraction(&op, operands, result.dtype) {
            return whole;
        }
        let parts = self.product_in_parts(&op, operands).or_else(|| self.composite(&op, operands));
        parts.map_or_else(|| self.g.apply(op, operands), |parts| parts.cast(result.dtype))
    }

    fn expand(&self, blocks: Expr<'g>, format: BlockFormat) -> Expr<'g> {
        let expanded = expand_blocks(blocks, format);
        let (base, view) = under_view(expanded);
        let mut notes = self.notes.borrow_mut();
        notes.blocks.extend(expanded.value().map(|value| (value, (blocks, format))));
        if view.is_reshape(&base.shape()) {
            notes.expansions.extend(base.value().map(|value| (value, (blocks, format))));
        }
        expanded
    }

    /// Computes once what every operand repeats, and repeats the result instead.
    fn pointwise(&self, op: &Op, operands: &[Expr<'g>], shape: &[Dim]) -> Expr<'g> {
        match self.without_repeats(operands, shape) {
            Some(narrowed) => self.g.apply(op.clone(), &narrowed).broadcast(shape),
            None => self.g.apply(op.clone(), operands),
        }
    }

    /// The operands with size 1 on each axis along which they all repeat, if there is one.
    fn without_repeats(&self, operands: &[Expr<'g>], shape: &[Dim]) -> Option<Vec<Expr<'g>>> {
        self.without_repeats_but(&[], operands, shape)
    }

    /// The same, with the axes `kept` as they are.
    fn without_repeats_but(
        &self,
        kept: &[usize],
        operands: &[Expr<'g>],
        shape: &[Dim],
    ) -> Option<Vec<Expr<'g>>> {
        let mut repeated: Vec<bool> = shape.iter().map(|&size| size != Dim::ONE).collect();
        kept.iter().for_each(|&axis| repeated[axis] = false);
        for operand in operands {
            let (Op::View(view), _) = operand.definition()? else { return None };
            for (all, &stride) in repeated.iter_mut().zip(&view.top().strides) {
                *all &= stride == Dim::ZERO;
            }
        }
        if !repeated.contains(&true) {
            return None;
        }
        let narrow = shape.iter().zip(repeated).map(|(&size, repeats)| if repeats { Dim::ONE } else { size });
        let corner = View::strided(narrow.collect(), tensmith_ir::contiguous_strides(shape), Dim::ZERO);
        let narrowed: Vec<Expr<'g>> = operands.iter().map(|operand| operand.view(corner.clone())).collect();
        // An axis that may be empty can be all that keeps a view from reading an empty tensor.
        let is_safe = |x: &Expr<'g>| {
            x.value().is_some_and(|x| self.g.inspect(|graph| graph.bounds_checks(x).is_empty()))
        };
        narrowed.iter().all(is_safe).then_some(narrowed)
    }

    /// Whether a value is computed on the device of the node at hand.
    fn is_here(&self, x: Expr<'g>) -> bool {
        x.value().is_some_and(|value| self.devices.get(value.0).is_none_or(|&device| device == self.device))
    }

    fn is_constant(&self, x: Expr<'g>) -> bool {
        let known = &mut self.notes.borrow_mut().is_constant;
        self.g.inspect(|graph| graph.extend_constant_values(known));
        x.value().is_some_and(|value| known[value.0])
    }

    fn origins_of(&self, values: impl Iterator<Item = Value>) -> Origins {
        let mut origins = Origins::default();
        let mut values: Vec<Value> = values.collect();
        values.arrange();
        self.g.inspect(|graph| values.iter().for_each(|&value| origins.merge(&graph[value].origins)));
        origins
    }

    fn fuses_epilogue(&self, kind: &Kind) -> bool {
        self.target.backend.fuses_epilogue(kind)
    }
}

/// The value under `x`, and the view of it that `x` is.
fn under_view(x: Expr<'_>) -> (Expr<'_>, View) {
    match x.definition() {
        Some((Op::View(view), operands)) => (operands[0], view),
        _ => (x, View::contiguous(&x.shape())),
    }
}

/// One step for attention is no gain if its scores or weights are stored for another reader anyway.
fn unfuse_where_scores_are_read(placed: &mut Placed<'_>, mut unfused: Vec<(Value, Sources)>) {
    while !unfused.is_empty() {
        let usage = fusion::count_uses(placed);
        let is_read = |attention: &Attention| attention.absorbed.iter().any(|value| usage[value.0].uses > 0);
        let spoiled: Vec<_> =
            unfused.extract_if(.., |(value, _)| placed.attention(*value).is_some_and(is_read)).collect();
        if spoiled.is_empty() {
            return;
        }
        placed.sources.extend(spoiled);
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
