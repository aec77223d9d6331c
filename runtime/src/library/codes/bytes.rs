//! Multiplies scaled bytes by codes as integers. A step's sum is exact, and is scaled once.
//!
//! A *quad* is four codes of a column, one in each byte of a lane, which one mask takes out of a word. Codes of
//! 8 bits are taken in two *planes* of 4. So a code is under 16 and has no sign, whichever sign an instruction
//! gives it, and a step's products add up in 16 bits where there is no instruction that sums four.

use std::ops::Range;

use tensmith_schedule::Scaling;

use super::tiles::{Sums, Tile, Tiled};
use super::{CodedWeights, Columns, Levels};
use crate::library::Library;
use crate::library::operands::Destination;
use crate::library::simd::{Routine, Simd, unrolled};

/// The values in a step, whose codes take as many words as each has bits.
const STEP: usize = Scaling::BYTES_GROUP;
const QUADS: usize = STEP / 4;
const PLANE_BITS: usize = 4;

/// A row-major matrix of signed bytes, each run of 32 with a scale.
#[derive(Clone, Copy)]
pub struct ScaledBytes<'a> {
    /// The bytes.
    pub bytes: &'a [u8],
    /// The scales, as the bytes of `f32`.
    pub scales: &'a [u8],
}

/// One step of a row.
#[repr(C)]
struct Step {
    /// The bytes that meet each quad.
    quads: [[u8; 4]; QUADS],
    scale: f32,
    /// What each unit of the zero point adds to the step's sum.
    negated_sum: f32,
}

const STEP_WORDS: usize = size_of::<Step>() / size_of::<f32>();

impl Library {
    /// `out[m, n] = a[m, k] * weights[k, n]`, on the pool. It allocates nothing.
    ///
    /// # Safety
    /// `out` is as for [`Library::matmul`].
    ///
    /// # Panics
    /// If an operand has another shape, or the weights have a table or short groups, or are for another instruction set.
    pub unsafe fn matmul_scaled_bytes(
        &self,
        [m, k, n]: [usize; 3],
        a: ScaledBytes<'_>,
        weights: CodedWeights<'_>,
        out: Destination<'_>,
    ) {
        weights.check(self, k, n);
        assert!(!matches!(weights.levels, Levels::Table(_)), "the levels of a table are not integers");
        assert!(weights.group.is_multiple_of(STEP), "groups of {} codes", weights.group);
        assert_eq!([a.bytes.len(), a.scales.len()], [m * k, m * k / STEP * size_of::<f32>()]);
        // SAFETY: the weights have this many bits, the processor the instruction, and the caller vouches for `out`.
        unsafe {
            match (weights.bits, self.machine.has_dot_quads()) {
                (2, false) => self.multiply_bytes::<2, false>([m, k, n], a, weights, out),
                (4, false) => self.multiply_bytes::<4, false>([m, k, n], a, weights, out),
                (_, false) => self.multiply_bytes::<8, false>([m, k, n], a, weights, out),
                (2, true) => self.multiply_bytes::<2, true>([m, k, n], a, weights, out),
                (4, true) => self.multiply_bytes::<4, true>([m, k, n], a, weights, out),
                (_, true) => self.multiply_bytes::<8, true>([m, k, n], a, weights, out),
            }
        }
    }

    unsafe fn multiply_bytes<const BITS: usize, const HAS_DOT: bool>(
        &self,
        [m, k, n]: [usize; 3],
        a: ScaledBytes<'_>,
        weights: CodedWeights<'_>,
        out: Destination<'_>,
    ) {
        let (machine, steps) = (self.machine, k / STEP);
        let prepare = |rows: Range<usize>, to: *mut f32| {
            let own = rows.start * steps..rows.end * steps;
            let bytes = &a.bytes.as_chunks().0[own.clone()];
            let scales = &a.scales.as_chunks().0[own];
            // SAFETY: `run_tiles` has room for these rows.
            unsafe { machine.run(&Prepare::<BITS> { bytes, scales, to: to.cast() }) }
        };
        let call = Tiled { m, n, row_words: steps * STEP_WORDS, prepare: &prepare, weights, out };
        // SAFETY: the caller's promise is passed on.
        unsafe { self.run_tiles::<Integers<BITS, HAS_DOT>>(&call) }
    }
}

/// Writes runs of scaled bytes as [`Step`]s.
struct Prepare<'a, const BITS: usize> {
    bytes: &'a [[u8; STEP]],
    scales: &'a [[u8; 4]],
    to: *mut Step,
}

