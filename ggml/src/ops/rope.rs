//! Rotary embeddings, with YaRN and with several positions for each token.
//!
//! In every mode the angle of a pair of features is one of the token's positions times a constant.

use std::f64::consts::TAU;

use tensmith::Expr;

use super::call::fixed;
use super::{Call, Kind, Op, Params, Refusal, Shapes, require, source_shape};
use crate::abi::{
    self, ROPE_TYPE_IMROPE, ROPE_TYPE_MROPE, ROPE_TYPE_NEOX, ROPE_TYPE_NORMAL, ROPE_TYPE_VISION,
};
use crate::sizes::{Shape, Sizes};
use crate::tensor::Tensor;

/// The sources are `[sequences, tokens, heads, features]`, the positions, and divisors of the frequencies.
pub const OPS: &[Op] = &[Op {
    sources: &[Kind::Float, Kind::Index, Kind::Optional],
    check,
    relate,
    ..Op::new("ROPE", abi::MAX_PARAMS, rope)
}];

struct Rope {
    dims: usize,
    mode: i32,
    rounds_ramp: bool,
    original_context: f64,
    base: f64,
    interpolation: f64,
    extrapolation: f64,
    gain: f64,
    /// The turns over the original context at which YaRN's ramp starts and ends.
    turns: [f64; 2],
    /// How many pairs follow each of the positions.
    sections: [usize; 4],
    /// The features before those that turn.
    skipped: usize,
}

impl Rope {
    fn new(params: &Params) -> Rope {
        Rope {
            dims: params.count(1),
            mode: params.int(2),
            rounds_ramp: params.int(3) == 0,
            original_context: params.int(4).into(),
            base: params.float(5),
            interpolation: params.float(6),
            extrapolation: params.float(7),
            gain: params.float(8),
            turns: [9, 10].map(|position| params.float(position)),
            sections: [11, 12, 13, 14].map(|position| params.count(position)),
            skipped: params.count(15),
        }
    }

    fn pairs(&self) -> usize {
        if self.mode == ROPE_TYPE_VISION { self.dims } else { self.dims / 2 }
    }

    fn positions_per_token(&self) -> usize {
        if self.mode & ROPE_TYPE_MROPE == 0 { 1 } else { 4 }
    }

    /// Which position a pair follows, and its place in the series of frequencies.
    fn follows(&self, pair: usize) -> (usize, usize) {
        if self.positions_per_token() == 1 {
            return (0, pair);
        }
        let slot = pair % self.sections.iter().sum::<usize>();
        if self.mode == ROPE_TYPE_IMROPE {
            return (if slot / 3 < self.sections[slot % 3] { slot % 3 } else { 3 }, pair);
        }
        let start = |section: usize| self.sections[..section].iter().sum::<usize>();
        let section = (0..4).rfind(|&section| start(section) <= slot).unwrap_or(0);
        (section, if self.mode == ROPE_TYPE_VISION { slot - start(section) } else { pair })
    }

    /// The angle by which a pair turns from one position to the next.
    fn frequency(&self, pair: usize) -> f32 {
        let plain = self.base.powf(-2.0 * self.follows(pair).1 as f64 / self.dims as f64);
        let kept = if self.extrapolation == 0.0 { 0.0 } else { self.extrapolation * self.ramp(pair) };
        (plain * (kept + (1.0 - kept) * self.interpolation)) as f32
    }

    /// 1 for the fast pairs, which YaRN leaves alone, falling to 0 for the slow ones.
    fn ramp(&self, pair: usize) -> f64 {
        let dims = self.dims as f64;
        let [low, high] =
            self.turns.map(|turns| dims / 2.0 * (self.original_context / (turns * TAU)).log(self.base));
        let (low, high) = if self.rounds_ramp { (low.floor(), high.ceil()) } else { (low, high) };
        let (low, high) = (low.max(0.0), high.min(dims - 1.0));
        1.0 - ((pair as f64 - low) / (high - low).max(0.001)).clamp(0.0, 1.0)
    }

