//! AVX-512 (F, BW, DQ and VL): 32 registers of 16 lanes.

use std::arch::x86_64::*;

use half::{bf16, f16};

use super::avx2::{self, Avx2};
use super::{Element, Routine, Simd, methods};

pub(super) struct Avx512;

pub(super) fn detected() -> bool {
    avx2::detected()
        && is_x86_feature_detected!("avx512f")
        && is_x86_feature_detected!("avx512bw")
        && is_x86_feature_detected!("avx512dq")
        && is_x86_feature_detected!("avx512vl")
}

impl Simd for Avx512 {
    const LANES: usize = 16;
    const REGISTERS: usize = 32;
    type Vector = __m512;

    #[inline(never)]
    #[target_feature(enable = "avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl")]
    unsafe fn enter<R: Routine>(routine: &R) {
        routine.run::<Self>();
    }

    methods! {
        fn splat(value: f32) -> __m512 = _mm512_set1_ps(value);
        fn load(from: *const f32) -> __m512 = _mm512_loadu_ps(from);
        fn load_f16(from: *const f16) -> __m512 = _mm512_cvtph_ps(_mm256_loadu_si256(from.cast()));
        fn load_bf16(from: *const bf16) -> __m512 =
            _mm512_castsi512_ps(_mm512_slli_epi32::<16>(_mm512_cvtepu16_epi32(_mm256_loadu_si256(from.cast()))));
        fn load_i8(from: *const i8) -> __m512 = _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(_mm_loadu_si128(from.cast())));
        fn store(to: *mut f32, value: __m512) = _mm512_storeu_ps(to, value);
        fn add(a: __m512, b: __m512) -> __m512 = _mm512_add_ps(a, b);
        fn sub(a: __m512, b: __m512) -> __m512 = _mm512_sub_ps(a, b);
        fn mul(a: __m512, b: __m512) -> __m512 = _mm512_mul_ps(a, b);
        fn max(a: __m512, b: __m512) -> __m512 = _mm512_max_ps(a, b);
        fn low_bits_as_exponent(a: __m512) -> __m512 =
            _mm512_castsi512_ps(_mm512_slli_epi32::<23>(_mm512_castps_si512(a)));
        fn sum(a: __m512) -> f32 = _mm512_reduce_add_ps(a);
        fn mul_add(a: __m512, b: __m512, c: __m512) -> __m512 = _mm512_fmadd_ps(a, b, c);
        fn splat_f64(value: f64) -> __m512 = _mm512_castpd_ps(_mm512_set1_pd(value));
        fn mul_add_f64(a: __m512, b: __m512, c: __m512) -> __m512 =
            _mm512_castpd_ps(_mm512_fmadd_pd(_mm512_castps_pd(a), _mm512_castps_pd(b), _mm512_castps_pd(c)));
        fn dot_bf16(a: __m512, b: __m512, c: __m512) -> __m512 = vdpbf16ps(a, b, c);
        fn and(a: __m512, b: __m512) -> __m512 = _mm512_and_ps(a, b);
        fn max_int(a: __m512, b: __m512) -> __m512 =
            _mm512_castsi512_ps(_mm512_max_epi32(_mm512_castps_si512(a), _mm512_castps_si512(b)));
        fn shift_right(a: __m512, bits: u32) -> __m512 =
            _mm512_castsi512_ps(_mm512_srl_epi32(_mm512_castps_si512(a), _mm_cvtsi32_si128(bits as i32)));
        fn shift_right_signed(a: __m512, bits: u32) -> __m512 =
            _mm512_castsi512_ps(_mm512_sra_epi32(_mm512_castps_si512(a), _mm_cvtsi32_si128(bits as i32)));
        fn add_i32(a: __m512, b: __m512) -> __m512 =
            _mm512_castsi512_ps(_mm512_add_epi32(_mm512_castps_si512(a), _mm512_castps_si512(b)));
        fn sub_i32(a: __m512, b: __m512) -> __m512 =
            _mm512_castsi512_ps(_mm512_sub_epi32(_mm512_castps_si512(a), _mm512_castps_si512(b)));
        fn mul_i32(a: __m512, b: __m512) -> __m512 =
            _mm512_castsi512_ps(_mm512_mullo_epi32(_mm512_castps_si512(a), _mm512_castps_si512(b)));
        fn shift_left(a: __m512, bits: u32) -> __m512 =
            _mm512_castsi512_ps(_mm512_sll_epi32(_mm512_castps_si512(a), _mm_cvtsi32_si128(bits as i32)));
        fn add_i16(a: __m512, b: __m512) -> __m512 =
            _mm512_castsi512_ps(_mm512_add_epi16(_mm512_castps_si512(a), _mm512_castps_si512(b)));
        fn sub_i16(a: __m512, b: __m512) -> __m512 =
            _mm512_castsi512_ps(_mm512_sub_epi16(_mm512_castps_si512(a), _mm512_castps_si512(b)));
        fn int_to_float(a: __m512) -> __m512 = _mm512_cvtepi32_ps(_mm512_castps_si512(a));
        fn load_pairs(from: *const [i8; 2]) -> __m512 =
            _mm512_castsi512_ps(_mm512_cvtepi8_epi16(_mm256_loadu_si256(from.cast())));
        fn dot_pairs(a: __m512, b: __m512, c: __m512) -> __m512 = vpmaddwd_add(a, b, c);
        fn dot_narrow_quads(a: __m512, b: __m512, c: __m512) -> __m512 = vpmaddubsw_add(a, b, c);
        fn dot_quads(a: __m512, b: __m512, c: __m512) -> __m512 = vpdpbusd(a, b, c);
        fn short_dot(a: __m512, b: __m512) -> __m512 =
            _mm512_castsi512_ps(_mm512_maddubs_epi16(_mm512_castps_si512(a), _mm512_castps_si512(b)));
        fn add_short_dot(a: __m512, b: __m512, c: __m512) -> __m512 = vpmaddubsw_add_shorts(a, b, c);
        fn add_shorts(a: __m512) -> __m512 =
            _mm512_castsi512_ps(_mm512_madd_epi16(_mm512_castps_si512(a), _mm512_set1_epi16(1)));
        fn look_up(table: *const [f32; 16], codes: __m512) -> __m512 =
            _mm512_permutexvar_ps(_mm512_castps_si512(codes), _mm512_loadu_ps(table.cast()));
        fn prefetch(line: *const u8) = Avx2::prefetch(line);
    }

    #[inline(always)]
    unsafe fn transpose<E: Element>(from: *const E, from_stride: isize, to: *mut f32, to_stride: isize) {
        Avx2::transpose(from, from_stride, to, to_stride);
    }
}

