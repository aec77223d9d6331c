//! Cuts the rows of a reduction into parts that suit a GPU's blocks, in the order in which they lie in memory.
//!
//! A first kernel reduces each part, and a second combines the results. Norms and softmax get both of their
//! statistics from the first, so they read a long row twice in all, and lose no precision by it.

use tensmith_ir::{Arrange, Dim, Expr, Op, ReduceOp, Scalar, Span, View};

use super::Decomposer;
use super::layouts::likely_layout;
use super::reductions::{LONG_LONE_ROW, LONG_ROW, NEARLY_IDLE, in_parts};
use crate::axis_order::memory_order;

/// The adjacent elements that make a cache line or more.
const LINE: i64 = 64;
/// A block holds this many elements in registers, or finds them in its cache for a second pass.
const CACHED_PART: i64 = 1 << 13;
/// A part that is read once need be no longer than this. The last blocks then end together.
const LONGEST_PART: i64 = 1 << 16;
/// With fewer elements than this in all, scattered reads cost less than a second launch.
const SMALL_TENSOR: i64 = 1 << 19;
/// Parts of a multiple of this many elements all start at whole vectors.
const VECTOR: i64 = 16;
/// Equal parts are worth a length this many times off, since they leave no remainder to launch a kernel for.
const WORTH_OF_EQUAL_PARTS: i64 = 4;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Passes {
    One,
    Two,
}

/// The rows of a tensor in parts.
struct Cut<'g> {
    /// The whole parts, and then the rest of each row if there may be one. All have the same axes.
    pieces: Vec<Expr<'g>>,
    /// The axes that run within a part, and those that lead from one part of a row to another.
    within: Vec<usize>,
    among: Vec<usize>,
    /// The shape of the rows' results.
    shape: Vec<Dim>,
}

