//! Lays out the right-hand side of a product in panels, which the microkernel reads in order.
//!
//! The layout is `[matrix][panel][depth][column]`. Columns past the matrix's last are zero.

use std::mem::MaybeUninit;
use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering};

use tensmith_ir::DType;

use super::convert::Convert;
use super::integer::{self, is_byte};
use super::narrow::Remainders;
use super::operands::{BatchAxis, Matrix, Shared, piece};
use super::simd::Machine;
use super::strip::{Format, Panels};
use super::subnormals::{Floats, are_worth_lifting, count, is_tiny, lifted};
use super::{Library, LibraryError};
use crate::pool::Pages;

/// One or more `[k, n]` matrices, laid out for the instruction set of the [`Library`] that packed them.
pub struct PackedWeights {
    pages: Pages,
    pub(super) machine: Machine,
    pub(super) format: Format,
    /// That of the source; f32 for quantized blocks.
    pub(super) dtype: DType,
    pub(super) matrices: usize,
    pub(super) k: usize,
    pub(super) n: usize,
    /// What [`Format::NarrowQuads`] leaves over.
    pub(super) remainders: Option<Remainders>,
    /// Whether the weights are [lifted](super::subnormals). They are then stored as `dtype`.
    pub(super) is_lifted: bool,
}

/// What the operands of a product of floats are rounded to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Precision {
    /// Nothing.
    Full,
    /// To bf16, which needs a processor that [`super::has_fast_bf16`].
    Bf16,
}

/// `fill(matrix, depth, cols, to)` writes the steps `depth` of the panel that holds `cols`, from `to` on.
pub(super) type FillPanel<'a> = dyn Fn(usize, Range<usize>, Range<usize>, *mut u8) + Sync + 'a;

impl Library {
    /// Packs the `[k, n]` matrices that `batch` steps through, in parallel. An empty `batch` means one
    /// matrix. Floats keep their dtype, unless `precision` rounds them.
    ///
    /// # Safety
    /// Every element that `b` and `batch` describe is readable. It need not be aligned.
    pub unsafe fn pack(
        &self,
        b: Matrix,
        batch: &[BatchAxis<1>],
        k: usize,
        n: usize,
        precision: Precision,
    ) -> Result<PackedWeights, LibraryError> {
        let (machine, shape) = (self.machine, [BatchAxis::count(batch), k, n]);
        let filler = |format: Format| {
            move |matrix: usize, steps: Range<usize>, cols: Range<usize>, to: *mut u8| {
                let from = b.offset(BatchAxis::offsets(batch, matrix)[0]).at(0, cols.start);
                // SAFETY: the caller vouches for the source, and `pack_with` for the panel.
                unsafe {
                    if is_byte(b.dtype) {
                        integer::pack_panel(machine, format, from, k, steps, cols.len(), to);
                    } else {
                        pack_panel(machine, format, from.at(steps.start, 0), steps.len(), cols.len(), to);
                    }
                }
            }
        };
        if is_byte(b.dtype) {
            return self.pack_bytes(b.dtype, shape, filler);
        }
        self.pack_floats(b.dtype, shape, precision, filler)
    }

    /// Packs floats of shape `[matrices, k, n]`. `filler` gives a [`FillPanel`] for f32 or their own format.
    pub(super) fn pack_floats<F: Fn(usize, Range<usize>, Range<usize>, *mut u8) + Sync>(
        &self,
        dtype: DType,
        shape: [usize; 3],
        precision: Precision,
        filler: impl FnOnce(Format) -> F,
    ) -> Result<PackedWeights, LibraryError> {
        let format = Format::of(dtype)?;
        if precision == Precision::Bf16 {
            assert!(self.machine.has_fast_dot_bf16(), "products in bf16 were planned for another processor");
            return self.pack_bf16_pairs(dtype, shape, &filler(Format::F32));
        }
        let fill = filler(format);
        let tiny = AtomicUsize::new(0);
        let mut weights = self.pack_with(format, dtype, shape, &|matrix, steps, cols, to| {
            let len = steps.len() * self.machine.panel_cols();
            fill(matrix, steps, cols, to);
            // SAFETY: these steps were just written.
            let found = unsafe { count(self.machine, Matrix::row_major(to, dtype, len), len, is_tiny) };
            if found > 0 {
                tiny.fetch_add(found, Ordering::Relaxed);
            }
        })?;
        if are_worth_lifting(tiny.into_inner(), shape.iter().product()) {
            self.lift(&mut weights);
        }
        Ok(weights)
    }

    /// Lifts weights of f32 or bf16, unless one would overflow.
    fn lift(&self, weights: &mut PackedWeights) {
        let PackedWeights { machine, dtype, .. } = *weights;
        let len = weights.pages.len() / dtype.size_bytes();
        let all = Matrix::row_major(weights.pages.as_ptr(), dtype, len);
        // SAFETY: the pages hold so many elements.
        if unsafe { count(machine, all, len, |weight| weight.is_finite() & lifted(weight).is_infinite()) } > 0
        {
            return;
        }
        let first = Shared(weights.pages.as_mut_ptr());
        let tasks = self.threads_for(len);
        self.pool.for_each(tasks, 0, |task, _| {
            let own = piece(len, tasks, task);
            let start = first.at(own.start * dtype.size_bytes());
            // SAFETY: these elements of the pages are the task's own.
            unsafe {
                if dtype == DType::F32 {
                    return Floats::line(start.cast(), own.len()).map(machine, lifted);
                }
                for bits in std::slice::from_raw_parts_mut(start.cast::<u16>(), own.len()) {
                    *bits = (lifted(f32::from_bits(u32::from(*bits) << 16)).to_bits() >> 16) as u16;
                }
            }
        });
        weights.is_lifted = true;
    }

