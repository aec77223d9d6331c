//! Checks each call against a naive sum in f64, on every instruction set that the host has, and
//! that one thread and several give the same bits.

mod attention;
mod codes;
mod convolution;
mod extremes;
mod matmul;

use std::sync::{Arc, LazyLock, Mutex};

use half::{bf16, f16};
use tensmith_codegen::Isa;
use tensmith_ir::DType;

use super::simd::Machine;
use super::*;

/// For each instruction set, the library on one thread and on three.
pub(super) static LIBRARIES: LazyLock<Vec<[Library; 2]>> = LazyLock::new(|| {
    let pools = [1, 3].map(|threads| Arc::new(Pool::new(threads).unwrap()));
    let detect = |isa| Machine::detect(isa).or_else(|| skipped(isa));
    let machines = [Isa::Portable, Isa::Avx2, Isa::Avx512, Isa::Neon].into_iter().filter_map(detect);
    machines
        .chain([Machine::LIKE_AVX512])
        .map(|machine| pools.clone().map(|pool| Library { machine, pool, arena: Arc::default() }))
        .collect()
});

fn skipped(isa: Isa) -> Option<Machine> {
    eprintln!("skipped {isa:?}: this processor does not have it");
    None
}

/// Runs `call` on every library, and compares with `expected` to within `tolerance`.
#[track_caller]
fn check<T: Into<f64>>(
    case: &dyn std::fmt::Debug,
    expected: &[f64],
    tolerance: f64,
    call: impl Fn(&Library) -> Vec<T>,
) {
    let call = |library| call(library).into_iter().map(T::into).collect::<Vec<f64>>();
    for [alone, several] in LIBRARIES.iter() {
        let (machine, actual) = (alone.machine, call(alone));
        assert_eq!(actual.len(), expected.len(), "{case:?} on {machine:?}");
        for (index, (&actual, &expected)) in actual.iter().zip(expected).enumerate() {
            let agrees = actual == expected || (actual - expected).abs() <= tolerance;
            assert!(
                agrees || actual.is_nan() && expected.is_nan(),
                "{case:?} on {machine:?}: element {index} is {actual}, not {expected}"
            );
        }
        let same = |(a, b): (&f64, f64)| a.to_bits() == b.to_bits() || a.is_nan() && b.is_nan();
        assert!(actual.iter().zip(call(several)).all(same), "{case:?} on {machine:?} depends on the threads");
    }
}

/// A seeded generator (SplitMix64).
struct Random(u64);

impl Random {
    fn below(&mut self, bound: usize) -> usize {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let z = (self.0 ^ self.0 >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let z = (z ^ z >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        ((z ^ z >> 31) % bound as u64) as usize
    }

    fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())]
    }

    /// Values in -1..1, or over an integer dtype's whole range.
    fn data(&mut self, dtype: DType, len: usize) -> Data {
        let mut value = |_| match dtype {
            DType::U8 => self.below(256) as f32,
            DType::I8 => self.below(256) as f32 - 128.0,
            _ => self.below(1 << 20) as f32 / (1 << 19) as f32 - 1.0,
        };
        Data::new(dtype, &(0..len).map(&mut value).collect::<Vec<_>>())
    }

    /// Values that `precision` leaves as they are, so that a test can keep its tight tolerance.
    fn data_for(&mut self, precision: Precision, dtype: DType, len: usize) -> Data {
        let drawn = if precision == Precision::Bf16 && dtype.is_float() { DType::BF16 } else { dtype };
        Data::new(dtype, &self.data(drawn, len).values.iter().map(|&value| value as f32).collect::<Vec<_>>())
    }
}

/// Elements of some dtype, with their exact values.
struct Data {
    dtype: DType,
    /// Followed by NaNs, which spoil the result of a read past the end.
    words: Vec<u32>,
    values: Vec<f64>,
}

impl Data {
    fn new(dtype: DType, values: &[f32]) -> Data {
        let mut words = vec![u32::MAX; values.len() + 64];
        let slots = bytemuck::cast_slice_mut::<u32, u8>(&mut words).chunks_mut(dtype.size_bytes());
        let store = |(&value, slot): (&f32, &mut [u8])| {
            let (bits, exact) = match dtype {
                DType::F16 => (f16::from_f32(value).to_bits().into(), f16::from_f32(value).into()),
                DType::BF16 => (bf16::from_f32(value).to_bits().into(), bf16::from_f32(value).into()),
                DType::U8 | DType::I8 => (value as i32 as u32, value.into()),
                _ => (value.to_bits(), value.into()),
            };
            slot.copy_from_slice(&bits.to_le_bytes()[..slot.len()]);
            exact
        };
        Data { dtype, values: values.iter().zip(slots).map(store).collect(), words }
    }

    fn times(&self, factor: f32) -> Data {
        Data::new(self.dtype, &self.values.iter().map(|&value| value as f32 * factor).collect::<Vec<_>>())
    }

    fn matrix(&self, [row_stride, col_stride]: [isize; 2]) -> Matrix {
        Matrix { data: self.words.as_ptr().cast(), dtype: self.dtype, row_stride, col_stride }
    }
}

const LEAST_SUBNORMAL: f64 = f32::from_bits(1) as f64;

const FLOATS: [DType; 3] = [DType::F32, DType::F16, DType::BF16];

/// What `call` hands to an epilogue, as `[rows, cols]`. Every element must come exactly once.
fn through_epilogue(rows: usize, cols: usize, call: impl FnOnce(Destination<'_>)) -> Vec<f32> {
    let out = Mutex::new(vec![None; rows * cols]);
    let run = |block: &Block, scratch: &mut [u8]| {
        assert!(!block.rows.is_empty() && !block.cols.is_empty() && block.cols.end <= cols);
        assert_eq!((scratch.len(), scratch.as_ptr().addr() % 64), (100, 0));
        scratch.fill(0xff);
        let mut out = out.lock().unwrap();
        for (i, row) in block.rows.clone().enumerate() {
            for (j, col) in block.cols.clone().enumerate() {
                // SAFETY: the tile holds the block.
                let value = unsafe { *block.tile.cast::<f32>().add(i * block.tile_row_stride + j) };
                assert!(out[row * cols + col].replace(value).is_none(), "({row}, {col}) came twice");
            }
        }
    };
    call(Destination::Epilogue { scratch_bytes: 100, target: None, run: &run });
    out.into_inner().unwrap().into_iter().map(|value| value.expect("an element never came")).collect()
}

/// What `call` writes to memory with these strides, as `[rows, cols]`. It must write nothing else.
fn through_memory(
    rows: usize,
    cols: usize,
    strides: [usize; 2],
    call: impl FnOnce(Destination<'_>),
) -> Vec<f32> {
    const UNTOUCHED: f32 = -12345.0;
    let mut memory = vec![UNTOUCHED; rows * strides[0] + cols * strides[1] + 64];
    let [row_stride, col_stride] = strides.map(|stride| stride as isize);
    call(Destination::Memory { data: memory.as_mut_ptr().cast(), row_stride, col_stride });
    let take =
        |i: usize| std::mem::replace(&mut memory[i / cols * strides[0] + i % cols * strides[1]], UNTOUCHED);
    let out = (0..rows * cols).map(take).collect();
    assert!(memory.iter().all(|&value| value == UNTOUCHED), "wrote outside the destination");
    out
}

/// `wanted` if the library can round so, and otherwise no rounding.
fn precision_on(library: &Library, wanted: Precision) -> Precision {
    if library.machine.has_fast_dot_bf16() { wanted } else { Precision::Full }
}
