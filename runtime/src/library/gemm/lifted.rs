//! A task whose operands are [lifted](crate::library::subnormals).
//!
//! Invariant: a sum that is not finite, as lifting can make it, is replaced by that of the plain operands.

use std::ops::Range;

use super::plan::{Blocking, Task};
use super::{Weights, Worker};
use crate::library::convert::Convert;
use crate::library::operands::{Block, Matrix};
use crate::library::product::Product;
use crate::library::strip::{Format, Panels, Start};
use crate::library::subnormals::{Floats, LIFT, Lifts, lifted, lowered};

impl Worker<'_> {
    pub(super) unsafe fn run_lifted(&mut self, index: usize) {
        let Blocking { gemm, machine, tile_stride, .. } = *self.plan;
        let task = self.plan.task(index);
        let cols = self.plan.cols(&task);
        let sums = Floats { first: self.tile, rows: task.rows.len(), cols: cols.len(), stride: tile_stride };
        // SAFETY: the task's rows and columns are within the operands, and both tiles have room for them.
        unsafe {
            self.multiply(index, &task, gemm.lifts, self.tile);
            if !sums.lower(machine, gemm.lifts.exponent()) {
                // The copy of A is lifted before, and is not after.
                self.copied = None;
                self.multiply(index, &task, Lifts::default(), self.plain_tile);
                self.copied = None;
                sums.mend(self.plain_tile);
            }
            let block = Block { rows: task.rows, cols, tile: self.tile.cast(), tile_row_stride: tile_stride };
            gemm.out.deliver(&task.place, block, self.scratch);
        }
    }

    /// Writes the task's sums to `tile`, with these operands lifted.
    unsafe fn multiply(&mut self, index: usize, task: &Task, lifts: Lifts, tile: *mut f32) {
        let Blocking { gemm, machine, depth_blocks, tile_stride, .. } = *self.plan;
        // SAFETY: the caller's promise is passed on. A plan with lifts always has A copied.
        unsafe {
            let held = self.copied;
            let (a, a_stride) = self.rows_of_a(task);
            if lifts.a && self.copied != held {
                let stride = a_stride as usize;
                Floats { first: self.a, rows: task.rows.len(), cols: gemm.k, stride }.map(machine, lifted);
            }
            for block in 0..depth_blocks {
                let depth = self.plan.depth(block);
                let product = Product {
                    rows: task.rows.len(),
                    depth: depth.len(),
                    a: a.wrapping_add(depth.start),
                    a_stride,
                    b: self.lifted_block_of_b(task, &depth, lifts),
                    c: tile,
                    c_stride: tile_stride as isize,
                    start: if block == 0 { Start::Zero } else { Start::Sums },
                };
                product.run(machine, self.plan.next_block(index, task, &depth));
            }
        }
    }

    /// A block of B that is lifted if `lifts` says so, and plain if not.
    unsafe fn lifted_block_of_b(&mut self, task: &Task, depth: &Range<usize>, lifts: Lifts) -> Panels {
        let Blocking { gemm, machine, .. } = *self.plan;
        let width = machine.panel_cols();
        let panel_len = depth.len() * width;
        let copy = Floats::line(self.b, task.panels.len() * panel_len);
        // SAFETY: the buffer was sized for the largest block. A B with lifts that is not packed is laid out there.
        unsafe {
            let block = self.block_of_b(task, depth, &self.plan.cols(task));
            match gemm.b {
                Weights::Packed(weights) if weights.is_lifted && !lifts.b => {
                    for panel in 0..task.panels.len() {
                        let data = block.data.offset(panel as isize * block.panel_bytes);
                        let from = Matrix::row_major(data, weights.dtype, panel_len);
                        let to = self.b.add(panel * panel_len);
                        machine.run(&Convert { from, rows: 1, cols: panel_len, to, to_stride: 0 });
                    }
                    copy.map(machine, |weight| lowered(weight, LIFT));
                    Panels {
                        data: self.b.cast(),
                        format: Format::F32,
                        cols: block.cols,
                        step_bytes: (width * size_of::<f32>()) as isize,
                        panel_bytes: (panel_len * size_of::<f32>()) as isize,
                    }
                }
                Weights::Strided(_) | Weights::Gathered { .. } if lifts.b => {
                    copy.map(machine, lifted);
                    block
                }
                _ => block,
            }
        }
    }
}
