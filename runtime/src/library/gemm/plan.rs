//! Chooses the tasks and blocks of a [`Gemm`].
//!
//! Invariant: the blocks of depth, which decide how sums round, do not depend on the thread count.

use std::ops::Range;

use tensmith_ir::DType;

use super::{Gemm, Lhs, Place, Weights};
use crate::library::Library;
use crate::library::integer::Shifts;
use crate::library::operands::{Buffers, CACHED_ELEMENTS, Matrix, padded_stride, piece};
use crate::library::simd::Machine;
use crate::library::strip::{Format, STRIP_ROWS};

/// The most rows in a task.
const MAX_ROWS: usize = 264;
/// The most steps in a block.
const MAX_DEPTH: usize = 768;
/// The most elements in a block of B. Two blocks, and what passes by, fit a cache of 512 KiB.
/// Processors with wider vectors than AVX2 have larger caches, and get larger blocks.
const BLOCK_ELEMENTS: usize = 48 * 768;
/// The most sums that go to the destination together, unless one strip has more. They stay in the first cache.
const BAND_SUMS: usize = 2048;
/// With this many, a thread that has been slowed down holds up the others only briefly.
const TASKS_PER_THREAD: usize = 16;
const FEW_ROWS: usize = 4 * STRIP_ROWS;
/// The most elements in a task's copy of A.
const MAX_COPIED_ELEMENTS: usize = 1 << 20;
/// With few rows, nothing hides the wait for a task's first block, so it gets this many elements a row.
const BLOCK_ELEMENTS_PER_ROW: usize = 1024;
const AVX2_LANES: usize = 8;
const MIN_BLOCK_COLS: usize = 32;
const MAX_BLOCK_COLS: usize = 512;
/// Reading a weight takes as long as about this many multiply-adds.
const MULTIPLY_ADDS_PER_READ: usize = 8;
/// How much longer than an even share the busiest thread may take.
const TOLERATED_IMBALANCE: f64 = 1.125;

pub(super) struct Blocking<'a> {
    pub gemm: &'a Gemm<'a>,
    pub machine: Machine,
    pub panels: usize,
    /// Tasks get panels in multiples of this.
    group: usize,
    row_blocks: usize,
    col_blocks: usize,
    pub depth_blocks: usize,
    /// Blocks get steps in multiples of this.
    granule: usize,
    /// The stride of the copy of A, if it cannot be read where it lies.
    pub copy_stride: Option<usize>,
    pub tile_stride: usize,
    /// How many strips go to the destination together.
    pub band_strips: usize,
    /// Sums are written in multiples of this many columns.
    pub written_cols: usize,
    /// The sizes of the buffers that each thread needs.
    pub buffers: Buffers<6>,
}

pub(super) struct Task {
    pub place: Place,
    pub rows: Range<usize>,
    pub panels: Range<usize>,
}

impl<'a> Blocking<'a> {
    pub(super) fn new(library: &Library, gemm: &'a Gemm<'a>) -> Blocking<'a> {
        let (&Gemm { batches, m, k, n, .. }, machine) = (gemm, library.machine);
        let (format, granule) = match gemm.b {
            Weights::Packed(weights) => (weights.format, 1),
            Weights::Strided(_) => (Format::F32, 1),
            Weights::Gathered { format, granule, .. } => (format, granule),
        };
        let copied = gemm.lifts.any()
            || !matches!(gemm.a, Lhs::Strided(Matrix { dtype: DType::F32, col_stride: 1, .. }));
        let max_rows =
            if copied { (MAX_COPIED_ELEMENTS / k.max(1)).clamp(STRIP_ROWS, MAX_ROWS) } else { MAX_ROWS };
        let mut row_blocks = m.div_ceil(max_rows);

        let max_depth = match format {
            Format::Blocks(_) => usize::MAX,
            // A shallower block is wider, and takes longer pieces of the source's rows.
            _ if gemm.b.is_row_major() => MAX_DEPTH / 2,
            _ => MAX_DEPTH,
        };
        let depth_blocks = k.div_ceil(max_depth).max(1);
        let depth = k.div_ceil(depth_blocks).next_multiple_of(granule);
        let (panels, group) = (n.div_ceil(machine.panel_cols()), machine.panels_at_once(m));
        let (groups, group_cols) = (panels.div_ceil(group), group * machine.panel_cols());
        // One row by weights that stay in cache, as in a recurrent cell, has no wait to hide.
        let is_cached_row = m == 1 && k.saturating_mul(n) <= CACHED_ELEMENTS;
        let hidden_elements = if is_cached_row { BLOCK_ELEMENTS } else { m * BLOCK_ELEMENTS_PER_ROW };
        let block_elements = BLOCK_ELEMENTS.min(hidden_elements) * machine.lanes().div_ceil(AVX2_LANES);
        let max_cols = (block_elements / depth.max(1)).clamp(MIN_BLOCK_COLS, MAX_BLOCK_COLS);
        let fewest_col_blocks = groups.div_ceil((max_cols / group_cols).max(1));
        let mut col_blocks = fewest_col_blocks;

