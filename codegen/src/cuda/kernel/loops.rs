//! Writes how a thread finds its row, and its passes over the serial loops.
//!
//! Invariant: all threads of a block take every step of a loop, since its body may hold a barrier. One that has
//! no point left repeats the last row's or the last point's counters, with no live lane.

use tensmith_ir::{Arrange, Dim};
use tensmith_schedule::kernel::{InstrKind, Reg, Store};

use super::Writer;
use crate::cuda::div_ceil;
use crate::cuda::mapping::{Mapping, extent_of};

/// A window of up to this many points is written out, so that all of its loads are in flight at once.
const MOST_UNROLLED_POINTS: i64 = 32;
/// The same for the steps of a long loop, if a thread has few lanes.
const UNROLLED_STEPS: usize = 4;
/// Unrolling stops at this many instructions, counted for each lane.
const MOST_UNROLLED_INSTRS: usize = 4096;
/// The registers that loads may take ahead of their uses.
const MOST_EARLY_LANES: usize = 64;

impl Writer<'_> {
    /// Writes the whole body, and gives the number of blocks that there is work for.
    pub(super) fn rows(&mut self) -> Dim {
        let blocks = self.find_row();
        if self.mapping.is_resident || self.kernel.serial.is_empty() {
            self.single_pass();
        } else {
            self.passes();
        }
        blocks
    }

    /// Sets the counters of the parallel loops, and gives the number of blocks.
    fn find_row(&mut self) -> Dim {
        let Mapping { spread, vector, chunks, team, .. } = self.mapping;
        self.line(format!("using Lanes = Spread<{vector}, {chunks}, {team}>;"));
        if self.scans_as_a_team() {
            self.line(format!("using Scan = Scanner<{vector}, {chunks}, {team}>;"));
        }
        let axes = self.innermost_first(0..self.kernel.parallel.len());
        let blocks = if self.mapping.works_in_blocks(self.kernel) {
            self.find_tile(&axes)
        } else {
            self.find_own_row(&axes)
        };
        if self.mapping.sharers > 1 {
            self.line(format!("const int sharer = threadIdx.x / {team} % {};", self.mapping.sharers));
        }
        let stores_once = self.kernel.stores.iter().any(|store| !self.facts.repeats(store));
        if spread >= self.kernel.parallel.len() && stores_once {
            let is_first = format!("threadIdx.x % {} == 0", self.row_threads());
            let conditions: Vec<&str> = self.row_condition().into_iter().chain([&*is_first]).collect();
            self.line(format!("const bool is_leader = {};", conditions.join(" && ")));
        }
        if self.has_checks {
            self.line("bool ok = true;");
        }
        blocks
    }

    /// Those of `axes` that are not spread, in the order in which neighbouring teams go through them.
    fn innermost_first(&self, axes: std::ops::Range<usize>) -> Vec<usize> {
        let mut axes: Vec<usize> = axes.rev().filter(|&axis| axis != self.mapping.spread).collect();
        axes.arrange_by_key(|&axis| Some(axis) != self.mapping.across);
        axes
    }

    pub(super) fn points(&self, axes: &[usize]) -> Dim {
        axes.iter().fold(Dim::ONE, |points, &axis| points * extent_of(self.kernel, axis))
    }

    /// The number of points of `axes`, in C.
    pub(super) fn points_in_c(&self, axes: &[usize]) -> String {
        if let Some(points) = self.points(axes).as_const() {
            return points.to_string();
        }
        let extents: Vec<String> =
            axes.iter().map(|&axis| self.sizes.of(extent_of(self.kernel, axis))).collect();
        extents.join(" * ")
    }

    /// How many teams it takes to cover a parallel spread loop, and that in C.
    fn strips(&self) -> (Dim, String) {
        let Some(&extent) = self.kernel.parallel.get(self.mapping.spread) else {
            return (Dim::ONE, "1".into());
        };
        let width = self.mapping.width();
        let strips = div_ceil(extent, width);
        let in_c = match strips.as_const() {
            Some(strips) => strips.max(1).to_string(),
            None => format!("({} + {}) / {width}", self.sizes.of(extent), width - 1),
        };
        (strips, in_c)
    }

    /// Takes the counters of `axes` off `rest`, and gives the last one what is left.
    pub(super) fn peel_counters(&mut self, axes: &[usize], rest: &str) {
        let Some((last, inner)) = axes.split_last() else { return };
        for &axis in inner {
            let extent = match extent_of(self.kernel, axis) {
                Dim::ZERO => Dim::ONE,
                extent => extent,
            };
            self.line(format!("const i64 c{axis} = peel({rest}, {});", self.sizes.of(extent)));
        }
        self.line(format!("const i64 c{last} = {rest};"));
    }

    /// Rows follow each other through the grid, and threads past the last one return.
    fn find_own_row(&mut self, axes: &[usize]) -> Dim {
        let Mapping { spread, vector, team, block_threads, .. } = self.mapping;
        let (strips, strips_in_c) = self.strips();
        let spreads_a_row = self.mapping.spreads_a_row(self.kernel);
        let together = if spreads_a_row { self.row_threads() } else { 1 };
        let units = self.points(axes) * strips * if spreads_a_row { 1 } else { team };
        let counter = counter_type(units);
        let within = if together == 1 { "threadIdx.x".into() } else { format!("threadIdx.x / {together}") };
        self.line(format!(
            "{counter} rest = {counter}(blockIdx.x) * {} + {within};",
            block_threads / together
        ));
        if !spreads_a_row {
            let member = if team == 1 { String::new() } else { " + member".into() };
            if team > 1 {
                self.line(format!("const int member = peel(rest, {team}) * {vector};"));
            }
            let strip =
                if axes.is_empty() { "i64(rest)".into() } else { format!("peel(rest, {strips_in_c})") };
            self.line(format!("const i64 c{spread} = {strip} * Lanes::WIDTH{member};"));
        }
        let end = if axes.is_empty() && !spreads_a_row { strips_in_c } else { self.points_in_c(axes) };
        self.line(format!("if (rest >= {end}) return;"));
        self.peel_counters(axes, "rest");
        div_ceil(units, block_threads / together)
    }

    /// A block has one strip of each of some adjacent rows.
    fn find_tile(&mut self, axes: &[usize]) -> Dim {
        let Mapping { spread, team, sharers, .. } = self.mapping;
        let (strips, strips_in_c) = self.strips();
        let (rows, rows_in_c) = (self.points(axes), self.points_in_c(axes));
        let tile_rows = self.mapping.block_teams() / sharers;
        let counter = counter_type(rows);
        self.line("u32 block = blockIdx.x;");
        if !self.mapping.spreads_a_row(self.kernel) {
            self.line(format!(
                "const i64 c{spread} = peel(block, {strips_in_c}) * Lanes::WIDTH + Lanes::first();"
            ));
        }
        self.line(format!(
            "{counter} rest = {counter}(block) * {tile_rows} + threadIdx.x / {};",
            team * sharers
        ));
        if rows.exact_div(tile_rows).is_none() {
            self.line(format!("const bool is_live = rest < {rows_in_c};"));
            self.line(format!("if (!is_live) rest = {rows_in_c} - 1;"));
        }
        self.peel_counters(axes, "rest");
        strips * div_ceil(rows, tile_rows)
    }

    /// What must hold for a thread to have a row, if some that run have none.
    fn row_condition(&self) -> Option<&'static str> {
        let rows = self.points(&self.innermost_first(0..self.kernel.parallel.len()));
        let is_ragged = rows.exact_div(self.mapping.block_teams() / self.mapping.sharers).is_none();
        (self.mapping.works_in_blocks(self.kernel) && is_ragged).then_some("is_live")
    }

    /// Declares `left`: the points of the spread loop from this thread's first lane on, or 0 unless `condition` holds.
    pub fn count_live_lanes(&mut self, condition: Option<&str>) {
        let spread = self.mapping.spread;
        let extent = extent_of(self.kernel, spread);
        let is_whole = extent.exact_div(self.mapping.width()).is_some();
        let left = if is_whole { "ALL".into() } else { format!("{} - c{spread}", self.sizes.of(extent)) };
        let conditions: Vec<&str> = self.row_condition().into_iter().chain(condition).collect();
        let declaration = match counter_type(extent) {
            _ if is_whole && conditions.is_empty() => "constexpr i64",
            "u32" if !is_whole => "const int",
            _ => "const i64",
        };
        self.line(if conditions.is_empty() {
            format!("{declaration} left = {left};")
        } else {
            format!("{declaration} left = {} ? {left} : 0;", conditions.join(" && "))
        });
    }

    /// Computes each value once, for a row that the lanes hold whole.
    fn single_pass(&mut self) {
        if !self.kernel.serial.is_empty() {
            self.line(format!("const i64 c{} = Lanes::first();", self.mapping.spread));
        }
        self.count_live_lanes(None);
        let mut values = self.facts.needed(self.kernel.stores.iter().flat_map(Store::operands), &|_| false);
        // A division or a root may branch, and no later load would start before it.
        let is_early = |value: &Reg| matches!(&self.kernel.body[value.0].kind, InstrKind::Load(address) if address.indirect.is_none());
        if values.iter().filter(|value| is_early(value)).count() * self.mapping.vector * self.mapping.chunks
            <= MOST_EARLY_LANES
        {
            values.arrange_by_key(|value| !is_early(value));
        }
        for value in values {
            if let InstrKind::Reduce(op, term) = self.kernel.body[value.0].kind {
                self.start_total(value, op);
                self.accumulate(value, op, term);
                self.share_total(value, op);
            } else {
                self.compute(value);
            }
        }
        self.kernel.stores.iter().for_each(|store| self.store(store));
    }

    /// Loops over the row once for each round of reductions, and once more to store.
    fn passes(&mut self) {
        let kernel = self.kernel;
        for totals in self.facts.reductions() {
            let parts = |&value: &Reg| match kernel.body[value.0].kind {
                InstrKind::Reduce(op, term) => Some((value, op, term)),
                _ => None,
            };
            let totals: Vec<_> = totals.iter().filter_map(parts).collect();
            totals.iter().for_each(|&(value, op, _)| self.start_total(value, op));
            self.pass(totals.iter().map(|&(.., term)| term).collect(), &|writer| {
                totals.iter().for_each(|&(value, op, term)| writer.accumulate(value, op, term));
            });
            totals.iter().for_each(|&(value, op, _)| self.share_total(value, op));
        }
        let (repeated, once): (Vec<&Store>, Vec<&Store>) =
            kernel.stores.iter().partition(|store| self.facts.repeats(store));
        let operands =
            |stores: &[&Store]| stores.iter().flat_map(|store| store.operands()).collect::<Vec<_>>();
        if !repeated.is_empty() {
            self.pass(operands(&repeated), &|writer| repeated.iter().for_each(|store| writer.store(store)));
        }
        if !once.is_empty() && !self.mapping.spreads_a_row(kernel) {
            self.count_live_lanes((self.mapping.sharers > 1).then_some("sharer == 0"));
        }
        self.needed_beside_totals(operands(&once)).into_iter().for_each(|value| self.compute(value));
        once.into_iter().for_each(|store| self.store(store));
    }

    fn needed_beside_totals(&self, roots: Vec<Reg>) -> Vec<Reg> {
        let is_total = |value: Reg| matches!(self.kernel.body[value.0].kind, InstrKind::Reduce(..));
        self.facts.needed(roots, &is_total).into_iter().filter(|&value| !is_total(value)).collect()
    }

    /// The serial loops around `roots` and `finish`. Nothing is hoisted, since the loops may be empty.
    fn pass(&mut self, roots: Vec<Reg>, finish: &dyn Fn(&mut Self)) {
        let values = self.needed_beside_totals(roots);
        let scans = |&value: &Reg| match self.kernel.body[value.0].kind {
            InstrKind::Scan(op, _) => Some((value, op)),
            _ => None,
        };
        let scans: Vec<_> = values.iter().filter_map(scans).collect();
        let outer_depth = self.depth;
        if !scans.is_empty() {
            self.open("");
        }
        scans.into_iter().for_each(|(value, op)| self.start_scan(value, op));

        let rank = self.kernel.parallel.len();
        let axes = self.innermost_first(rank..rank + self.kernel.serial.len());
        let body_instrs = values.len() * self.mapping.vector * self.mapping.chunks;
        let condition = if self.mapping.sharers > 1 {
            self.open_shared_loop(&axes, body_instrs)
        } else {
            self.open_own_loops(&axes, body_instrs);
            None
        };
        if self.mapping.spreads_a_row(self.kernel) {
            let spread = self.mapping.spread;
            let end = self.sizes.of(extent_of(self.kernel, spread));
            self.open(&format!("for (i64 start = 0; start < {end}; start += Lanes::WIDTH)"));
            self.line(format!("const i64 c{spread} = start + Lanes::first();"));
        }
        self.count_live_lanes(condition);
        values.into_iter().for_each(|value| self.compute(value));
        finish(self);
        while self.depth > outer_depth {
            self.close();
        }
    }

    fn open_own_loops(&mut self, axes: &[usize], body_instrs: usize) {
        for (inner, &axis) in axes.iter().enumerate().rev() {
            let is_small = |points: i64| {
                points <= MOST_UNROLLED_POINTS && points as usize * body_instrs <= MOST_UNROLLED_INSTRS
            };
            let unroll =
                if self.points(&axes[..=inner]).as_const().is_some_and(is_small) { "UNROLL " } else { "" };
            let end = self.sizes.of(extent_of(self.kernel, axis));
            self.open(&format!("{unroll}for (i64 c{axis} = 0; c{axis} < {end}; c{axis}++)"));
        }
    }

    /// One loop over the points of `axes`, at which the sharers take turns. It gives what must hold for a turn to count.
    fn open_shared_loop(&mut self, axes: &[usize], body_instrs: usize) -> Option<&'static str> {
        let (points, end, sharers) = (self.points(axes), self.points_in_c(axes), self.mapping.sharers);
        let counter = counter_type(points);
        let steps = if UNROLLED_STEPS * body_instrs <= MOST_UNROLLED_INSTRS / 4 { UNROLLED_STEPS } else { 1 };
        self.open(&format!(
            "_Pragma(\"unroll {steps}\") for ({counter} turn = 0; turn < {end}; turn += {sharers})"
        ));
        self.line(format!("{counter} point = turn + sharer;"));
        let is_ragged = points.exact_div(sharers).is_none();
        if is_ragged {
            self.line(format!("const bool has_point = point < {end};"));
            self.line(format!("if (!has_point) point = {end} - 1;"));
        }
        self.peel_counters(axes, "point");
        is_ragged.then_some("has_point")
    }
}

/// The type for numbers a little past `count`.
pub(super) fn counter_type(count: Dim) -> &'static str {
    const LARGEST_SHORT_COUNT: i64 = (1 << 31) - (1 << 20);
    if count.at_most(LARGEST_SHORT_COUNT).is_yes() { "u32" } else { "u64" }
}
