//! The microkernel: a few rows of A times some panels of B, with the sums held in registers.
//!
//! A is read where it lies, one 32-bit word a row and step, and broadcast. B comes in *panels*, two
//! vectors wide. Each sum is one chain of multiply-adds in order of depth, whatever the tile's shape.

use std::hint::black_box;
use std::marker::PhantomData;

use half::{bf16, f16};

use super::BlockFormat;
use super::operands::Onward;
use super::product::Product;
use super::quantized::{self, FewRows};
use super::simd::{Machine, Routine, Simd, unrolled};

/// The most rows in a strip. With one panel they fill 12 of 16 registers, and with two 24 of 32.
pub(super) const STRIP_ROWS: usize = 6;
const LINE_BYTES: usize = 64;

/// How the elements of a panel are stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Format {
    F32,
    F16,
    BF16,
    /// Two bf16 a column, for a word of A that is two bf16.
    BF16Pairs,
    /// Two i8 a column, for a word of A that is two i16. Sums are i32.
    Pairs,
    /// The same with two i16 a column.
    WidePairs,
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
            Format::F32 | Format::BF16Pairs | Format::WidePairs | Format::Quads | Format::NarrowQuads => 4,
            Format::F16 | Format::BF16 | Format::Pairs => 2,
            Format::Blocks(format) => format.block_bytes(),
        }
    }

    /// How many of the matrix's rows make one step.
    pub(super) fn depth_per_step(self) -> usize {
        match self {
            Format::F32 | Format::F16 | Format::BF16 => 1,
            Format::BF16Pairs | Format::Pairs | Format::WidePairs => 2,
            Format::Quads | Format::NarrowQuads => 4,
            Format::Blocks(_) => quantized::BLOCK,
        }
    }

    /// Sums are written in multiples of this many columns, on a machine with so many lanes.
    #[inline(always)]
    pub(super) const fn written_cols(self, lanes: usize) -> usize {
        // Leaving out the empty half of a last panel doubles the kernels, so only one format has it.
        if let Format::F32 = self { lanes } else { 2 * lanes }
    }

    /// How many words a copied row of A needs for each step.
    pub(super) fn words_per_step(self) -> usize {
        match self {
            Format::Blocks(_) => quantized::PREPARED_WORDS,
            // A row may be copied as f32, and then rounded in place.
            Format::BF16Pairs => 2,
            _ => 1,
        }
    }
}

/// One column of one step of a panel.
pub(super) trait Weight: Sized {
    const FORMAT: Format;
    /// Whether the sums are floats.
    const ROUNDS: bool = matches!(Self::FORMAT, Format::F32 | Format::F16 | Format::BF16 | Format::BF16Pairs);
    /// Whether a tile may end in the middle of a panel.
    const TRIMS: bool = Self::FORMAT.written_cols(1) == 1;
    unsafe fn load<S: Simd>(from: *const Self) -> S::Vector;
    unsafe fn mul_add<S: Simd>(a: S::Vector, weights: S::Vector, sums: S::Vector) -> S::Vector;
}

