//! Works out, from the outputs back, the values of which only the rows of kept tokens can reach an output.
//!
//! Which tokens are kept is left to each run. The analysis gathers the conditions that their set must meet.
//!
//! Invariant: where a value's demand lists some rows, the outputs stay the same whatever the dropped ones of those
//! rows hold, NaN included, once each [`Sink`] has been given its [`Shield`].

use tensmith_ir::{BinaryOp, Bindings, Dim, Expr, Node, Op, Value};

use super::flow::{backward, forward, is_product};
use super::masks::{Masks, splat, without_repeats};
use super::rows::{Frame, Rows};
use super::tokens::{Tokens, transposed};

/// The most ops between a softmax and the product that it gives weights to.
const MOST_STEPS: usize = 16;

/// What the outputs need of each value.
pub(super) struct Demand<'g> {
    /// For each value, the rows of which only the kept ones are needed.
    pub rows: Vec<Vec<Rows>>,
    /// For each node, the operands whose dropped rows it ignores although its own result is needed there.
    pub sinks: Vec<Vec<Sink<'g>>>,
}

/// What is wanted of the outputs.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Outputs {
    Whole,
    /// Only the rows of kept tokens. This tells whether giving up the others would help.
    WithoutPadding,
}

/// An operand of which an op needs only some rows.
#[derive(Clone, Copy)]
pub(super) struct Sink<'g> {
    pub position: usize,
    pub rows: Rows,
    pub needs: Needs<'g>,
    pub shield: Shield,
}

/// The rows that a sink needs.
#[derive(Clone, Copy)]
pub(super) enum Needs<'g> {
    /// The keys that the masks of the batch let a needed query see.
    Seen,
    /// Those for which this `bool[sequences, tokens]` holds.
    Where(Expr<'g>),
    /// Those whose numbers are listed.
    Listed(Expr<'g>),
}

/// What keeps the dropped rows from the result.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Shield {
    /// They are not read, or their scores are replaced.
    Unread,
    /// They are multiplied by 0, so they are cleared first.
    Cleared,
}

impl<'g> Demand<'g> {
    pub fn of(masks: &Masks<'g>, tokens: &Tokens<'g>, sizes: &Bindings, outputs: Outputs) -> Demand<'g> {
        let graph = masks.graph;
        let finder = SinkFinder { masks, tokens, sizes };
        // `None` until a reader has been seen.
        let mut demands: Vec<Option<Vec<Rows>>> = vec![None; graph.len()];
        graph.results().for_each(|result| demands[result.0] = Some(Vec::new()));
        for output in graph.outputs.iter().filter(|_| outputs == Outputs::WithoutPadding) {
            demands[output.value.0] = Some(tokens.rows[output.value.0].clone());
        }
        let mut sinks = vec![Vec::new(); graph.len()];
        for (value, node) in graph.nodes().rev() {
            let own = demands[value.0].clone().unwrap_or_default();
            for (position, &operand) in node.operands.iter().enumerate() {
                if !masks.is_activation(operand) {
                    continue;
                }
                let mut needed: Vec<Rows> =
                    own.iter().filter_map(|&rows| backward(graph, node, position, rows)).collect();
                for &rows in &tokens.rows[operand.0] {
                    if !needed.contains(&rows)
                        && let Some((needs, shield)) = finder.sink(value, position, rows)
                    {
                        needed.push(rows);
                        sinks[value.0].push(Sink { position, rows, needs, shield });
                    }
                }
                demands[operand.0].get_or_insert_with(|| needed.clone()).retain(|rows| needed.contains(rows));
            }
        }

        let rows: Vec<Vec<Rows>> = demands.into_iter().map(Option::unwrap_or_default).collect();
        // A sink is of no use if another reader needs every row.
        for (value, node) in graph.nodes() {
            sinks[value.0]
                .retain(|sink: &Sink<'_>| rows[node.operands[sink.position].0].contains(&sink.rows));
        }
        Demand { rows, sinks }
    }
}

struct SinkFinder<'g, 'a> {
    masks: &'a Masks<'g>,
    tokens: &'a Tokens<'g>,
    sizes: &'a Bindings,
}

