//! Divides a batch of matrix products into tasks, and those into blocks that fit in cache.
//!
//! A task is some rows by some panels, over the whole depth. It takes the depth in blocks: a block
//! of B stays in the second-level cache while the strips of A pass over it, and meanwhile the next
//! block is prefetched. Each band of strips of the last block goes to the destination at once.

mod dots;
mod lifted;
mod plan;

use std::ops::Range;

use plan::{Blocking, Task};

use super::Library;
use super::convert::Convert;
use super::integer::{SHIFTED_ZEROS, Shifts, Unshift};
use super::operands::{Block, CACHED_ELEMENTS, Destination, Matrix, Onward};
use super::product::Product;
use super::strip::{Format, Panels, STRIP_ROWS, Start, Strips};
use super::subnormals::Lifts;
use super::weights::{FillPanel, PackedWeights, pack_panel};

/// `batches` products `[m, k] * [k, n]`, where `k` counts the steps of B's format.
pub(super) struct Gemm<'a> {
    pub batches: usize,
    pub m: usize,
    pub k: usize,
    pub n: usize,
    pub a: Lhs<'a>,
    pub b: Weights<'a>,
    pub out: Destination<'a>,
    pub place: &'a (dyn Fn(usize) -> Place + Sync),
    pub shifts: Shifts,
    /// Only for operands that the microkernel takes as f32. For packed weights, `b` says how they are stored.
    pub lifts: Lifts,
}

/// The left operand.
#[derive(Clone, Copy)]
pub(super) enum Lhs<'a> {
    Strided(Matrix),
    /// `gather(offset, rows, to, stride)` writes those rows, as the words that B's format takes.
    /// Each has room for one word more.
    Gathered(&'a (dyn Fn(isize, Range<usize>, *mut f32, usize) + Sync)),
}

/// The right operand.
#[derive(Clone, Copy)]
pub(super) enum Weights<'a> {
    Packed(&'a PackedWeights),
    Strided(Matrix),
    /// Written panel by panel, in ranges of steps that are multiples of `granule`.
    Gathered {
        format: Format,
        granule: usize,
        fill: &'a FillPanel<'a>,
    },
}

impl Weights<'_> {
    fn is_row_major(&self) -> bool {
        matches!(self, Weights::Strided(Matrix { col_stride: 1, .. }))
    }
}

/// Where one batch's operands are.
#[derive(Clone, Copy, Default)]
pub(super) struct Place {
    /// Offsets in elements; for packed weights, in matrices.
    pub a: isize,
    pub b: isize,
    pub out: isize,
    /// What an epilogue calls this batch's row 0 and column 0.
    pub first_row: usize,
    pub first_col: usize,
}

impl Library {
    /// # Safety
    /// As for [`Library::matmul`].
    pub(super) unsafe fn gemm(&self, gemm: &Gemm<'_>) {
        if gemm.batches == 0 || gemm.m == 0 || gemm.n == 0 {
            return;
        }
        if let Weights::Packed(weights) = gemm.b {
            let steps = weights.k.div_ceil(weights.format.depth_per_step());
            assert_eq!((weights.machine, steps, weights.n), (self.machine, gemm.k, gemm.n), "{weights:?}");
        }
        let plan = Blocking::new(self, gemm);
        let scratch_bytes = plan.buffers.bytes() + gemm.out.scratch_bytes();
        self.pool.run(plan.tasks(), scratch_bytes, &|tasks, scratch| {
            let ([a, b, tile, shifted_zeros, col_terms, plain_tile], scratch) = plan.buffers.cut(scratch);
            // SAFETY: the buffers have the plan's sizes.
            unsafe {
                std::slice::from_raw_parts_mut(shifted_zeros.cast(), plan.buffers.0[3]).fill(SHIFTED_ZEROS);
                col_terms.write_bytes(0, plan.buffers.0[4]);
            }
            let mut worker = Worker {
                plan: &plan,
                a,
                b,
                tile,
                shifted_zeros,
                col_terms,
                plain_tile,
                scratch,
                copied: None,
            };
            // SAFETY: the buffers have the plan's sizes, and no two tasks have an output in common.
            tasks.for_each(|task| unsafe {
                if gemm.lifts.any() { worker.run_lifted(task) } else { worker.run(task) }
            });
        });
    }
}

/// One thread's part in a call.
struct Worker<'a> {
    plan: &'a Blocking<'a>,
    /// A task's rows of A, if they are copied.
    a: *mut f32,
    /// A block of B, unless it is packed.
    b: *mut f32,
    /// A task's sums.
    tile: *mut f32,
    /// One more row of A, and its sums, if A is shifted.
    shifted_zeros: *mut f32,
    col_terms: *mut f32,
    /// A second tile, if an operand is lifted.
    plain_tile: *mut f32,
    scratch: &'a mut [u8],
    /// The offset and the first row of what `a` holds.
    copied: Option<(isize, usize)>,
}

