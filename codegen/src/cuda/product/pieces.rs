//! Says whether an operand can be read as `pieces.cuh` does it.

use tensmith_ir::Dim;
use tensmith_schedule::Encoding;

use super::operands::Fetch;
use super::problem::{Guards, Problem};

pub(super) const PIECE_TERMS: usize = 8;

/// The depth of a plain matmul whose operands are both read in pieces, under some more `guards`.
pub(super) fn depth(problem: &Problem<'_>, guards: &mut Guards) -> Option<usize> {
    let depth = usize::try_from(problem.k.as_const()?).ok()?;
    let is_plain = problem.windows.is_none() && problem.batch == Dim::ONE;
    if !is_plain || depth == 0 || !depth.is_multiple_of(PIECE_TERMS) {
        return None;
    }
    (Fetch::copy(problem, 0, guards)? == Fetch::CopyTerms).then_some(())?;

    let (right, matrices) = (problem.load(1), problem.matrices(1)?);
    let is_dense = !matrices.is_column_major && Some(&matrices.pitch) == right.layout.shape.last();
    let is_known = matches!(right.encoding, Encoding::Plain(_) | Encoding::Blocks(_));
    guards.aligned([right.layout.offset], right.encoding.stored_dtype())?;
    (is_dense && is_known).then_some(depth)
}

/// The size of one column of the right operand.
pub(super) fn line_bytes(problem: &Problem<'_>) -> Option<usize> {
    let right = problem.load(1);
    let length = usize::try_from(right.layout.shape.last()?.as_const()?).ok()?;
    Some(length * right.encoding.stored_dtype().size_bytes())
}
