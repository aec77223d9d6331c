//! Finds the batches of sequences in a graph. The keys of a masked softmax are tokens, and so are the rows of
//! all that leads to them or comes of them row by row.
//!
//! What is found here only says where to look. Whether a row can be left out is proved in [`super::demand`].

use rustc_hash::FxHashMap;
use tensmith_ir::{Arrange, Dim, Expr, Graph, Node, Op, ReduceOp, Value};

use super::flow::{as_projection, backward, forward, is_product};
use super::gap::{NARROW_GAP, WIDE_GAP, grows_with_inputs};
use super::masks::{Biases, Masks, under_views};
use super::rows::Rows;

/// Scores have rows for their queries and for their keys. Nothing has a use for many more.
const MOST_ROWS: usize = 3;

/// The tokens of a graph.
pub(super) struct Tokens<'g> {
    /// For each batch, the node in which it was found, and the rows of that one's keys.
    pub batches: Vec<(Value, Rows)>,
    /// For each value, the ways in which it divides into rows of tokens.
    pub rows: Vec<Vec<Rows>>,
    /// Each softmax, attention op and maximum that runs over tokens under a mask.
    pub masked: FxHashMap<Value, Masked<'g>>,
}

/// The mask of an op over keys.
#[derive(Clone, Copy)]
pub(super) struct Masked<'g> {
    /// The rows of the scores, which for an attention op have the shape of its mask.
    pub keys: Rows,
    /// What is added to the scores, in the frame of the keys.
    pub offset: Expr<'g>,
    /// How far under the others an offset must be to hide its key.
    pub gap: f64,
}

