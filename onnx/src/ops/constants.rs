//! Ops that make a tensor from attributes and sizes: constants and ranges.

use tensmith_ir::{DType, Dim, Expr, Tensor, TensorError};

use super::{Row, items, one};
use crate::import::{Item, Node, Result, Sign};
use crate::proto::AttributeKind;
use crate::weights::{sparse_weight, weight};

pub const OPS: &[Row] = &[
    items("Constant", 1, |n| Ok(vec![constant(n)?])),
    one("ConstantOfShape", 9, constant_of_shape),
    one("EyeLike", 9, eye_like),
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
            // Large integers that are close together would round to one `f64`.
            let exact = if start.dtype().is_float() { DType::F64 } else { DType::I64 };
            let length = (limit.cast(exact) - start.cast(exact)).cast(DType::F64);
            n.late_size((length / delta.cast(DType::F64)).ceil().maximum(0).cast(DType::I64))?
        }
    };
    let steps = n.g.iota(count).cast(start.dtype());
    let steps = if n.known_size(delta) == Some(Dim::ONE) { steps } else { steps * delta };
    Ok(if n.is_zero(start) { steps } else { steps + start }.cast(n.input(0).dtype()))
}
