//! The inputs that a program is run on: plain ones, and those at which wrong rules go wrong.

use tensmith_ir::interpret::{Values, sample_inputs};
use tensmith_ir::{BinaryOp, Bindings, DType, Graph, Numerics, Op, Scalar, Tensor, Value};

use super::random::scrambled;
use super::structure::HIDDEN_SCORE;

/// A kind of input.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Trial {
    /// About as the standard normal has them.
    Plain,
    /// With NaN, the infinities and both zeros, and for an `exact` rule the extremes of each dtype.
    Special,
    /// At and around the constants that the program compares with.
    Edges,
    /// Floats far above 1, and integers from their whole range.
    Large,
    /// Floats far below 1, and integers that are valid as indices of short axes.
    Tiny,
    /// Close together and far from 0, so that sums grow and differences cancel. Every `bool` is true.
    Offset,
}

/// The factors of [`Trial::Large`], whose reciprocals are those of [`Trial::Tiny`]. A dtype has the first few.
pub(super) const SCALES: [f64; 15] =
    [12.0, 40.0, 75.0, 130.0, 300.0, 1e3, 1e4, 1e6, 1e9, 1e13, 1e20, 1e25, 1e33, 1e100, 1e200];
/// How far the elements of [`Trial::Offset`] are from 0, in deviations. Successive seeds take them in turn.
const OFFSETS: [f64; 4] = [4.0, 300.0, 40.0, 2e3];

impl Trial {
    pub const ALL: [Trial; 6] =
        [Trial::Plain, Trial::Special, Trial::Edges, Trial::Large, Trial::Tiny, Trial::Offset];

    /// Those that each program gets one of.
    pub const RARE: [Trial; 3] = [Trial::Large, Trial::Tiny, Trial::Offset];

    /// One tensor for each input of `graph`. Equal elements stay equal, as an input with a stride of 0 needs.
    pub fn inputs(
        self,
        graph: &Graph,
        sizes: &Bindings,
        numerics: Numerics,
        seed: u64,
    ) -> Option<Vec<Tensor>> {
        let sampled = |values: Values| sample_inputs(graph, sizes, seed, values).ok();
        // A logarithm or a root is finite only if every element is positive.
        let is_positive = scrambled(seed, 0).is_multiple_of(2);
        let scaled = |input: &Tensor, factor: f64| match is_positive {
            true => scaled(&map_floats(input, f64::abs), factor),
            false => scaled(input, factor),
        };
        let each = |inputs: Vec<Tensor>, change: &dyn Fn(u64, &Tensor) -> Tensor| {
            Some((0..).zip(&inputs).map(|(position, input)| change(position, input)).collect())
        };
        match self {
            Trial::Plain => sampled(Values::Plain),
            Trial::Special => {
                let values = if numerics == Numerics::Exact { Values::Hostile } else { Values::Special };
                let change = |x: f64| {
                    let x = if seed % 2 == 1 { made_special(x) } else { x };
                    if numerics >= Numerics::Finite { made_finite(x) } else { x }
                };
                each(sampled(values)?, &|_, input| map_floats(input, change))
            }
            Trial::Edges => {
                let edges = Some(edges(graph)).filter(|edges| !edges.is_empty())?;
                each(sampled(Values::Plain)?, &|_, input| moved_to(&edges, input, seed))
            }
            Trial::Large => {
                let hostile =
                    graph.signature().any(|x| x.ty.dtype.is_integer()).then(|| sampled(Values::Hostile));
                each(sampled(Values::Plain)?, &|position, input| match &hostile {
                    Some(Some(hostile)) if input.dtype().is_integer() => hostile[position as usize].clone(),
                    _ => scaled(input, scale(input.dtype(), seed, position).min(ceiling(graph))),
                })
            }
            Trial::Tiny => each(sampled(Values::Plain)?, &|position, input| match input.dtype() {
                dtype if dtype.is_integer() => map(input, |x| x.abs() % 3.0),
                dtype => scaled(input, scale(dtype, seed, position).recip()),
            }),
            Trial::Offset => {
                let offset = OFFSETS[(seed % OFFSETS.len() as u64) as usize];
                let sign = if scrambled(seed, 1).is_multiple_of(4) { -1.0 } else { 1.0 };
                each(sampled(Values::Plain)?, &|_, input| match input.dtype() {
                    DType::Bool => map(input, |_| 1.0),
                    dtype if dtype.is_integer() => map(input, f64::abs),
                    _ => map(input, |x| sign * (offset + x)),
                })
            }
        }
    }
}

