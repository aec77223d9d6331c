//! SSE2, which every x86-64 processor has: 16 registers of 4 lanes.

use std::arch::x86_64::*;

use bytemuck::cast;
use half::{bf16, f16};

use super::{Routine, Simd, methods};

pub(super) struct Sse2;

impl Simd for Sse2 {
    const LANES: usize = 4;
    const REGISTERS: usize = 16;
    const MAY_DOT_QUADS: bool = false;
    type Vector = __m128;

    #[inline(never)]
    unsafe fn enter<R: Routine>(routine: &R) {
        routine.run::<Self>();
    }

    methods! {
        fn splat(value: f32) -> __m128 = _mm_set1_ps(value);
        fn load(from: *const f32) -> __m128 = _mm_loadu_ps(from);
        fn load_bf16(from: *const bf16) -> __m128 = float(load_upper_halves(from.cast()));
        fn store(to: *mut f32, value: __m128) = _mm_storeu_ps(to, value);
        fn add(a: __m128, b: __m128) -> __m128 = _mm_add_ps(a, b);
        fn sub(a: __m128, b: __m128) -> __m128 = _mm_sub_ps(a, b);
        fn mul(a: __m128, b: __m128) -> __m128 = _mm_mul_ps(a, b);
        fn max(a: __m128, b: __m128) -> __m128 = _mm_max_ps(a, b);
        fn low_bits_as_exponent(a: __m128) -> __m128 = float(_mm_slli_epi32::<23>(int(a)));
        fn mul_add(a: __m128, b: __m128, c: __m128) -> __m128 = _mm_add_ps(_mm_mul_ps(a, b), c);
        fn splat_f64(value: f64) -> __m128 = _mm_castpd_ps(_mm_set1_pd(value));
        fn mul_add_f64(a: __m128, b: __m128, c: __m128) -> __m128 =
            _mm_castpd_ps(_mm_add_pd(_mm_mul_pd(_mm_castps_pd(a), _mm_castps_pd(b)), _mm_castps_pd(c)));
        fn and(a: __m128, b: __m128) -> __m128 = _mm_and_ps(a, b);
        fn shift_right(a: __m128, bits: u32) -> __m128 = float(_mm_srl_epi32(int(a), _mm_cvtsi32_si128(bits as i32)));
        fn shift_right_signed(a: __m128, bits: u32) -> __m128 =
            float(_mm_sra_epi32(int(a), _mm_cvtsi32_si128(bits as i32)));
        fn shift_left(a: __m128, bits: u32) -> __m128 = float(_mm_sll_epi32(int(a), _mm_cvtsi32_si128(bits as i32)));
        fn add_i32(a: __m128, b: __m128) -> __m128 = float(_mm_add_epi32(int(a), int(b)));
        fn sub_i32(a: __m128, b: __m128) -> __m128 = float(_mm_sub_epi32(int(a), int(b)));
        fn add_i16(a: __m128, b: __m128) -> __m128 = float(_mm_add_epi16(int(a), int(b)));
        fn sub_i16(a: __m128, b: __m128) -> __m128 = float(_mm_sub_epi16(int(a), int(b)));
        fn int_to_float(a: __m128) -> __m128 = _mm_cvtepi32_ps(int(a));
        fn dot_pairs(a: __m128, b: __m128, c: __m128) -> __m128 = add_in_order(c, _mm_madd_epi16(int(a), int(b)));
        fn dot_quads(_a: __m128, _b: __m128, _c: __m128) -> __m128 = unreachable!("SSE2 has no products of quads");
        fn add_short_dot(a: __m128, b: __m128, c: __m128) -> __m128 = Self::add_i16(c, Self::short_dot(a, b));
        fn add_shorts(a: __m128) -> __m128 = float(_mm_madd_epi16(int(a), _mm_set1_epi16(1)));
        fn prefetch(line: *const u8) = _mm_prefetch::<_MM_HINT_T1>(line.cast());
    }

