//! Seeded inputs for a graph.
//!
//! Invariant: a seed gives the same tensors on every host.

use std::ops::RangeInclusive;

use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::{Fault, InterpretError, movement};
use crate::{BinaryOp, Bindings, DType, Graph, Input, Op, Scalar, Tensor, Value};

/// What kind of numbers to draw.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Values {
    /// Floats about as the standard normal has them, and small integers.
    Plain,
    /// Plain ones mixed with NaN, both infinities, both zeros, 1 and -1.
    Special,
    /// Special ones, and also the largest and smallest numbers of the dtype.
    Hostile,
}

/// One tensor for each input of `graph`, at the given sizes, as [`run`](super::run) takes them.
///
/// Integers that reach a gather or a scatter are valid as indices, and those that divide are not 0. An
/// integer or `bool` input with `mask` in its name has rows of ones, padded with zeros. An input with a
/// stride of 0 repeats.
pub fn sample_inputs(
    graph: &Graph,
    sizes: &Bindings,
    seed: u64,
    values: Values,
) -> Result<Vec<Tensor>, InterpretError> {
    let mut random = ChaCha8Rng::seed_from_u64(seed);
    let mut tensors = Vec::new();
    for ((input, range), divides) in graph.signature().zip(index_ranges(graph, sizes)).zip(divisors(graph)) {
        let mut tensor = sample_input(input, range, sizes, values, &mut random);
        if divides {
            tensor = tensor.and_then(|tensor| without_zeros(&tensor));
        }
        tensors.push(tensor.map_err(|fault| InterpretError::Input { name: input.name.clone(), fault })?);
    }
    Ok(tensors)
}

/// A tensor of seeded values.
pub fn sample_tensor(dtype: DType, shape: &[usize], seed: u64, values: Values) -> Result<Tensor, Fault> {
    let mut random = ChaCha8Rng::seed_from_u64(seed);
    Ok(Tensor::from_fn(dtype, shape, |_| element(dtype, values, &mut random))?)
}

/// The flat memory in which `input`'s strides find the elements of `tensor`.
pub fn lay_out(input: &Input, tensor: &Tensor, sizes: &Bindings) -> Result<Tensor, Fault> {
    let mut memory = Tensor::zeros(tensor.dtype(), &[extent(input, sizes)?])?;
    let (size, bytes) = (tensor.dtype().size_bytes(), memory.bytes_mut());
    for (position, element) in input.layout().positions(sizes)?.zip(tensor.bytes().chunks(size)) {
        bytes[position as usize * size..][..size].copy_from_slice(element);
    }
    Ok(memory)
}

fn extent(input: &Input, sizes: &Bindings) -> Result<usize, Fault> {
    let is_empty = sizes.eval_shape(&input.ty.shape)?.contains(&0);
    Ok(if is_empty { 0 } else { sizes.eval_size(input.layout().top().reach().1 + 1)? })
}

fn sample_input(
    input: &Input,
    range: Option<RangeInclusive<i64>>,
    sizes: &Bindings,
    values: Values,
    random: &mut ChaCha8Rng,
) -> Result<Tensor, Fault> {
    let (dtype, shape) = (input.ty.dtype, sizes.eval_shape(&input.ty.shape)?);
    let is_mask = !dtype.is_float() && values == Values::Plain && input.name.to_lowercase().contains("mask");
    let (row, mut kept) = (shape.last().copied().unwrap_or(1), 0);
    let memory = Tensor::from_fn(dtype, &[extent(input, sizes)?], |position| match &range {
        _ if is_mask => {
            if position % row == 0 {
                kept = if position == 0 { row } else { random.random_range(row.div_ceil(2)..=row) };
            }
            Scalar::from_int(dtype, (position % row < kept).into())
        }
        Some(range) => Scalar::from_f64(dtype, random.random_range(range.clone()) as f64),
        None => element(dtype, values, random),
    })?;
    match input.strides {
        Some(_) => movement::view(&memory, &input.layout(), sizes),
        None => Ok(memory.reshaped(&shape)?),
    }
}