impl<'g> Decomposer<'g, '_> {
    pub(super) fn reduce_in_memory_order(&self, op: ReduceOp, x: Expr<'g>, axes: &[usize]) -> Expr<'g> {
        let Some(cut) = self.cut(x, axes, Passes::One) else { return self.reduce(op, x, axes) };
        let wide = x.dtype().widened();
        let partial = cut.pieces.iter().map(|piece| self.reduce(op, piece.cast(wide), &cut.within));
        self.combine(op, partial, &cut).cast(x.dtype()).reshape(cut.shape)
    }

    /// The sums along `axes`, from the same parts as [`Self::squared_distances_of_parts`], so that one kernel does both.
    pub(super) fn sum_of_parts(&self, x: Expr<'g>, axes: &[usize]) -> Option<Expr<'g>> {
        let cut = self.cut(x, axes, Passes::Two)?;
        let sums = cut.pieces.iter().map(|&piece| self.reduce(ReduceOp::Sum, piece, &cut.within));
        Some(self.combine(ReduceOp::Sum, sums, &cut).reshape(cut.shape))
    }

    /// The sums of `(x - centre)²` along `axes`. Each part is centred on its own mean, and the distance from that to
    /// `centre` is added afterwards.
    pub(super) fn squared_distances_of_parts(
        &self,
        x: Expr<'g>,
        centre: Expr<'g>,
        axes: &[usize],
    ) -> Option<Expr<'g>> {
        let cut = self.cut(x, axes, Passes::Two)?;
        let sum = |terms: Expr<'g>| self.reduce(ReduceOp::Sum, terms, &cut.within);
        let mut rows = cut.pieces[0].shape();
        cut.within.iter().chain(&cut.among).for_each(|&axis| rows[axis] = Dim::ONE);
        let squares = |&piece: &Expr<'g>| {
            let count = cut.within.iter().fold(Dim::ONE, |count, &axis| count * piece.dim(axis as isize));
            let own_mean = sum(piece) / count.maximum(1);
            let (centred, distance) = (piece - own_mean, own_mean - centre.reshape(&rows));
            sum(centred * centred) + distance * count * distance
        };
        Some(self.combine(ReduceOp::Sum, cut.pieces.iter().map(squares), &cut).reshape(cut.shape))
    }

    /// Each part is shifted by its own maximum, and its sum is scaled to the row's afterwards.
    pub(super) fn sum_of_powers_of_parts(&self, x: Expr<'g>, axis: usize) -> Option<(Expr<'g>, Expr<'g>)> {
        let cut = self.cut(x, &[axis], Passes::Two)?;
        let own_peak = |&piece: &Expr<'g>| self.reduce(ReduceOp::Max, piece, &cut.within);
        let peak = self.combine(ReduceOp::Max, cut.pieces.iter().map(own_peak), &cut);
        let share = |piece: &Expr<'g>| {
            // A part that is masked as a whole adds nothing, where -∞ less -∞ would be NaN.
            let own_peak = own_peak(piece);
            let is_masked = own_peak.eq(self.g.literal(Scalar::from_f64(x.dtype(), f64::NEG_INFINITY)));
            let powers = (*piece - (!is_masked).select(own_peak, 0.0)).exp();
            self.reduce(ReduceOp::Sum, powers, &cut.within) * (own_peak - peak).exp()
        };
        let sum = self.combine(ReduceOp::Sum, cut.pieces.iter().map(share), &cut);
        Some((peak.reshape(&cut.shape), sum.reshape(&cut.shape)))
    }

    /// One result for each row, from those of the parts of each piece.
    fn combine(&self, op: ReduceOp, partial: impl Iterator<Item = Expr<'g>>, cut: &Cut<'g>) -> Expr<'g> {
        let totals = partial.map(|partial| self.reduce(op, partial, &cut.among));
        totals.reduce(|a, b| self.g.apply(Op::Binary(op.binary()), &[a, b])).expect("a cut has a piece")
    }

    /// There is none where one kernel does as well.
    fn cut(&self, x: Expr<'g>, axes: &[usize], passes: Passes) -> Option<Cut<'g>> {
        let mut shape = x.shape();
        let length = self.count(axes.iter().fold(Dim::ONE, |length, &axis| length * shape[axis]));
        if !self.target.is_gpu() || length < 4 * LINE || shape.contains(&Dim::ZERO) {
            return None;
        }
        let plain = || (View::contiguous(&shape).top().clone(), (0..shape.len()).collect());
        let (layer, part_of) = likely_layout(x).split_until_affine().unwrap_or_else(plain);
        let mut inner_first = memory_order(&layer);
        inner_first.retain(|&axis| layer.shape[axis] != Dim::ONE);
        inner_first.reverse();
        let is_reduced = |axis: &usize| axes.contains(&part_of[*axis]);
        let count = |axes: &[usize]| {
            axes.iter().fold(1i64, |count, &axis| count.saturating_mul(self.count(layer.shape[axis])))
        };

        // If rows change within a cache line, a block takes all that share one, and the axes inside it come last.
        let run = inner_first.iter().take_while(|axis| is_reduced(axis)).count();
        let is_interleaved = count(&inner_first[..run]) < LINE;
        let side_by_side =
            if is_interleaved { run + inner_first[run..].iter().position(is_reduced)? } else { 0 };
        let outer: Vec<usize> = inner_first[side_by_side..].iter().copied().filter(is_reduced).collect();
        let rows = Rows {
            width: count(&inner_first[..side_by_side]).clamp(1, LINE),
            length: count(&outer),
            elements: count(&inner_first),
            are_mixed: is_interleaved && run > 0,
        };
        let mut wanted = rows.part_length(passes, self.target.backend.costs().rows_to_fill)?;

        let mut within = Vec::new();
        let mut pieces = vec![x.reshape(&layer.shape)];
        let mut reduced: Vec<usize> = (0..part_of.len()).filter(is_reduced).collect();
        for axis in outer {
            let size = layer.shape[axis];
            if self.count(size) < 2 * wanted {
                within.push(axis);
                wanted /= self.count(size).max(1);
                continue;
            }
            if wanted > 1 {
                let multiple = if Some(&axis) == inner_first.first() { VECTOR } else { 1 };
                pieces = cut_axis(pieces[0], axis, wanted, multiple);
                within
                    .iter_mut()
                    .chain(&mut reduced)
                    .filter(|other| **other > axis)
                    .for_each(|other| *other += 1);
                within.push(axis + 1);
            }
            break;
        }
        within.arrange();
        reduced.retain(|axis| !within.contains(axis));
        axes.iter().for_each(|&axis| shape[axis] = Dim::ONE);
        (!within.is_empty() && !reduced.is_empty()).then_some(Cut { pieces, within, among: reduced, shape })
    }
}

