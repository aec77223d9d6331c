//! The vector operations that the library is written in, and the way into each instruction set.
//!
//! Invariant: a [`Machine`] exists only for an instruction set that the processor has. Generic code
//! must be `#[inline(always)]` and free of closures all the way down from [`Routine::run`], or it is
//! compiled without that instruction set.
#![allow(unsafe_op_in_unsafe_fn, reason = "each method is an intrinsic or two, under the trait's contract")]

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
#[cfg(target_arch = "aarch64")]
mod neon;
#[cfg(any(test, not(target_arch = "x86_64")))]
mod portable;
#[cfg(target_arch = "x86_64")]
mod sse2;

use half::{bf16, f16};
use tensmith_codegen::Isa;

/// What any processor of the target can run.
#[cfg(target_arch = "x86_64")]
type Baseline = sse2::Sse2;
#[cfg(not(target_arch = "x86_64"))]
type Baseline = portable::Portable<4, 16>;

/// The side of the square that [`Simd::transpose`] takes.
pub(super) const SQUARE: usize = 8;

/// The lanes of the widest vector.
pub(super) const MAX_LANES: usize = 16;

/// Work that is compiled once for each instruction set.
pub(super) trait Routine {
    /// # Safety
    /// The processor has `S`, and the pointers in `self` are valid as its fields describe.
    unsafe fn run<S: Simd>(&self);
}

/// Vectors of 32-bit lanes.
///
/// Every method needs a processor with the instruction set, and pointers (of any alignment) that
/// are valid for one element a lane.
pub(super) trait Simd: Sized {
    const LANES: usize;
    const REGISTERS: usize;
    /// Whether any processor with it has [`Simd::dot_bf16`], and [`Simd::dot_quads`]. No tiles are compiled for the others.
    const MAY_DOT_BF16: bool = Self::LANES == MAX_LANES;
    const MAY_DOT_QUADS: bool = true;
    type Vector: Copy;

    /// Runs `routine` as a function of its own, compiled for this instruction set.
    unsafe fn enter<R: Routine>(routine: &R);

    unsafe fn splat(value: f32) -> Self::Vector;
    unsafe fn load(from: *const f32) -> Self::Vector;
    unsafe fn load_f16(from: *const f16) -> Self::Vector;
    unsafe fn load_bf16(from: *const bf16) -> Self::Vector;
    unsafe fn load_i8(from: *const i8) -> Self::Vector;
    unsafe fn store(to: *mut f32, value: Self::Vector);
    unsafe fn add(a: Self::Vector, b: Self::Vector) -> Self::Vector;
    unsafe fn sub(a: Self::Vector, b: Self::Vector) -> Self::Vector;
    unsafe fn mul(a: Self::Vector, b: Self::Vector) -> Self::Vector;
    /// NaN where `b` is NaN; either operand where only `a` is.
    unsafe fn max(a: Self::Vector, b: Self::Vector) -> Self::Vector;
    /// Shifts each lane's bits left by 23.
    unsafe fn low_bits_as_exponent(a: Self::Vector) -> Self::Vector;
    /// The sum of the lanes.
    unsafe fn sum(a: Self::Vector) -> f32;
    /// `a * b + c`, fused where the instruction set can.
    unsafe fn mul_add(a: Self::Vector, b: Self::Vector, c: Self::Vector) -> Self::Vector;
    /// Adds to `c` the products of each lane's two bf16. Needs [`Machine::has_fast_dot_bf16`].
    #[inline(always)]
    unsafe fn dot_bf16(_: Self::Vector, _: Self::Vector, _: Self::Vector) -> Self::Vector {
        unreachable!("weights are packed as pairs of bf16 only for AVX-512")
    }

    // These take each two lanes as an f64.
    unsafe fn splat_f64(value: f64) -> Self::Vector;
    unsafe fn mul_add_f64(a: Self::Vector, b: Self::Vector, c: Self::Vector) -> Self::Vector;

