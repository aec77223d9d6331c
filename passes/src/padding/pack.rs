//! Rebuilds a graph so that row-wise ops run on the kept rows, packed as `[rows, features..]`.
//!
//! Packing starts at linear layers and goes on for as long as the ops are row-wise. Any other reader gets the
//! tensor in its own shape, with zeros in the dropped rows.

use tensmith_ir::{Arrange, BinaryOp, BuildError, Dim, Expr, Graph, Node, Op, Value, View};

use super::demand::{Demand, Shield};
use super::flow::{as_projection, backward, is_product};
use super::kept::{Kept, queries_of, scores_shape};
use super::masks::{Masks, splat, without_repeats};
use super::rows::{Frame, Rows, view_of_a_row};
use super::tokens::{Masked, Tokens};

/// For each value that can be computed packed, its rows.
pub(super) fn choose(masks: &Masks<'_>, tokens: &Tokens<'_>, demand: &Demand<'_>) -> Vec<Option<Rows>> {
    let graph = masks.graph;
    let mut packed: Vec<Option<Rows>> = vec![None; graph.len()];
    for (value, node) in graph.nodes() {
        if !demand.sinks[value.0].is_empty() || tokens.masked.contains_key(&value) {
            continue;
        }
        let is_linear =
            as_projection(graph, node).is_some_and(|[_, matrix]| tokens.rows[matrix.0].is_empty());
        let row_wise = match node.op {
            _ if is_linear => node.operands.len() - 1,
            Op::Gather { .. } | Op::Attention(_) => continue,
            ref op if is_product(op) => continue,
            _ => node.operands.len(),
        };
        let can_pack = |rows: &Rows| {
            let mut follows = is_linear;
            for (position, operand) in node.operands[..row_wise].iter().enumerate() {
                let is_harmless = node.op.is_pointwise() && !masks.is_activation(*operand);
                let Some(own) = backward(graph, node, position, *rows).or(is_harmless.then_some(*rows))
                else {
                    return false;
                };
                follows |= packed[operand.0] == Some(own);
            }
            follows && Frame::new(&node.ty.shape, *rows).is_some()
        };
        packed[value.0] = demand.rows[value.0].iter().copied().find(can_pack);
    }
    packed
}

pub(super) struct Packer<'g, 'a> {
    pub masks: &'a Masks<'g>,
    pub tokens: &'a Tokens<'g>,
    pub demand: &'a Demand<'g>,
    /// For each batch, its kept tokens, unless it is left as it is.
    pub kept: Vec<Option<Kept<'g>>>,
    /// What has become of each value so far.
    pub built: Vec<Built<'g>>,
}

