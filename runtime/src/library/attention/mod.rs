//! Attention, `softmax(masked(scale * q * k')) * v`, without ever holding the matrix of scores.
//!
//! Invariant: a row that a kernel leaves with a NaN or an infinity is done again, as it is defined.

mod blockwise;
mod exp;
mod masks;
mod one_query;
mod precise;
mod rows;
mod softmax;
mod tiny;

use super::Library;
use super::operands::{BatchAxis, Matrix};

/// One attention call. Query head `h` uses key and value head `h / (heads / kv_heads)`.
#[derive(Clone, Copy)]
pub struct Attention<'a> {
    /// The batch axes, outermost first, with the strides of `[q, k, v, mask, out]`.
    pub batch: &'a [BatchAxis<5>],
    /// The heads of `q`, `mask` and `out`.
    pub heads: usize,
    /// The heads of `k` and `v`; it divides `heads`.
    pub kv_heads: usize,
    /// The number of queries.
    pub lq: usize,
    /// The number of keys.
    pub lk: usize,
    /// The size of a query and of a key.
    pub d: usize,
    /// The size of a value.
    pub dv: usize,
    /// `[lq, d]` a head: f32, f16 or bf16.
    pub q: Heads,
    /// `[lk, d]` a head: f32, f16 or bf16; or u8, where each row is `d / 32` adjacent blocks in Q8_0.
    pub k: Heads,
    /// `[lk, dv]` a head, in any of the forms of `k`.
    pub v: Heads,
    /// `[lq, lk]` a head: f32, f16 or bf16.
    pub mask: Option<Heads>,
    /// What the mask does to the scaled scores.
    pub masking: Masking,
    /// `[lq, dv]` a head, which the call writes: f32, f16 or bf16, with a column stride of 1.
    pub out: Heads,
    /// The factor on each score.
    pub scale: f32,
    /// Which keys each query sees.
    pub visibility: Visibility,
    /// What a query whose softmax is NaN gets.
    pub nan_rows: NanRows,
}

/// A matrix for each head.
#[derive(Clone, Copy, Debug)]
pub struct Heads {
    /// That of head 0. Any strides work; adjacent columns are fastest.
    pub first: Matrix,
    /// Elements from one head to the next.
    pub head_stride: isize,
}

/// What a mask does to a score.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Masking {
    /// It is added.
    Add,
    /// It takes the score's place, unless it is 0.
    Fill,
}

impl Masking {
    #[inline(always)]
    fn apply(self, mask: f32, score: f32) -> f32 {
        if self == Masking::Fill && mask != 0.0 { mask } else { score + mask }
    }
}

/// Which keys a query sees.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Visibility {
    /// All of them.
    Full,
    /// Query `i` sees the keys `j <= i + lk - lq`. The others, and their values, do not reach it.
    Causal,
}

/// What a query gets if its softmax is NaN: if all its scores are `-inf`, or one is NaN or `+inf`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NanRows {
    /// NaN.
    Propagate,
    /// The values that it sees, weighted by zeros.
    ZeroWeights,
}

impl Library {
    /// Runs attention on the pool. It allocates nothing.
    ///
    /// # Safety
    /// Every element that the operands describe is readable, and nothing writes to it during the
    /// call. The elements of `out` are aligned, writable and all distinct.
    ///
    /// # Panics
    /// If a dtype is not supported, the columns of `out` are not adjacent, or the heads do not divide.
    pub unsafe fn attention(&self, call: &Attention<'_>) {
        if BatchAxis::count(call.batch) * call.heads * call.lq * call.dv == 0 {
            return;
        }
        assert!(call.heads.is_multiple_of(call.kv_heads), "{} heads in {} groups", call.heads, call.kv_heads);
        let out = call.out.first;
        assert!(out.col_stride == 1 || call.dv == 1, "attention's output is {out:?}");
        // The blockwise kernel has a query in each lane, so a few would leave most lanes idle.
        let few_queries = call.lq <= self.machine.lanes() / 2;
        // SAFETY: the caller's promise is passed on.
        unsafe {
            if few_queries && call.k.first.col_stride == 1 && call.v.first.col_stride == 1 {
                one_query::run(self, call);
            } else {
                blockwise::run(self, call);
            }
        }
    }
}

/// The operands of one head of one batch.
struct Head {
    q: Matrix,
    k: Matrix,
    v: Matrix,
    mask: Option<Matrix>,
    out: Matrix,
}

impl Attention<'_> {
    fn all_heads(&self) -> usize {
        BatchAxis::count(self.batch) * self.heads
    }

    fn head(&self, index: usize) -> Head {
        let [q, k, v, mask, out] = BatchAxis::offsets(self.batch, index / self.heads);
        let head = index % self.heads;
        let kv_head = head / (self.heads / self.kv_heads);
        let at =
            |heads: Heads, batch, head: usize| heads.first.offset(batch + head as isize * heads.head_stride);
        Head {
            q: at(self.q, q, head),
            k: at(self.k, k, kv_head),
            v: at(self.v, v, kv_head),
            mask: self.mask.map(|heads| at(heads, mask, head)),
            out: at(self.out, out, head),
        }
    }

    fn multiply_adds(&self) -> usize {
        [self.lq, self.lk, self.d + self.dv].into_iter().fold(self.all_heads(), usize::saturating_mul)
    }

    /// How many keys, from the first on, a query sees.
    fn keys_seen(&self, query: usize) -> usize {
        match self.visibility {
            Visibility::Full => self.lk,
            Visibility::Causal => (query + 1 + self.lk).saturating_sub(self.lq),
        }
    }

    /// The factor on the weighted values of a query whose softmax is NaN.
    fn weightless_factor(&self) -> f32 {
        if self.nan_rows == NanRows::Propagate && self.lk > 0 { f32::NAN } else { 0.0 }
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