        let threads = library.threads_for(
            [m.max(MULTIPLY_ADDS_PER_READ), k * format.words_per_step(), n]
                .into_iter()
                .fold(batches, usize::saturating_mul),
        );
        // Small tasks cost little once there are strips enough to hide the prefetching of weights.
        if threads > 1 && m > FEW_ROWS && matches!(gemm.b, Weights::Packed(_)) {
            let wanted = (TASKS_PER_THREAD * threads).div_ceil(batches);
            // Unless the weights dwarf the other operands, each thread keeps its rows from step to step.
            if 2 * m >= k.min(n) && m >= FEW_ROWS * threads {
                let more = wanted.div_ceil(2 * col_blocks).min(m / (2 * FEW_ROWS));
                row_blocks = row_blocks.max(more).next_multiple_of(threads.div_ceil(batches));
            } else if 2 * row_blocks * col_blocks < wanted {
                col_blocks = col_blocks.max(wanted.div_ceil(row_blocks).min(groups));
            }
        }
        // Cut further until the threads get equal shares, or so many tasks that it matters little.
        let uneven = |tasks: usize| !tasks.is_multiple_of(threads) && tasks < TASKS_PER_THREAD * threads;
        while uneven(batches * row_blocks * col_blocks) {
            let (rows, cols) = (m / (row_blocks + 1), groups / (col_blocks + 1) * group_cols);
            if cols > 0 && (2 * cols >= rows || m <= n) {
                col_blocks += 1;
            } else if rows >= STRIP_ROWS {
                row_blocks += 1;
            } else {
                break;
            }
        }
        // A few panels may not share out evenly, where rows always do.
        let sharers = col_blocks.min(threads);
        let rounded_up_panels = groups.next_multiple_of(sharers) * group;
        let is_lopsided = rounded_up_panels as f64 > TOLERATED_IMBALANCE * panels as f64;
        if is_lopsided && col_blocks > 1 && batches * row_blocks < threads && m >= FEW_ROWS * threads {
            (row_blocks, col_blocks) = (threads, fewest_col_blocks);
        }

        let (rows, cols) = (m.div_ceil(row_blocks), groups.div_ceil(col_blocks) * group_cols);
        let (copy_stride, tile_stride) =
            (copied.then(|| padded_stride(k * format.words_per_step() + 1)), padded_stride(cols));
        let b_elements = if matches!(gemm.b, Weights::Packed(_)) && !gemm.lifts.b { 0 } else { depth * cols };
        let col_terms = if gemm.shifts == Shifts::default() { 0 } else { cols };
        let shifted_steps = if gemm.shifts.a { k } else { 0 };
        let buffers = Buffers([
            rows * copy_stride.unwrap_or(0),
            b_elements,
            rows * tile_stride,
            shifted_steps,
            col_terms,
            if gemm.lifts.any() { rows * tile_stride } else { 0 },
        ]);
        Blocking {
            gemm,
            machine,
            panels,
            group,
            row_blocks,
            col_blocks,
            depth_blocks,
            granule,
            copy_stride,
            tile_stride,
            band_strips: (BAND_SUMS / (STRIP_ROWS * cols)).max(1),
            written_cols: format.written_cols(machine.lanes()),
            buffers,
        }
    }

    pub(super) fn tasks(&self) -> usize {
        self.gemm.batches * self.row_blocks * self.col_blocks
    }

    pub(super) fn task(&self, index: usize) -> Task {
        let (outer, col_block) = (index / self.col_blocks, index % self.col_blocks);
        let groups = piece(self.panels.div_ceil(self.group), self.col_blocks, col_block);
        Task {
            place: (self.gemm.place)(outer / self.row_blocks),
            rows: piece(self.gemm.m, self.row_blocks, outer % self.row_blocks),
            panels: groups.start * self.group..self.panels.min(groups.end * self.group),
        }
    }

    pub(super) fn cols(&self, task: &Task) -> Range<usize> {
        let width = self.machine.panel_cols();
        task.panels.start * width..self.gemm.n.min(task.panels.end * width)
    }

    /// The steps of a block.
    pub(super) fn depth(&self, block: usize) -> Range<usize> {
        let granules = piece(self.gemm.k / self.granule, self.depth_blocks, block);
        granules.start * self.granule..granules.end * self.granule
    }

    /// The packed weights that a thread is likely to need after this block of this task.
    pub(super) fn next_block(&self, index: usize, task: &Task, depth: &Range<usize>) -> Option<*const u8> {
        let Weights::Packed(weights) = self.gemm.b else { return None };
        let block = |task: &Task, step| weights.panels(task.place.b as usize, task.panels.clone(), step).data;
        if depth.end < self.gemm.k {
            Some(block(task, depth.end))
        } else {
            (index + 1 < self.tasks()).then(|| block(&self.task(index + 1), 0))
        }
    }
}
