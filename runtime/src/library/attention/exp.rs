//! The exponential that softmax needs: of numbers that are not positive.

use std::f32::consts::{LN_2, LOG2_E};

use crate::library::simd::Simd;

/// Lane-wise `exp(x)` for `x <= 0`, within 2.5e-7 of the exact value, which is at most 1.
/// It is exactly 1 at zero, exactly 0 from -88 down, and NaN at NaN.
#[inline(always)]
pub(super) unsafe fn exp<S: Simd>(x: S::Vector) -> S::Vector {
    /// Adding this rounds to an integer, and leaves its biased exponent in the lowest bits.
    const ROUND: f32 = (3 << 22) as f32 + 127.0;
    /// A minimax fit of `exp(r)` on `|r| <= ln(2) / 2`, from the highest power down.
    const POLYNOMIAL: [f32; 6] = [0.00829032, 0.04189795, 0.16667636, 0.4999915, 0.9999997, 1.0];
    // SAFETY: only registers are used.
    unsafe {
        // At -88 the exponent field comes out as 0, which makes the power of two zero.
        let x = S::max(S::splat(-88.0), x);
        let rounded = S::mul_add(x, S::splat(LOG2_E), S::splat(ROUND));
        let r = S::mul_add(S::sub(rounded, S::splat(ROUND)), S::splat(-LN_2), x);
        // Terms are paired, which shortens the chain of operations that wait for each other.
        let [c5, c4, c3, c2, c1, c0] = POLYNOMIAL;
        let (square, high) = (S::mul(r, r), S::mul_add(r, S::splat(c5), S::splat(c4)));
        let middle = S::mul_add(high, square, S::mul_add(r, S::splat(c3), S::splat(c2)));
        let value = S::mul_add(middle, square, S::mul_add(r, S::splat(c1), S::splat(c0)));
        S::mul(value, S::low_bits_as_exponent(rounded))
    }
}

#[test]
fn exp_stays_within_its_bound() {
    use crate::library::simd::Routine;

    struct InPlace(*mut f32);
    impl Routine for InPlace {
        #[inline(always)]
        unsafe fn run<S: Simd>(&self) {
            // SAFETY: the pointer is to the widest vector.
            unsafe { S::store(self.0, exp::<S>(S::load(self.0))) }
        }
    }
    for [library, _] in crate::library::tests::LIBRARIES.iter() {
        let exp = |x: f32| {
            let mut lanes = [x; 16];
            // SAFETY: no vector has more lanes.
            unsafe { library.machine.run(&InPlace(lanes.as_mut_ptr())) };
            lanes[0]
        };
        for x in (0..100_000).map(|step| step as f32 * -0.000_91) {
            assert!((f64::from(exp(x)) - f64::from(x).exp()).abs() <= 2.5e-7, "exp({x}) is {}", exp(x));
        }
        assert_eq!([0.0, -88.0, f32::MIN, f32::NEG_INFINITY].map(exp), [1.0, 0.0, 0.0, 0.0]);
        assert!(exp(f32::NAN).is_nan());
    }
}
