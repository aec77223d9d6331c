//! The exponential that softmax needs: of numbers that are not positive.

use std::f32::consts::{LN_2, LOG2_E};

use crate::library::simd::Simd;
use crate::library::subnormals::power_of_two;

/// The weight of the greatest score. It is so large that the least weight, which stands for a subnormal
/// one, makes normal products with ordinary values. The division by the weights' sum cancels it.
pub(super) const UNIT_WEIGHT: f32 = power_of_two(40);

/// Lane-wise `exp(x)` for `x <= 0`, times [`UNIT_WEIGHT`]. Wherever `exp(x)` does not round to 0 in f32,
/// it is within 5e-6 of its size. It is exact at zero, exactly 0 from -105 down, and NaN at NaN.
#[inline(always)]
pub(super) unsafe fn weight<S: Simd>(x: S::Vector) -> S::Vector {
    /// The power of two is raised by this, which takes the exponent of a subnormal into the normal range.
    const RAISED: i32 = 24;
    /// The polynomial makes up the rest of the unit.
    const FACTOR: f32 = UNIT_WEIGHT / power_of_two(RAISED);
    /// Here the exponent field comes out as 0, which makes the power of two zero.
    const LEAST: f32 = -(127 + RAISED) as f32 * LN_2;
    /// Adding this rounds to an integer, and leaves its biased exponent in the lowest bits.
    const ROUND: f32 = ((3 << 22) + 127 + RAISED) as f32;
    /// A minimax fit of `exp(r)` on `|r| <= ln(2) / 2`, from the highest power down.
    const POLYNOMIAL: [f32; 6] = [0.00829032, 0.04189795, 0.16667636, 0.4999915, 0.9999997, 1.0];
    // SAFETY: only registers are used.
    unsafe {
        let x = S::max(S::splat(LEAST), x);
        let rounded = S::mul_add(x, S::splat(LOG2_E), S::splat(ROUND));
        let r = S::mul_add(S::sub(rounded, S::splat(ROUND)), S::splat(-LN_2), x);
        // Terms are paired, which shortens the chain of operations that wait for each other.
        let [c5, c4, c3, c2, c1, c0] = POLYNOMIAL.map(|coefficient| coefficient * FACTOR);
        // The square of a tiny `r` would be subnormal by itself.
        let square = S::mul_add(r, r, S::splat(f32::MIN_POSITIVE));
        let high = S::mul_add(r, S::splat(c5), S::splat(c4));
        let middle = S::mul_add(high, square, S::mul_add(r, S::splat(c3), S::splat(c2)));
        let value = S::mul_add(middle, square, S::mul_add(r, S::splat(c1), S::splat(c0)));
        S::mul(value, S::low_bits_as_exponent(rounded))
    }
}

#[test]
fn weights_stay_within_their_bound() {
    use crate::library::simd::Routine;

    struct InPlace(*mut f32);
    impl Routine for InPlace {
        #[inline(always)]
        unsafe fn run<S: Simd>(&self) {
            // SAFETY: the pointer is to the widest vector.
            unsafe { S::store(self.0, weight::<S>(S::load(self.0))) }
        }
    }
    for [library, _] in crate::library::tests::LIBRARIES.iter() {
        let exp = |x: f32| {
            let mut lanes = [x; 16];
            // SAFETY: no vector has more lanes.
            unsafe { library.machine.run(&InPlace(lanes.as_mut_ptr())) };
            f64::from(lanes[0]) / f64::from(UNIT_WEIGHT)
        };
        for x in (0..100_000).map(|step| step as f32 * -0.001_04) {
            assert!((exp(x) / f64::from(x).exp() - 1.0).abs() <= 5e-6, "exp({x}) is {}", exp(x));
        }
        assert_eq!([0.0, -105.0, f32::MIN, f32::NEG_INFINITY].map(exp), [1.0, 0.0, 0.0, 0.0]);
        assert!(exp(f32::NAN).is_nan());
    }
}