    fn magnitude(&self) -> f64 {
        self.gain * if self.extrapolation == 0.0 { 1.0 } else { 1.0 - 0.1 * self.interpolation.ln() }
    }
}

fn check(node: Tensor<'_>) -> Result<(), Refusal> {
    let (rope, [_, tokens, _, features]) = (Rope::new(&Params(node.params())), node.shape());
    let has_sections = match rope.mode {
        ROPE_TYPE_NORMAL | ROPE_TYPE_NEOX => true,
        ROPE_TYPE_MROPE | ROPE_TYPE_IMROPE => rope.sections != [0; 4],
        // ggml does not restart the frequencies of a section that follows an empty one.
        ROPE_TYPE_VISION => rope.sections[0] > 0 && rope.sections.is_sorted_by_key(|&pairs| pairs == 0),
        _ => false,
    };
    require(has_sections, "the mode or its sections are unknown")?;
    let has_divisors = node.source(2).is_none_or(|divisors| divisors.shape()[3] >= rope.pairs());
    let has_positions = source_shape(node, 1) == [1, 1, 1, tokens * rope.positions_per_token()];
    let has_features = rope.pairs() > 0 && rope.skipped + 2 * rope.pairs() <= features;
    require(has_divisors && has_positions && has_features, "the operands do not fit the rotation")
}

fn relate(sizes: &mut Sizes, of: &Shapes<'_>, result: Shape) {
    let (positions, tokens) = (of[1][3], result[1]);
    let per_token = sizes.add(sizes.value(positions) / sizes.value(tokens));
    sizes.fix(&[per_token, result[2], result[3]]);
    sizes.pair(&of[0], &result);
    sizes.equate(&[positions], &[per_token, tokens]);
    of.0[2].inspect(|divisors| sizes.fix(divisors));
}

/// Makes a table of angles for each feature, in which the first of a pair has its angle negated.
fn rope<'g>(c: &Call<'g>) -> Expr<'g> {
    let rope = Rope::new(&c.params);
    let [_, tokens, _, features] = c.shape;
    let pairs = rope.pairs();
    let is_adjacent = rope.mode == ROPE_TYPE_NORMAL;
    let width = 2 * pairs;
    let members: Vec<(usize, f32)> = (0..width)
        .map(|at| if is_adjacent { (at / 2, at % 2) } else { (at % pairs, at / pairs) })
        .map(|(pair, member)| (pair, [-1.0, 1.0][member]))
        .collect();
    let by_feature = |name: &str, index: &dyn Fn(usize) -> usize| {
        c.table(name, &Vec::from_iter(members.iter().map(|&(pair, _)| index(pair) as i64)))
    };

    let mut positions = c.x(1).reshape([rope.positions_per_token().into(), tokens]);
    if rope.positions_per_token() > 1 {
        positions = positions.take(0, by_feature("sections", &|pair| rope.follows(pair).0));
    }
    let signed = Vec::from_iter(members.iter().map(|&(pair, sign)| sign * rope.frequency(pair)));
    let frequencies = c.table("frequencies", &signed);
    let divided =
        |divisors: Expr<'g>| frequencies / divisors.reshape([-1]).take(0, by_feature("pairs", &|pair| pair));
    let angles = positions.transpose(0, 1) * c.optional(2).map_or(frequencies, divided);
    let [cos, sin] = [angles.cos(), angles.sin()].map(|table| (table * rope.magnitude()).unsqueeze(1));

    let x = c.x(0);
    let end = rope.skipped + width;
    let turned = c.g.call("turn_pairs", &[x.slice(-1, rope.skipped, width), cos, sin], &[is_adjacent.into()]);
    c.g.concat(-1, &[x.slice(-1, 0, rope.skipped), turned, x.slice(-1, end, fixed(features) - end)])
}
