//! Ops that make a tensor from attributes and sizes: constants, ranges and random numbers.

use tensmith_ir::ReducedDim::Drop;
use tensmith_ir::{DType, Dim, Expr, Tensor, TensorError};

use super::{Row, items, one};
use crate::import::{Item, Node, Result, Sign};
use crate::proto::AttributeKind;
use crate::weights::{sparse_weight, weight};

pub const OPS: &[Row] = &[
    one("Bernoulli", 15, bernoulli),
    items("Constant", 1, |n| Ok(vec![constant(n)?])),
    one("ConstantOfShape", 9, constant_of_shape),
    one("EyeLike", 9, eye_like),
    one("Multinomial", 7, multinomial),
    one("RandomNormal", 1, |n| Ok(normal(n, &stated_shape(n)?, DType::F32))),
    one("RandomNormalLike", 1, |n| Ok(normal(n, &n.input(0).shape(), n.input(0).dtype()))),
    one("RandomUniform", 1, |n| Ok(uniform(n, &stated_shape(n)?, DType::F32))),
    one("RandomUniformLike", 1, |n| Ok(uniform(n, &n.input(0).shape(), n.input(0).dtype()))),
    one("Range", 11, range),
];

fn stored_value<'g>(n: &Node<'_, 'g>) -> Result<Option<Item<'g>>> {
    let Some(tensor) = n.attribute("value", AttributeKind::Tensor).and_then(|value| value.t.as_deref())
    else {
        return Ok(None);
    };
    let (value, ty) =
        weight(n.g, n.proto.output.first().map_or("constant", String::as_str), tensor, n.files())?;
    Ok(Some(Item::typed(value, ty)))
}

fn constant<'g>(n: &Node<'_, 'g>) -> Result<Item<'g>> {
    if let Some(item) = stored_value(n)? {
        return Ok(item);
    }
    if let Some(sparse) =
        n.attribute("sparse_value", AttributeKind::SparseTensor).and_then(|x| x.sparse_tensor.as_deref())
    {
        return Ok(Item::Tensor(sparse_weight(n.g, sparse, n.files())?));
    }
    let listed: Option<std::result::Result<Tensor, TensorError>> = (n
        .int("value_int")
        .map(|x| Tensor::new(&[], &[x])))
    .or_else(|| n.ints("value_ints").map(|list| Tensor::new(&[list.len()], &list)))
    .or_else(|| n.float("value_float").map(|x| Tensor::new(&[], &[x as f32])))
    .or_else(|| n.floats("value_floats").map(|list| Tensor::new(&[list.len()], &list)?.cast(DType::F32)));
    let tensor = listed
        .ok_or_else(|| n.error("it has no value, or one that is text"))?
        .map_err(|error| n.error(error))?;
    Ok(Item::Tensor(n.g.weight(&n.label(), tensor)))
}

fn constant_of_shape<'g>(n: &Node<'_, 'g>) -> Result<Expr<'g>> {
    let value =
        stored_value(n)?.and_then(|item| item.tensor()).unwrap_or_else(|| n.g.scalar(DType::F32, 0.0));
    Ok(value.item().broadcast(n.sizes(n.input(0), Sign::Unsigned)?))
}

fn eye_like<'g>(n: &Node<'_, 'g>) -> Result<Expr<'g>> {
    let x = n.input(0);
    Ok(x.diagonal_offsets().eq(n.int("k").unwrap_or(0)).cast(n.dtype("dtype").unwrap_or(x.dtype())))
}

fn range<'g>(n: &Node<'_, 'g>) -> Result<Expr<'g>> {
    // Half dtypes are always computed in `f32`, which is what it defaults to.
    n.ignore(&["stash_type"]);
    let [start, limit, delta] = [0, 1, 2].map(|position| n.scalar(position).widen());
    let count = match [start, limit, delta].map(|value| n.known_size(value)) {
        [Some(start), Some(limit), Some(delta)] if delta.at_least(1).is_yes() => {
            (limit - start).maximum(0).ceil_div(delta)
        }
        [Some(start), Some(limit), Some(delta)] if delta.at_most(-1).is_yes() => {
            (start - limit).maximum(0).ceil_div(-delta)
        }
        _ => {
            let [start, limit, delta] = [start, limit, delta].map(|value| value.cast(DType::F64));
            n.late_size(((limit - start) / delta).ceil().maximum(0).cast(DType::I64))?
        }
    };
    let steps = n.g.iota(count).cast(start.dtype());
    let steps = if n.known_size(delta) == Some(Dim::ONE) { steps } else { steps * delta };
    Ok(if n.is_zero(start) { steps } else { steps + start }.cast(n.input(0).dtype()))
}

/// A seed that differs from node to node, and is the same on every import.
pub fn default_seed(n: &Node<'_, '_>) -> u32 {
    let name = n.label().into_bytes().into_iter().chain(n.proto.output.iter().flat_map(|name| name.bytes()));
    name.fold(0x811c_9dc5, |hash, byte| (hash ^ u32::from(byte)).wrapping_mul(0x0100_0193))
}

fn seed(n: &Node<'_, '_>) -> u32 {
    n.float("seed").map_or_else(|| default_seed(n), |seed| (seed as f32).to_bits())
}

fn stated_shape(n: &Node<'_, '_>) -> Result<Vec<Dim>> {
    Ok(n.required("shape", Node::ints)?.into_iter().map(Dim::from).collect())
}

fn normal<'g>(n: &Node<'_, 'g>, shape: &[Dim], dtype: DType) -> Expr<'g> {
    let values = n.g.normal(shape, seed(n)) * n.float_or("scale", 1.0) + n.float_or("mean", 0.0);
    values.cast(n.dtype("dtype").unwrap_or(dtype))
}

fn uniform<'g>(n: &Node<'_, 'g>, shape: &[Dim], dtype: DType) -> Expr<'g> {
    let (low, high) = (n.float_or("low", 0.0), n.float_or("high", 1.0));
    (n.g.uniform(shape, seed(n)) * (high - low) + low).cast(n.dtype("dtype").unwrap_or(dtype))
}

fn bernoulli<'g>(n: &Node<'_, 'g>) -> Result<Expr<'g>> {
    let chance = n.input(0);
    let hit = n.g.uniform(&chance.shape(), seed(n)).lt(chance.cast(DType::F32));
    Ok(hit.cast(n.dtype("dtype").unwrap_or(chance.dtype())))
}

fn multinomial<'g>(n: &Node<'_, 'g>) -> Result<Expr<'g>> {
    let [batch, classes] = n.shape(n.input(0))?;
    let cumulative = n.input(0).cast(DType::F32).softmax(1).cumsum(1).unsqueeze(1);
    let draws = n.g.uniform(&[batch, n.count("sample_size").unwrap_or(1).into(), Dim::ONE], seed(n));
    let passed = cumulative.le(draws * cumulative.slice(2, classes - 1, 1));
    Ok(passed
        .cast(DType::I64)
        .sum(&[2], Drop)
        .minimum(classes - 1)
        .cast(n.dtype("dtype").unwrap_or(DType::I32)))
}
