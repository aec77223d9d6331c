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
        let mut value = S::splat(POLYNOMIAL[0]);
        for &coefficient in &POLYNOMIAL[1..] {
            value = S::mul_add(value, r, S::splat(coefficient));
        }
        S::mul(value, S::low_bits_as_exponent(rounded))
    }
}