    /// Packs weights of shape `[matrices, k, n]`.
    pub(super) fn pack_with(
        &self,
        format: Format,
        dtype: DType,
        [matrices, k, n]: [usize; 3],
        fill: &FillPanel<'_>,
    ) -> Result<PackedWeights, LibraryError> {
        // A task takes a patch that is wide and deep, so that it reads whole cache lines, and few
        // pages at a time, whichever way the source lies.
        const TASK_COLS: usize = 128;
        const PATCH_DEPTH: usize = 256;
        let width = self.machine.panel_cols();
        let step_bytes = width * format.lane_bytes();
        let steps = k.div_ceil(format.depth_per_step());
        let bytes = [steps, n.div_ceil(width), step_bytes].into_iter().fold(matrices, usize::saturating_mul);
        let mut pages = self.pages_for_weights(bytes)?;
        let packed = Shared(pages.as_mut_ptr());
        let col_tasks = if k == 0 { 0 } else { n.div_ceil(TASK_COLS) };
        self.pool.for_each(matrices * col_tasks, 0, |task, _| {
            let (matrix, first_col) = (task / col_tasks, task % col_tasks * TASK_COLS);
            for step in (0..steps).step_by(PATCH_DEPTH) {
                for col in (first_col..n.min(first_col + TASK_COLS)).step_by(width) {
                    let panel = matrix * n.div_ceil(width) + col / width;
                    let to = packed.at((panel * steps + step) * step_bytes);
                    fill(matrix, step..steps.min(step + PATCH_DEPTH), col..n.min(col + width), to);
                }
            }
        });
        Ok(PackedWeights {
            pages,
            machine: self.machine,
            format,
            dtype,
            matrices,
            k,
            n,
            remainders: None,
            is_lifted: false,
        })
    }
}

impl PackedWeights {
    /// The memory that the packed form takes.
    pub fn size_bytes(&self) -> usize {
        self.pages.len()
    }

    /// All the elements, of weights in [`Format::F32`].
    pub(super) fn floats(&self) -> &[f32] {
        assert_eq!(self.format, Format::F32);
        // SAFETY: pages are aligned and initialised, and nothing writes to them after packing.
        unsafe { std::slice::from_raw_parts(self.pages.as_ptr().cast(), self.pages.len() / size_of::<f32>()) }
    }

    pub(super) fn signed_bytes_mut(&mut self) -> &mut [i8] {
        bytemuck::cast_slice_mut(self.pages.bytes_mut())
    }

    /// Some panels of one matrix, from the depth `step` on.
    pub(super) fn panels(&self, matrix: usize, panels: Range<usize>, step: usize) -> Panels {
        let step_bytes = self.machine.panel_cols() * self.format.lane_bytes();
        assert!(matrix < self.matrices, "no matrix {matrix} in {self:?}");
        let steps = self.k.div_ceil(self.format.depth_per_step());
        let first = matrix * self.n.div_ceil(self.machine.panel_cols()) + panels.start;
        Panels {
            data: self.pages.as_ptr().wrapping_add((first * steps + step) * step_bytes),
            format: self.format,
            cols: self.n.min(panels.end * self.machine.panel_cols())
                - panels.start * self.machine.panel_cols(),
            step_bytes: step_bytes as isize,
            panel_bytes: (steps * step_bytes) as isize,
        }
    }
}

impl std::fmt::Debug for PackedWeights {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "PackedWeights({:?}[{}, {}, {}])", self.format, self.matrices, self.k, self.n)
    }
}

impl Format {
    pub(super) fn of(dtype: DType) -> Result<Format, LibraryError> {
        match dtype {
            DType::F32 => Ok(Format::F32),
            DType::F16 => Ok(Format::F16),
            DType::BF16 => Ok(Format::BF16),
            _ => Err(LibraryError::WeightDType(dtype)),
        }
    }
}

/// Writes `depth` steps of one panel from the first `cols` columns of `from`. The format is
/// [`Format::F32`] or that of the source.
///
/// # Safety
/// `from` has `depth` rows and `cols` columns, and `to` has room for `depth` steps.
pub(super) unsafe fn pack_panel(
    machine: Machine,
    format: Format,
    from: Matrix,
    depth: usize,
    cols: usize,
    to: *mut u8,
) {
    let width = machine.panel_cols();
    // SAFETY: the caller's promise covers these rows, columns and steps.
    unsafe {
        if cols < width {
            to.write_bytes(0, depth * width * format.lane_bytes());
        }
        match format {
            Format::F32 => {
                machine.run(&Convert { from, rows: depth, cols, to: to.cast(), to_stride: width as isize })
            }
            _ => {
                // Widening bf16 only shifts its bits, so this route moves any 16-bit values.
                let mut wide = [MaybeUninit::<u32>::uninit(); 2048];
                for first in (0..depth).step_by(wide.len() / width) {
                    let (from, rows) = (
                        Matrix { dtype: DType::BF16, ..from.at(first, 0) },
                        (wide.len() / width).min(depth - first),
                    );
                    machine.run(&Convert {
                        from,
                        rows,
                        cols,
                        to: wide.as_mut_ptr().cast(),
                        to_stride: width as isize,
                    });
                    for row in 0..rows {
                        let to =
                            std::slice::from_raw_parts_mut(to.cast::<u16>().add((first + row) * width), cols);
                        to.iter_mut()
                            .zip(&wide[row * width..])
                            .for_each(|(to, wide)| *to = (wide.assume_init() >> 16) as u16);
                    }
                }
            }
        }
    }
}
