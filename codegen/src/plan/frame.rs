//! What one call of a kernel has at hand: its arguments, its loop counters and its scratch memory.
//!
//! Invariant: scratch memory is handed out from its start, so each place is a constant plus a multiple
//! of the number of serial steps.

use std::mem::offset_of;

use tensmith_ir::{Arrange, Dim};
use tensmith_schedule::Kernel;
use tensmith_schedule::kernel::{Affine, Analysis};

use super::{Range, cost};
use crate::call::{BoxShape, KernelArgs, Needs, SCRATCH_STEP_MULTIPLE};
use crate::lane::{Bin, Op, Program, Storage, Ty, Val};

/// The rows and columns of a tile of a transposing kernel.
pub(super) const TILE: BoxShape = BoxShape { rows: 32, cols: 128 };

/// The most columns, and the most serial steps of them all, that go through a pass together.
const GROUP_COLUMNS: usize = 8;
const GROUP_STEPS: usize = 2048;

/// The values `start..end`, which are not empty.
#[derive(Clone, Copy)]
pub(super) struct Span<'p> {
    pub start: Val<'p>,
    pub end: Val<'p>,
    /// A bound on the length.
    pub longest: usize,
}

impl<'p> Span<'p> {
    /// `start..end`, within a loop of this extent.
    fn within(start: Val<'p>, end: Val<'p>, extent: Dim) -> Span<'p> {
        Span { start, end, longest: extent.as_const().map_or(usize::MAX, |extent| extent as usize) }
    }

    pub fn counted_by(self, counter: Val) -> Range {
        Range { counter: counter.id, start: self.start.id, end: self.end.id, step: counter.of(1).id }
    }

    /// A loop over blocks of at most `length`, if one is needed, and the block that it is at.
    pub fn blocks(self, length: usize) -> (Option<Range>, Span<'p>) {
        if self.longest <= length {
            return (None, self);
        }
        let start = self.start.program.given(Ty::I64);
        let range = Range { step: start.of(length as i64).id, ..self.counted_by(start) };
        (Some(range), Span { start, end: (start + length as i64).at_most(self.end), longest: length })
    }
}

/// The rows of the box, as runs along the second-last parallel loop.
#[derive(Clone, Copy)]
pub(super) struct Rows<'p> {
    /// The loop over the runs, if there can be several.
    pub runs: Option<Range>,
    pub run: Span<'p>,
    pub counter: Val<'p>,
    /// The position of the current row in the box.
    pub position: Val<'p>,
}

pub(super) struct Frame<'p> {
    pub program: &'p Program,
    pub kernel: &'p Kernel,
    pub facts: &'p Analysis<'p>,
    pub arguments: Val<'p>,
    pub lane_loop: usize,
    /// The counter of each of the kernel's loops.
    pub counters: Vec<Val<'p>>,
    /// `None` if the kernel has one parallel loop.
    pub rows: Option<Rows<'p>>,
    /// How many bytes of strips are in use.
    pub strip_bytes: usize,
    pub grain: BoxShape,
    most_strip_bytes: usize,
    bytes_per_step: usize,
    sizes: Vec<Dim>,
}

