//! Multiplies floats by coded weights, which are expanded in registers for a few rows, and otherwise in cache.

use std::ops::Range;

use tensmith_schedule::Scaling;

use super::tiles::{Sums, Tile, Tiled};
use super::{CodedWeights, Columns, Levels};
use crate::library::Library;
use crate::library::convert::Convert;
use crate::library::gemm::{Gemm, Lhs, Place, Weights};
use crate::library::integer::Shifts;
use crate::library::operands::{Destination, Matrix};
use crate::library::quantized::{field, is_extreme, place_value};
use crate::library::simd::{Routine, Simd, unrolled};
use crate::library::strip::Format;
use crate::library::subnormals::{Lifts, count};

/// The values in a step.
const STEP: usize = Scaling::LEAST_GROUP;
/// Up to so many rows, expanding the weights again for each tile costs less than writing them out.
const FEW_ROWS: usize = 12;

/// Evaluates `$body` with `$form` naming the [`Expansion`] of some weights.
macro_rules! with_expansion {
    ($weights:expr, $form:ident => $body:expr) => {
        match ($weights.levels, $weights.bits) {
            (Levels::Table(_), _) => with_expansion!(@ $form = Expansion<4, true>, $body),
            (_, 2) => with_expansion!(@ $form = Expansion<2, false>, $body),
            (_, 4) => with_expansion!(@ $form = Expansion<4, false>, $body),
            _ => with_expansion!(@ $form = Expansion<8, false>, $body),
        }
    };
    (@ $form:ident = $type:ty, $body:expr) => {{
        type $form = $type;
        $body
    }};
}

impl Library {
    /// Multiplies `batches` matrices `[m, k]` by the same weights `[k, n]`.
    ///
    /// # Safety
    /// As for [`Library::matmul`].
    pub(in crate::library) unsafe fn coded_gemm(
        &self,
        [batches, m, k, n]: [usize; 4],
        a: Matrix,
        weights: CodedWeights<'_>,
        (out, place): (Destination<'_>, &(dyn Fn(usize) -> Place + Sync)),
        lifts: Lifts,
    ) {
        weights.check(self, k, n);
        let machine = self.machine;
        // A tile scales its sums late, which could overflow or lose such elements.
        // SAFETY: the row is one of A's.
        let is_moderate = |row: usize| unsafe { count(machine, a.at(row, 0), k, is_extreme) == 0 };
        if batches == 1 && m <= FEW_ROWS && (0..m).all(is_moderate) {
            let prepare = |rows: Range<usize>, to: *mut f32| {
                let from = a.at(rows.start, 0);
                // SAFETY: `run_tiles` asks for rows that exist, and has room for them.
                unsafe {
                    machine.run(&Convert { from, rows: rows.len(), cols: k, to, to_stride: k as isize })
                }
            };
            let call = Tiled { m, n, row_words: k, prepare: &prepare, weights, out };
            // SAFETY: the weights were checked, and the caller vouches for `out`.
            return unsafe { with_expansion!(weights, Form => self.run_tiles::<Form>(&call)) };
        }
        let fill = |_: usize, depth: Range<usize>, cols: Range<usize>, to: *mut u8| {
            let (columns, steps) = (weights.columns(cols.start), depth.start / STEP..depth.end / STEP);
            // SAFETY: `gemm` asks for whole steps of a panel, which is half of a band, and has room for them.
            unsafe {
                with_expansion!(weights, Form => machine.run(&Expand { form: Form {}, columns, steps, to: to.cast() }))
            }
        };
        let b = Weights::Gathered { format: Format::F32, granule: STEP, fill: &fill };
        let (a, shifts) = (Lhs::Strided(a), Shifts::default());
        // SAFETY: the caller's promise is passed on.
        unsafe { self.gemm(&Gemm { batches, m, k, n, a, b, out, place, shifts, lifts }) }
    }
}

/// How codes become their levels.
struct Expansion<const BITS: usize, const HAS_TABLE: bool> {}

impl<const BITS: usize, const HAS_TABLE: bool> Expansion<BITS, HAS_TABLE> {
    const CODES_PER_WORD: usize = 32 / BITS;