/// The factor for one input, which successive seeds take in turn. In a third of the trials, each input may also stay near 1.
fn scale(dtype: DType, seed: u64, input: u64) -> f64 {
    let limit = -Scalar::least_finite(dtype).to_f64();
    let fitting = SCALES.iter().take_while(|&&scale| 32.0 * scale < limit).count();
    let stays = scrambled(seed, 1).is_multiple_of(3) && scrambled(seed, 2 + input).is_multiple_of(2);
    if stays || fitting == 0 { 1.0 } else { SCALES[(seed % fitting as u64) as usize] }
}

/// The greatest factor for a program's inputs. One that has a finite mask counts on its scores being far below that.
fn ceiling(graph: &Graph) -> f64 {
    const GREATEST_SCORE: f64 = 1e9;
    let is_mask = |op: &Op| matches!(op, Op::Scalar(number) if number.to_f64() <= HIDDEN_SCORE);
    if graph.nodes().any(|(_, node)| is_mask(&node.op)) { GREATEST_SCORE } else { f64::INFINITY }
}

/// Plain floats, with magnitudes between half of `factor` and twice it.
pub(super) fn scaled(tensor: &Tensor, factor: f64) -> Tensor {
    map_floats(tensor, |x| (0.5 + x.abs() / 2.0).copysign(x) * factor)
}

/// The numbers at and around each constant that a value is compared with or clamped to. Random inputs
/// seldom reach one, and the answer turns there.
fn edges(graph: &Graph) -> Vec<f64> {
    let turns = |op: &Op| matches!(op, Op::Compare(_) | Op::Binary(BinaryOp::Min | BinaryOp::Max));
    let operands = graph.nodes().filter(|(_, node)| turns(&node.op)).flat_map(|(_, node)| &node.operands);
    let number = |mut value: Value| loop {
        match graph[value].op {
            Op::View(_) => value = graph[value].operands[0],
            Op::Scalar(number) => return Some(number.to_f64()),
            _ => return None,
        }
    };
    let constants = operands.filter_map(|&operand| number(operand)).filter(|number| number.is_finite());
    constants.flat_map(|number| [number, number + 1.0, number - 1.0, 2.0 * number]).collect()
}

/// Puts one of `edges` in the place of each number. Equal elements stay equal.
fn moved_to(edges: &[f64], tensor: &Tensor, seed: u64) -> Tensor {
    let moved = |position| {
        let old = tensor.at(position);
        let choice = (old.to_f64().abs() * 1009.0) as u64 % 7919 + seed % 7919;
        let new = Scalar::from_f64(tensor.dtype(), edges[choice as usize % edges.len()]);
        if new.to_f64().is_finite() && tensor.dtype() != DType::Bool { new } else { old }
    };
    Tensor::from_fn(tensor.dtype(), tensor.shape(), moved).expect("a small tensor")
}

/// A small tensor seldom holds the one special value that matters, unless most of its elements are special.
/// Equal elements stay equal, as an input with a stride of 0 needs.
fn made_special(x: f64) -> f64 {
    const SPECIAL: [f64; 6] = [f64::NAN, f64::INFINITY, f64::NEG_INFINITY, 0.0, -0.0, 1.0];
    let is_plain = (1e-3..3.0).contains(&x.abs()) && x.abs() != 1.0;
    SPECIAL.get((x.abs() * 1000.0) as usize % 7).copied().filter(|_| is_plain).unwrap_or(x)
}

/// Puts zero and large numbers in the place of NaN and the infinities.
fn made_finite(x: f64) -> f64 {
    match x {
        _ if x.is_nan() => 0.0,
        _ if x.is_infinite() => 8f64.copysign(x),
        _ => x,
    }
}

pub(super) fn map_floats(tensor: &Tensor, change: impl Fn(f64) -> f64) -> Tensor {
    if tensor.dtype().is_float() { map(tensor, change) } else { tensor.clone() }
}

fn map(tensor: &Tensor, change: impl Fn(f64) -> f64) -> Tensor {
    let changed = |position| Scalar::from_f64(tensor.dtype(), change(tensor.at(position).to_f64()));
    Tensor::from_fn(tensor.dtype(), tensor.shape(), changed).expect("memory for a copy of an input")
}