impl<'p> Frame<'p> {
    pub fn new(program: &'p Program, kernel: &'p Kernel, facts: &'p Analysis<'p>) -> Frame<'p> {
        let lane_loop = cost::lane_loop(kernel, facts);
        let counter = |(position, extent)| match position == lane_loop {
            true => program.node(Op::Lane, Ty::I64, &[]),
            false if extent == Dim::ONE && position + 2 < kernel.parallel.len() => program.index(0),
            false => program.given(Ty::I64),
        };
        let mut frame = Frame {
            program,
            kernel,
            facts,
            arguments: program.given(Ty::I64),
            lane_loop,
            counters: kernel.extents().enumerate().map(counter).collect(),
            rows: None,
            strip_bytes: 0,
            grain: BoxShape { rows: 1, cols: if lane_loop < kernel.parallel.len() { 64 } else { 1 } },
            most_strip_bytes: 0,
            bytes_per_step: 0,
            sizes: kernel.size_arguments(),
        };
        frame.rows = kernel.parallel.len().checked_sub(2).map(|last| frame.split_rows(last));
        frame
    }

    /// Divides once for each run, and not for each row.
    fn split_rows(&mut self, last: usize) -> Rows<'p> {
        let [first_row, end_row] = self.row_bounds();
        let (counter, extent) = (self.counters[last], self.kernel.parallel[last]);
        if last == 0 {
            return Rows {
                runs: None,
                run: Span::within(first_row, end_row, extent),
                counter,
                position: counter - first_row,
            };
        }
        let row = self.program.given(Ty::I64);
        let mut rest = row;
        let mut digits = vec![rest; last + 1];
        for position in (1..=last).rev() {
            let extent = self.dim(self.kernel.parallel[position]);
            let quotient = rest.bin(Bin::DivUnsigned, extent);
            (digits[position], rest) = (rest - quotient * extent, quotient);
        }
        digits[0] = rest;
        self.counters[..last].copy_from_slice(&digits[..last]);
        let start = digits[last];
        let length = (end_row - row).at_most(self.dim(extent) - start);
        let runs = Range { counter: row.id, start: first_row.id, end: end_row.id, step: length.id };
        Rows {
            runs: Some(runs),
            run: Span::within(start, start + length, extent),
            counter,
            position: row - start - first_row + counter,
        }
    }

    /// The field of the [`KernelArgs`] at `offset`.
    pub fn argument(&self, offset: usize) -> Val<'p> {
        self.program.node(Op::Field(offset as i32), Ty::I64, &[self.arguments])
    }

    fn entry(&self, table: usize, position: usize) -> Val<'p> {
        self.program.node(Op::Field(8 * position as i32), Ty::I64, &[self.argument(table)])
    }

    pub fn buffer(&self, buffer: usize) -> Val<'p> {
        self.entry(offset_of!(KernelArgs, buffers), buffer)
    }

    pub fn dim(&self, dim: Dim) -> Val<'p> {
        match self.sizes.iter().position(|&size| size == dim) {
            Some(position) => self.entry(offset_of!(KernelArgs, sizes), position),
            None => self.program.index(dim.as_const().unwrap_or(0)),
        }
    }

    pub fn row_bounds(&self) -> [Val<'p>; 2] {
        [offset_of!(KernelArgs, row_start), offset_of!(KernelArgs, row_end)]
            .map(|offset| self.argument(offset))
    }

    pub fn columns(&self) -> Span<'p> {
        let [start, end] = [offset_of!(KernelArgs, col_start), offset_of!(KernelArgs, col_end)]
            .map(|offset| self.argument(offset));
        Span::within(start, end, self.kernel.parallel[self.kernel.parallel.len() - 1])
    }

    /// Each serial loop with its counter, outermost first.
    pub fn serial_loops(&self) -> Vec<(Span<'p>, Val<'p>)> {
        let span = |&extent| Span::within(self.program.index(0), self.dim(extent), extent);
        self.kernel
            .serial
            .iter()
            .map(span)
            .zip(self.counters[self.kernel.parallel.len()..].iter().copied())
            .collect()
    }

    /// The number of points of the serial loops.
    pub fn serial_steps(&self) -> Val<'p> {
        self.kernel.serial.iter().fold(self.program.index(1), |steps, &extent| steps * self.dim(extent))
    }

    /// `base + scale · affine`, with the loops at `counters`. The outer terms come first, so that
    /// their sum can leave the inner loops.
    pub fn linear(&self, base: Val<'p>, scale: usize, affine: &Affine, counters: &[Val<'p>]) -> Val<'p> {
        let mut terms: Vec<Val> = affine
            .strides
            .iter()
            .zip(counters)
            .map(|(&stride, &counter)| counter * (self.dim(stride) * scale as i64))
            .collect();
        terms.arrange_by_key(|term| term.per_lane());
        terms.into_iter().fold(base + self.dim(affine.offset) * scale as i64, |sum, term| sum + term)
    }

    /// The number of points of the serial loops, rounded up to whole cache lines.
    pub fn padded_steps(&self) -> Val<'p> {
        let multiple = SCRATCH_STEP_MULTIPLE as i64;
        (self.serial_steps() + (multiple - 1)) & -multiple
    }

    /// The loop over groups of columns whose serial loops are short enough to share the first cache,
    /// and the group that it is at.
    pub fn column_groups(&self) -> (Range, Span<'p>) {
        let fitting =
            self.program.index(GROUP_STEPS as i64).bin(Bin::DivUnsigned, self.padded_steps().at_least(1));
        let length = fitting.at_most(GROUP_COLUMNS as i64).at_least(1);
        let (columns, start) = (self.columns(), self.program.given(Ty::I64));
        let group = Span { start, end: (start + length).at_most(columns.end), longest: GROUP_COLUMNS };
        (Range { step: length.id, ..columns.counted_by(start) }, group)
    }

    /// The address of `bytes` new bytes, and `bytes_per_step` more for each serial step.
    fn allocate(&mut self, bytes: usize, bytes_per_step: usize) -> Val<'p> {
        let scratch = self.argument(offset_of!(KernelArgs, scratch));
        let address = scratch + self.padded_steps() * self.bytes_per_step as i64 + self.strip_bytes as i64;
        self.bytes_per_step += bytes_per_step;
        self.strip_bytes += bytes.next_multiple_of(64);
        self.most_strip_bytes = self.most_strip_bytes.max(self.strip_bytes);
        address
    }

    /// The base of new scratch memory with an element for each point of the serial loops, for the
    /// column at `position` in its [group](Self::column_groups).
    pub fn kept_row(&mut self, storage: Storage, position: Val<'p>) -> Val<'p> {
        // A group has one column, or else no more than `GROUP_STEPS` steps in all.
        let rows = self.allocate(GROUP_STEPS * storage.bytes(), storage.bytes());
        let at = |counter: Val<'p>| if counter.per_lane() { counter.of(0) } else { counter };
        let step = self
            .serial_loops()
            .into_iter()
            .fold(rows.of(0), |step, (span, counter)| step * span.end + at(counter));
        rows + (position * self.padded_steps() + step) * storage.bytes() as i64
    }

    /// The base of new scratch memory with `rows` times an element for each of `lanes`.
    pub fn strip(&mut self, storage: Storage, lanes: Span<'p>, rows: usize) -> Val<'p> {
        self.allocate(rows * lanes.longest * storage.bytes(), 0) - lanes.start * storage.bytes() as i64
    }

    pub fn needs(&self) -> Needs {
        Needs {
            scratch_bytes: self.most_strip_bytes,
            scratch_bytes_per_step: self.bytes_per_step,
            work: cost::of_point(self.kernel, self.facts, self.lane_loop).max(cost::of_traffic(self.kernel)),
            grain: self.grain,
        }
    }
}
