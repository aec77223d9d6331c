//! The microkernel: a few rows of A times some panels of B, with the sums held in registers.
//!
//! A is read where it lies, one 32-bit word a row and step, and broadcast. B comes in *panels*, two
//! vectors wide. Each sum is one chain of multiply-adds in order of depth, whatever the tile's shape.

use std::hint::black_box;
use std::marker::PhantomData;

use half::{bf16, f16};

use super::BlockFormat;
use super::product::Product;
use super::quantized::{self, FewRows};
use super::simd::{Machine, Routine, Simd};

/// The most rows in a strip. With one panel they fill 12 of 16 registers, and with two 24 of 32.
pub(super) const STRIP_ROWS: usize = 6;
const LINE_BYTES: usize = 64;

/// How the elements of a panel are stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Format {
    F32,
    F16,
    BF16,
    /// Two i8 a column, for a word of A that is two i16. Sums are i32.
    Pairs,
    /// Four i8 a column, for a word of A that is four bytes. Sums are i32.
    Quads,
    /// The same, for a processor that can multiply them only if they are [narrow](super::narrow).
    NarrowQuads,
    /// A quantized block a column, for rows of A that have been prepared for it.
    Blocks(BlockFormat),
}

impl Format {
    /// The bytes of one column in one step.
    pub(super) fn lane_bytes(self) -> usize {
        match self {
            Format::F32 | Format::Quads | Format::NarrowQuads => 4,
            Format::F16 | Format::BF16 | Format::Pairs => 2,
            Format::Blocks(format) => format.block_bytes(),
        }
    }

    /// How many of the matrix's rows make one step.
    pub(super) fn depth_per_step(self) -> usize {
        match self {
            Format::F32 | Format::F16 | Format::BF16 => 1,
            Format::Pairs => 2,
            Format::Quads | Format::NarrowQuads => 4,
            Format::Blocks(_) => quantized::BLOCK,
        }
    }

    /// How many words of a row of A meet one step.
    pub(super) fn words_per_step(self) -> usize {
        if let Format::Blocks(_) = self { quantized::PREPARED_WORDS } else { 1 }
    }
}

/// One column of one step of a panel.
trait Weight: Sized {
    /// Whether the sums are floats.
    const ROUNDS: bool;
    unsafe fn load<S: Simd>(from: *const Self) -> S::Vector;
    unsafe fn mul_add<S: Simd>(a: S::Vector, weights: S::Vector, sums: S::Vector) -> S::Vector;
}

macro_rules! weights {
    ($($type:ty: $load:ident, $mul_add:ident, rounds = $rounds:literal;)*) => {$(
        impl Weight for $type {
            const ROUNDS: bool = $rounds;

            #[inline(always)]
            unsafe fn load<S: Simd>(from: *const Self) -> S::Vector {
                // SAFETY: the caller points at a vector of weights.
                unsafe { S::$load(from.cast()) }
            }

            #[inline(always)]
            unsafe fn mul_add<S: Simd>(a: S::Vector, weights: S::Vector, sums: S::Vector) -> S::Vector {
                // SAFETY: weights are only packed in formats that the processor can multiply.
                unsafe { S::$mul_add(a, weights, sums) }
            }
        }
    )*};
}

weights! {
    f32: load, mul_add, rounds = true;
    f16: load_f16, mul_add, rounds = true;
    bf16: load_bf16, mul_add, rounds = true;
    [i8; 2]: load_pairs, dot_pairs, rounds = false;
    [i8; 4]: load, dot_quads, rounds = false;
    [[i8; 2]; 2]: load, dot_narrow_quads, rounds = false;
}

impl Machine {
    /// The columns in a panel.
    pub(super) fn panel_cols(self) -> usize {
        2 * self.lanes()
    }

    /// How many panels a strip of `rows` rows works on at once. Few rows need several, for enough
    /// independent sums to hide the latency of a multiply-add.
    pub(super) fn panels_at_once(self, rows: usize) -> usize {
        match rows {
            1 => 4,
            _ if rows == 2 || self.registers() >= 32 => 2,
            _ => 1,
        }
    }
}

/// Panels of B, side by side.
#[derive(Clone, Copy)]
pub(super) struct Panels {
    pub data: *const u8,
    pub format: Format,
    pub count: usize,
    /// From one step of depth to the next.
    pub step_bytes: isize,
    /// From one panel to the next.
    pub panel_bytes: isize,
}

/// What the sums start from.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Start {
    Zero,
    /// What `c` holds.
    Sums,
}