    // These take lanes as integers.
    unsafe fn and(a: Self::Vector, b: Self::Vector) -> Self::Vector;
    /// For lanes that are not negative.
    unsafe fn max_int(a: Self::Vector, b: Self::Vector) -> Self::Vector;
    /// Shifts zeros in.
    unsafe fn shift_right(a: Self::Vector, bits: u32) -> Self::Vector;
    /// Shifts the sign in.
    unsafe fn shift_right_signed(a: Self::Vector, bits: u32) -> Self::Vector;
    unsafe fn int_to_float(a: Self::Vector) -> Self::Vector;
    unsafe fn add_i32(a: Self::Vector, b: Self::Vector) -> Self::Vector;
    unsafe fn sub_i32(a: Self::Vector, b: Self::Vector) -> Self::Vector;
    unsafe fn mul_i32(a: Self::Vector, b: Self::Vector) -> Self::Vector;
    unsafe fn shift_left(a: Self::Vector, bits: u32) -> Self::Vector;
    /// On each of a lane's two i16.
    unsafe fn add_i16(a: Self::Vector, b: Self::Vector) -> Self::Vector;
    unsafe fn sub_i16(a: Self::Vector, b: Self::Vector) -> Self::Vector;
    /// Widens two i8 a lane to two i16.
    unsafe fn load_pairs(from: *const [i8; 2]) -> Self::Vector;
    /// The same for bytes of either sign.
    #[inline(always)]
    unsafe fn load_byte_pairs(from: *const u8, are_signed: bool) -> Self::Vector {
        let kept_bits = if are_signed { u32::MAX } else { 0x00ff_00ff };
        Self::and(Self::load_pairs(from.cast()), Self::splat(f32::from_bits(kept_bits)))
    }
    /// Adds to `c` the products of each lane's two i16.
    unsafe fn dot_pairs(a: Self::Vector, b: Self::Vector, c: Self::Vector) -> Self::Vector;
    /// Adds to `c` the products of each lane's four bytes. Those of `b` are signed, and those of `a`
    /// only on Arm. Needs [`Machine::has_dot_quads`].
    unsafe fn dot_quads(a: Self::Vector, b: Self::Vector, c: Self::Vector) -> Self::Vector;
    /// The same for x86, where each two weights of `b` add up to at most 128 in size. Needs
    /// [`Machine::has_dot_narrow_quads`].
    #[inline(always)]
    unsafe fn dot_narrow_quads(_: Self::Vector, _: Self::Vector, _: Self::Vector) -> Self::Vector {
        unreachable!("weights are packed as narrow quads only on x86")
    }

    /// In each 16 bits, the sum of the products of their two bytes. Those of `a` are under 128, and those of `b` are signed.
    unsafe fn short_dot(a: Self::Vector, b: Self::Vector) -> Self::Vector;
    /// Adds that to each 16 bits of `c`.
    unsafe fn add_short_dot(a: Self::Vector, b: Self::Vector, c: Self::Vector) -> Self::Vector;
    /// The sum of each lane's two i16.
    unsafe fn add_shorts(a: Self::Vector) -> Self::Vector;
    /// The entry of `table` that each lane's lowest four bits name.
    #[inline(always)]
    unsafe fn look_up(table: *const [f32; 16], codes: Self::Vector) -> Self::Vector {
        let mut lanes = [0.0; MAX_LANES];
        Self::store(lanes.as_mut_ptr(), codes);
        for lane in &mut lanes[..Self::LANES] {
            *lane = (*table)[lane.to_bits() as usize % 16];
        }
        Self::load(lanes.as_ptr())
    }

    /// Writes the transpose of a square of side [`SQUARE`], widened to f32.
    #[inline(always)]
    unsafe fn transpose<E: Element>(from: *const E, from_stride: isize, to: *mut f32, to_stride: isize) {
        for row in 0..SQUARE as isize {
            for col in 0..SQUARE as isize {
                *to.offset(col * to_stride + row) =
                    from.offset(row * from_stride + col).read_unaligned().widen();
            }
        }
    }

    /// Starts to bring a line into the second-level cache. Any address will do.
    #[inline(always)]
    unsafe fn prefetch(_line: *const u8) {}
}

/// A float type that widens to f32 as it is loaded.
pub(super) trait Element: Copy {
    fn widen(self) -> f32;
    unsafe fn load<S: Simd>(from: *const Self) -> S::Vector;
}

macro_rules! element {
    ($type:ty, $load:ident) => {
        impl Element for $type {
            #[inline(always)]
            fn widen(self) -> f32 {
                self.into()
            }

            #[inline(always)]
            unsafe fn load<S: Simd>(from: *const Self) -> S::Vector {
                S::$load(from)
            }
        }
    };
}
element!(f32, load);
element!(f16, load_f16);
element!(bf16, load_bf16);

/// Evaluates `$body` with `$element` naming the [`Element`] of a dtype.
macro_rules! with_element {
    ($dtype:expr, $element:ident => $body:expr) => {
        match $dtype {
            tensmith_ir::DType::F32 => with_element!(@ $element = f32, $body),
            tensmith_ir::DType::F16 => with_element!(@ $element = half::f16, $body),
            tensmith_ir::DType::BF16 => with_element!(@ $element = half::bf16, $body),
            dtype => panic!("the library was given {dtype} where it takes f32, f16 or bf16"),
        }
    };
    (@ $element:ident = $type:ty, $body:expr) => {{
        type $element = $type;
        $body
    }};
}
pub(super) use with_element;

/// A loop of constant length, written out. Left to itself, the compiler may keep a loop with a large
/// body, and then holds the sums in memory so as to index them.
macro_rules! unrolled {
    ($counter:ident < $end:expr => $body:block) => {
        unrolled!($counter < $end => $body, 0 1 2 3 4 5 6 7)
    };
    // Every copy of the body is type-checked, so only the loops that need more have them.
    (long $counter:ident < $end:expr => $body:block) => {
        unrolled!($counter < $end => $body, 0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16 17 18)
    };
    ($counter:ident < $end:expr => $body:block, $($index:literal)*) => {
        const { assert!($end <= [$($index),*].len()) };
        $(if const { $index < $end } {
            let $counter: usize = const { if $index < $end { $index } else { 0 } };
            $body
        })*
    };
}
pub(super) use unrolled;

