//! NEON, which every 64-bit Arm processor has: 32 registers of 4 lanes.

use std::arch::aarch64::*;
use std::arch::asm;

use half::{bf16, f16};

use super::{Element, Routine, SQUARE, Simd, methods};

pub(super) struct Neon;

type V = float32x4_t;

impl Simd for Neon {
    const LANES: usize = 4;
    const REGISTERS: usize = 32;
    type Vector = V;

    #[inline(never)]
    unsafe fn enter<R: Routine>(routine: &R) {
        routine.run::<Self>();
    }

    methods! {
        fn splat(value: f32) -> V = vdupq_n_f32(value);
        fn load(from: *const f32) -> V = from.cast::<V>().read_unaligned();
        fn load_bf16(from: *const bf16) -> V =
            vreinterpretq_f32_u32(vshll_n_u16::<16>(from.cast::<uint16x4_t>().read_unaligned()));
        fn load_i8(from: *const i8) -> V =
            vcvtq_f32_s32(vmovl_s16(vget_low_s16(vmovl_s8(vcreate_s8(from.cast::<u32>().read_unaligned().into())))));
        fn store(to: *mut f32, value: V) = to.cast::<V>().write_unaligned(value);
        fn add(a: V, b: V) -> V = vaddq_f32(a, b);
        fn sub(a: V, b: V) -> V = vsubq_f32(a, b);
        fn mul(a: V, b: V) -> V = vmulq_f32(a, b);
        fn max(a: V, b: V) -> V = vmaxq_f32(a, b);
        fn low_bits_as_exponent(a: V) -> V = vreinterpretq_f32_u32(vshlq_n_u32::<23>(vreinterpretq_u32_f32(a)));
        fn sum(a: V) -> f32 = vaddvq_f32(a);
        fn mul_add(a: V, b: V, c: V) -> V = vfmaq_f32(c, a, b);
        fn splat_f64(value: f64) -> V = vreinterpretq_f32_f64(vdupq_n_f64(value));
        fn mul_add_f64(a: V, b: V, c: V) -> V = vreinterpretq_f32_f64(vfmaq_f64(
            vreinterpretq_f64_f32(c),
            vreinterpretq_f64_f32(a),
            vreinterpretq_f64_f32(b),
        ));
        fn and(a: V, b: V) -> V = vreinterpretq_f32_u32(vandq_u32(vreinterpretq_u32_f32(a), vreinterpretq_u32_f32(b)));
        fn max_int(a: V, b: V) -> V = vreinterpretq_f32_u32(vmaxq_u32(vreinterpretq_u32_f32(a), vreinterpretq_u32_f32(b)));
        fn shift_right(a: V, bits: u32) -> V =
            vreinterpretq_f32_u32(vshlq_u32(vreinterpretq_u32_f32(a), vdupq_n_s32(-(bits as i32))));
        fn shift_right_signed(a: V, bits: u32) -> V =
            vreinterpretq_f32_s32(vshlq_s32(vreinterpretq_s32_f32(a), vdupq_n_s32(-(bits as i32))));
        fn add_i32(a: V, b: V) -> V = vreinterpretq_f32_s32(vaddq_s32(vreinterpretq_s32_f32(a), vreinterpretq_s32_f32(b)));
        fn sub_i32(a: V, b: V) -> V = vreinterpretq_f32_s32(vsubq_s32(vreinterpretq_s32_f32(a), vreinterpretq_s32_f32(b)));
        fn mul_i32(a: V, b: V) -> V = vreinterpretq_f32_s32(vmulq_s32(vreinterpretq_s32_f32(a), vreinterpretq_s32_f32(b)));
        fn shift_left(a: V, bits: u32) -> V =
            vreinterpretq_f32_u32(vshlq_u32(vreinterpretq_u32_f32(a), vdupq_n_s32(bits as i32)));
        fn add_i16(a: V, b: V) -> V = vreinterpretq_f32_s16(vaddq_s16(vreinterpretq_s16_f32(a), vreinterpretq_s16_f32(b)));
        fn sub_i16(a: V, b: V) -> V = vreinterpretq_f32_s16(vsubq_s16(vreinterpretq_s16_f32(a), vreinterpretq_s16_f32(b)));
        fn int_to_float(a: V) -> V = vcvtq_f32_s32(vreinterpretq_s32_f32(a));
        fn load_pairs(from: *const [i8; 2]) -> V = vreinterpretq_f32_s16(vmovl_s8(vld1_s8(from.cast())));
        fn add_short_dot(a: V, b: V, c: V) -> V =
            vreinterpretq_f32_s16(vaddq_s16(vreinterpretq_s16_f32(Self::short_dot(a, b)), vreinterpretq_s16_f32(c)));
        fn add_shorts(a: V) -> V = vreinterpretq_f32_s32(vpaddlq_s16(vreinterpretq_s16_f32(a)));
        fn prefetch(line: *const u8) =
            asm!("prfm pldl2keep, [{}]", in(reg) line, options(nostack, readonly, preserves_flags));
    }

    #[inline(always)]
    unsafe fn load_f16(from: *const f16) -> V {
        let (halves, wide) = (from.cast::<uint16x4_t>().read_unaligned(), &mut vdupq_n_f32(0.0));
        asm!("fcvtl {:v}.4s, {:v}.4h", lateout(vreg) *wide, in(vreg) halves, options(pure, nomem, nostack));
        *wide
    }

    #[inline(always)]
    unsafe fn dot_pairs(a: V, b: V, c: V) -> V {
        let (a, b) = (vreinterpretq_s16_f32(a), vreinterpretq_s16_f32(b));
        let products = vpaddq_s32(vmull_s16(vget_low_s16(a), vget_low_s16(b)), vmull_high_s16(a, b));
        vreinterpretq_f32_s32(vaddq_s32(products, vreinterpretq_s32_f32(c)))
    }

    #[inline(always)]
    unsafe fn short_dot(a: V, b: V) -> V {
        let (a, b) = (vreinterpretq_s8_f32(a), vreinterpretq_s8_f32(b));
        vreinterpretq_f32_s16(vpaddq_s16(vmull_s8(vget_low_s8(a), vget_low_s8(b)), vmull_high_s8(a, b)))
    }

    #[inline(always)]
    unsafe fn dot_quads(a: V, b: V, mut c: V) -> V {
        asm!(
            ".arch_extension dotprod", "sdot {:v}.4s, {:v}.16b, {:v}.16b", inout(vreg) c, in(vreg) a, in(vreg) b,
            options(pure, nomem, nostack, preserves_flags)
        );
        c
    }

    #[inline(always)]
    unsafe fn transpose<E: Element>(from: *const E, from_stride: isize, to: *mut f32, to_stride: isize) {
        for row in (0..SQUARE as isize).step_by(4) {
            for col in (0..SQUARE as isize).step_by(4) {
                let (from, to) = (from.offset(row * from_stride + col), to.offset(col * to_stride + row));
                let (a, b) = (E::load::<Self>(from), E::load::<Self>(from.offset(from_stride)));
                let c = E::load::<Self>(from.offset(2 * from_stride));
                let d = E::load::<Self>(from.offset(3 * from_stride));
                let (ac, bd) = (vzipq_f32(a, c), vzipq_f32(b, d));
                let (low, high) = (vzipq_f32(ac.0, bd.0), vzipq_f32(ac.1, bd.1));
                for (line, value) in [low.0, low.1, high.0, high.1].into_iter().enumerate() {
                    Self::store(to.offset(line as isize * to_stride), value);
                }
            }
        }
    }
}
