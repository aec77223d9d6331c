//! The normal form: one spelling for what front ends spell differently, so that one pattern serves them all.
//!
//! - A plain `addmm` is `a @ b + bias`, which for half floats is computed wide and then rounded.
//! - The pointwise ops and concats after a convolution have their channels last, as it has.
//! - A weight that counts is an `iota`, and an identity matrix is `i == j`.

use std::sync::Arc;

use rustc_hash::FxHashSet;
use tensmith_ir::{BinaryOp, Builder, DType, Expr, Graph, Node, Numerics, Op, Scalar, Tensor, Value, View};

use super::rebuild::{rebuilt, unchanged};

/// A graph in normal form.
pub(super) struct Normal {
    pub graph: Graph,
    /// The user's nodes for each `addmm` that was taken apart.
    split: FxHashSet<Arc<str>>,
}

impl Normal {
    /// There is none if the graph is in that form already.
    pub fn of(graph: &Graph, numerics: Numerics) -> Option<Normal> {
        // In `f32` the two ops round twice.
        let is_split = |node: &Node| is_plain_addmm(node) && numerics >= Numerics::Reassociate;
        let may_change = |node: &Node| {
            is_split(node)
                || is_convolution(&node.op)
                || matches!(&node.op, Op::Constant(x) if Indices::held_by(x.tensor()).is_some())
        };
        if !graph.nodes().any(|(_, node)| may_change(node)) {
            return None;
        }
        let mut split = FxHashSet::default();
        let mut layouts = Layouts::default();
        let users = graph.users();
        let mut has_changed = false;
        let normal = rebuilt(graph, &mut |g, value, operands| {
            let node = &graph[value];
            let respelled = match &node.op {
                Op::Constant(constant) => {
                    Indices::held_by(constant.tensor()).map(|indices| indices.built(g, node))
                }
                _ if is_split(node) => {
                    split.extend(node.origins.names().iter().cloned());
                    let product = operands[1].matmul_to(operands[2], node.ty.dtype.widened());
                    Some((product + with_source(operands[0], Expr::widen)).cast(node.ty.dtype))
                }
                _ => layouts.with_channels_last(node, operands),
            };
            has_changed |= respelled.is_some();
            let result = respelled.unwrap_or_else(|| unchanged(g, node, operands));
            layouts.note(node, operands, result, users[value.0].len());
            Some(result)
        })?;
        has_changed.then_some(Normal { graph: normal, split })
    }

    /// `rewritten`, with each `addmm` whole again that the rules left as it was. It rounds once on any device.
    pub fn restored(&self, rewritten: Graph) -> Graph {
        let was_split = |node: &Node| {
            let names = node.origins.names();
            !names.is_empty() && names.iter().all(|name| self.split.contains(name))
        };
        if self.split.is_empty() {
            return rewritten;
        }
        let users = rewritten.users();
        let results: FxHashSet<Value> = rewritten.results().collect();
        let is_inner = |value: Value| {
            was_split(&rewritten[value]) && users[value.0].len() == 1 && !results.contains(&value)
        };
        // The dtype of the factors, if this is a sum that was an `addmm`.
        let dtype_of_split = |value: Value| {
            let sum = &rewritten[value];
            let (Op::Binary(BinaryOp::Add), &[product, _]) = (&sum.op, &sum.operands[..]) else {
                return None;
            };
            let (Op::MatMul { .. }, &[a, b]) = (&rewritten[product].op, &rewritten[product].operands[..])
            else {
                return None;
            };
            (was_split(sum) && is_inner(product) && rewritten[b].ty.rank() == 2)
                .then_some(rewritten[a].ty.dtype)
        };
        let whole = rebuilt(&rewritten, &mut |g, value, operands| {
            let node = &rewritten[value];
            let plain = unchanged(g, node, operands);
            let (sum, built) = match node.op {
                Op::Cast(_) if is_inner(node.operands[0]) => (node.operands[0], operands[0]),
                _ => (value, plain),
            };
            let is_addmm = dtype_of_split(sum) == Some(node.ty.dtype);
            Some(is_addmm.then(|| joined(built, node.ty.dtype)).flatten().unwrap_or(plain))
        });
        whole.unwrap_or(rewritten)
    }
}

pub(super) fn is_plain_addmm(node: &Node) -> bool {
    matches!(node.op, Op::AddMm { alpha, beta } if alpha.get() == 1.0 && beta.get() == 1.0)
}

/// The `addmm` in `dtype` that `sum` is the parts of, unless its bias has become one that is too wide for that.
fn joined(sum: Expr<'_>, dtype: DType) -> Option<Expr<'_>> {
    let (Op::Binary(_), terms) = sum.definition()? else { return None };
    let (_, factors) = terms[0].definition()?;
    let bias = with_source(terms[1], |wide| match wide.definition() {
        Some((Op::Cast(_), narrow)) if wide.dtype() != dtype => narrow[0],
        _ => wide,
    });
    (bias.dtype() == dtype).then(|| bias.addmm(factors[0], factors[1], 1.0, 1.0))
}

/// `x` with `change` made to what it is a view of, so that a broadcast stays one.
fn with_source<'g>(x: Expr<'g>, change: impl FnOnce(Expr<'g>) -> Expr<'g>) -> Expr<'g> {
    match x.definition() {
        Some((Op::View(view), sources)) => change(sources[0]).view(view),
        _ => change(x),
    }
}