    /// The level of the code at `index` of a word.
    #[inline(always)]
    unsafe fn level<S: Simd>(
        columns: &Columns,
        word: S::Vector,
        index: usize,
        negated_zero: S::Vector,
    ) -> S::Vector {
        // SAFETY: columns that are expanded by a table have one.
        unsafe {
            if HAS_TABLE {
                return S::look_up(columns.table.cast(), S::shift_right(word, (BITS * index) as u32));
            }
            S::mul_add(
                field::<S, BITS>(word, index),
                S::splat(place_value(BITS, index).recip()),
                negated_zero,
            )
        }
    }
}

impl<const BITS: usize, const HAS_TABLE: bool> Tile for Expansion<BITS, HAS_TABLE> {
    #[inline(always)]
    unsafe fn sums<S: Simd, const ROWS: usize, const VECTORS: usize>(
        a: *const f32,
        a_stride: usize,
        columns: Columns,
    ) -> Sums<S, ROWS, VECTORS> {
        // SAFETY: the rows and the columns have every step of every group.
        unsafe {
            let mut totals = [[S::splat(0.0); VECTORS]; ROWS];
            for group in 0..columns.groups {
                let mut negated_zeros = [S::splat(0.0); VECTORS];
                for v in 0..VECTORS {
                    negated_zeros[v] = S::sub(S::splat(0.0), columns.zero::<S>(group, v));
                }
                for step in columns.steps_of(group, STEP) {
                    columns.prefetch::<S>(group, [step, STEP * BITS / 32], VECTORS);
                    let mut sums = [[S::splat(0.0); VECTORS]; ROWS];
                    for word in 0..STEP * BITS / 32 {
                        let a = a.add(step * STEP + word * Self::CODES_PER_WORD);
                        unrolled!(long index < Self::CODES_PER_WORD => {
                            for v in 0..VECTORS {
                                let codes = S::load(columns.word::<S>([step, STEP * BITS / 32], word, v));
                                let level = Self::level::<S>(&columns, codes, index, negated_zeros[v]);
                                for row in 0..ROWS {
                                    let value = S::splat(*a.add(row * a_stride + index));
                                    sums[row][v] = S::mul_add(level, value, sums[row][v]);
                                }
                            }
                        });
                    }
                    for v in 0..VECTORS {
                        let scale = columns.scale::<S>(group, v);
                        for row in 0..ROWS {
                            totals[row][v] = S::mul_add(sums[row][v], scale, totals[row][v]);
                        }
                    }
                }
            }
            totals
        }
    }
}

/// Writes some steps of two vectors of columns as a panel of f32.
struct Expand<Form> {
    form: Form,
    columns: Columns,
    steps: Range<usize>,
    to: *mut f32,
}

impl<const BITS: usize, const HAS_TABLE: bool> Routine for Expand<Expansion<BITS, HAS_TABLE>> {
    #[inline(always)]
    unsafe fn run<S: Simd>(&self) {
        let Expand { form: Expansion {}, columns, ref steps, to } = *self;
        for (slot, step) in steps.clone().enumerate() {
            let group = step * STEP / columns.group;
            // SAFETY: the columns have this step, and the target has room for it.
            unsafe {
                columns.prefetch::<S>(group, [step, STEP * BITS / 32], 2);
                for v in 0..2 {
                    let scale = columns.scale::<S>(group, v);
                    let negated_zero = S::sub(S::splat(0.0), columns.zero::<S>(group, v));
                    for word in 0..STEP * BITS / 32 {
                        let codes = S::load(columns.word::<S>([step, STEP * BITS / 32], word, v));
                        for index in 0..32 / BITS {
                            let level = Expansion::<BITS, HAS_TABLE>::level::<S>(
                                &columns,
                                codes,
                                index,
                                negated_zero,
                            );
                            let row = slot * STEP + word * (32 / BITS) + index;
                            S::store(to.add((2 * row + v) * S::LANES), S::mul(level, scale));
                        }
                    }
                }
            }
        }
    }
}
