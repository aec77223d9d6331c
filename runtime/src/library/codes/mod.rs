//! Products by weights that stay quantized: codes of 2, 4 or 8 bits, with a scale for each group of them.
//!
//! Codes, scales and zero points are packed apart, each as [`Bands`]. The depth goes by in *steps*,
//! within which a column has one scale. Scaled bytes are multiplied by the codes as integers (`bytes`), and a few rows of floats by
//! codes that are expanded in registers (`floats`). For more rows, each block of weights is expanded in cache.
#![allow(clippy::needless_range_loop, reason = "the indices also form addresses")]

mod bands;
mod bytes;
mod floats;
mod tiles;

pub use bands::Bands;
pub use bytes::ScaledBytes;
use tensmith_schedule::Scaling;

use super::simd::{MAX_LANES, Simd};
use bands::BAND_VECTORS;

/// A matrix `[k, n]` whose element is its scale times the level of its code.
#[derive(Clone, Copy)]
pub struct CodedWeights<'a> {
    /// The bits of a code: 2, 4 or 8.
    pub bits: usize,
    /// How many adjacent codes of a column share a scale. It is a multiple of 16.
    pub group: usize,
    /// Each column's codes, as words with their first code in the lowest bits.
    pub codes: &'a Bands,
    /// Each column's scales.
    pub scales: &'a Bands,
    /// What the codes stand for.
    pub levels: Levels<'a>,
}

/// What a code stands for, before its scale.
#[derive(Clone, Copy)]
pub enum Levels<'a> {
    /// Itself, less this.
    Zero(f32),
    /// Itself, less the zero point of its group.
    Zeros(&'a Bands),
    /// Its entry in a table, for codes of 4 bits.
    Table(&'a [f32; 16]),
}

impl CodedWeights<'_> {
    fn depth(&self) -> usize {
        self.scales.words * self.group
    }

    /// Panics unless these are `[k, n]`, in a form that the kernels take.
    fn check(&self, library: &super::Library, k: usize, n: usize) {
        let is_known = match self.levels {
            Levels::Table(_) => self.bits == 4,
            _ => matches!(self.bits, 2 | 4 | 8),
        };
        assert!(
            is_known && self.group.is_multiple_of(Scaling::LEAST_GROUP),
            "groups of {} by {} bits",
            self.group,
            self.bits
        );
        assert_eq!(self.depth(), k, "the depth of coded weights");
        self.codes.check(library, n, k * self.bits / 32);
        self.scales.check(library, n, k / self.group);
        if let Levels::Zeros(zeros) = self.levels {
            zeros.check(library, n, k / self.group);
        }
    }

    /// The columns from `first` on, which is a multiple of the vectors' width, to the end of their band.
    #[inline(always)]
    fn columns(&self, first: usize) -> Columns {
        let (mut zero, mut zeros, mut table) = (0.0, None, std::ptr::null());
        match self.levels {
            Levels::Zero(uniform) => zero = uniform,
            Levels::Zeros(stored) => zeros = Some(stored.column(first)),
            Levels::Table(entries) => table = entries.as_ptr(),
        }
        Columns {
            codes: self.codes.column(first),
            scales: self.scales.column(first),
            zeros,
            zero,
            table,
            groups: self.scales.words,
            group: self.group,
        }
    }
}

/// Some adjacent columns of one band.
#[derive(Clone, Copy)]
struct Columns {
    codes: *const f32,
    scales: *const f32,
    zeros: Option<*const f32>,
    /// The zero point, unless there are `zeros`.
    zero: f32,
    /// The levels, or null.
    table: *const f32,
    groups: usize,
    /// The codes in each.
    group: usize,
}

/// Each method takes the columns of one vector. The band must have them, and the step or the group.
impl Columns {
    /// The steps of `step` values that make up a group.
    #[inline(always)]
    fn steps_of(&self, group: usize, step: usize) -> std::ops::Range<usize> {
        group * (self.group / step)..(group + 1) * (self.group / step)
    }

    /// One of the words that hold a step's codes, of which each step has `words`.
    #[inline(always)]
    fn word<S: Simd>(&self, [step, words]: [usize; 2], word: usize, vector: usize) -> *const f32 {
        self.codes.wrapping_add(((step * words + word) * BAND_VECTORS + vector) * S::LANES)
    }

    #[inline(always)]
    unsafe fn scale<S: Simd>(&self, group: usize, vector: usize) -> S::Vector {
        // SAFETY: the band has this group and these columns.
        unsafe { S::load(self.scales.add((group * BAND_VECTORS + vector) * S::LANES)) }
    }

    #[inline(always)]
    unsafe fn zero<S: Simd>(&self, group: usize, vector: usize) -> S::Vector {
        // SAFETY: the band has this group and these columns.
        unsafe {
            match self.zeros {
                Some(zeros) => S::load(zeros.add((group * BAND_VECTORS + vector) * S::LANES)),
                None => S::splat(self.zero),
            }
        }
    }

    /// Fetches for the first `vectors` vectors what a later step needs, which may be one of the next band.
    /// Arithmetic fills the processor's window, so it would not load ahead by itself.
    #[inline(always)]
    unsafe fn prefetch<S: Simd>(&self, group: usize, [step, words]: [usize; 2], vectors: usize) {
        /// About what arrives from memory while one line is waited for, twice over.
        const AHEAD_BYTES: usize = 4096;
        let steps_ahead = AHEAD_BYTES / (words * BAND_VECTORS * S::LANES * size_of::<f32>());
        let later_group = (group + steps_ahead) * BAND_VECTORS * S::LANES;
        // SAFETY: any address will do.
        unsafe {
            for line in 0..(vectors * S::LANES).div_ceil(MAX_LANES) {
                for word in 0..words {
                    let codes = self.word::<S>([step + steps_ahead, words], word, 0);
                    S::prefetch(codes.wrapping_add(line * MAX_LANES).cast());
                }
                S::prefetch(self.scales.wrapping_add(later_group + line * MAX_LANES).cast());
                if let Some(zeros) = self.zeros {
                    S::prefetch(zeros.wrapping_add(later_group + line * MAX_LANES).cast());
                }
            }
        }
    }
}