/// Rows as a block sees them, at typical sizes.
struct Rows {
    /// The adjacent elements that a block takes at each point of a row.
    width: i64,
    /// The number of such points.
    length: i64,
    elements: i64,
    /// Whether several of those adjacent elements are of one row.
    are_mixed: bool,
}

impl Rows {
    /// The points that a part should have, if rows should be cut.
    fn part_length(&self, passes: Passes, blocks_to_fill: i64) -> Option<i64> {
        let block_elements = self.length.saturating_mul(self.width);
        let is_interleaved = self.width > 1;
        let is_scattered = self.are_mixed && self.elements >= SMALL_TENSOR;
        // Columns pass through the cache, where a contiguous row is held in registers.
        let cached = if is_interleaved { 2 * CACHED_PART } else { CACHED_PART };
        let has_few_blocks = self.elements < blocks_to_fill.saturating_mul(block_elements);
        let (is_cut, part) = match passes {
            Passes::Two => {
                (block_elements > LONGEST_PART || (is_interleaved && block_elements > 2 * cached), cached)
            }
            Passes::One => {
                let is_long = block_elements >= if is_interleaved { LONG_ROW / 2 } else { LONG_ROW };
                let is_lone = self.elements < (blocks_to_fill / NEARLY_IDLE).saturating_mul(block_elements);
                (
                    has_few_blocks && is_long || is_lone && block_elements >= LONG_LONE_ROW,
                    (self.elements / (2 * blocks_to_fill)).clamp(CACHED_PART, LONGEST_PART),
                )
            }
        };
        (is_cut || is_scattered).then_some(part / self.width)
    }
}

/// `x` with `axis` as two, of which the second has about `wanted` positions, and then what is left over, if anything may be.
fn cut_axis(x: Expr<'_>, axis: usize, wanted: i64, multiple: i64) -> Vec<Expr<'_>> {
    let size = x.dim(axis as isize);
    if let Some((parts, part)) =
        equal_part(size, wanted, multiple).and_then(|part| Some((size.exact_div(part)?, part)))
    {
        return vec![in_parts(x, axis, parts, part.into())];
    }
    let part = (wanted / multiple).max(1) * multiple;
    let parts = size.floor_div(part);
    let span = |start: Dim, len: Dim| x.slice_span(axis as isize, Span::new(start, len));
    let whole = in_parts(span(Dim::ZERO, parts * part), axis, parts, part.into());
    vec![whole, span(parts * part, size.modulo(part)).unsqueeze(axis as isize)]
}

/// A length near `wanted` that divides `size`, and is a `multiple` if `size` is.
fn equal_part(size: Dim, wanted: i64, multiple: i64) -> Option<i64> {
    let Some(size) = size.as_const() else {
        return Some(1 << wanted.ilog2()).filter(|&part| size.exact_div(part).is_some());
    };
    let multiple = if size % multiple == 0 { multiple } else { 1 };
    let shorter = ((wanted / WORTH_OF_EQUAL_PARTS).max(2)..=wanted).rev();
    let longer = wanted + 1..(2 * wanted).min(size);
    shorter.chain(longer).find(|part| part % multiple == 0 && size % part == 0)
}
