//! Keeps subnormal numbers away from the multiplier, without losing them.
//!
//! Intel's processors take a microcode assist, of over a hundred cycles, for each multiply with a
//! subnormal operand or result. So an operand that has *tiny* elements is *lifted* by a power of two,
//! and the sums are lowered again. Both are done on the bits, which takes no assist. Nothing here wraps,
//! but a check for overflow would keep the loops from being vectorised.
//!
//! Invariant: whether an operand is lifted depends on the data and the shapes alone. Either way, every
//! element counts, and only the speed and the rounding of subnormal sums differ.

use std::cell::Cell;
use std::mem::MaybeUninit;
use std::slice::{from_raw_parts, from_raw_parts_mut};

use tensmith_ir::DType;

use super::convert::Convert;
use super::operands::Matrix;
use super::simd::{Element, Machine, Routine, Simd};

/// The exponent of the power of two that lifts an operand. The least subnormal becomes 2⁻¹⁰¹.
pub(super) const LIFT: u32 = 48;
/// Under this, an element is subnormal or is likely to make a subnormal product.
pub(super) const TINY: f32 = power_of_two(-105);

const FRACTION_BITS: u32 = f32::MANTISSA_DIGITS - 1;
const SIGN: u32 = 1 << 31;
const INFINITY: u32 = f32::INFINITY.to_bits();
/// The bits of a subnormal, read as an integer, are 2¹⁴⁹ times its value. This takes that down to its lifted value.
const SUBNORMAL_EXCESS: u32 = (149 - LIFT) << FRACTION_BITS;

/// Which operands of a product are lifted.
#[derive(Clone, Copy, Default)]
pub(super) struct Lifts {
    pub a: bool,
    pub b: bool,
}

impl Lifts {
    pub(super) fn any(self) -> bool {
        self.a || self.b
    }

    /// That of the power of two by which the sums are too large.
    pub(super) fn exponent(self) -> u32 {
        LIFT * (u32::from(self.a) + u32::from(self.b))
    }
}

/// Whether lifting pays, if `tiny` of `all` the weights are tiny. An assist takes as long as some 5,000
/// multiply-adds, and lifting adds about a sixth to a product's time.
pub(super) fn are_worth_lifting(tiny: usize, all: usize) -> bool {
    tiny > all >> 15
}

/// For an exponent in the normal range.
pub(super) const fn power_of_two(exponent: i32) -> f32 {
    f32::from_bits(((exponent + 127) as u32) << FRACTION_BITS)
}

/// Whether `value` is smaller than `limit` in size, and is not zero.
#[inline(always)]
pub(super) fn is_under(value: f32, limit: f32) -> bool {
    (value.to_bits() & !SIGN).wrapping_sub(1) < limit.to_bits() - 1
}

#[inline(always)]
pub(super) fn is_tiny(value: f32) -> bool {
    is_under(value, TINY)
}

/// `value` times 2 to the power [`LIFT`].
#[inline(always)]
pub(super) fn lifted(value: f32) -> f32 {
    let magnitude = value.to_bits() & !SIGN;
    let lifted = if magnitude == 0 || magnitude >= INFINITY {
        magnitude
    } else if magnitude < f32::MIN_POSITIVE.to_bits() {
        (magnitude as i32 as f32).to_bits().wrapping_sub(SUBNORMAL_EXCESS)
    } else {
        magnitude.wrapping_add(LIFT << FRACTION_BITS).min(INFINITY)
    };
    f32::from_bits(value.to_bits() & SIGN | lifted)
}

/// `value` divided by 2 to the power `exponent`, rounded to the nearest.
#[inline(always)]
pub(super) fn lowered(value: f32, exponent: u32) -> f32 {
    let magnitude = value.to_bits() & !SIGN;
    // What becomes the least normal number. Adding it rounds a smaller one as a subnormal is rounded.
    let border = (exponent + 1) << FRACTION_BITS;
    let lowered = if magnitude >= INFINITY {
        magnitude
    } else if magnitude < border {
        (f32::from_bits(magnitude) + f32::from_bits(border)).to_bits().wrapping_sub(border)
    } else {
        magnitude.wrapping_sub(exponent << FRACTION_BITS)
    };
    f32::from_bits(value.to_bits() & SIGN | lowered)
}

/// An element that is lifted as it is loaded.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub(super) struct Lifted<E>(E);

impl<E: Element> Element for Lifted<E> {
    #[inline(always)]
    fn widen(self) -> f32 {
        lifted(self.0.widen())
    }