fn element(dtype: DType, values: Values, random: &mut ChaCha8Rng) -> Scalar {
    if values != Values::Plain && random.random_ratio(1, 4) {
        if values == Values::Hostile && random.random() {
            let (least, sign) = (Scalar::least_finite(dtype), 1 << (8 * dtype.size_bytes() - 1));
            let greatest =
                if dtype.is_float() { least.bits() ^ sign } else { Scalar::greatest(dtype).bits() };
            let extremes = [least.bits(), greatest, greatest - 1, 1, sign | 1, random.random()];
            return Scalar::from_bits(dtype, *extremes.choose(random).expect("not empty"));
        }
        let special = [f64::NAN, f64::INFINITY, f64::NEG_INFINITY, 0.0, -0.0, 1.0, -1.0];
        let special = if dtype.is_float() { &special[..] } else { &special[3..] };
        return Scalar::from_f64(dtype, *special.choose(random).expect("not empty"));
    }
    match dtype {
        DType::Bool => Scalar::from_int(dtype, random.random_range(0..=1)),
        _ if dtype.is_signed() => Scalar::from_int(dtype, random.random_range(-9..=9)),
        _ if dtype.is_unsigned() => Scalar::from_int(dtype, random.random_range(0..=18)),
        // Three uniform terms on (-1, 1) have variance 1, and need no function that differs by host.
        _ => Scalar::from_f64(dtype, (0..3).map(|_| 2.0 * random.random::<f64>() - 1.0).sum()),
    }
}

/// For each input that ends up as an index or as a size, the values that are safe.
fn index_ranges(graph: &Graph, sizes: &Bindings) -> Vec<Option<RangeInclusive<i64>>> {
    let mut ranges: Vec<Option<RangeInclusive<i64>>> = vec![None; graph.len()];
    for (value, node) in graph.nodes().rev() {
        let own = ranges[value.0].clone();
        let mut narrow = |operand: Value, low: i64, high: i64| {
            if graph[operand].ty.dtype.is_integer() {
                let (least, most) = ranges[operand.0].take().map_or((low, high), RangeInclusive::into_inner);
                ranges[operand.0] = Some(least.max(low)..=most.min(high).max(least.max(low)));
            }
        };
        let mut passed_on = &node.operands[..];
        match &node.op {
            Op::Gather { axis } | Op::Scatter { axis, .. } => {
                let size = sizes.eval(graph[node.operands[0]].ty.shape[*axis]).unwrap_or(1);
                narrow(node.operands[1], 0, size - 1);
                passed_on = &node.operands[..1];
            }
            Op::BindDim(symbol) => {
                narrow(
                    node.operands[0],
                    symbol.least(),
                    symbol.greatest().min(symbol.least().saturating_add(8)),
                );
            }
            _ => {}
        }
        for region in node.op.regions() {
            // A region's inputs are the last operands of its node; a loop's first one has no operand.
            for (&operand, range) in
                node.operands.iter().rev().zip(index_ranges(region, sizes).into_iter().rev())
            {
                range.into_iter().for_each(|range| narrow(operand, *range.start(), *range.end()));
            }
        }
        let Some((low, high)) = own.map(RangeInclusive::into_inner) else { continue };
        let high = match &node.op {
            Op::Binary(BinaryOp::Add) => high / 2,
            Op::Binary(BinaryOp::Mul) => {
                let factor = node.operands.iter().find_map(|&operand| literal(graph, operand));
                factor.map_or(high.max(0).isqrt(), |factor| high / factor.max(1))
            }
            _ => high,
        };
        passed_on.iter().for_each(|&operand| narrow(operand, low, high));
    }
    graph.inputs.iter().map(|input| ranges[input.0].clone()).collect()
}

/// For each input, whether its elements end up as integer divisors, moved or converted at most.
fn divisors(graph: &Graph) -> Vec<bool> {
    let mut divides = vec![false; graph.len()];
    for (value, node) in graph.nodes().rev() {
        match node.op {
            Op::Binary(op) if op.refuses_zero(node.ty.dtype) => divides[node.operands[1].0] = true,
            Op::View(_) | Op::Cast(_) | Op::Gather { .. } if divides[value.0] => {
                divides[node.operands[0].0] = true;
            }
            Op::Concat { .. } if divides[value.0] => {
                node.operands.iter().for_each(|piece| divides[piece.0] = true);
            }
            _ => {}
        }
        for region in node.op.regions() {
            for (operand, is_divisor) in node.operands.iter().rev().zip(divisors(region).into_iter().rev()) {
                divides[operand.0] |= is_divisor;
            }
        }
    }
    graph.inputs.iter().map(|input| divides[input.0]).collect()
}

/// `tensor` with 1 in the place of each element that is 0 as an integer.
fn without_zeros(tensor: &Tensor) -> Result<Tensor, Fault> {
    let element = |position: usize| match tensor.at(position) {
        drawn if drawn.cast(DType::I64).bits() == 0 => Scalar::from_int(tensor.dtype(), 1),
        drawn => drawn,
    };
    Ok(Tensor::from_fn(tensor.dtype(), tensor.shape(), element)?)
}

fn literal(graph: &Graph, value: Value) -> Option<i64> {
    let source = if let Op::View(_) = graph[value].op { graph[value].operands[0] } else { value };
    if let Op::Scalar(scalar) = graph[source].op { scalar.as_int()?.try_into().ok() } else { None }
}
