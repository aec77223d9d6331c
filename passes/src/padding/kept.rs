//! Builds the part of the graph that chooses, in each run, the tokens to keep and their places when packed.
//!
//! Invariant: each sequence keeps one span of tokens. It holds every row that a sink needs, and every key that
//! a needed query sees.

use tensmith_ir::ReducedDim::Keep;
use tensmith_ir::{Arrange, DType, Dim, Expr, ReduceOp, Relation, Span, Symbol, Value};

use super::PADDING;
use super::demand::{Demand, Needs};
use super::extremes::bound;
use super::masks::{Masks, over_features};
use super::rows::{Frame, Rows};
use super::tokens::{Masked, Tokens};

/// The tokens that one batch keeps.
#[derive(Clone, Copy)]
pub(super) struct Kept<'g> {
    pub span: Spans<'g>,
    /// The number of packed rows.
    pub count: Dim,
    /// For each packed row, the number of its token in the whole batch.
    pub sources: Expr<'g>,
    /// For each token of the whole batch, its packed row, or 0 if it has none.
    pub slots: Expr<'g>,
}

/// The first kept token of each sequence, and one past the last, as `i32[sequences, 1]`.
#[derive(Clone, Copy)]
pub(super) struct Spans<'g> {
    pub first: Expr<'g>,
    pub end: Expr<'g>,
    /// `0, 1, 2, ...` as `i32[1, tokens]`.
    pub index: Expr<'g>,
}

impl<'g> Spans<'g> {
    /// Whether each token is kept, as `bool[sequences, tokens]`.
    pub fn holds(self) -> Expr<'g> {
        self.first.le(self.index) & self.index.lt(self.end)
    }
}

impl<'g> Kept<'g> {
    pub fn new(masks: &Masks<'g>, tokens: &Tokens<'g>, demand: &Demand<'g>, batch: usize) -> Kept<'g> {
        let g = masks.g;
        let (found_in, rows) = tokens.batches[batch];
        g.set_origins(masks.graph[found_in].origins.clone());
        // No run could hold the scores of more.
        let _ = g.require(rows.token.size, Relation::AtMost, i32::MAX.into());
        let length = g.size(rows.token.size).cast(DType::I32);
        let index = g.iota(rows.token.size).cast(DType::I32).unsqueeze(0);

        let masked = tokens.masks_of(batch);
        let seen = masked.iter().map(|(_, masked)| !masked.hidden_keys());
        let sinks = demand.sinks.iter().flatten().filter(|sink| sink.rows.batch == batch);
        let needed = any_of(seen.chain(sinks.filter_map(|sink| as_flags(sink.needs, rows))));
        let needed = needed.expect("only a mask or a sink lets a row be dropped");
        let first = needed.select(index, length).min(&[1], Keep);
        let end = needed.select(index + 1, 0).max(&[1], Keep);
        let mut span = Spans { first, end, index };

        let leaks = masked.iter().filter_map(|&(value, masked)| {
            sees_hidden_keys(masked, query_feature(masks, demand, value, masked), span)
        });
        if let Some(leaks) = any_of(leaks) {
            span.first = (!leaks).select(first, 0);
            span.end = (!leaks).select(end, length);
        }
        Kept::packing(span, rows)
    }

    fn packing(span: Spans<'g>, rows: Rows) -> Kept<'g> {
        let (g, all) = (span.index.builder(), rows.count());
        let lengths = (span.end.maximum(span.first) - span.first).cast(DType::I64);
        let starts = lengths.cumsum(0) - lengths;
        let slots = starts + (span.index - span.first).cast(DType::I64);

        // A row is packed even if none is needed, so that slot 0 is there to be read.
        let total = lengths.sum(&[0], Keep).maximum(all.minimum(1));
        let padding = g.bind_dim(PADDING, g.size(all) - total, 0..=Symbol::LARGEST);
        let count = (all - padding).maximum(0);

        // Every dropped token goes to one spare slot at the end.
        let places = span.holds().select(slots, all).flatten();
        let sources = g.scalar(DType::I64, 0.0).broadcast([all + 1]).scatter(0, places, g.iota(all));
        let slots = span.holds().select(slots, 0).flatten();
        Kept { span, count, sources: sources.slice_span(0, Span::new(0, count)), slots }
    }
}

/// The rows of the queries among the scores of a masked op, where only the kept ones are needed.
pub(super) fn queries_of(masks: &Masks<'_>, demand: &Demand<'_>, value: Value, keys: Rows) -> Option<Rows> {
    let (result, scores) = (&masks.graph[value].ty.shape, scores_shape(masks, value));
    let in_scores = demand.rows[value.0].iter().filter_map(|rows| rows.moved(result, scores, Some));
    let is_of_queries = |rows: &Rows| {
        let is_attention = masks.graph[value].operands.len() > 1;
        let axis = rows.token_axis(scores).filter(|&axis| !is_attention || axis + 2 == scores.len());
        rows.batch == keys.batch
            && rows.sequence == keys.sequence
            && rows.token != keys.token
            && axis.is_some()
    };
    in_scores.into_iter().find(is_of_queries)
}

/// The last operand is the scores of a softmax or of a maximum, and the mask of an attention op.
pub(super) fn scores_shape<'g>(masks: &Masks<'g>, value: Value) -> &'g [Dim] {
    let operands = &masks.graph[value].operands;
    &masks.graph[operands[operands.len() - 1]].ty.shape
}