fn is_convolution(op: &Op) -> bool {
    matches!(op, Op::Conv(_) | Op::ConvTransposed(_))
}

/// What is known of the values that have been built.
#[derive(Default)]
struct Layouts {
    /// Those that a convolution began.
    channels_last: FxHashSet<Value>,
    /// The pointwise ops with one reader, whose layout can follow it.
    movable: FxHashSet<Value>,
}

impl Layouts {
    /// How many ops of a branch, such as a batch norm, follow the op that joins it to a convolution's.
    const LONGEST_BRANCH: usize = 4;

    fn note(&mut self, node: &Node, operands: &[Expr<'_>], result: Expr<'_>, readers: usize) {
        let follows = |operand: &Expr<'_>| operand.value().is_some_and(|x| self.channels_last.contains(&x));
        if is_convolution(&node.op) || (node.op.is_pointwise() && operands.iter().any(follows)) {
            self.channels_last.extend(result.value());
        } else if node.op.is_pointwise() && readers == 1 {
            self.movable.extend(result.value());
        }
    }

    /// The node as a view of the same op with channels last, if an operand is such a view of what a convolution began.
    fn with_channels_last<'g>(&mut self, node: &Node, operands: &[Expr<'g>]) -> Option<Expr<'g>> {
        let rank = node.ty.rank();
        let op = match node.op {
            Op::Concat { axis: 1 } => Op::Concat { axis: rank - 1 },
            _ if node.op.is_pointwise() => node.op.clone(),
            _ => return None,
        };
        let is_moved = |operand: &Expr<'g>| {
            let Some((Op::View(view), sources)) = operand.definition() else { return false };
            let order: Vec<usize> = [0, rank - 1].into_iter().chain(1..rank - 1).collect();
            sources[0].value().is_some_and(|source| self.channels_last.contains(&source))
                && sources[0].rank() == rank
                && view == View::permutation(&sources[0].shape(), &order)
        };
        if rank < 3 || !operands.iter().any(is_moved) {
            return None;
        }
        let result = self.moved(op, operands, Layouts::LONGEST_BRANCH);
        self.channels_last.extend(result.value());
        Some(result.move_axis(-1, 1))
    }

    fn moved<'g>(&self, op: Op, operands: &[Expr<'g>], depth: usize) -> Expr<'g> {
        let operand = |x: &Expr<'g>| match x.definition() {
            Some((op, operands))
                if depth > 0 && op.is_pointwise() && x.value().is_some_and(|x| self.movable.contains(&x)) =>
            {
                self.moved(op, &operands, depth - 1)
            }
            _ => x.move_axis(1, -1),
        };
        operands[0].builder().apply(op, &Vec::from_iter(operands.iter().map(operand)))
    }
}

/// What a weight holds that is a function of its indices.
#[derive(Clone, Copy)]
enum Indices {
    /// `0, 1, 2, ..` along its one long axis.
    Counting(usize),
    /// The identity matrix of this size, in its last two axes.
    Identity(usize),
}

impl Indices {
    /// How many elements are read before any more are, which rules out nearly every weight.
    const FIRST_LOOK: usize = 2;

    fn held_by(tensor: &Tensor) -> Option<Indices> {
        let indices = match *tensor.shape() {
            _ if tensor.len() <= tensmith_ir::Constant::LITERAL_LIMIT => return None,
            _ if tensor.shape().contains(&tensor.len()) => Indices::Counting(tensor.len()),
            [.., rows, columns] if rows == columns && rows * columns == tensor.len() => {
                Indices::Identity(rows)
            }
            _ => return None,
        };
        let element = |index: usize| Scalar::from_int(DType::I64, index as i128).cast(tensor.dtype());
        let agrees = |elements: &Tensor| {
            let each = elements.bytes().chunks(tensor.dtype().size_bytes());
            each.enumerate().all(|(position, bytes)| match indices.at(position) {
                0 => bytes.iter().all(|&byte| byte == 0),
                index => elements.at(position) == element(index),
            })
        };
        let mut first = Tensor::zeros(tensor.dtype(), &[Indices::FIRST_LOOK]).ok()?;
        tensor.read_bytes(0, first.bytes_mut()).ok()?;
        (agrees(&first) && agrees(&tensor.loaded().ok()?)).then_some(indices)
    }

    fn at(self, position: usize) -> usize {
        match self {
            Indices::Counting(_) => position,
            Indices::Identity(size) => usize::from(position.is_multiple_of(size + 1)),
        }
    }

    fn built<'g>(self, g: &'g Builder, node: &Node) -> Expr<'g> {
        let values = match self {
            Indices::Counting(len) => g.iota(len),
            Indices::Identity(size) => g.iota(size).eq(g.iota(size).unsqueeze(1)),
        };
        values.cast(node.ty.dtype).reshape(&node.ty.shape)
    }
}