impl Worker<'_> {
    unsafe fn run(&mut self, index: usize) {
        let Blocking { gemm, machine, depth_blocks, tile_stride, band_strips, written_cols, .. } = *self.plan;
        let shifted = gemm.shifts != Shifts::default();
        let task = self.plan.task(index);
        let cols = self.plan.cols(&task);
        // Strips write whole vectors or panels of adjacent columns, so only those can go straight to memory.
        let direct = match gemm.out {
            Destination::Memory { data, row_stride, col_stride: 1 }
                if !shifted && cols.len().is_multiple_of(written_cols) =>
            {
                let offset = task.place.out + task.rows.start as isize * row_stride + cols.start as isize;
                Some((data.cast::<f32>().wrapping_offset(offset), row_stride))
            }
            _ => None,
        };
        let (c, c_stride) = direct.unwrap_or((self.tile, tile_stride as isize));
        // SAFETY: the task's rows, columns and depths are within the operands and the buffers.
        unsafe {
            let (a, a_stride) = self.rows_of_a(&task);
            for block in 0..depth_blocks {
                let depth = self.plan.depth(block);
                let product = Product {
                    rows: task.rows.len(),
                    depth: depth.len(),
                    a: a.wrapping_add(depth.start),
                    a_stride,
                    b: self.block_of_b(&task, &depth, &cols),
                    c,
                    c_stride,
                    start: if block == 0 { Start::Zero } else { Start::Sums },
                };
                let last = block + 1 == depth_blocks;
                if gemm.shifts.a {
                    let extra_row = Product { rows: 1, a: self.shifted_zeros, c: self.col_terms, ..product };
                    self.run_strips(&task, &Strips::single(extra_row), last, self.shifted_zeros);
                }
                let next = self.plan.next_block(index, &task, &depth);
                let most_strips = if last && direct.is_none() { band_strips } else { usize::MAX };
                for (rows, mut strips) in product.bands(machine, next, most_strips) {
                    if depth_blocks == 1 && direct.is_none() {
                        // No sums are carried over, so every band can use the same few cache lines.
                        strips.first.c = self.tile;
                    }
                    if last && gemm.batches * gemm.m * gemm.n > CACHED_ELEMENTS {
                        strips.onward =
                            gemm.out.onward(&task.place, task.rows.start + rows.start, cols.start);
                    }
                    let first_step = a.wrapping_offset(rows.start as isize * a_stride);
                    self.run_strips(&task, &strips, last, first_step);
                    if last && shifted {
                        machine.run(&Unshift {
                            sums: strips.first.c.cast(),
                            sums_stride: tile_stride,
                            rows: rows.len(),
                            cols: cols.len(),
                            row_terms: first_step.add(gemm.k).cast(),
                            row_terms_stride: a_stride as usize,
                            col_terms: self.col_terms.cast(),
                        });
                    }
                    if last && direct.is_none() {
                        let rows = task.rows.start + rows.start..task.rows.start + rows.end;
                        let tile = strips.first.c.cast_const().cast();
                        let block = Block { rows, cols: cols.clone(), tile, tile_row_stride: tile_stride };
                        gemm.out.deliver(&task.place, block, self.scratch);
                    }
                }
            }
        }
    }

    /// Runs strips and, after the last block, any extra steps. Their rows of A start at `first_step`.
    #[inline]
    unsafe fn run_strips(&self, task: &Task, strips: &Strips, last: bool, first_step: *const f32) {
        let Blocking { gemm, machine, panels, .. } = *self.plan;
        // SAFETY: the caller's promise is passed on.
        unsafe {
            machine.run(strips);
            if last && let Weights::Packed(PackedWeights { remainders: Some(remainders), .. }) = gemm.b {
                let first_panel = task.place.b as usize * panels + task.panels.start;
                let whole = Strips { first: Product { a: first_step, ..strips.first }, ..*strips };
                (0..whole.count).for_each(|index| remainders.add_to(machine, &whole.nth(index), first_panel));
            }
        }
    }

    /// The task's rows of A as adjacent 32-bit words, and their stride.
    unsafe fn rows_of_a(&mut self, task: &Task) -> (*const f32, isize) {
        let Blocking { gemm, machine, copy_stride, .. } = *self.plan;
        let rows = |a: Matrix| a.offset(task.place.a).at(task.rows.start, 0);
        if let (Lhs::Strided(a), None) = (gemm.a, copy_stride) {
            return (rows(a).data.cast(), a.row_stride);
        }
        let (to, stride) = (self.a, copy_stride.unwrap_or_default());
        let wanted = Some((task.place.a, task.rows.start));
        if std::mem::replace(&mut self.copied, wanted) != wanted {
            match gemm.a {
                Lhs::Strided(a) => {
                    let (from, rows, cols) = (rows(a), task.rows.len(), gemm.k);
                    // SAFETY: the buffer was sized for the largest task.
                    unsafe { machine.run(&Convert { from, rows, cols, to, to_stride: stride as isize }) };
                }
                Lhs::Gathered(gather) => gather(task.place.a, task.rows.clone(), to, stride),
            }
        }
        (to, stride as isize)
    }

    unsafe fn block_of_b(&mut self, task: &Task, depth: &Range<usize>, cols: &Range<usize>) -> Panels {
        let machine = self.plan.machine;
        let width = machine.panel_cols();
        // A row-major source is read a few rows at a time, right across the block.
        let slice_steps = if self.plan.gemm.b.is_row_major() { 8 } else { depth.len().max(1) };
        let lay_out = |format: Format, fill: &FillPanel<'_>| {
            let step_bytes = width * format.lane_bytes();
            let (data, panel_bytes) = (self.b.cast::<u8>(), step_bytes * depth.len());
            for step in depth.clone().step_by(slice_steps) {
                for (panel, col) in cols.clone().step_by(width).enumerate() {
                    let to = data.wrapping_add(panel * panel_bytes + (step - depth.start) * step_bytes);
                    fill(
                        task.place.b as usize,
                        step..depth.end.min(step + slice_steps),
                        col..cols.end.min(col + width),
                        to,
                    );
                }
            }
            Panels {
                data,
                format,
                cols: cols.len(),
                step_bytes: step_bytes as isize,
                panel_bytes: panel_bytes as isize,
            }
        };
        match self.plan.gemm.b {
            Weights::Packed(weights) => {
                weights.panels(task.place.b as usize, task.panels.clone(), depth.start)
            }
            Weights::Gathered { format, fill, .. } => lay_out(format, fill),
            Weights::Strided(b) => {
                // Laying B out is not worth it for one or two strips, if they can read it as it is.
                if task.rows.len() <= 2 * STRIP_ROWS
                    && !self.plan.gemm.lifts.b
                    && b.col_stride == 1
                    && cols.len().is_multiple_of(width)
                    && let Ok(format) = Format::of(b.dtype)
                {
                    let data = b.offset(task.place.b).at(depth.start, cols.start).data;
                    let size = format.lane_bytes() as isize;
                    let (step_bytes, panel_bytes) = (b.row_stride * size, width as isize * size);
                    return Panels { data, format, cols: cols.len(), step_bytes, panel_bytes };
                }
                lay_out(Format::F32, &|offset, depth, cols, to| {
                    let from = b.offset(offset as isize).at(depth.start, cols.start);
                    // SAFETY: the buffer was sized for the largest block.
                    unsafe { pack_panel(machine, Format::F32, from, depth.len(), cols.len(), to) }
                })
            }
        }
    }
}

