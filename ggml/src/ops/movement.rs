//! Ops that copy: whole tensors, rows by index, repeats and joins.

use tensmith::{Dim, Expr};

use super::call::tile;
use super::{Call, Kind, Op, Operand, Refusal, Shapes, require, source_shape};
use crate::sizes::{Shape, Sizes};
use crate::tensor::Tensor;

pub const OPS: &[Op] = &[
    copy("DUP", &[Kind::Any]),
    copy("CONT", &[Kind::Any]),
    copy("CPY", &[Kind::Any, Kind::Destination]),
    Op {
        sources: &[Kind::Any, Kind::Index],
        result: Kind::Plain,
        check: check_get_rows,
        relate: relate_get_rows,
        ..Op::new("GET_ROWS", 0, get_rows)
    },
    // Its value is the rows, which are put in place after the run.
    Op { sources: &[Kind::Float, Kind::Index, Kind::Destination], ..Op::new("SET_ROWS", 0, |c| c.x(0)) },
    Op {
        sources: &[Kind::Plain],
        result: Kind::Plain,
        relate: |sizes, of, result| sizes.pair(&of[0], &result),
        ..Op::new("REPEAT", 0, |c| tile(c.operand(0).stored, c.shape))
    },
    Op {
        sources: &[Kind::Plain, Kind::Plain],
        result: Kind::Plain,
        relate: |sizes, of, result| [of[0], of[1]].iter().for_each(|piece| sizes.pair(piece, &result)),
        ..Op::new("CONCAT", 1, |c| {
            c.g.concat(3 - c.params.int(0) as isize, &[0, 1].map(|at| c.operand(at).stored))
        })
    },
];

/// A copy keeps the order of the elements, and may change their shape and type.
const fn copy(name: &'static str, sources: &'static [Kind]) -> Op {
    let relate = |sizes: &mut Sizes, of: &Shapes<'_>, result: Shape| sizes.reshape(&of[0], &result);
    Op { sources, result: Kind::Plain, relate, ..Op::new(name, 0, |c| c.operand(0).decoded()) }
}

fn check_get_rows(node: Tensor<'_>) -> Result<(), Refusal> {
    require(source_shape(node, 0)[..2] == node.shape()[..2], "the indices do not match the matrices")
}

fn relate_get_rows(sizes: &mut Sizes, of: &Shapes<'_>, result: Shape) {
    let (table, indices) = (of[0], of[1]);
    sizes.pair(&[table[0], table[1], indices[3], table[3]], &result);
    sizes.pair(&indices[1..3], &result[..2]);
}

/// Rows are picked as they are stored, so that only those are expanded.
fn get_rows<'g>(c: &Call<'g>) -> Expr<'g> {
    let (Operand { stored, format }, [outer, middle, count, _]) = (c.operand(0), c.shape);
    let indices = c.operand(1).stored.reshape([outer, middle, count, Dim::ONE]);
    Operand { stored: stored.gather(2, indices.broadcast([outer, middle, count, stored.dim(3)])), format }
        .decoded()
}