/// The feature of the keys' frame that counts the queries, if only the kept ones are needed.
fn query_feature(masks: &Masks<'_>, demand: &Demand<'_>, value: Value, masked: Masked<'_>) -> Option<usize> {
    let shape = scores_shape(masks, value);
    let axis = queries_of(masks, demand, value, masked.keys)?.token_axis(shape)?;
    Frame::new(shape, masked.keys)?.feature_axes[axis]
}

/// For each sequence, whether a needed query may give weight to a key that is hidden from the others. One that a
/// finite mask hides everything from does. There is no such query if the mask is the same for all.
fn sees_hidden_keys<'g>(masked: Masked<'g>, queries: Option<usize>, span: Spans<'g>) -> Option<Expr<'g>> {
    let offset = masked.offset;
    if offset.shape()[2..].iter().all(|&size| size == Dim::ONE) {
        return None;
    }
    let best_hidden = masked.hidden_keys().select(masked.best_offsets(), f64::NEG_INFINITY).max(&[1], Keep);
    // The queries come last unless more is known, and the other features are heads.
    let query_axis = queries.map_or(offset.rank() - 1, |feature| 2 + feature);
    let heads: Vec<usize> = (2..offset.rank()).filter(|&axis| axis != query_axis).collect();
    let mut greatest = bound(ReduceOp::Min, offset, &heads).max(&[1], Keep);
    if queries.is_some() {
        greatest = greatest.transpose(1, query_axis as isize);
    }
    let leaks = !best_hidden.lt(over_features(ReduceOp::Min, greatest) - masked.gap);
    Some(if queries.is_some() { (leaks & span.holds()).max(&[1], Keep) } else { leaks })
}

/// The rows that a sink names by itself, as `bool[sequences, tokens]`.
fn as_flags(needs: Needs<'_>, rows: Rows) -> Option<Expr<'_>> {
    match needs {
        Needs::Seen => None,
        Needs::Where(flags) => Some(flags),
        Needs::Listed(numbers) => {
            let flag = |value: f64| numbers.builder().scalar(DType::Bool, value);
            let all = flag(0.0).broadcast([rows.count()]);
            let flags = all.scatter(0, numbers, flag(1.0).broadcast(numbers.shape()));
            Some(flags.reshape([rows.sequence.size, rows.token.size]))
        }
    }
}

/// The disjunction, in which what every layer repeats comes once.
pub(super) fn any_of<'g>(flags: impl Iterator<Item = Expr<'g>>) -> Option<Expr<'g>> {
    let mut distinct: Vec<Expr<'g>> = flags.collect();
    distinct.arrange_by_key(|flag| flag.value());
    distinct.dedup_by_key(|flag| flag.value());
    distinct.into_iter().reduce(|any, flag| any | flag)
}
