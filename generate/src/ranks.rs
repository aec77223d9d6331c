//! Chooses tokens on the device as [`crate::sampling`] does, so that a GPU sends back one number and not all the logits.
//!
//! A token's *rank* is an integer that orders tokens by their scores, and equal ones by their numbers, the lower above.

use std::ops::Range;

use tensmith::ReducedDim::{Drop, Keep};
use tensmith::{DType, Dim, Expr, Scalar, SortOrder, TensorRef, dims};

use crate::sampling::{HOPELESS, ROUNDS, STATE_STEP, UNIFORM_BITS, not_finite};
use crate::{Result, Sampling};

/// How many rows a token is drawn for, and how many of those have a top-k or a top-p. Work on no rows takes no time.
pub(crate) const DRAWN: &str = "drawn";
pub(crate) const CUT: &str = "cut";
/// Inputs with a row for each draw: the first state of its noise; its temperature, top-k and top-p.
const STATES: &str = "states";
const LIMITS: &str = "limits";

const TOKEN_BITS: u32 = 32;
const LAST_TOKEN: i64 = u32::MAX as i64;
/// Above every finite logit.
const NOT_FINITE: i64 = f32::INFINITY.to_bits() as i64;

/// What [`drawn_ranks`] takes in one run.
pub(crate) struct Draws {
    states: Vec<u64>,
    limits: Vec<[f32; 3]>,
    limits_shape: [usize; 2],
    pub cut_rows: usize,
}

impl Draws {
    /// One for each of the `positions`, unless `sampling` is greedy.
    pub fn new(sampling: &Sampling, positions: Range<usize>) -> Draws {
        let rows = if sampling.temperature == 0.0 { 0 } else { positions.len() };
        let top_k = sampling.top_k.map_or(f32::INFINITY, |count| count as f32);
        // Its reciprocal must be finite.
        let limits = [sampling.temperature.max(f32::MIN_POSITIVE), top_k, sampling.top_p];
        Draws {
            states: positions.take(rows).map(|position| sampling.first_state(position)).collect(),
            limits: vec![limits; rows],
            limits_shape: [rows, limits.len()],
            cut_rows: if sampling.is_cut() { rows } else { 0 },
        }
    }

    pub fn rows(&self) -> usize {
        self.states.len()
    }