    /// As [`lifted`], with maxima and masks for its branches.
    #[inline(always)]
    unsafe fn load<S: Simd>(from: *const Self) -> S::Vector {
        const LARGEST_LIFTED: f32 = f32::from_bits(INFINITY - (LIFT << FRACTION_BITS));
        const EXCESS: f32 = f32::from_bits(SUBNORMAL_EXCESS);
        // SAFETY: the caller points at a vector of elements.
        unsafe {
            let value = E::load::<S>(from.cast());
            let magnitude = S::and(value, S::splat(f32::from_bits(!SIGN)));
            let room = S::sub_i32(S::splat(f32::INFINITY), S::max_int(magnitude, S::splat(LARGEST_LIFTED)));
            let if_normal = S::max_int(magnitude, S::add_i32(magnitude, room));
            let as_integer = S::max_int(S::int_to_float(magnitude), S::splat(EXCESS));
            let if_subnormal = S::sub_i32(as_integer, S::splat(EXCESS));

            let is_subnormal = S::shift_right_signed(S::sub_i32(magnitude, S::splat(f32::MIN_POSITIVE)), 31);
            let lifted = S::add_i32(if_normal, S::and(is_subnormal, S::sub_i32(if_subnormal, if_normal)));
            S::add_i32(value, S::sub_i32(lifted, magnitude))
        }
    }
}

/// Rows of f32 in a buffer.
#[derive(Clone, Copy)]
pub(super) struct Floats {
    pub first: *mut f32,
    pub rows: usize,
    pub cols: usize,
    pub stride: usize,
}

impl Floats {
    /// One row.
    pub(super) fn line(first: *mut f32, cols: usize) -> Floats {
        Floats { first, rows: 1, cols, stride: 0 }
    }

    /// Replaces each element, in a loop that is compiled for the machine's vectors.
    ///
    /// # Safety
    /// The elements have been written, and are the caller's own.
    pub(super) unsafe fn map(self, machine: Machine, change: impl Fn(f32) -> f32) {
        // SAFETY: the caller's promise is passed on.
        unsafe { machine.run(&Map(self, change)) }
    }

    /// Lowers each sum, and says whether they are all finite.
    ///
    /// # Safety
    /// As for [`Floats::map`].
    pub(super) unsafe fn lower(self, machine: Machine, exponent: u32) -> bool {
        let are_finite = Cell::new(true);
        // SAFETY: the caller's promise is passed on.
        unsafe { machine.run(&Lower { sums: self, exponent, are_finite: &are_finite }) };
        are_finite.get()
    }

    /// Replaces each element that is not finite by the one in its place in `plain`.
    ///
    /// # Safety
    /// As for [`Floats::map`], and `plain` is another buffer with this layout.
    pub(super) unsafe fn mend(self, plain: *const f32) {
        for start in (0..self.rows).map(|row| row * self.stride) {
            // SAFETY: the row is in both buffers.
            let (sums, plain) = unsafe {
                (
                    from_raw_parts_mut(self.first.add(start), self.cols),
                    from_raw_parts(plain.add(start), self.cols),
                )
            };
            for (sum, &plain) in sums.iter_mut().zip(plain) {
                *sum = if sum.is_finite() { *sum } else { plain };
            }
        }
    }
}

struct Lower<'a> {
    sums: Floats,
    exponent: u32,
    are_finite: &'a Cell<bool>,
}

impl Routine for Lower<'_> {
    #[inline(always)]
    unsafe fn run<S: Simd>(&self) {
        let Lower { sums: Floats { first, rows, cols, stride }, exponent, are_finite } = *self;
        let mut largest = 0;
        for row in 0..rows {
            // SAFETY: the row is one of the buffer's.
            for sum in unsafe { from_raw_parts_mut(first.add(row * stride), cols) } {
                largest = (sum.to_bits() & !SIGN).max(largest);
                *sum = lowered(*sum, exponent);
            }
        }
        are_finite.set(largest < INFINITY);
    }
}

struct Map<F>(Floats, F);

impl<F: Fn(f32) -> f32> Routine for Map<F> {
    #[inline(always)]
    unsafe fn run<S: Simd>(&self) {
        let Map(Floats { first, rows, cols, stride }, ref change) = *self;
        for row in 0..rows {
            // SAFETY: the row is one of the buffer's.
            for value in unsafe { from_raw_parts_mut(first.add(row * stride), cols) } {
                *value = change(*value);
            }
        }
    }
}

/// Looks at a few elements of an operand that is known only at run time. Reading all of it would slow
/// every call, and tiny elements cost little where they are too few to be met.
pub(super) struct Sample {
    /// Those of the whole call. A longer call can afford a larger sample.
    pub multiply_adds: usize,
    pub matrices: usize,
    pub rows: usize,
    pub cols: usize,
}

impl Sample {
    /// The adjacent elements that are read together.
    pub(super) const RUN: usize = 64;
    /// A shorter call is over too soon to be worth a look.
    const LEAST_MULTIPLY_ADDS: usize = 1 << 14;
    /// A run may miss the cache, which then takes about 0.5% of the time of so many on 16 threads.
    const MULTIPLY_ADDS_PER_RUN: usize = 1 << 23;
    const MOST_RUNS: usize = 16;

