//! Finds the likeliest token on the device, so that a GPU sends back one number and not all the logits.
//!
//! A token's *rank* is an integer that orders tokens by their logits, and equal ones by their numbers, the lower above.

use tensmith::{DType, Expr};

use crate::Result;
use crate::sampling::not_finite;

const TOKEN_BITS: u32 = 32;
const LAST_TOKEN: i64 = u32::MAX as i64;
/// Above every finite logit.
const NOT_FINITE: i64 = f32::INFINITY.to_bits() as i64;

/// The greatest rank in each row of `logits`.
pub(crate) fn greatest_ranks(logits: Expr<'_>) -> Expr<'_> {
    let bits = logits.bitcast(DType::I32);
    let magnitude = bits & i64::from(i32::MAX);
    let is_negative = bits.lt(0) & magnitude.lt(NOT_FINITE);
    let order = is_negative.select(-magnitude, magnitude).cast(DType::I64);
    let ranks = order * (1i64 << TOKEN_BITS) - logits.builder().iota(logits.dim(1)) + LAST_TOKEN;
    ranks.max(&[1], tensmith::ReducedDim::Drop)
}

/// The token that has the greatest `rank` of its row.
pub(crate) fn token_of(rank: i64) -> Result<u32> {
    if rank >> TOKEN_BITS >= NOT_FINITE { Err(not_finite()) } else { Ok(u32::MAX - rank as u32) }
}

#[cfg(test)]
mod tests {
    use tensmith::{Model, Options, TensorRef};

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
}