impl<const BITS: usize> Routine for Prepare<'_, BITS> {
    #[inline(always)]
    unsafe fn run<S: Simd>(&self) {
        let codes_per_byte = 8 / BITS;
        for (index, (bytes, &scale)) in self.bytes.iter().zip(self.scales).enumerate() {
            let mut quads = [[0; 4]; QUADS];
            for quad in 0..QUADS {
                let (word, field) = (quad / codes_per_byte, quad % codes_per_byte);
                for byte in 0..4 {
                    quads[quad][byte] = bytes[(4 * word + byte) * codes_per_byte + field];
                }
            }
            let mut sum = 0i16;
            for &byte in bytes {
                sum += i16::from(byte as i8);
            }
            let step = Step { quads, scale: f32::from_ne_bytes(scale), negated_sum: -f32::from(sum) };
            // SAFETY: the target has room for a step for each run.
            unsafe { self.to.add(index).write(step) };
        }
    }
}

/// `HAS_DOT` says whether the processor has [`Simd::dot_quads`].
struct Integers<const BITS: usize, const HAS_DOT: bool>;

impl<const BITS: usize, const HAS_DOT: bool> Tile for Integers<BITS, HAS_DOT> {
    const DOTS_QUADS: bool = HAS_DOT;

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
                for step in columns.steps_of(group, STEP) {
                    columns.prefetch::<S>(group, [step, BITS], VECTORS);
                    let mut rows = [a.cast::<Step>(); ROWS];
                    for row in 0..ROWS {
                        rows[row] = a.add(row * a_stride + step * STEP_WORDS).cast();
                    }
                    let mut sums = Self::plane::<S, ROWS, VECTORS>(rows, &columns, step, 0);
                    if const { BITS > PLANE_BITS } {
                        let high = Self::plane::<S, ROWS, VECTORS>(rows, &columns, step, PLANE_BITS);
                        let place = S::splat((1 << PLANE_BITS) as f32);
                        for row in 0..ROWS {
                            for v in 0..VECTORS {
                                sums[row][v] = S::mul_add(high[row][v], place, sums[row][v]);
                            }
                        }
                    }
                    for v in 0..VECTORS {
                        let (scale, zero) = (columns.scale::<S>(group, v), columns.zero::<S>(group, v));
                        unrolled!(row < ROWS => {
                            let centred = S::mul_add(zero, S::splat((*rows[row]).negated_sum), sums[row][v]);
                            let scales = S::mul(scale, S::splat((*rows[row]).scale));
                            totals[row][v] = S::mul_add(centred, scales, totals[row][v]);
                        });
                    }
                }
            }
            totals
        }
    }
}

impl<const BITS: usize, const HAS_DOT: bool> Integers<BITS, HAS_DOT> {
    /// The products of one step of each row with the plane that starts at bit `first_bit` of the codes, as floats.
    #[inline(always)]
    unsafe fn plane<S: Simd, const ROWS: usize, const VECTORS: usize>(
        rows: [*const Step; ROWS],
        columns: &Columns,
        step: usize,
        first_bit: usize,
    ) -> Sums<S, ROWS, VECTORS> {
        let codes_per_byte = 8 / BITS;
        let mask = f32::from_bits(u32::from_ne_bytes([(1 << BITS.min(PLANE_BITS)) - 1; 4]));
        // SAFETY: the caller points at a step of each row, and the columns have that step.
        unsafe {
            let mut sums = [[S::splat(0.0); VECTORS]; ROWS];
            unrolled!(quad < QUADS => {
                let shift = first_bit + quad % codes_per_byte * BITS;
                let mut codes = [S::splat(0.0); VECTORS];
                for v in 0..VECTORS {
                    let word = S::load(columns.word::<S>([step, BITS], quad / codes_per_byte, v));
                    codes[v] = S::and(S::shift_right(word, shift as u32), S::splat(mask));
                }
                unrolled!(row < ROWS => {
                    let bytes = S::splat(f32::from_ne_bytes((*rows[row]).quads[quad]));
                    for v in 0..VECTORS {
                        sums[row][v] = match HAS_DOT {
                            true => S::dot_quads(codes[v], bytes, sums[row][v]),
                            false if quad == 0 => S::short_dot(codes[v], bytes),
                            false => S::add_short_dot(codes[v], bytes, sums[row][v]),
                        };
                    }
                });
            });
            unrolled!(row < ROWS => {
                for v in 0..VECTORS {
                    let sum = sums[row][v];
                    sums[row][v] = S::int_to_float(if HAS_DOT { sum } else { S::add_shorts(sum) });
                }
            });
            sums
        }
    }
}
