//! Sequences and optionals. Their lengths and presence are settled at import time.

use tensmith_ir::{DType, Dim, Expr};

use super::{Row, items, one};
use crate::import::{Item, Node, Result, Sign};

/// The most tensors in one sequence.
const LENGTH_LIMIT: usize = 1 << 16;

pub const OPS: &[Row] = &[
    one("ConcatFromSequence", 11, concat_from_sequence),
    items("Optional", 15, |n| untyped(n, n.item(0))),
    items("OptionalGetElement", 15, optional_element),
    one("OptionalHasElement", 15, |n| {
        Ok(n.g.scalar(DType::Bool, f64::from(!matches!(n.item(0), Item::Absent))))
    }),
    one("SequenceAt", 11, sequence_at),
    items("SequenceConstruct", 11, |n| Ok(vec![Item::Sequence(n.inputs())])),
    items("SequenceEmpty", 11, |n| untyped(n, Item::Sequence(Vec::new()))),
    items("SequenceErase", 11, sequence_erase),
    items("SequenceInsert", 11, sequence_insert),
    one("SequenceLength", 11, |n| Ok(n.g.size(sequence(n)?.len()))),
    items("SequenceMap", 17, sequence_map),
    items("SplitToSequence", 11, split_to_sequence),
];

/// An empty container needs no element type here.
fn untyped<'g>(n: &Node<'_, 'g>, item: Item<'g>) -> Result<Vec<Item<'g>>> {
    n.ignore(&["dtype", "type"]);
    Ok(vec![item])
}

fn optional_element<'g>(n: &Node<'_, 'g>) -> Result<Vec<Item<'g>>> {
    ensure!(n, !matches!(n.item(0), Item::Absent), "the optional is empty");
    Ok(vec![n.item(0)])
}

fn sequence<'g>(n: &Node<'_, 'g>) -> Result<Vec<Expr<'g>>> {
    let Item::Sequence(tensors) = n.item(0) else {
        return Err(n.error("its first input must be a sequence"));
    };
    ensure!(n, tensors.len() < LENGTH_LIMIT, "a sequence can hold {LENGTH_LIMIT} tensors at most");
    Ok(tensors)
}

/// The place among `places` that an input names in a sequence of `len`. By default it is the last.
fn place(n: &Node<'_, '_>, input: usize, len: usize, places: usize) -> Result<usize> {
    let given = n.optional(input).map_or(Ok(places as i64 - 1), |position| n.integer(position))?;
    let place = usize::try_from(if given < 0 { given + len as i64 } else { given })
        .ok()
        .filter(|&place| place < places);
    place.ok_or_else(|| n.error(format!("a sequence of {len} has no position {given}")))
}

fn sequence_at<'g>(n: &Node<'_, 'g>) -> Result<Expr<'g>> {
    let tensors = sequence(n)?;
    Ok(tensors[place(n, 1, tensors.len(), tensors.len())?])
}

fn sequence_erase<'g>(n: &Node<'_, 'g>) -> Result<Vec<Item<'g>>> {
    let mut tensors = sequence(n)?;
    tensors.remove(place(n, 1, tensors.len(), tensors.len())?);
    Ok(vec![Item::Sequence(tensors)])
}

fn sequence_insert<'g>(n: &Node<'_, 'g>) -> Result<Vec<Item<'g>>> {
    let mut tensors = sequence(n)?;
    tensors.insert(place(n, 2, tensors.len(), tensors.len() + 1)?, n.input(1));
    Ok(vec![Item::Sequence(tensors)])
}

fn concat_from_sequence<'g>(n: &Node<'_, 'g>) -> Result<Expr<'g>> {
    let (mut tensors, axis) = (sequence(n)?, n.required("axis", Node::int)? as isize);
    if n.flag("new_axis") {
        tensors.iter_mut().for_each(|tensor| *tensor = tensor.unsqueeze(axis));
    }
    Ok(n.g.concat(axis, &tensors))
}

fn split_to_sequence<'g>(n: &Node<'_, 'g>) -> Result<Vec<Item<'g>>> {
    let (x, axis, split, drops) = (n.input(0), n.axis(0), n.optional(1), n.int("keepdims") == Some(0));
    let sizes = match split {
        Some(sizes) if sizes.rank() > 0 => n.sizes(sizes, Sign::Unsigned)?,
        _ => {
            let (total, most) =
                (x.dim(axis), split.map_or(Ok(Dim::ONE), |size| n.size(size, Sign::Unsigned))?);
            let count = n.fixed(total.ceil_div(most))?;
            ensure!(n, count <= LENGTH_LIMIT, "a sequence can hold {LENGTH_LIMIT} tensors at most");
            (0..count).map(|part| (total - most * part).minimum(most)).collect()
        }
    };
    let pieces = super::shapes::pieces(n, x, axis, &sizes)?.into_iter();
    Ok(vec![Item::Sequence(
        pieces.map(|piece| if drops && split.is_none() { piece.squeeze(axis) } else { piece }).collect(),
    )])
}

fn sequence_map<'g>(n: &Node<'_, 'g>) -> Result<Vec<Item<'g>>> {
    let (body, inputs) = (n.required("body", Node::graph)?, n.items(0));
    let mut results = vec![Vec::new(); body.output.len()];
    for position in 0..sequence(n)?.len() {
        let element = |input: &Item<'g>| match input {
            Item::Sequence(tensors) => {
                tensors.get(position).map_or(Item::Absent, |&tensor| Item::Tensor(tensor))
            }
            shared => shared.clone(),
        };
        let outputs = n.scope.inline(body, inputs.iter().map(element).collect())?;
        results
            .iter_mut()
            .zip(super::control::tensors(n, &outputs)?)
            .for_each(|(result, output)| result.push(output));
    }
    Ok(results.into_iter().map(Item::Sequence).collect())
}