impl<'g> SinkFinder<'g, '_> {
    fn sink(&self, value: Value, position: usize, rows: Rows) -> Option<(Needs<'g>, Shield)> {
        let graph = self.masks.graph;
        let node = &graph[value];
        let shape = |position: usize| &graph[node.operands[position]].ty.shape[..];
        let has_keys = |keys: Rows| self.tokens.masked.get(&value).is_some_and(|masked| masked.keys == keys);
        let times = |factor: Value, rows: Rows| Some((self.nonzero_rows(factor, rows)?, Shield::Cleared));
        match &node.op {
            Op::Softmax { .. } | Op::Reduce { .. } => has_keys(rows).then_some((Needs::Seen, Shield::Unread)),
            Op::Attention(_) if node.operands.len() > 3 && (1..=2).contains(&position) => {
                has_keys(transposed(rows, shape(position), shape(3), 2)?)
                    .then_some((Needs::Seen, Shield::Cleared))
            }
            Op::Binary(BinaryOp::Mul) => times(node.operands[1 - position], rows),
            op if is_product(op) => {
                let (other, summed) = match node.operands.len() - position {
                    1 => (position - 1, 2),
                    2 => (position + 1, 1),
                    _ => return None,
                };
                times(node.operands[other], transposed(rows, shape(position), shape(other), summed)?)
            }
            Op::Select if position > 0 => {
                let unchosen = f64::from(position == 2);
                let chosen = self.masks.rows_other_than(node.operands[0], rows, unchosen)?;
                Some((Needs::Where(chosen), Shield::Unread))
            }
            Op::View(_) | Op::Gather { .. } if position == 0 && forward(graph, node, 0, rows).is_none() => {
                Some((Needs::Listed(self.picked_rows(node, rows)?), Shield::Unread))
            }
            _ => None,
        }
    }

    /// The rows in which a factor may be other than 0.
    fn nonzero_rows(&self, factor: Value, rows: Rows) -> Option<Needs<'g>> {
        if self.masks.is_activation(factor) {
            self.is_weight_of_keys(factor, rows, &mut 0).then_some(Needs::Seen)
        } else {
            self.masks.rows_other_than(factor, rows, 0.0).map(Needs::Where)
        }
    }

    /// Whether `value` comes from a masked softmax by ops that keep the weight of a hidden key at 0.
    fn is_weight_of_keys(&self, value: Value, keys: Rows, steps: &mut usize) -> bool {
        *steps += 1;
        let graph = self.masks.graph;
        let node = &graph[value];
        let is_zero = |position: usize| splat(self.masks.g.expr(node.operands[position])) == Some(0.0);
        let sources: &[usize] = match node.op {
            _ if *steps > MOST_STEPS => &[],
            Op::Softmax { .. } => {
                return self.tokens.masked.get(&value).is_some_and(|mask| mask.keys == keys);
            }
            Op::View(_) | Op::Cast(_) => &[0],
            Op::Binary(BinaryOp::Mul) => &[0, 1],
            Op::Select if is_zero(1) => &[2],
            Op::Select if is_zero(2) => &[1],
            _ => &[],
        };
        sources.iter().any(|&position| {
            backward(graph, node, position, keys)
                .is_some_and(|keys| self.is_weight_of_keys(node.operands[position], keys, steps))
        })
    }

    /// The numbers of the rows that a view or a gather reads, if they are few.
    fn picked_rows(&self, node: &Node, rows: Rows) -> Option<Expr<'g>> {
        let (g, graph) = (self.masks.g, self.masks.graph);
        g.set_origins(node.origins.clone());
        let frame = Frame::new(&graph[node.operands[0]].ty.shape, rows)?;
        let numbers = frame.spread(g.iota(rows.count()).reshape([rows.sequence.size, rows.token.size]));
        let (picked, most) = match node.op {
            Op::View(ref view) => (without_repeats(numbers.view(view.clone())), rows.count().floor_div(2)),
            Op::Gather { axis } if !self.masks.is_activation(node.operands[1]) => {
                let both = [without_repeats(numbers), self.masks.narrow(g.expr(node.operands[1]))];
                let mut shapes = both.map(Expr::shape);
                shapes[0][axis] = frame.inverse.shape()[axis];
                for other in (0..node.ty.rank()).filter(|&other| other != axis) {
                    if shapes.iter().any(|shape| shape[other] != Dim::ONE) {
                        shapes.iter_mut().for_each(|shape| shape[other] = node.ty.shape[other]);
                    }
                }
                let indices = both[1].broadcast(&shapes[1]);
                (both[0].broadcast(&shapes[0]).gather(axis as isize, indices), rows.count())
            }
            _ => return None,
        };
        let is_few = self.sizes.eval(picked.ty().element_count()).ok()? <= self.sizes.eval(most).ok()?;
        is_few.then(|| picked.flatten())
    }
}
