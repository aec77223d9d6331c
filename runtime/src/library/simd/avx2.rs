//! AVX2 with FMA and F16C: 16 registers of 8 lanes.

use std::arch::x86_64::*;

use half::{bf16, f16};

use super::{Element, Routine, Simd, methods};

pub(super) struct Avx2;

pub(super) fn detected() -> bool {
    is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") && is_x86_feature_detected!("f16c")
}

impl Simd for Avx2 {
    const LANES: usize = 8;
    const REGISTERS: usize = 16;
    type Vector = __m256;

    #[inline(never)]
    #[target_feature(enable = "avx2,fma,f16c")]
    unsafe fn enter<R: Routine>(routine: &R) {
        routine.run::<Self>();
    }

    methods! {
        fn splat(value: f32) -> __m256 = _mm256_set1_ps(value);
        fn load(from: *const f32) -> __m256 = _mm256_loadu_ps(from);
        fn load_f16(from: *const f16) -> __m256 = _mm256_cvtph_ps(_mm_loadu_si128(from.cast()));
        fn load_bf16(from: *const bf16) -> __m256 =
            _mm256_castsi256_ps(_mm256_slli_epi32::<16>(_mm256_cvtepu16_epi32(_mm_loadu_si128(from.cast()))));
        fn load_i8(from: *const i8) -> __m256 = _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadl_epi64(from.cast())));
        fn store(to: *mut f32, value: __m256) = _mm256_storeu_ps(to, value);
        fn add(a: __m256, b: __m256) -> __m256 = _mm256_add_ps(a, b);
        fn sub(a: __m256, b: __m256) -> __m256 = _mm256_sub_ps(a, b);
        fn mul(a: __m256, b: __m256) -> __m256 = _mm256_mul_ps(a, b);
        fn max(a: __m256, b: __m256) -> __m256 = _mm256_max_ps(a, b);
        fn low_bits_as_exponent(a: __m256) -> __m256 =
            _mm256_castsi256_ps(_mm256_slli_epi32::<23>(_mm256_castps_si256(a)));
        fn mul_add(a: __m256, b: __m256, c: __m256) -> __m256 = _mm256_fmadd_ps(a, b, c);
        fn splat_f64(value: f64) -> __m256 = _mm256_castpd_ps(_mm256_set1_pd(value));
        fn mul_add_f64(a: __m256, b: __m256, c: __m256) -> __m256 =
            _mm256_castpd_ps(_mm256_fmadd_pd(_mm256_castps_pd(a), _mm256_castps_pd(b), _mm256_castps_pd(c)));
        fn and(a: __m256, b: __m256) -> __m256 = _mm256_and_ps(a, b);
        fn max_int(a: __m256, b: __m256) -> __m256 =
            _mm256_castsi256_ps(_mm256_max_epi32(_mm256_castps_si256(a), _mm256_castps_si256(b)));
        fn shift_right(a: __m256, bits: u32) -> __m256 =
            _mm256_castsi256_ps(_mm256_srl_epi32(_mm256_castps_si256(a), _mm_cvtsi32_si128(bits as i32)));
        fn shift_right_signed(a: __m256, bits: u32) -> __m256 =
            _mm256_castsi256_ps(_mm256_sra_epi32(_mm256_castps_si256(a), _mm_cvtsi32_si128(bits as i32)));
        fn add_i32(a: __m256, b: __m256) -> __m256 =
            _mm256_castsi256_ps(_mm256_add_epi32(_mm256_castps_si256(a), _mm256_castps_si256(b)));
        fn sub_i32(a: __m256, b: __m256) -> __m256 =
            _mm256_castsi256_ps(_mm256_sub_epi32(_mm256_castps_si256(a), _mm256_castps_si256(b)));
        fn mul_i32(a: __m256, b: __m256) -> __m256 =
            _mm256_castsi256_ps(_mm256_mullo_epi32(_mm256_castps_si256(a), _mm256_castps_si256(b)));
        fn shift_left(a: __m256, bits: u32) -> __m256 =
            _mm256_castsi256_ps(_mm256_sll_epi32(_mm256_castps_si256(a), _mm_cvtsi32_si128(bits as i32)));
        fn add_i16(a: __m256, b: __m256) -> __m256 =
            _mm256_castsi256_ps(_mm256_add_epi16(_mm256_castps_si256(a), _mm256_castps_si256(b)));
        fn sub_i16(a: __m256, b: __m256) -> __m256 =
            _mm256_castsi256_ps(_mm256_sub_epi16(_mm256_castps_si256(a), _mm256_castps_si256(b)));
        fn int_to_float(a: __m256) -> __m256 = _mm256_cvtepi32_ps(_mm256_castps_si256(a));
        fn load_pairs(from: *const [i8; 2]) -> __m256 =
            _mm256_castsi256_ps(_mm256_cvtepi8_epi16(_mm_loadu_si128(from.cast())));
        fn dot_pairs(a: __m256, b: __m256, c: __m256) -> __m256 = vpmaddwd_add(a, b, c);
        fn dot_narrow_quads(a: __m256, b: __m256, c: __m256) -> __m256 = vpmaddubsw_add(a, b, c);
        fn dot_quads(a: __m256, b: __m256, c: __m256) -> __m256 = vpdpbusd(a, b, c);
        fn short_dot(a: __m256, b: __m256) -> __m256 =
            _mm256_castsi256_ps(_mm256_maddubs_epi16(_mm256_castps_si256(a), _mm256_castps_si256(b)));
        fn add_short_dot(a: __m256, b: __m256, c: __m256) -> __m256 = vpmaddubsw_add_shorts(a, b, c);
        fn add_shorts(a: __m256) -> __m256 =
            _mm256_castsi256_ps(_mm256_madd_epi16(_mm256_castps_si256(a), _mm256_set1_epi16(1)));
        fn prefetch(line: *const u8) = _mm_prefetch::<_MM_HINT_T1>(line.cast());
    }

    #[inline(always)]
    unsafe fn look_up(table: *const [f32; 16], codes: __m256) -> __m256 {
        let codes = _mm256_castps_si256(codes);
        let low = _mm256_permutevar8x32_ps(Self::load(table.cast()), codes);
        let high = _mm256_permutevar8x32_ps(Self::load(table.cast::<f32>().add(8)), codes);
        // The fourth bit picks the half, as the sign.
        _mm256_blendv_ps(low, high, _mm256_castsi256_ps(_mm256_slli_epi32::<28>(codes)))
    }

    #[inline(always)]
    unsafe fn sum(a: __m256) -> f32 {
        let four = _mm_add_ps(_mm256_castps256_ps128(a), _mm256_extractf128_ps::<1>(a));
        let two = _mm_add_ps(four, _mm_movehl_ps(four, four));
        _mm_cvtss_f32(_mm_add_ss(two, _mm_movehdup_ps(two)))
    }

    #[inline(always)]
    unsafe fn transpose<E: Element>(from: *const E, from_stride: isize, to: *mut f32, to_stride: isize) {
        // Transposes each 4 by 4 quarter within its half of the registers, then exchanges halves.
        let mut quarters = [[_mm256_setzero_ps(); 4]; 2];
        for (half, quarter) in quarters.iter_mut().enumerate() {
            let from = from.offset(4 * half as isize * from_stride);
            let (a, b) = (E::load::<Self>(from), E::load::<Self>(from.offset(from_stride)));
            let c = E::load::<Self>(from.offset(2 * from_stride));
            let d = E::load::<Self>(from.offset(3 * from_stride));
            let (ab_low, ab_high) = (_mm256_unpacklo_ps(a, b), _mm256_unpackhi_ps(a, b));
            let (cd_low, cd_high) = (_mm256_unpacklo_ps(c, d), _mm256_unpackhi_ps(c, d));
            *quarter = [
                _mm256_shuffle_ps::<0x44>(ab_low, cd_low),
                _mm256_shuffle_ps::<0xee>(ab_low, cd_low),
                _mm256_shuffle_ps::<0x44>(ab_high, cd_high),
                _mm256_shuffle_ps::<0xee>(ab_high, cd_high),
            ];
        }
        for col in 0..4 {
            let (top, bottom) = (quarters[0][col as usize], quarters[1][col as usize]);
            Self::store(to.offset(col * to_stride), _mm256_permute2f128_ps::<0x20>(top, bottom));
            Self::store(to.offset((col + 4) * to_stride), _mm256_permute2f128_ps::<0x31>(top, bottom));
        }
    }
}