/// A product of at most [`STRIP_ROWS`] rows.
#[derive(Clone, Copy)]
pub(super) struct Strip {
    pub product: Product,
    /// Where to start prefetching while on the first panel; it moves with the panel.
    prefetch: *const u8,
    /// From one prefetch to the next. At zero, nothing new is fetched.
    prefetch_step_bytes: usize,
}

impl Strip {
    /// A strip that prefetches nothing.
    pub(super) fn new(product: Product) -> Strip {
        Strip { product, prefetch: product.b.data, prefetch_step_bytes: 0 }
    }

    /// Makes this the `index`th of `strips` strips that together prefetch the panels at `next`.
    pub(super) fn share_prefetch(&mut self, machine: Machine, next: *const u8, index: usize, strips: usize) {
        let steps = steps_per_turn(machine.lanes());
        let turn_bytes = steps * machine.panel_cols() * self.product.b.format.lane_bytes();
        self.prefetch_step_bytes = turn_bytes.div_ceil(strips).min(LINE_BYTES);
        self.prefetch = next.wrapping_add(index * (self.product.depth / steps) * self.prefetch_step_bytes);
    }
}

/// Each turn of the inner loop prefetches once and reads at most two lines of a panel, so two strips
/// are enough to prefetch a block.
const fn steps_per_turn(lanes: usize) -> usize {
    LINE_BYTES / 4 / lanes
}

impl Routine for Strip {
    #[inline(always)]
    unsafe fn run<S: Simd>(&self) {
        // SAFETY: `format` says what the panels hold.
        unsafe {
            match self.product.b.format {
                Format::F32 => self.with_format::<S, f32>(),
                Format::F16 => self.with_format::<S, f16>(),
                Format::BF16 => self.with_format::<S, bf16>(),
                Format::Pairs => self.with_format::<S, [i8; 2]>(),
                Format::Quads => self.with_format::<S, [i8; 4]>(),
                Format::NarrowQuads => self.with_format::<S, [[i8; 2]; 2]>(),
                Format::Blocks(BlockFormat::Q8_0) => FewRows::<8>(&self.product).run::<S>(),
                Format::Blocks(_) => FewRows::<4>(&self.product).run::<S>(),
            }
        }
    }
}

impl Strip {
    #[inline(always)]
    unsafe fn with_format<S: Simd, W: Weight>(&self) {
        // SAFETY: each arm passes on the number of rows that it matched.
        unsafe {
            match self.product.rows {
                1 => self.in_groups::<S, W, 1, 4>(),
                2 => self.in_groups::<S, W, 2, 2>(),
                3 => self.with_rows::<S, W, 3>(),
                4 => self.with_rows::<S, W, 4>(),
                5 => self.with_rows::<S, W, 5>(),
                6 => self.with_rows::<S, W, 6>(),
                rows => unreachable!("a strip of {rows} rows"),
            }
        }
    }

    #[inline(always)]
    unsafe fn with_rows<S: Simd, W: Weight, const ROWS: usize>(&self) {
        // SAFETY: the caller's promise is passed on.
        unsafe {
            if const { S::REGISTERS >= 32 } {
                self.in_groups::<S, W, ROWS, 2>();
            } else {
                self.in_groups::<S, W, ROWS, 1>();
            }
        }
    }

    /// Takes the panels `PANELS` at a time, and those left over one at a time.
    #[inline(always)]
    unsafe fn in_groups<S: Simd, W: Weight, const ROWS: usize, const PANELS: usize>(&self) {
        let (strip, count) = (self, self.product.b.count);
        let grouped = count - count % PANELS;
        // SAFETY: the two calls cover the strip's panels between them.
        unsafe {
            S::enter(&Tiles::<W, ROWS, PANELS> { strip, first: 0, end: grouped, weights: PhantomData });
            if grouped < count {
                S::enter(&Tiles::<W, ROWS, 1> { strip, first: grouped, end: count, weights: PhantomData });
            }
        }
    }
}

/// The panels `first..end` of a strip, in tiles of `ROWS` rows by `PANELS` panels.
struct Tiles<'a, W, const ROWS: usize, const PANELS: usize> {
    strip: &'a Strip,
    first: usize,
    end: usize,
    weights: PhantomData<W>,
}

/// A loop over the rows of a tile, written out. Left to itself, the compiler may keep a loop with a
/// large body, and then holds the sums in memory so as to index them.
macro_rules! each_row {
    ($row:ident < $rows:ident => $body:block) => {
        each_row!($row < $rows => $body, 0 1 2 3 4 5)
    };
    ($row:ident < $rows:ident => $body:block, $($index:literal)*) => {
        const { assert!($rows <= [$($index),*].len()) };
        $(if const { $index < $rows } {
            let $row: usize = $index;
            $body
        })*
    };
}