macro_rules! weights {
    ($($type:ty: $format:ident, $load:ident, $mul_add:ident;)*) => {$(
        impl Weight for $type {
            const FORMAT: Format = Format::$format;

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
    f32: F32, load, mul_add;
    f16: F16, load_f16, mul_add;
    bf16: BF16, load_bf16, mul_add;
    [bf16; 2]: BF16Pairs, load, dot_bf16;
    [i8; 2]: Pairs, load_pairs, dot_pairs;
    [i16; 2]: WidePairs, load, dot_pairs;
    [i8; 4]: Quads, load, dot_quads;
    [[i8; 2]; 2]: NarrowQuads, load, dot_narrow_quads;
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
    /// The columns that matter, of all the panels together.
    pub cols: usize,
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

/// Strips of equal height, each below the one before.
#[derive(Clone, Copy)]
pub(super) struct Strips {
    /// It has at most [`STRIP_ROWS`] rows.
    pub first: Product,
    pub count: usize,
    pub prefetch: Prefetch,
    pub onward: Option<Onward>,
}

/// How strips fetch other panels bit by bit, behind their arithmetic.
#[derive(Clone, Copy)]
pub(super) struct Prefetch {
    /// Where the first strip starts while on the first panel; it moves with the panel.
    first: *const u8,
    /// From one prefetch to the next. At zero, nothing new is fetched.
    turn_bytes: usize,
    /// From one strip's share to the next one's.
    strip_bytes: usize,
}

impl Prefetch {
    pub(super) fn none(product: &Product) -> Prefetch {
        Prefetch { first: product.b.data, turn_bytes: 0, strip_bytes: 0 }
    }

    /// The panels at `next`, shared between all the `strips` strips of `product`.
    pub(super) fn shared(machine: Machine, product: &Product, next: *const u8, strips: usize) -> Prefetch {
        let steps = steps_per_turn(machine.lanes());
        let read_bytes = steps * machine.panel_cols() * product.b.format.lane_bytes();
        let turn_bytes = read_bytes.div_ceil(strips).min(LINE_BYTES);
        Prefetch { first: next, turn_bytes, strip_bytes: product.depth / steps * turn_bytes }
    }

    /// What is left after so many strips.
    #[inline(always)]
    pub(super) fn after(self, strips: usize) -> Prefetch {
        Prefetch { first: self.first.wrapping_add(strips * self.strip_bytes), ..self }
    }
}

impl Strips {
    /// One strip, which prefetches nothing.
    pub(super) fn single(first: Product) -> Strips {
        Strips { first, count: 1, prefetch: Prefetch::none(&first), onward: None }
    }

    #[inline(always)]
    pub(super) fn nth(&self, index: usize) -> Product {
        self.first.part(index * self.first.rows..(index + 1) * self.first.rows)
    }
}

/// Each turn of the inner loop prefetches once and reads at most two lines of a panel, so two strips
/// are enough to prefetch a block. SSE2's loop is bound by its arithmetic, so unrolling it would gain nothing.
const fn steps_per_turn(lanes: usize) -> usize {
    if cfg!(target_arch = "x86_64") && lanes == 4 { 1 } else { LINE_BYTES / 4 / lanes }
}

impl Routine for Strips {
    #[inline(always)]
    unsafe fn run<S: Simd>(&self) {
        const UNPACKED: &str = "weights are packed only in formats that the processor can multiply";
        // SAFETY: `format` says what the panels hold.
        unsafe {
            match self.first.b.format {
                Format::F32 => self.with_format::<S, f32>(),
                Format::F16 => self.with_format::<S, f16>(),
                Format::BF16 => self.with_format::<S, bf16>(),
                Format::BF16Pairs => {
                    if const { S::MAY_DOT_BF16 } {
                        self.with_format::<S, [bf16; 2]>()
                    } else {
                        unreachable!("{UNPACKED}")
                    }
                }
                Format::Pairs => self.with_format::<S, [i8; 2]>(),
                Format::WidePairs => self.with_format::<S, [i16; 2]>(),
                format @ (Format::Quads | Format::NarrowQuads) => {
                    if const { !S::MAY_DOT_QUADS } {
                        unreachable!("{UNPACKED}");
                    } else if format == Format::Quads {
                        self.with_format::<S, [i8; 4]>();
                    } else {
                        self.with_format::<S, [[i8; 2]; 2]>();
                    }
                }
                Format::Blocks(format) => {
                    for index in 0..self.count {
                        match format {
                            BlockFormat::Q8_0 => FewRows::<8>(&self.nth(index)).run::<S>(),
                            _ => FewRows::<4>(&self.nth(index)).run::<S>(),
                        }
                    }
                }
            }
        }
    }
}

impl Strips {
    #[inline(always)]
    unsafe fn with_format<S: Simd, W: Weight>(&self) {
        // SAFETY: each arm passes on the number of rows that it matched.
        unsafe {
            match self.first.rows {
                1 => self.in_groups::<S, W, 1, 8>(),
                2 => self.in_groups::<S, W, 2, 4>(),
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
                self.in_groups::<S, W, ROWS, 4>();
            } else {
                self.in_groups::<S, W, ROWS, 2>();
            }
        }
    }

    /// Takes the columns `VECTORS` vectors at a time, and those left over in narrower tiles.
    #[inline(always)]
    unsafe fn in_groups<S: Simd, W: Weight, const ROWS: usize, const VECTORS: usize>(&self) {
        let vectors = self.first.b.cols.next_multiple_of(W::FORMAT.written_cols(S::LANES)) / S::LANES;
        // SAFETY: the calls cover the strips' columns between them, and each starts at a panel.
        unsafe {
            let mut done = self.tiles::<S, W, ROWS, VECTORS>(0, vectors);
            if const { W::TRIMS && VECTORS == 4 } {
                done = self.tiles::<S, W, ROWS, 3>(done, vectors);
            }
            done = self.tiles::<S, W, ROWS, 2>(done, vectors);
            if const { W::TRIMS } {
                self.tiles::<S, W, ROWS, 1>(done, vectors);
            }
        }
    }

    /// Runs the whole tiles that fit in the vectors `first..end`, and gives where they end.
    #[inline(always)]
    unsafe fn tiles<S: Simd, W: Weight, const ROWS: usize, const VECTORS: usize>(
        &self,
        first: usize,
        end: usize,
    ) -> usize {
        let end = end - (end - first) % VECTORS;
        if first < end {
            // SAFETY: the caller's promise is passed on.
            unsafe {
                S::enter(&Tiles::<W, ROWS, VECTORS> { strips: self, first, end, weights: PhantomData })
            };
        }
        end
    }
}

/// The vectors `first..end` of some strips, in tiles of `ROWS` rows by `VECTORS` vectors. Every tile
/// starts at a panel.
struct Tiles<'a, W, const ROWS: usize, const VECTORS: usize> {
    strips: &'a Strips,
    first: usize,
    end: usize,
    weights: PhantomData<W>,
}

/// Apart from the tiles, so that it is compiled once for each height.
#[inline(always)]
fn row_starts<const ROWS: usize>(first: *const f32, stride: isize) -> [*const f32; ROWS] {
    std::array::from_fn(|row| first.wrapping_offset(row as isize * stride))
}

type Sums<S, const ROWS: usize, const VECTORS: usize> = [[<S as Simd>::Vector; VECTORS]; ROWS];

impl<W: Weight, const ROWS: usize, const VECTORS: usize> Routine for Tiles<'_, W, ROWS, VECTORS> {
    #[inline(always)]
    unsafe fn run<S: Simd>(&self) {
        for index in 0..self.strips.count {
            // SAFETY: the maker of the strips vouches for each.
            unsafe { self.strip::<S>(index) }
        }
    }
}

#[allow(clippy::needless_range_loop, reason = "the indices also form addresses")]
impl<W: Weight, const ROWS: usize, const VECTORS: usize> Tiles<'_, W, ROWS, VECTORS> {
    #[inline(always)]
    unsafe fn strip<S: Simd>(&self, index: usize) {
        let (strip, prefetch) = (self.strips.nth(index), self.strips.prefetch.after(index));
        let Panels { step_bytes, panel_bytes, .. } = strip.b;
        let whole_turns = strip.depth - strip.depth % steps_per_turn(S::LANES);
        // Hiding how the rows are related makes the compiler keep one pointer each, and one index.
        let a = black_box(row_starts::<ROWS>(strip.a, strip.a_stride));
        let adds_at_end = strip.start == Start::Sums && W::ROUNDS;
        let mut vector = self.first;
        while vector < self.end {
            // SAFETY: rows, steps and vectors stay within the strip's, which its maker vouches for.
            unsafe {
                let c = strip.c.add(vector * S::LANES);
                let mut sums: Sums<S, ROWS, VECTORS> = [[S::splat(0.0); VECTORS]; ROWS];
                if strip.start == Start::Sums && !W::ROUNDS {
                    unrolled!(row < ROWS => {
                        for v in 0..VECTORS {
                            sums[row][v] = S::load(c.offset(row as isize * strip.c_stride).add(v * S::LANES));
                        }
                    });
                }
                if let Some(onward) = self.strips.onward {
                    let mut onward = onward.at(index * ROWS, vector * S::LANES);
                    for _ in 0..ROWS {
                        for line in 0..(4 * VECTORS * S::LANES).div_ceil(LINE_BYTES) {
                            S::prefetch(onward.first.wrapping_add(line * LINE_BYTES));
                        }
                        onward = onward.at(1, 0);
                    }
                }
                let offset = (vector / 2) as isize * panel_bytes;
                let [mut b, mut ahead] =
                    [strip.b.data.wrapping_offset(offset), prefetch.first.wrapping_offset(offset)];
                let mut step = 0;
                while step < whole_turns {
                    // A lower strip is its product's only one, which has nothing to prefetch and no loads to spare.
                    if const { ROWS >= STRIP_ROWS / 2 } {
                        for panel in 0..VECTORS.div_ceil(2) {
                            S::prefetch(ahead.wrapping_offset(panel as isize * panel_bytes));
                        }
                    }
                    ahead = ahead.wrapping_add(prefetch.turn_bytes);
                    for _ in 0..steps_per_turn(S::LANES) {
                        Self::step::<S>(&mut sums, &a, step, b, panel_bytes);
                        (step, b) = (step + 1, b.wrapping_offset(step_bytes));
                    }
                }
                for step in whole_turns..strip.depth {
                    Self::step::<S>(&mut sums, &a, step, b, panel_bytes);
                    b = b.wrapping_offset(step_bytes);
                }
                unrolled!(row < ROWS => {
                    let (to, mut sums) = (c.offset(row as isize * strip.c_stride), sums[row]);
                    // Adding whole blocks keeps the rounding error of a long sum small.
                    if adds_at_end {
                        for v in 0..VECTORS {
                            sums[v] = S::add(S::load(to.add(v * S::LANES)), sums[v]);
                        }
                    }
                    for v in 0..VECTORS {
                        S::store(to.add(v * S::LANES), sums[v]);
                    }
                });
            }
            vector += VECTORS;
        }
    }

    #[inline(always)]
    unsafe fn step<S: Simd>(
        sums: &mut Sums<S, ROWS, VECTORS>,
        a: &[*const f32; ROWS],
        step: usize,
        b: *const u8,
        panel_bytes: isize,
    ) {
        // SAFETY: the caller points at one step of `ROWS` rows and `VECTORS` vectors.
        unsafe {
            let mut weights = [S::splat(0.0); VECTORS];
            for v in 0..VECTORS {
                let panel = b.wrapping_offset((v / 2) as isize * panel_bytes).cast::<W>();
                weights[v] = W::load::<S>(panel.wrapping_add(v % 2 * S::LANES));
            }
            unrolled!(row < ROWS => {
                let a = S::splat(a[row].wrapping_add(step).read_unaligned());
                for v in 0..VECTORS {
                    sums[row][v] = W::mul_add::<S>(a, weights[v], sums[row][v]);
                }
            });
        }
    }
}