impl Destination<'_> {
    /// Where the sums go from this row and column on, which count from `place`, if they stay adjacent.
    fn onward(&self, place: &Place, row: usize, col: usize) -> Option<Onward> {
        let (first, row_stride) = match *self {
            Destination::Memory { data, row_stride, col_stride: 1 } => {
                (data.cast_const().wrapping_offset(4 * place.out), row_stride)
            }
            Destination::Epilogue { target: Some(target @ Matrix { col_stride: 1, .. }), .. }
                if target.dtype.size_bytes() == 4 =>
            {
                (target.at(place.first_row, place.first_col).data, target.row_stride)
            }
            _ => return None,
        };
        Some(Onward { first, row_bytes: 4 * row_stride }.at(row, col))
    }

    /// Hands over a finished block, whose rows and columns count from `place`.
    ///
    /// # Safety
    /// The block's tile is readable, and its elements of a destination in memory are writable.
    pub(super) unsafe fn deliver(&self, place: &Place, mut block: Block, scratch: &mut [u8]) {
        let Block { rows, cols, tile, tile_row_stride } = &mut block;
        match *self {
            Destination::Epilogue { run, .. } => {
                *rows = place.first_row + rows.start..place.first_row + rows.end;
                *cols = place.first_col + cols.start..place.first_col + cols.end;
                run(&block, scratch);
            }
            Destination::Memory { data, row_stride, col_stride } => {
                for (index, row) in rows.enumerate() {
                    // SAFETY: the caller's promise covers these rows and columns.
                    unsafe {
                        let from = tile.cast::<u32>().add(index * *tile_row_stride);
                        let offset = place.out + row as isize * row_stride + cols.start as isize * col_stride;
                        let to = data.cast::<u32>().offset(offset);
                        match col_stride {
                            1 => to.copy_from_nonoverlapping(from, cols.len()),
                            _ => (0..cols.len())
                                .for_each(|col| *to.offset(col as isize * col_stride) = *from.add(col)),
                        }
                    }
                }
            }
        }
    }
}