    pub fn inputs(&self) -> Result<[(&str, TensorRef<'_>); 2]> {
        let states = TensorRef::new(&self.limits_shape[..1], &self.states)?;
        Ok([(STATES, states), (LIMITS, TensorRef::new(&self.limits_shape, self.limits.as_flattened())?)])
    }
}

/// The greatest rank in each row of `logits`.
pub(crate) fn greatest_ranks(logits: Expr<'_>) -> Expr<'_> {
    ranks(logits, logits.builder().iota(logits.dim(1))).max(&[1], Drop)
}

/// The greatest rank after the noise, in each of the first [`DRAWN`] rows of `logits`.
pub(crate) fn drawn_ranks(logits: Expr<'_>) -> Expr<'_> {
    let (g, logits) = (logits.builder(), logits.slice(0, 0, Dim::named(DRAWN)));
    let (states, limits) =
        (g.input(STATES, DType::U64, dims![DRAWN]), g.input(LIMITS, DType::F32, dims![DRAWN, 3]));
    let [temperature, top_k, top_p] = [0, 1, 2].map(|column| limits.slice(1, column, 1));
    let scores = ((logits - logits.max(&[1], Keep)) / temperature).maximum(-f64::from(HOPELESS));

    let uncut = g.literal(Scalar::least(DType::I64)).broadcast(dims![Dim::named(DRAWN) - Dim::named(CUT), 1]);
    let least = g.concat(
        0,
        &[least_ranks([scores, top_k, top_p].map(|rows| rows.slice(0, 0, Dim::named(CUT)))), uncut],
    );
    let tokens = g.iota(logits.dim(1));
    let noisy = scores + gumbel_noise(states.unsqueeze(1), tokens);
    ranks(scores, tokens).ge(least).select(ranks(noisy, tokens), i64::MIN).max(&[1], Drop)
}

/// The rank of the last token in each row that top-k and top-p let in.
fn least_ranks([scores, top_k, top_p]: [Expr<'_>; 3]) -> Expr<'_> {
    let (sorted, tokens) = scores.top_k(1, scores.dim(1), SortOrder::Descending);
    let places = scores.builder().iota(scores.dim(1)).cast(DType::F32);
    let is_candidate = places.lt(top_k) & sorted.gt(-f64::from(HOPELESS));
    let weights = is_candidate.select(sorted.exp(), 0.0).cast(DType::F64);
    let wanted = top_p.cast(DType::F64) * weights.sum(&[1], Keep);
    let is_let_in = is_candidate & (weights.cumsum(1) - weights).lt(wanted);
    is_let_in.select(ranks(sorted, tokens), i64::MAX).min(&[1], Keep)
}

fn gumbel_noise<'g>(states: Expr<'g>, tokens: Expr<'g>) -> Expr<'g> {
    let word = |value: u64| states.builder().literal(Scalar::from_bits(DType::U64, value));
    let round =
        |bits: Expr<'g>, (shift, factor): (u32, u64)| (bits ^ (bits >> word(shift.into()))) * word(factor);
    let bits = ROUNDS.into_iter().fold(states + tokens.cast(DType::U64) * word(STATE_STEP), round);
    let upper = (bits >> word((u64::BITS - UNIFORM_BITS).into())).cast(DType::F64);
    let uniform = (upper + 0.5) / (1u64 << UNIFORM_BITS) as f64;
    -(-uniform.log()).log().cast(DType::F32)
}

fn ranks<'g>(scores: Expr<'g>, tokens: Expr<'g>) -> Expr<'g> {
    let bits = scores.bitcast(DType::I32);
    let magnitude = bits & i64::from(i32::MAX);
    let is_negative = bits.lt(0) & magnitude.lt(NOT_FINITE);
    let order = is_negative.select(-magnitude, magnitude).cast(DType::I64);
    order * (1i64 << TOKEN_BITS) - tokens + LAST_TOKEN
}

/// The token that has the greatest `rank` of its row.
pub(crate) fn token_of(rank: i64) -> Result<u32> {
    if rank >> TOKEN_BITS >= NOT_FINITE { Err(not_finite()) } else { Ok(u32::MAX - rank as u32) }
}

#[cfg(test)]
mod tests {
    use tensmith::{Model, Options};

    use super::*;

    #[test]
    fn the_first_of_the_greatest_logits_wins_unless_one_is_not_finite() {
        let model =
            Model::build(|g| g.output("ranks", greatest_ranks(g.input("logits", DType::F32, [1, 4]))));
        let program = tensmith::compile(model.unwrap(), &Options::new()).unwrap();
        for (logits, token) in [
            ([1.0, 3.5, -9.0, 3.5], Some(1)),
            ([-3.0, -2.0, -1.5, f32::MIN], Some(2)),
            ([-1.0, -0.0, 0.0, -1e-45], Some(1)),
            ([1.0, 2.0, 3.0, f32::MAX], Some(3)),
            ([1.0, f32::NEG_INFINITY, 0.0, 0.0], None),
            ([1.0, 2.0, -f32::NAN, 0.0], None),
        ] {
            let outputs = program.run(&[("logits", TensorRef::new(&[1, 4], &logits).unwrap())]).unwrap();
            assert_eq!(token_of(outputs["ranks"].as_slice::<i64>().unwrap()[0]).ok(), token, "{logits:?}");
        }
    }

    #[test]
    fn the_graph_draws_the_tokens_that_the_host_does() {
        const SHAPE: [usize; 2] = [50, 300];
        let model = Model::build(|g| {
            g.input("sizes", DType::U8, dims![CUT, 0]);
            g.output("ranks", drawn_ranks(g.input("logits", DType::F32, SHAPE)));
        });
        let program = tensmith::compile(model.unwrap(), &Options::new()).unwrap();
        // Many are equal, and some are hopeless.
        let logit = |at: usize| if at.is_multiple_of(7) { -1e30 } else { (at * at % 97) as f32 / 16.0 };
        let logits: Vec<f32> = (0..SHAPE[0] * SHAPE[1]).map(logit).collect();
        let warm = Sampling { temperature: 0.8, seed: 5, ..Sampling::default() };
        for sampling in [
            warm,
            Sampling { temperature: 1e-44, ..warm },
            Sampling { top_k: Some(1), ..warm },
            Sampling { top_k: Some(usize::MAX), seed: u64::MAX, ..warm },
            Sampling { top_p: 0.3, ..warm },
            Sampling { top_k: Some(20), top_p: 0.5, ..warm },
        ] {
            let draws = Draws::new(&sampling, 9..9 + SHAPE[0]);
            let sizes = [draws.cut_rows, 0];
            let [states, limits] = draws.inputs().unwrap();
            let sizes = ("sizes", TensorRef::new::<u8>(&sizes, &[]).unwrap());
            let inputs = [sizes, ("logits", TensorRef::new(&SHAPE, &logits).unwrap()), states, limits];
            let outputs = program.run(&inputs).unwrap();
            for (row, &rank) in outputs["ranks"].as_slice::<i64>().unwrap().iter().enumerate() {
                let expected = sampling.choose(&logits[row * SHAPE[1]..][..SHAPE[1]], 9 + row).unwrap();
                assert_eq!(token_of(rank).unwrap(), expected, "{sampling:?}, row {row}");
            }
        }
    }
}
