//! Attention, `softmax(score(scale * q * k')) * v`, without ever holding the matrix of scores.
//!
//! Invariant: a row that a kernel leaves with a NaN or an infinity is done again, as it is defined.

mod blockwise;
mod bounds;
mod exp;
mod one_query;
mod precise;
mod rows;
mod softmax;
mod tiny;

use std::ops::Range;

pub use bounds::KeyBound;
use tensmith_ir::DType;

pub use tensmith_ir::NanRows;

use super::Library;
use super::operands::{BatchAxis, Block, Destination, Matrix};

/// One attention call. A *head* is one point of the batch.
#[derive(Clone, Copy)]
pub struct Attention<'a> {
    /// The batch axes, outermost first, with the strides of `[q, k, v, first_key, end_key, out]`.
    pub batch: &'a [BatchAxis<6>],
    /// The number of queries.
    pub lq: usize,
    /// The number of keys.
    pub lk: usize,
    /// The size of a query and of a key.
    pub d: usize,
    /// The size of a value.
    pub dv: usize,
    /// The first head's `[lq, d]`: f32, f16 or bf16.
    pub q: Matrix,
    /// Its `[lk, d]`: f32, f16 or bf16; or u8, where each row is `d / 32` adjacent blocks in Q8_0.
    pub k: Matrix,
    /// Its `[lk, dv]`, in any of the forms of `k`.
    pub v: Matrix,
    /// The factor on each product.
    pub scale: f32,
    /// What makes the scores of the scaled products, unless they are the same.
    pub score: Option<Scorer<'a>>,
    /// The first key that each query sees. The others, and their values, do not reach it.
    pub first_key: KeyBound,
    /// One past the last.
    pub end_key: KeyBound,
    /// The weights of a query whose softmax is NaN. Zeros still multiply the values that it sees.
    pub nan_rows: NanRows,
    /// Where the result goes, with a row for each query of each head. In memory its columns are adjacent.
    pub out: Destination<'a>,
}

/// A function that turns scaled products into scores, in place.
#[derive(Clone, Copy)]
pub struct Scorer<'a> {
    /// How much scratch `run` needs.
    pub scratch_bytes: usize,
    /// It is called from several threads at once, with scratch that is aligned to 64 bytes.
    pub run: &'a (dyn Fn(&Scores, &mut [u8]) + Sync),
}

/// Some scores of one head, laid out as the method says.
#[derive(Clone, Debug)]
#[allow(missing_docs)]
pub struct Scores {
    pub head: usize,
    pub queries: Range<usize>,
    pub keys: Range<usize>,
    /// That of the first of those queries and keys.
    pub first: *mut f32,
}

impl Library {
    /// Runs attention on blocks of queries and keys. It allocates nothing.
    ///
    /// [`Scores`] have a query in each column, and [`Library::score_row_stride`] elements for each key.
    ///
    /// # Safety
    /// Every element that the operands describe is readable, and nothing writes to it during the
    /// call. A destination in memory is aligned and writable, and its elements are all distinct.
    ///
    /// # Panics
    /// If a dtype is not supported.
    pub unsafe fn attend_in_blocks(&self, call: &Attention<'_>) {
        if !call.is_empty() {
            // SAFETY: the caller's promise is passed on.
            unsafe { blockwise::run(self, call) }
        }
    }

    /// Runs attention for one query at a time. It allocates nothing.
    ///
    /// [`Scores`] are those of one query, and are adjacent.
    ///
    /// # Safety
    /// As for [`Library::attend_in_blocks`].
    ///
    /// # Panics
    /// If a dtype is not supported, or the columns of the keys or the values are not adjacent.
    pub unsafe fn attend_by_query(&self, call: &Attention<'_>) {
        if !call.is_empty() {
            assert!(
                call.k.col_stride == 1 && call.v.col_stride == 1,
                "rows of keys and values are contiguous"
            );
            // SAFETY: the caller's promise is passed on.
            unsafe { one_query::run(self, call) }
        }
    }

    /// The elements from one key's scores to the next one's, in [`Library::attend_in_blocks`].
    pub fn score_row_stride(&self) -> usize {
        softmax::GROUP_PANELS * self.machine.panel_cols()
    }
}