#[derive(Clone, Copy)]
pub(super) enum Built<'g> {
    Whole(Expr<'g>),
    Packed(Expr<'g>, Rows),
}

impl<'g> Packer<'g, '_> {
    pub fn run(mut self, packed: &[Option<Rows>]) -> Result<Graph, BuildError> {
        let (g, graph) = (self.masks.g, self.masks.graph);
        // For each node of the builder, the node of the graph whose turn it runs in. What chooses the rows waits
        // until it is needed.
        let mut turns: Vec<usize> = (0..graph.len()).collect();
        turns.resize(g.inspect(Graph::len), usize::MAX);
        for (value, node) in graph.nodes() {
            g.set_origins(node.origins.clone());
            let built = match packed[value.0].and_then(|rows| Some((rows, self.kept[rows.batch]?))) {
                Some((rows, kept)) => Built::Packed(self.on_packed_rows(node, rows, kept), rows),
                None if self.masks.is_activation(value) => Built::Whole(self.on_all_rows(value, node)),
                None => Built::Whole(g.expr(value)),
            };
            self.built.push(built);
            turns.resize(g.inspect(Graph::len), value.0);
        }
        g.status()?;

        // Every row of a result is needed, so none is packed.
        let new = |value: Value| self.whole(value).value().expect("nothing has failed");
        let mut rebuilt = g.inspect(Graph::clone);
        rebuilt.outputs.iter_mut().for_each(|output| output.value = new(output.value));
        rebuilt.updates.iter_mut().for_each(|(_, next)| *next = new(*next));
        Ok(in_turns(&rebuilt, &turns).compacted())
    }

    fn on_packed_rows(&self, node: &Node, rows: Rows, kept: Kept<'g>) -> Expr<'g> {
        let graph = self.masks.graph;
        let frame = frame(&node.ty.shape, rows);
        let rows_of = |position: usize| backward(graph, node, position, rows).unwrap_or(rows);
        let operand = |position: usize| match as_projection(graph, node) {
            Some([_, matrix]) if position + 1 == node.operands.len() => self.whole(matrix),
            _ => self.packed(node.operands[position], rows_of(position), kept),
        };
        let operands: Vec<Expr<'g>> = (0..node.operands.len()).map(operand).collect();

        let mut op = node.op.clone();
        let renumber = |axis: &mut usize| *axis = 1 + frame.feature_axes[*axis].expect("rows pass this op");
        match &mut op {
            Op::View(view) => {
                let source = &graph[node.operands[0]].ty.shape;
                let mut row = view_of_a_row(view, source, rows_of(0), rows).expect("rows pass this view");
                row.shape.insert(0, kept.count);
                row.strides.insert(0, Dim::product(&operands[0].shape()[1..]));
                let viewed = operands[0].view(View::strided(row.shape, row.strides, row.offset));
                return viewed.reshape([&[kept.count], frame.features()].concat());
            }
            Op::Reduce { axes, .. } | Op::Mean { axes } => axes.iter_mut().for_each(renumber),
            Op::Scan { axis, .. }
            | Op::Concat { axis }
            | Op::Softmax { axis }
            | Op::LogSoftmax { axis }
            | Op::LayerNorm { axis, .. }
            | Op::RmsNorm { axis, .. } => renumber(axis),
            _ => {}
        }
        self.masks.g.apply(op, &operands)
    }

    fn on_all_rows(&self, value: Value, node: &Node) -> Expr<'g> {
        let mut operands: Vec<Expr<'g>> = node.operands.iter().map(|&operand| self.whole(operand)).collect();
        for sink in self.demand.sinks[value.0].iter().filter(|sink| sink.shield == Shield::Cleared) {
            let built = self.built[node.operands[sink.position].0];
            let is_clear = matches!(built, Built::Packed(_, rows) if rows == sink.rows);
            if let Some(kept) = self.kept[sink.rows.batch].filter(|_| !is_clear) {
                let x = operands[sink.position];
                operands[sink.position] = frame(&x.shape(), sink.rows).spread(kept.span.holds()).select(x, 0);
            }
        }
        if let Some((masked, scores)) = self.tokens.masked.get(&value).zip(operands.last_mut()) {
            *scores = self.hide_dropped(value, *masked, *scores);
        }
        match &node.op {
            Op::View(view) => operands[0].view(view.clone()),
            op => self.masks.g.apply(op.clone(), &operands),
        }
    }

    /// The scores, with minus infinity for each dropped key and all along each dropped query. Attention takes
    /// these comparisons as the bounds of its keys, and so does no work there.
    fn hide_dropped(&self, value: Value, masked: Masked<'g>, scores: Expr<'g>) -> Expr<'g> {
        let Some(Kept { span, .. }) = self.kept[masked.keys.batch] else { return scores };
        let shape = scores_shape(self.masks, value);
        let keys = frame(shape, masked.keys);
        let end = match queries_of(self.masks, self.demand, value, masked.keys) {
            Some(queries) => frame(shape, queries).spread(span.holds().select(span.end, 0)),
            None => keys.spread(span.end),
        };
        let index = keys.spread(span.index);
        let hide = |scores: Expr<'g>| {
            let from_first = keys.spread(span.first).le(index).select(scores, f64::NEG_INFINITY);
            index.lt(end).select(from_first, f64::NEG_INFINITY)
        };
        // A softmax of widened scores and the maximum that guards it must still read the same ones.
        match scores.definition() {
            Some((Op::Cast(dtype), narrow)) if narrow[0].dtype().is_half() => hide(narrow[0]).cast(dtype),
            _ => hide(scores),
        }
    }

    /// The kept rows of a value.
    fn packed(&self, value: Value, rows: Rows, kept: Kept<'g>) -> Expr<'g> {
        if let Built::Packed(packed, own) = self.built[value.0]
            && own == rows
        {
            return packed;
        }
        let frame = frame(&self.masks.graph[value].ty.shape, rows);
        let framed = self.whole(value).view(frame.view.clone());
        let distinct =
            if self.masks.is_activation(value) { without_repeats(framed) } else { self.masks.narrow(framed) };
        let shape = distinct.shape();
        let by_row = distinct.reshape([&[shape[0] * shape[1]], &shape[2..]].concat());
        let length = rows.token.size.maximum(1);
        let picked = match (shape[0] == rows.sequence.size, shape[1] == rows.token.size) {
            _ if by_row.dim(0) == Dim::ONE => by_row,
            (true, true) => by_row.take(0, kept.sources),
            (true, false) => by_row.take(0, kept.sources / length),
            (false, _) => by_row.take(0, kept.sources % length),
        };
        picked.broadcast([&[kept.count], frame.features()].concat())
    }

    /// A value in its own shape. If it is packed, its dropped rows are 0.
    fn whole(&self, value: Value) -> Expr<'g> {
        let (g, node) = (self.masks.g, &self.masks.graph[value]);
        let is_scale =
            |factor: Value| splat(g.expr(factor)).is_some_and(|factor| (factor as f32).is_normal());
        // Attention takes a scale on its queries and keys into its own, and reads shared heads where they lie.
        match (&node.op, &node.operands[..]) {
            _ if matches!(self.built[value.0], Built::Whole(_)) => self.unpacked(value),
            (Op::Binary(BinaryOp::Mul | BinaryOp::Div), &[x, factor]) if is_scale(factor) => {
                g.apply(node.op.clone(), &[self.unpacked(x), g.expr(factor)])
            }
            (Op::View(view), &[x]) if view.repeats() => self.unpacked(x).view(view.clone()),
            _ => self.unpacked(value),
        }
    }

    fn unpacked(&self, value: Value) -> Expr<'g> {
        match self.built[value.0] {
            Built::Whole(whole) => whole,
            Built::Packed(packed, rows) => {
                let kept = self.kept[rows.batch].expect("only a batch that drops tokens is packed");
                let frame = frame(&self.masks.graph[value].ty.shape, rows);
                let mut aligned = vec![Dim::ONE; packed.rank()];
                aligned[0] = rows.count();
                let spread = kept.span.holds().reshape(aligned).select(packed.take(0, kept.slots), 0);
                spread.view(frame.inverse)
            }
        }
    }
}

fn frame(shape: &[Dim], rows: Rows) -> Frame {
    Frame::new(shape, rows).expect("rows are carried only to shapes that hold them")
}

/// The same graph with its nodes sorted by their turns. [`Graph::compacted`] then puts operands first.
fn in_turns(graph: &Graph, turns: &[usize]) -> Graph {
    let mut order: Vec<usize> = (0..graph.len()).collect();
    order.arrange_by_key(|&position| turns[position]);
    let mut moved = vec![Value(0); graph.len()];
    order.iter().enumerate().for_each(|(new, &old)| moved[old] = Value(new));

    let mut sorted = Graph::default();
    for node in order.into_iter().map(|old| &graph[Value(old)]) {
        let operands = node.operands.iter().map(|operand| moved[operand.0]).collect();
        sorted.push_typed(Node { operands, ..node.clone() });
    }
    sorted.inputs = graph.inputs.iter().map(|input| moved[input.0]).collect();
    sorted.outputs = graph.outputs.clone();
    sorted.outputs.iter_mut().for_each(|output| output.value = moved[output.value.0]);
    sorted.updates = graph.updates.iter().map(|(state, next)| (moved[state.0], moved[next.0])).collect();
    sorted.checks = graph.checks.clone();
    sorted
}