/// In assembly, since each intrinsic would need another copy of the library, compiled for its extension.
macro_rules! dot_products {
    ($($name:ident),*) => {$(
        #[inline]
        #[target_feature(enable = "avx512f")]
        unsafe fn $name(a: __m512, b: __m512, mut c: __m512) -> __m512 {
            std::arch::asm!(
                concat!(stringify!($name), " {}, {}, {}"), inout(zmm_reg) c, in(zmm_reg) a, in(zmm_reg) b,
                options(pure, nomem, nostack, preserves_flags)
            );
            c
        }
    )*};
}
dot_products!(vpdpbusd, vdpbf16ps);

/// In assembly, since the compiler would reorder the integer sums and run out of registers.
/// Marked `pure`, it would still have its loads moved too far up.
#[inline]
#[target_feature(enable = "avx512bw")]
unsafe fn vpmaddwd_add(a: __m512, b: __m512, mut c: __m512) -> __m512 {
    let _products: __m512;
    std::arch::asm!(
        "vpmaddwd {products}, {a}, {b}", "vpaddd {c}, {c}, {products}",
        a = in(zmm_reg) a, b = in(zmm_reg) b, c = inout(zmm_reg) c, products = out(zmm_reg) _products,
        options(nomem, nostack, preserves_flags)
    );
    c
}

/// In assembly for the same reason, and to keep the ones in memory: no register is free for them.
#[inline]
#[target_feature(enable = "avx512bw")]
unsafe fn vpmaddubsw_add(a: __m512, b: __m512, mut c: __m512) -> __m512 {
    // SAFETY: any bits are a vector.
    static ONES: __m512i = unsafe { std::mem::transmute([1i16; 32]) };
    let _products: __m512;
    std::arch::asm!(
        "vpmaddubsw {products}, {a}, {b}", "vpmaddwd {products}, {products}, [{ones}]", "vpaddd {c}, {c}, {products}",
        a = in(zmm_reg) a, b = in(zmm_reg) b, c = inout(zmm_reg) c, products = out(zmm_reg) _products,
        ones = in(reg) &raw const ONES, options(readonly, nostack, preserves_flags)
    );
    c
}

/// In assembly, since the compiler would reorder the integer sums and run out of registers.
#[inline]
#[target_feature(enable = "avx512bw")]
unsafe fn vpmaddubsw_add_shorts(a: __m512, b: __m512, mut c: __m512) -> __m512 {
    let _products: __m512;
    std::arch::asm!(
        "vpmaddubsw {products}, {a}, {b}", "vpaddw {c}, {c}, {products}",
        a = in(zmm_reg) a, b = in(zmm_reg) b, c = inout(zmm_reg) c, products = out(zmm_reg) _products,
        options(nomem, nostack, preserves_flags)
    );
    c
}