    /// Whether an element in the sample [`is_under`] the limit, which is less than any f16.
    ///
    /// # Safety
    /// `matrix` gives a readable matrix of these rows and columns for each index below `matrices`.
    pub(super) unsafe fn finds_under(
        &self,
        machine: Machine,
        limit: f32,
        matrix: impl Fn(usize) -> Matrix,
    ) -> bool {
        if self.multiply_adds < Self::LEAST_MULTIPLY_ADDS || self.matrices * self.rows * self.cols == 0 {
            return false;
        }
        if !matches!(matrix(0).dtype, DType::F32 | DType::BF16) {
            return false;
        }
        let runs = (self.multiply_adds / Self::MULTIPLY_ADDS_PER_RUN).clamp(2, Self::MOST_RUNS);
        (0..runs).any(|run| {
            // Multiples of the golden ratio spread evenly, and keep in step with no pattern.
            let fraction = (run as u32 + 1).wrapping_mul(0x9e37_79b9);
            let share_of = |count: usize| ((u128::from(fraction) * count as u128) >> 32) as usize;
            let mut from = matrix(share_of(self.matrices));
            let [mut rows, mut cols] = [self.rows, self.cols];
            if from.col_stride != 1 && from.row_stride == 1 {
                from = from.transposed();
                std::mem::swap(&mut rows, &mut cols);
            }
            // Runs take the columns in turn, since a channel is often tiny as a whole.
            let len = cols.min(Self::RUN);
            let col = (run % cols.div_ceil(len) * len).min(cols - len);
            // SAFETY: the run is within one row.
            unsafe { count(machine, from.at(share_of(rows), col), len, |value| is_under(value, limit)) > 0 }
        })
    }
}

/// How many of the first `cols` floats of a row pass the test.
///
/// # Safety
/// They are readable.
pub(super) unsafe fn count(machine: Machine, row: Matrix, cols: usize, test: impl Fn(f32) -> bool) -> usize {
    const PIECE: usize = 1024;
    let mut buffer = [MaybeUninit::<f32>::uninit(); PIECE];
    let to = buffer.as_mut_ptr().cast::<f32>();
    let found = Cell::new(0);
    for first in (0..cols).step_by(PIECE) {
        let cols = PIECE.min(cols - first);
        // SAFETY: the piece is a part of the row, and is read from the buffer after it is written.
        unsafe {
            machine.run(&Convert { from: row.at(0, first), rows: 1, cols, to, to_stride: 0 });
            machine.run(&Count { values: from_raw_parts(to, cols), test: &test, found: &found });
        }
    }
    found.get()
}

struct Count<'a, F> {
    values: &'a [f32],
    test: &'a F,
    found: &'a Cell<usize>,
}

impl<F: Fn(f32) -> bool> Routine for Count<'_, F> {
    #[inline(always)]
    unsafe fn run<S: Simd>(&self) {
        let mut found = 0u32;
        for &value in self.values {
            found = found.wrapping_add((self.test)(value).into());
        }
        self.found.set(self.found.get() + found as usize);
    }
}

#[test]
fn lifting_and_lowering_multiply_by_a_power_of_two() {
    let same = |a: f32, b: f32| a.to_bits() == b.to_bits() || a.is_nan() && b.is_nan();
    let highs = (0..=0xffff_u32).map(|high| high << 16);
    for value in highs.flat_map(|high| [0, 1, 0x8000, 0xffff].map(|low| f32::from_bits(high | low))) {
        assert!(same(lifted(value), value * power_of_two(LIFT as i32)), "{value:e}");
        for exponent in [0, LIFT, 2 * LIFT] {
            assert!(same(lowered(value, exponent), value * power_of_two(-(exponent as i32))), "{value:e}");
        }
        assert_eq!(is_under(value, TINY), value != 0.0 && value.abs() < TINY, "{value:e}");
    }
}

#[test]
fn a_vector_is_lifted_as_its_elements_are() {
    struct Compare<'a>(&'a [f32]);
    impl Routine for Compare<'_> {
        #[inline(always)]
        unsafe fn run<S: Simd>(&self) {
            for values in self.0.chunks_exact(S::LANES) {
                let mut lanes = values.to_vec();
                // SAFETY: both hold one vector.
                unsafe { S::store(lanes.as_mut_ptr(), Lifted::<f32>::load::<S>(values.as_ptr().cast())) };
                for (lane, &value) in lanes.iter().zip(values) {
                    assert_eq!(lane.to_bits(), lifted(value).to_bits(), "{value:e}");
                }
            }
        }
    }
    let highs = (0..=0xffff_u32).map(|high| high << 16);
    let values: Vec<f32> =
        highs.flat_map(|high| [0, 1, 0xffff].map(|low| f32::from_bits(high | low))).collect();
    for [library, _] in super::tests::LIBRARIES.iter() {
        // SAFETY: the routine has no pointers of its own.
        unsafe { library.machine.run(&Compare(&values)) };
    }
}