/// The operands of one head.
struct Head {
    index: usize,
    q: Matrix,
    k: Matrix,
    v: Matrix,
    first_key: KeyBound,
    end_key: KeyBound,
    /// Its rows of the result, if that goes straight to memory.
    out: Option<Matrix>,
}

impl Attention<'_> {
    fn heads(&self) -> usize {
        BatchAxis::count(self.batch)
    }

    fn is_empty(&self) -> bool {
        self.heads() * self.lq * self.dv == 0
    }

    /// How many heads in a row have the same keys, values and bounds.
    fn sharing_heads(&self) -> usize {
        let is_shared = |axis: &&BatchAxis<6>| axis.size == 1 || axis.strides[1..5] == [0; 4];
        self.batch.iter().rev().take_while(is_shared).map(|axis| axis.size).product()
    }

    fn head(&self, index: usize) -> Head {
        let [q, k, v, first_key, end_key, out] = BatchAxis::offsets(self.batch, index);
        let out = match self.out {
            Destination::Memory { data, row_stride, .. } => {
                Some(Matrix { data, dtype: DType::F32, row_stride, col_stride: 1 }.offset(out))
            }
            Destination::Epilogue { .. } => None,
        };
        Head {
            index,
            q: self.q.offset(q),
            k: self.k.offset(k),
            v: self.v.offset(v),
            first_key: self.first_key.offset(first_key),
            end_key: self.end_key.offset(end_key),
            out,
        }
    }

    fn multiply_adds(&self) -> usize {
        [self.lq, self.lk, self.d + self.dv].into_iter().fold(self.heads(), usize::saturating_mul)
    }

    /// # Safety
    /// The head has this query.
    unsafe fn keys_seen(&self, head: &Head, query: usize) -> Range<usize> {
        let within_keys = |bound: isize| bound.clamp(0, self.lk as isize) as usize;
        // SAFETY: the caller's promise is passed on.
        let [first, end] = [head.first_key, head.end_key].map(|bound| unsafe { bound.of(query) });
        first.map_or(0, within_keys)..end.map_or(self.lk, within_keys)
    }

    /// The scratch that the score function and the epilogue need. They never run at once.
    fn kernels_scratch_bytes(&self) -> usize {
        self.score.map_or(0, |score| score.scratch_bytes).max(self.out.scratch_bytes())
    }

    fn apply_score(&self, scores: Scores, scratch: &mut [u8]) {
        if let Some(score) = self.score {
            (score.run)(&scores, scratch);
        }
    }

    /// Where to put the results of a head's queries from `query` on, and the stride of their rows: in
    /// memory, or else in `spare`.
    fn place_of_results(&self, head: &Head, query: usize, spare: *mut f32) -> (*mut f32, isize) {
        match head.out {
            Some(out) => (out.at(query, 0).data.cast_mut().cast(), out.row_stride),
            None => (spare, self.dv as isize),
        }
    }

    /// Hands the results in `spare` to the epilogue, if there is one.
    fn deliver(&self, head: &Head, queries: Range<usize>, spare: *const f32, scratch: &mut [u8]) {
        if let Destination::Epilogue { run, .. } = self.out {
            let first_row = head.index * self.lq;
            let rows = first_row + queries.start..first_row + queries.end;
            run(&Block { rows, cols: 0..self.dv, tile: spare.cast(), tile_row_stride: self.dv }, scratch);
        }
    }

    /// The factor on the weighted values of a query whose scores are all `-inf`.
    fn weightless_factor(&self) -> f32 {
        if self.nan_rows == NanRows::Keep && self.lk > 0 { f32::NAN } else { 0.0 }
    }

    /// The factor that turns a query's weighted values into its result, given the sum of its weights.
    fn normalizing_factor(&self, sum: f32) -> f32 {
        if sum == 0.0 { self.weightless_factor() } else { sum.recip() }
    }

    /// Whether a query whose result is not finite has to be done again. One with no weights may be NaN by right.
    fn is_in_doubt(&self, sum: f32) -> bool {
        sum != 0.0 || !self.weightless_factor().is_nan()
    }
}

/// Softmax's running maximum starts here rather than at `-inf`, so that a score of `-inf` minus it
/// is `-inf` and not NaN.
const LOWEST: f32 = f32::MIN;