    #[inline(always)]
    unsafe fn load_f16(from: *const f16) -> __m128 {
        const SIGN: i32 = i32::MIN;
        // What is added to the exponent of a normal number. Infinity and NaN get it twice.
        const REBIAS: i32 = (127 - 15) << 23;
        const LEAST_NORMAL: i32 = 1 << 23;
        const GREATEST_FINITE: i32 = (31 << 23) - 1;
        let bits = load_upper_halves(from.cast());
        let magnitude = _mm_srli_epi32::<3>(_mm_andnot_si128(_mm_set1_epi32(SIGN), bits));
        let is_special = _mm_cmpgt_epi32(magnitude, _mm_set1_epi32(GREATEST_FINITE));
        let is_subnormal = _mm_cmplt_epi32(magnitude, _mm_set1_epi32(LEAST_NORMAL));
        let mut wide = _mm_add_epi32(magnitude, _mm_set1_epi32(REBIAS));
        wide = _mm_add_epi32(wide, _mm_and_si128(is_special, _mm_set1_epi32(REBIAS)));
        // A subnormal number is given a leading one, which is then subtracted.
        wide = _mm_add_epi32(wide, _mm_and_si128(is_subnormal, _mm_set1_epi32(LEAST_NORMAL)));
        let leading_one = _mm_and_si128(is_subnormal, _mm_set1_epi32(REBIAS + LEAST_NORMAL));
        let sign = _mm_and_si128(bits, _mm_set1_epi32(SIGN));
        _mm_or_ps(_mm_sub_ps(float(wide), float(leading_one)), float(sign))
    }

    #[inline(always)]
    unsafe fn load_i8(from: *const i8) -> __m128 {
        let bytes = _mm_loadu_si32(from.cast());
        let doubled = _mm_unpacklo_epi8(bytes, bytes);
        _mm_cvtepi32_ps(_mm_srai_epi32::<24>(_mm_unpacklo_epi16(doubled, doubled)))
    }

    #[inline(always)]
    unsafe fn load_pairs(from: *const [i8; 2]) -> __m128 {
        let bytes = _mm_loadu_si64(from.cast());
        float(_mm_srai_epi16::<8>(_mm_unpacklo_epi8(bytes, bytes)))
    }

    #[inline(always)]
    unsafe fn sum(a: __m128) -> f32 {
        let [first, second, third, fourth]: [f32; 4] = cast(a);
        first + second + third + fourth
    }

    #[inline(always)]
    unsafe fn max_int(a: __m128, b: __m128) -> __m128 {
        let is_greater = float(_mm_cmpgt_epi32(int(a), int(b)));
        _mm_or_ps(_mm_and_ps(is_greater, a), _mm_andnot_ps(is_greater, b))
    }

    #[inline(always)]
    unsafe fn mul_i32(a: __m128, b: __m128) -> __m128 {
        let even = _mm_mul_epu32(int(a), int(b));
        let odd = _mm_mul_epu32(_mm_srli_epi64::<32>(int(a)), _mm_srli_epi64::<32>(int(b)));
        float(_mm_unpacklo_epi32(_mm_shuffle_epi32::<0b10_00>(even), _mm_shuffle_epi32::<0b10_00>(odd)))
    }

    #[inline(always)]
    unsafe fn short_dot(a: __m128, b: __m128) -> __m128 {
        let (a, b) = (int(a), int(b));
        let low = _mm_mullo_epi16(
            _mm_and_si128(a, _mm_set1_epi16(0xff)),
            _mm_srai_epi16::<8>(_mm_slli_epi16::<8>(b)),
        );
        let high = _mm_mullo_epi16(_mm_srli_epi16::<8>(a), _mm_srai_epi16::<8>(b));
        float(_mm_add_epi16(low, high))
    }
}

#[inline(always)]
unsafe fn int(a: __m128) -> __m128i {
    _mm_castps_si128(a)
}

#[inline(always)]
unsafe fn float(a: __m128i) -> __m128 {
    _mm_castsi128_ps(a)
}

#[inline(always)]
unsafe fn load_upper_halves(from: *const u16) -> __m128i {
    _mm_unpacklo_epi16(_mm_setzero_si128(), _mm_loadu_si64(from.cast()))
}

/// In assembly, since the compiler would reorder the integer sums and run out of registers.
#[inline(always)]
unsafe fn add_in_order(mut sums: __m128, terms: __m128i) -> __m128 {
    std::arch::asm!("paddd {}, {}", inout(xmm_reg) sums, in(xmm_reg) terms, options(nomem, nostack, preserves_flags));
    sums
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_half_float_widens_exactly() {
        for first in (0..=u16::MAX).step_by(Sse2::LANES) {
            let halves = [0, 1, 2, 3].map(|lane| f16::from_bits(first + lane));
            // SAFETY: there is an element for each lane.
            let widened: [f32; 4] = cast(unsafe { Sse2::load_f16(halves.as_ptr()) });
            for (half, wide) in halves.into_iter().zip(widened) {
                assert!(
                    wide.to_bits() == half.to_f32().to_bits() || wide.is_nan() && half.is_nan(),
                    "{half}"
                );
            }
        }
    }
}
