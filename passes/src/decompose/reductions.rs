//! Reductions and scans, and how a few long rows are made into enough short ones to fill a device.

use tensmith_ir::{Dim, Expr, Op, ReduceOp, ReducedDim, Span};
use tensmith_schedule::cost::typical_count;

use super::Decomposer;

/// A shorter row is done sooner than a second step could start.
pub(super) const LONG_ROW: i64 = 1 << 17;
/// The same on a GPU whose rows fill under one part in [`NEARLY_IDLE`] of it.
pub(super) const LONG_LONE_ROW: i64 = 1 << 15;
pub(super) const NEARLY_IDLE: i64 = 16;
/// A GPU scans this many rows that lie side by side in memory as columns, with a lane for each.
const SCANNED_COLUMNS: i64 = 8;
const COLUMNS_TO_FILL: i64 = 1 << 20;
const SHORTEST_COLUMN: i64 = 32;
/// Parts of a multiple of this many elements all start at whole vectors.
const PART_MULTIPLE: i64 = 16;
/// Equal parts are worth having this many times fewer of, since they leave no remainder to deal with.
const WORTH_OF_EQUAL_PARTS: i64 = 4;
/// A scan in parts reads its operand twice, which fewer parts than this do not make up for.
const FEWEST_SCANNED_PARTS: i64 = 8;

