//! Chooses a token from logits.
//!
//! Invariant: the choice depends on the logits, the seed and the position alone. Each token gets Gumbel
//! noise that is fixed by those, and the highest sum wins. So a draft that sees like logits makes the
//! same choice, and cannot change the text.

use crate::{Error, Result};

/// A token this far below the best, after the temperature, loses whatever the noise.
pub(crate) const HOPELESS: f32 = 27.0;
/// The noise is from SplitMix64. Its states lie this far apart.
pub(crate) const STATE_STEP: u64 = 0x9e37_79b9_7f4a_7c15;
/// Each of its rounds folds a shifted state onto itself, and multiplies.
pub(crate) const ROUNDS: [(u32, u64); 3] =
    [(30, 0xbf58_476d_1ce4_e5b9), (27, 0x94d0_49bb_1331_11eb), (31, 1)];
/// How many of the upper bits make a uniform number.
pub(crate) const UNIFORM_BITS: u32 = 32;

/// How tokens are chosen.
#[derive(Clone, Copy, Debug)]
pub struct Sampling {
    /// What the logits are divided by. At 0, the default, the likeliest token is taken.
    pub temperature: f32,
    /// Only so many of the likeliest tokens can be chosen.
    pub top_k: Option<usize>,
    /// Of those, only the fewest that have this share of the probability.
    pub top_p: f32,
    /// The same seed gives the same text.
    pub seed: u64,
}

impl Default for Sampling {
    fn default() -> Sampling {
        Sampling { temperature: 0.0, top_k: None, top_p: 1.0, seed: 0 }
    }
}

impl Sampling {
    /// Fails if a field is out of its range.
    pub fn check(&self) -> Result<()> {
        let Sampling { temperature, top_k, top_p, .. } = *self;
        let cause = match top_k {
            _ if !(0.0..f32::INFINITY).contains(&temperature) => {
                format!("the temperature is {temperature}, not 0 or more")
            }
            _ if !(top_p > 0.0 && top_p <= 1.0) => format!("top-p is {top_p}, not above 0 and at most 1"),
            Some(0) => "top-k is 0, which leaves no token to choose".into(),
            _ => return Ok(()),
        };
        Err(Error::Settings(cause))
    }

    pub(crate) fn choose(&self, logits: &[f32], position: usize) -> Result<u32> {
        let best = greatest(logits)?;
        if self.temperature == 0.0 {
            return Ok(logits.iter().position(|&logit| logit == best).unwrap_or(0) as u32);
        }
        let scores = logits.iter().map(|logit| (logit - best) / self.temperature);
        let mut candidates: Vec<(f32, u32)> =
            scores.zip(0..).filter(|&(score, _)| score > -HOPELESS).collect();
        let likelier = |a: &(f32, u32), b: &(f32, u32)| b.0.total_cmp(&a.0).then(a.1.cmp(&b.1));
        if let Some(count) = self.top_k.filter(|&count| count < candidates.len()) {
            candidates.select_nth_unstable_by(count, likelier);
            candidates.truncate(count);
        }
        if self.top_p < 1.0 {
            candidates.sort_unstable_by(likelier);
            let weight = |&(score, _): &(f32, u32)| f64::from(score.exp());
            let mut missing = f64::from(self.top_p) * candidates.iter().map(weight).sum::<f64>();
            candidates.retain(|candidate| {
                let is_needed = missing > 0.0;
                missing -= weight(candidate);
                is_needed
            });
        }
        let state = self.first_state(position);
        let noisy = candidates.into_iter().map(|(score, token)| {
            let bits = random(state, token.into()) >> (u64::BITS - UNIFORM_BITS);
            let uniform = (bits as f64 + 0.5) / (1u64 << UNIFORM_BITS) as f64;
            (score - (-uniform.ln()).ln() as f32, token)
        });
        Ok(noisy.min_by(likelier).map_or(0, |(_, token)| token))
    }

    /// Whether top-k or top-p leaves some tokens out.
    pub(crate) fn is_cut(&self) -> bool {
        self.top_k.is_some() || self.top_p < 1.0
    }

    /// Where the noise of the tokens at this position starts.
    pub(crate) fn first_state(&self, position: usize) -> u64 {
        random(random(self.seed, 1), position as u64)
    }
}

/// The number that comes `steps` after `state`.
fn random(state: u64, steps: u64) -> u64 {
    let round = |bits: u64, (shift, factor): (u32, u64)| (bits ^ (bits >> shift)).wrapping_mul(factor);
    ROUNDS.into_iter().fold(state.wrapping_add(steps.wrapping_mul(STATE_STEP)), round)
}

/// The logarithm of the probability that `logits` give to `token`.
pub(crate) fn log_probability(logits: &[f32], token: u32) -> Result<f64> {
    let best = greatest(logits)?;
    let near = logits.iter().map(|logit| logit - best).filter(|&score| score > -HOPELESS);
    Ok(f64::from(logits[token as usize] - best) - near.map(|score| f64::from(score.exp())).sum::<f64>().ln())
}

fn greatest(logits: &[f32]) -> Result<f32> {
    // Separate lanes let the compiler use vectors. A sum of zero times each logit finds any that is not finite.
    let (mut best, mut poison) = ([f32::MIN; 16], [0.0; 16]);
    let mut take = |logits: &[f32]| {
        for ((best, poison), &logit) in best.iter_mut().zip(&mut poison).zip(logits) {
            *best = if logit > *best { logit } else { *best };
            *poison += 0.0 * logit;
        }
    };
    let (whole, rest) = logits.as_chunks::<16>();
    whole.iter().for_each(|logits| take(logits));
    take(rest);
    if poison.iter().any(|&poison| poison != 0.0) {
        return Err(not_finite());
    }
    Ok(best.into_iter().fold(f32::MIN, f32::max))
}

pub(crate) fn not_finite() -> Error {
    let help = "help: if f16 overflowed, use --weights f32 and --kv f32; otherwise the weights are damaged";
    Error::Model(format!("the model gave logits that are not finite\n{help}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tokens_are_drawn_as_often_as_their_share() {
        let logits = [0.1f32, 0.4, 0.2, 0.3].map(f32::ln);
        let warm = Sampling { temperature: 1.0, ..Sampling::default() };
        for (sampling, shares) in [
            (Sampling::default(), [0.0, 1.0, 0.0, 0.0]),
            (warm, [0.1, 0.4, 0.2, 0.3]),
            (Sampling { temperature: 0.5, ..warm }, [1.0, 16.0, 4.0, 9.0].map(|share| share / 30.0)),
            (Sampling { top_k: Some(3), ..warm }, [0.0, 4.0, 2.0, 3.0].map(|share| share / 9.0)),
            (Sampling { top_p: 0.6, ..warm }, [0.0, 4.0, 0.0, 3.0].map(|share| share / 7.0)),
        ] {
            let mut seen = [0f64; 4];
            (0..2000)
                .for_each(|position| seen[sampling.choose(&logits, position).unwrap() as usize] += 0.0005);
            let is_close = |(seen, share): (&f64, f64)| (seen - share).abs() <= 0.05 * share.sqrt() + 1e-9;
            assert!(seen.iter().zip(shares).all(is_close), "{sampling:?}: {seen:?}");
        }
    }

    #[test]
    fn a_logit_that_is_not_finite_is_an_error() {
        for (position, bad) in [(3, f32::NAN), (18, f32::INFINITY)] {
            let mut logits = [0.0; 20];
            logits[position] = bad;
            assert!(Sampling::default().choose(&logits, 0).is_err());
        }
    }
}