impl<'g> Tokens<'g> {
    pub fn find(masks: &Masks<'g>) -> Tokens<'g> {
        let graph = masks.graph;
        let users = graph.users();
        let grows = grows_with_inputs(masks);
        let rows = vec![Vec::new(); graph.len()];
        let mut tokens = Tokens { batches: Vec::new(), rows, masked: FxHashMap::default() };
        for (value, node) in graph.nodes().filter(|(value, _)| masks.is_activation(*value)) {
            let Some((keys, axis)) = keys_of(masks, node, &users) else { continue };
            let shape = &graph[keys].ty.shape;
            let known = tokens.rows[keys.0].iter().copied().find(|rows| rows.token_axis(shape) == Some(axis));
            let anew = || {
                let is_attention = matches!(node.op, Op::Softmax { .. } | Op::Attention(_));
                let sequences =
                    projected_rows(masks, keys).filter(|_| is_attention)?.exact_div(shape[axis])?;
                Rows::along(tokens.batches.len(), sequences, shape, axis)
            };
            let Some(rows) = known.or_else(anew) else { continue };
            let Some((scores, offset)) = mask_of(masks, node, rows) else { continue };
            let may_be_large = node.operands.iter().take(2).any(|operand| grows[operand.0]);
            let gap = if may_be_large { WIDE_GAP } else { NARROW_GAP };
            tokens.masked.insert(value, Masked { keys: scores, offset, gap });
            if known.is_none() {
                tokens.batches.push((value, rows));
                tokens.spread(masks, &users, keys, rows);
            }
        }
        tokens
    }

    /// The masks over the keys of one batch, in the order of the graph.
    pub fn masks_of(&self, batch: usize) -> Vec<(Value, Masked<'g>)> {
        let own = self.masked.iter().filter(|(_, masked)| masked.keys.batch == batch);
        let mut own: Vec<_> = own.map(|(&value, &masked)| (value, masked)).collect();
        own.arrange_by_key(|&(value, _)| value);
        own
    }

    fn spread(&mut self, masks: &Masks<'_>, users: &[Vec<Value>], start: Value, rows: Rows) {
        let graph = masks.graph;
        let mut pending = vec![(start, rows)];
        while let Some((value, rows)) = pending.pop() {
            let known = &mut self.rows[value.0];
            if known.contains(&rows) || known.len() == MOST_ROWS {
                continue;
            }
            known.push(rows);

            // The first layer's input is no activation, and it is all that joins the queries to the keys.
            let node = &graph[value];
            let projected = as_projection(graph, node).map(|[rows, _]| rows);
            for (position, &operand) in node.operands.iter().enumerate() {
                if masks.is_activation(operand) || projected == Some(operand) || is_view(node) {
                    pending.extend(backward(graph, node, position, rows).map(|rows| (operand, rows)));
                }
            }
            for &user in users[value.0].iter().filter(|&&x| masks.is_activation(x) || is_view(&graph[x])) {
                let node = &graph[user];
                for position in (0..node.operands.len()).filter(|&position| node.operands[position] == value)
                {
                    pending.extend(forward(graph, node, position, rows).map(|rows| (user, rows)));
                }
            }
        }
    }
}

fn is_view(node: &Node) -> bool {
    matches!(node.op, Op::View(_))
}

/// If `node` can ignore some keys, the operand that has them, and the axis that counts them.
fn keys_of(masks: &Masks<'_>, node: &Node, users: &[Vec<Value>]) -> Option<(Value, usize)> {
    match &node.op {
        Op::Softmax { axis } => Some((node.operands[0], *axis)),
        Op::Attention(_) if node.operands.len() > 3 => Some((node.operands[1], node.ty.rank() - 2)),
        Op::Reduce { op: ReduceOp::Max, axes } if axes.len() == 1 => {
            // A selection leaves rows out whatever it puts in their place, so it needs no help from here.
            let operand = node.operands[0];
            let is_selection = under_views(masks.g.expr(operand)).0.definition()?.0 == Op::Select;
            (!is_selection || feeds_softmax(masks.graph, users, operand)).then_some((operand, axes[0]))
        }
        _ => None,
    }
}

fn feeds_softmax(graph: &Graph, users: &[Vec<Value>], scores: Value) -> bool {
    let casts = users[scores.0].iter().filter(|&&user| matches!(graph[user].op, Op::Cast(_)));
    let mut readers = casts.chain([&scores]).flat_map(|value| &users[value.0]);
    readers.any(|&reader| matches!(graph[reader].op, Op::Softmax { .. }))
}

/// The number of rows of the linear layer that the keys come from.
fn projected_rows(masks: &Masks<'_>, mut keys: Value) -> Option<Dim> {
    loop {
        let node = &masks.graph[keys];
        if as_projection(masks.graph, node).is_some() {
            return Some(Dim::product(&node.ty.shape[..node.ty.rank() - 1]));
        }
        let mut activations = node.operands.iter().copied().filter(|&operand| masks.is_activation(operand));
        keys = if is_product(&node.op) { activations.next_back() } else { activations.next() }?;
    }
}

/// The keys among the scores of `node` and their offsets, given the rows of the operand that has the keys.
fn mask_of<'g>(masks: &Masks<'g>, node: &Node, rows: Rows) -> Option<(Rows, Expr<'g>)> {
    let (g, graph) = (masks.g, masks.graph);
    let Op::Attention(spec) = node.op else {
        let biases = if matches!(node.op, Op::Softmax { .. }) { Biases::Counted } else { Biases::Moderate };
        return Some((rows, masks.offset_of(g.expr(node.operands[0]), rows, biases)?));
    };
    if masks.is_activation(node.operands[3]) {
        return None;
    }
    let mut mask = g.expr(node.operands[3]);
    let keys = transposed(rows, &graph[node.operands[1]].ty.shape, &mask.shape(), 2)?;
    if spec.causal {
        let (queries, keys) = (mask.dim(-2), mask.dim(-1));
        let is_seen = g.iota(keys).le(g.iota(queries).unsqueeze(1) + (keys - queries));
        mask = is_seen.select(mask, f64::NEG_INFINITY);
    }
    Some((keys, masks.offset_of(mask, keys, Biases::Counted)?))
}

/// Rows whose tokens are `back` axes from the end of one matrix, as those on the other axis of another.
pub(super) fn transposed(rows: Rows, from: &[Dim], to: &[Dim], back: usize) -> Option<Rows> {
    let rank = from.len();
    if rank != to.len() || rows.token_axis(from) != Some(rank - back) {
        return None;
    }
    rows.moved(from, to, |axis| match rank - axis {
        3.. => Some(axis),
        own => (own == back).then_some(rank + back - 3),
    })
}