/// In assembly, since the intrinsic would need a second copy of the library, compiled for VNNI.
#[inline]
#[target_feature(enable = "avx")]
unsafe fn vpdpbusd(a: __m256, b: __m256, mut c: __m256) -> __m256 {
    std::arch::asm!(
        "{{vex}} vpdpbusd {}, {}, {}", inout(ymm_reg) c, in(ymm_reg) a, in(ymm_reg) b,
        options(pure, nomem, nostack, preserves_flags)
    );
    c
}

/// In assembly, since the compiler would reorder the integer sums and run out of registers.
/// Marked `pure`, it would still have its loads moved too far up.
#[inline]
#[target_feature(enable = "avx2")]
unsafe fn vpmaddwd_add(a: __m256, b: __m256, mut c: __m256) -> __m256 {
    let _products: __m256;
    std::arch::asm!(
        "vpmaddwd {products}, {a}, {b}", "vpaddd {c}, {c}, {products}",
        a = in(ymm_reg) a, b = in(ymm_reg) b, c = inout(ymm_reg) c, products = out(ymm_reg) _products,
        options(nomem, nostack, preserves_flags)
    );
    c
}

/// In assembly for the same reason, and to keep the ones in memory: no register is free for them.
#[inline]
#[target_feature(enable = "avx2")]
unsafe fn vpmaddubsw_add(a: __m256, b: __m256, mut c: __m256) -> __m256 {
    // SAFETY: any bits are a vector.
    static ONES: __m256i = unsafe { std::mem::transmute([1i16; 16]) };
    let _products: __m256;
    std::arch::asm!(
        "vpmaddubsw {products}, {a}, {b}", "vpmaddwd {products}, {products}, [{ones}]", "vpaddd {c}, {c}, {products}",
        a = in(ymm_reg) a, b = in(ymm_reg) b, c = inout(ymm_reg) c, products = out(ymm_reg) _products,
        ones = in(reg) &raw const ONES, options(readonly, nostack, preserves_flags)
    );
    c
}

/// In assembly, since the compiler would reorder the integer sums and run out of registers.
#[inline]
#[target_feature(enable = "avx2")]
unsafe fn vpmaddubsw_add_shorts(a: __m256, b: __m256, mut c: __m256) -> __m256 {
    let _products: __m256;
    std::arch::asm!(
        "vpmaddubsw {products}, {a}, {b}", "vpaddw {c}, {c}, {products}",
        a = in(ymm_reg) a, b = in(ymm_reg) b, c = inout(ymm_reg) c, products = out(ymm_reg) _products,
        options(nomem, nostack, preserves_flags)
    );
    c
}