impl<'g> Decomposer<'g, '_> {
    pub(super) fn reduce(&self, op: ReduceOp, x: Expr<'g>, axes: &[usize]) -> Expr<'g> {
        let mut shape = x.shape();
        let long: Vec<isize> =
            axes.iter().filter(|&&axis| shape[axis] != Dim::ONE).map(|&axis| axis as isize).collect();
        if shape.contains(&Dim::ZERO) {
            axes.iter().for_each(|&axis| shape[axis] = Dim::ONE);
            return self.g.literal(op.identity(x.dtype())).broadcast(shape);
        }
        x.reduce(op, &long, ReducedDim::Keep)
    }

    /// A row runs on one thread or in one block, so a few very long rows are first reduced in parts.
    pub(super) fn reduce_in_stages(&self, op: ReduceOp, x: Expr<'g>, axes: &[usize]) -> Expr<'g> {
        if self.target.is_gpu() {
            return self.reduce_in_memory_order(op, x, axes);
        }
        let wanted = self.parts_to_fill(&x.shape(), axes);
        if wanted < 2 {
            return self.reduce(op, x, axes);
        }
        let partial = self.reduce_parts(op, x.cast(x.dtype().widened()), axes, wanted);
        self.reduce(op, partial, axes).cast(x.dtype())
    }

    /// The reductions of about `wanted` parts of each row, which lie along `axes`.
    pub(super) fn reduce_parts(&self, op: ReduceOp, x: Expr<'g>, axes: &[usize], wanted: i64) -> Expr<'g> {
        let Some((&axis, later)) = axes.split_first() else { return x };
        let along = axis as isize;
        let size = x.dim(along);
        if 2 * self.count(size) <= wanted {
            return self.reduce_parts(op, x, later, wanted / self.count(size).max(1));
        }

        let within_parts: Vec<usize> = axes.iter().map(|axis| axis + 1).collect();
        let reduce_each = |x: Expr<'g>, parts: i64, part: Dim| {
            self.reduce(op, in_parts(x, axis, parts, part), &within_parts).squeeze(along + 1)
        };
        if let Some((parts, part)) = equal_parts(size, wanted) {
            return reduce_each(x, parts, part);
        }
        // Each position that is left over is a part of its own.
        let multiple = if later.is_empty() { PART_MULTIPLE } else { 1 };
        let parts = wanted.min(self.count(size));
        let part = size.floor_div(parts * multiple) * multiple;
        let covered = part * parts;
        let whole = reduce_each(x.slice_span(along, Span::new(0, covered)), parts, part);
        let rest = self.reduce(op, x.slice_span(along, Span::new(covered, size - covered)), later);
        self.g.apply(Op::Concat { axis }, &[whole, rest])
    }

    /// On a GPU, a few very long rows are scanned in parts, each of which takes in the total of those before.
    pub(super) fn scan_in_stages(&self, op: ReduceOp, x: Expr<'g>, axis: usize) -> Expr<'g> {
        let along = axis as isize;
        let wanted = self.parts_to_fill(&x.shape(), &[axis]);
        // The product of a part can overflow where no running product does.
        let is_safe = op != ReduceOp::Prod || !x.dtype().is_float();
        if !self.target.is_gpu() || !is_safe || wanted < FEWEST_SCANNED_PARTS {
            return x.scan(op, along);
        }

        let size = x.dim(along);
        let wide = x.cast(x.dtype().widened());
        let padded = |x: Expr<'g>, before: Dim, after: Dim| {
            let mut widths = vec![(Dim::ZERO, Dim::ZERO); x.rank()];
            widths[axis] = (before, after);
            x.pad(&widths, self.g.literal(op.identity(x.dtype())))
        };
        let (parts, part) = equal_parts(size, wanted)
            .unwrap_or_else(|| (wanted, size.ceil_div(wanted * PART_MULTIPLE) * PART_MULTIPLE));
        let filled = padded(wide, Dim::ZERO, part * parts - size);
        let pieces = in_parts(filled, axis, parts, part);

        let totals = self.reduce(op, pieces, &[axis + 1]).scan(op, along);
        let before = padded(totals, Dim::ONE, Dim::ZERO).slice_span(along, Span::new(0, parts));
        let operands = [before.broadcast(pieces.shape()), pieces.scan(op, along + 1)];
        let scanned = self.g.apply(Op::Binary(op.binary()), &operands).cast(x.dtype());
        scanned.reshape(filled.shape()).slice_span(along, Span::new(0, size))
    }

    /// How many parts each row along `axes` needs for the device to be full, if the rows are long.
    fn parts_to_fill(&self, shape: &[Dim], axes: &[usize]) -> i64 {
        let count = |is_counted: &dyn Fn(usize) -> bool| {
            let sizes = (0..shape.len()).filter(|&axis| is_counted(axis)).map(|axis| shape[axis]);
            self.count(sizes.fold(Dim::ONE, |product, size| product * size))
        };
        let length = count(&|axis| axes.contains(&axis));
        let rows = count(&|axis| !axes.contains(&axis));
        let adjacent_rows = count(&|axis| axes.iter().all(|&reduced| reduced < axis));
        if self.target.is_gpu()
            && adjacent_rows >= SCANNED_COLUMNS
            && rows.saturating_mul(length) >= COLUMNS_TO_FILL
        {
            return (COLUMNS_TO_FILL / rows).min(length / SHORTEST_COLUMN);
        }
        let parts = self.target.backend.costs().rows_to_fill / rows.max(1);
        let is_lone = self.target.is_gpu() && parts > NEARLY_IDLE;
        if rows == 0 || length < if is_lone { LONG_LONE_ROW } else { LONG_ROW } { 1 } else { parts }
    }

    pub(super) fn count(&self, size: Dim) -> i64 {
        typical_count(size, self.typical) as i64
    }
}

/// The most equal parts, up to `wanted`, that `size` falls into, and their size.
fn equal_parts(size: Dim, wanted: i64) -> Option<(i64, Dim)> {
    let fewest = (wanted / WORTH_OF_EQUAL_PARTS).max(2);
    (fewest..=wanted).rev().find_map(|parts| Some((parts, size.exact_div(parts)?)))
}

/// `x` with two axes in the place of `axis`.
pub(super) fn in_parts(x: Expr<'_>, axis: usize, parts: impl Into<Dim>, part: Dim) -> Expr<'_> {
    let mut shape = x.shape();
    shape.splice(axis..=axis, [parts.into(), part]);
    x.reshape(shape)
}
