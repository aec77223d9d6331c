//! Ops that draw random numbers.

use tensmith_ir::ReducedDim::{Drop, Keep};
use tensmith_ir::{DType, Dim, Expr};

use super::{Row, many, one};
use crate::import::{Node, Result};

pub const OPS: &[Row] = &[
    one("Bernoulli", 15, bernoulli).drawing(),
    many("Dropout", 7, dropout).drawing(),
    one("Multinomial", 7, multinomial).drawing(),
    one("RandomNormal", 1, |n| Ok(normal(n, &stated_shape(n)?, DType::F32))).drawing(),
    one("RandomNormalLike", 1, |n| Ok(normal(n, &n.input(0).shape(), n.input(0).dtype()))).drawing(),
    one("RandomUniform", 1, |n| Ok(uniform(n, &stated_shape(n)?, DType::F32))).drawing(),
    one("RandomUniformLike", 1, |n| Ok(uniform(n, &n.input(0).shape(), n.input(0).dtype()))).drawing(),
];

fn key<'g>(n: &Node<'_, 'g>) -> Expr<'g> {
    n.random_key(n.float("seed").map(f64::to_bits))
}

fn stated_shape(n: &Node<'_, '_>) -> Result<Vec<Dim>> {
    Ok(n.required("shape", Node::ints)?.into_iter().map(Dim::from).collect())
}

fn normal<'g>(n: &Node<'_, 'g>, shape: &[Dim], dtype: DType) -> Expr<'g> {
    let values = key(n).normal(shape) * n.float_or("scale", 1.0) + n.float_or("mean", 0.0);
    values.cast(n.dtype("dtype").unwrap_or(dtype))
}

fn uniform<'g>(n: &Node<'_, 'g>, shape: &[Dim], dtype: DType) -> Expr<'g> {
    let dtype = n.dtype("dtype").unwrap_or(dtype);
    let low = n.float_or("low", 0.0);
    let high = n.float_or("high", 1.0);
    let shares = key(n).uniform(shape).cast(if dtype == DType::F64 { dtype } else { DType::F32 });
    let values = (shares * (high - low) + low).cast(dtype);
    if low >= high {
        return values;
    }
    // What rounds up to `high` goes to `low`, to which only half as much rounds as to any other value.
    values.lt(n.g.scalar(dtype, high)).select(values, n.g.scalar(dtype, low))
}

fn bernoulli<'g>(n: &Node<'_, 'g>) -> Result<Expr<'g>> {
    let chance = n.input(0);
    let hit = key(n).uniform(&chance.shape()).lt(chance.cast(DType::F32));
    Ok(hit.cast(n.dtype("dtype").unwrap_or(chance.dtype())))
}

fn multinomial<'g>(n: &Node<'_, 'g>) -> Result<Expr<'g>> {
    let [batch, classes] = n.shape(n.input(0))?;
    let logits = n.input(0).cast(DType::F32);
    let cumulative = (logits - logits.max(&[1], Keep)).exp().cumsum(1).unsqueeze(1);
    let draws = key(n).uniform(&[batch, n.count("sample_size").unwrap_or(1).into(), Dim::ONE]);
    let passed = cumulative.le(draws * cumulative.slice(2, classes - 1, 1));
    let class = passed.cast(DType::I32).sum(&[2], Drop).minimum(classes - 1);
    Ok(class.cast(n.dtype("dtype").unwrap_or(DType::I32)))
}

fn dropout<'g>(n: &Node<'_, 'g>) -> Result<Vec<Expr<'g>>> {
    // Before opset 12 there is only inference, where the ratio is unused.
    n.ignore(&["ratio"]);
    let x = n.input(0);
    let ratio = n.optional(1).map_or(n.g.scalar(DType::F32, 0.5), |ratio| ratio.cast(DType::F32));
    let seed = n.int("seed").map(|seed| seed as u64);
    let Some(training) = n.optional(2).filter(|&training| !n.is_zero(training)) else {
        let mask_dtype = if n.opset < 10 { x.dtype() } else { DType::Bool };
        return Ok(vec![x, n.g.scalar(mask_dtype, 1.0).broadcast(x.shape())]);
    };
    let ratio = training.item().select(ratio.item(), 0);
    let kept = n.random_key(seed).uniform(&x.shape()).ge(ratio);
    Ok(vec![x * kept.cast(x.dtype()) / (1.0 - ratio).cast(x.dtype()), kept])
}