/// `value`, which the compiler must take as new. It then neither works ahead on it, nor runs out of
/// registers for having done so.
#[inline(always)]
#[allow(unused_mut, reason = "on other processors")]
pub(super) fn opaque(mut value: usize) -> usize {
    #[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
    // SAFETY: there is no instruction.
    unsafe {
        std::arch::asm!("/* {} */", inout(reg) value, options(nomem, nostack, preserves_flags));
    }
    value
}

/// An instruction set that this processor has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Machine(Kind);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Kind {
    Portable,
    #[cfg(target_arch = "x86_64")]
    Avx2,
    #[cfg(target_arch = "x86_64")]
    Avx512,
    #[cfg(target_arch = "aarch64")]
    Neon,
    /// Portable code with the widths and tile shapes of AVX-512.
    #[cfg(test)]
    LikeAvx512,
}

/// Evaluates `$body` with `$simd` naming the machine's implementation of [`Simd`].
macro_rules! with_simd {
    ($machine:expr, $simd:ident => $body:expr) => {
        match $machine.0 {
            Kind::Portable => with_simd!(@ $simd = Baseline, $body),
            #[cfg(target_arch = "x86_64")]
            Kind::Avx2 => with_simd!(@ $simd = avx2::Avx2, $body),
            #[cfg(target_arch = "x86_64")]
            Kind::Avx512 => with_simd!(@ $simd = avx512::Avx512, $body),
            #[cfg(target_arch = "aarch64")]
            Kind::Neon => with_simd!(@ $simd = neon::Neon, $body),
            #[cfg(test)]
            Kind::LikeAvx512 => with_simd!(@ $simd = portable::Portable<16, 32>, $body),
        }
    };
    (@ $simd:ident = $type:ty, $body:expr) => {{
        type $simd = $type;
        $body
    }};
}

impl Machine {
    #[cfg(test)]
    pub(super) const LIKE_AVX512: Machine = Machine(Kind::LikeAvx512);

    pub(super) fn detect(isa: Isa) -> Option<Machine> {
        match isa {
            Isa::Portable => Some(Machine(Kind::Portable)),
            #[cfg(target_arch = "x86_64")]
            Isa::Avx2 if avx2::detected() => Some(Machine(Kind::Avx2)),
            #[cfg(target_arch = "x86_64")]
            Isa::Avx512 if avx512::detected() => Some(Machine(Kind::Avx512)),
            #[cfg(target_arch = "aarch64")]
            Isa::Neon => Some(Machine(Kind::Neon)),
            _ => None,
        }
    }

    pub(super) fn lanes(self) -> usize {
        with_simd!(self, S => S::LANES)
    }

    /// The widest instruction set, of this one and those within it, whose vectors `count` elements fill.
    pub(super) fn filled_by(self, count: usize) -> Machine {
        match self.0 {
            _ if self.lanes() <= count => self,
            #[cfg(target_arch = "x86_64")]
            Kind::Avx512 if avx2::detected() => Machine(Kind::Avx2).filled_by(count),
            _ => Machine(Kind::Portable),
        }
    }

    pub(super) fn registers(self) -> usize {
        with_simd!(self, S => S::REGISTERS)
    }

    pub(super) fn has_dot_narrow_quads(self) -> bool {
        #[cfg(target_arch = "x86_64")]
        if let Kind::Avx2 | Kind::Avx512 = self.0 {
            return true;
        }
        false
    }

    pub(super) fn has_fast_dot_bf16(self) -> bool {
        match self.0 {
            // Only AMD's processors have SSE4a. On Intel's, the instruction is not known to beat f32.
            #[cfg(target_arch = "x86_64")]
            Kind::Avx512 => is_x86_feature_detected!("avx512bf16") && is_x86_feature_detected!("sse4a"),
            #[cfg(test)]
            Kind::LikeAvx512 => true,
            _ => false,
        }
    }

    pub(super) fn has_dot_quads(self) -> bool {
        match self.0 {
            Kind::Portable => false,
            #[cfg(target_arch = "x86_64")]
            Kind::Avx2 => is_x86_feature_detected!("avxvnni"),
            #[cfg(target_arch = "x86_64")]
            Kind::Avx512 => is_x86_feature_detected!("avx512vnni"),
            #[cfg(target_arch = "aarch64")]
            Kind::Neon => std::arch::is_aarch64_feature_detected!("dotprod"),
            #[cfg(test)]
            Kind::LikeAvx512 => true,
        }
    }

    /// # Safety
    /// The pointers in `routine` are valid as its fields describe.
    pub(super) unsafe fn run(self, routine: &impl Routine) {
        with_simd!(self, S => S::enter(routine))
    }
}

/// Defines methods of [`Simd`] as one expression each.
macro_rules! methods {
    ($(fn $name:ident($($arg:ident: $type:ty),*) $(-> $result:ty)? = $body:expr;)*) => {$(
        #[inline(always)]
        unsafe fn $name($($arg: $type),*) $(-> $result)? {
            $body
        }
    )*};
}
use methods;