type Sums<S, const ROWS: usize, const PANELS: usize> = [[[<S as Simd>::Vector; 2]; PANELS]; ROWS];

#[allow(clippy::needless_range_loop, reason = "the indices also form addresses")]
impl<W: Weight, const ROWS: usize, const PANELS: usize> Routine for Tiles<'_, W, ROWS, PANELS> {
    #[inline(always)]
    unsafe fn run<S: Simd>(&self) {
        let Strip { product: strip, prefetch, prefetch_step_bytes } = *self.strip;
        let Panels { step_bytes, panel_bytes, .. } = strip.b;
        let whole_turns = strip.depth - strip.depth % steps_per_turn(S::LANES);
        // Hiding how the rows are related makes the compiler keep one pointer each, and one index.
        let a = black_box(std::array::from_fn(|row| strip.a.wrapping_offset(row as isize * strip.a_stride)));
        let adds_at_end = strip.start == Start::Sums && W::ROUNDS;
        let mut panel = self.first;
        while panel < self.end {
            // SAFETY: rows, steps and panels stay within the strip's, which its maker vouches for.
            unsafe {
                let c = strip.c.add(panel * 2 * S::LANES);
                let mut sums: Sums<S, ROWS, PANELS> = [[[S::splat(0.0); 2]; PANELS]; ROWS];
                if strip.start == Start::Sums && !W::ROUNDS {
                    each_row!(row < ROWS => {
                        for v in 0..2 * PANELS {
                            sums[row][v / 2][v % 2] =
                                S::load(c.offset(row as isize * strip.c_stride).add(v * S::LANES));
                        }
                    });
                }
                let mut b = strip.b.data.wrapping_offset(panel as isize * panel_bytes);
                let mut ahead = prefetch.wrapping_offset(panel as isize * panel_bytes);
                let mut step = 0;
                while step < whole_turns {
                    for p in 0..PANELS {
                        S::prefetch(ahead.wrapping_offset(p as isize * panel_bytes));
                    }
                    ahead = ahead.wrapping_add(prefetch_step_bytes);
                    for _ in 0..steps_per_turn(S::LANES) {
                        Self::step::<S>(&mut sums, &a, step, b, panel_bytes);
                        (step, b) = (step + 1, b.wrapping_offset(step_bytes));
                    }
                }
                for step in whole_turns..strip.depth {
                    Self::step::<S>(&mut sums, &a, step, b, panel_bytes);
                    b = b.wrapping_offset(step_bytes);
                }
                each_row!(row < ROWS => {
                    let (to, mut sums) = (c.offset(row as isize * strip.c_stride), sums[row]);
                    // Adding whole blocks keeps the rounding error of a long sum small.
                    if adds_at_end {
                        for v in 0..2 * PANELS {
                            sums[v / 2][v % 2] = S::add(S::load(to.add(v * S::LANES)), sums[v / 2][v % 2]);
                        }
                    }
                    for v in 0..2 * PANELS {
                        S::store(to.add(v * S::LANES), sums[v / 2][v % 2]);
                    }
                });
            }
            panel += PANELS;
        }
    }
}

#[allow(clippy::needless_range_loop, reason = "the indices also form addresses")]
impl<W: Weight, const ROWS: usize, const PANELS: usize> Tiles<'_, W, ROWS, PANELS> {
    #[inline(always)]
    unsafe fn step<S: Simd>(
        sums: &mut Sums<S, ROWS, PANELS>,
        a: &[*const f32; ROWS],
        step: usize,
        b: *const u8,
        panel_bytes: isize,
    ) {
        // SAFETY: the caller points at one step of `ROWS` rows and `PANELS` panels.
        unsafe {
            let mut weights = [[S::splat(0.0); 2]; PANELS];
            for p in 0..PANELS {
                let b = b.wrapping_offset(p as isize * panel_bytes).cast::<W>();
                weights[p] = [W::load::<S>(b), W::load::<S>(b.wrapping_add(S::LANES))];
            }
            for row in 0..ROWS {
                let a = S::splat(a[row].wrapping_add(step).read_unaligned());
                for p in 0..PANELS {
                    let (sums, weights) = (&mut sums[row][p], weights[p]);
                    *sums =
                        [W::mul_add::<S>(a, weights[0], sums[0]), W::mul_add::<S>(a, weights[1], sums[1])];
                }
            }
        }
    }
}
