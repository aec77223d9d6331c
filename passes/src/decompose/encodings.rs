//! Finds the narrow storage that an operand of a product is an exact widening of, so that the product can
//! read that, and the wide form is never written out.

use tensmith_ir::{BlockFormat, DType, Dim, Expr, Op, View};
use tensmith_schedule::Encoding;

use super::{Decomposer, under_view};

impl<'g> Decomposer<'g, '_> {
    /// What `x` is stored as, if that is narrower than its dtype. Blocks lie along the last axis.
    pub(super) fn narrow_storage(&self, x: Expr<'g>) -> Option<(Expr<'g>, Encoding)> {
        if !self.target.expands_on_load || x.dtype() != DType::F32 {
            return None;
        }
        match self.blocks_under(x) {
            Some((bytes, format)) => Some((bytes, Encoding::Blocks(format))),
            None => halves_under(x).map(|halves| (halves, Encoding::Plain(halves.dtype()))),
        }
    }

    /// The run of blocks that each row of `x` is expanded from.
    pub(super) fn blocks_under(&self, x: Expr<'g>) -> Option<(Expr<'g>, BlockFormat)> {
        let notes = self.notes.borrow();
        if let Some(&known) = notes.blocks.get(&x.value()?) {
            return Some(known);
        }
        let (base, view) = under_view(x);
        if let Some((Op::Concat { axis }, pieces)) = base.definition()
            && let Some(order) = view.as_permutation(&base.shape())
        {
            // Matrices that a rule has put side by side are joined as they are stored.
            let axis = order.iter().position(|&source| source == axis).filter(|&at| at + 1 < order.len())?;
            let stored = pieces.into_iter().map(|piece| self.blocks_under(piece.permute(&order)));
            let (rows, formats): (Vec<_>, Vec<_>) = stored.collect::<Option<_>>()?;
            let are_alike = formats.iter().all(|&format| format == formats[0]);
            return are_alike.then(|| (self.g.concat(axis as isize, &rows), formats[0]));
        }
        let &(bytes, format) = notes.expansions.get(&base.value()?)?;
        Some((bytes.view(in_bytes(&view, format)?), format))
    }
}

/// A view of expanded values as the same view of their blocks, if its rows are runs of whole blocks.
fn in_bytes(view: &View, format: BlockFormat) -> Option<View> {
    let bytes = |values: Dim| format.row_bytes(values);
    let mut result: Option<View> = None;
    for layer in view.layers() {
        let (&row, outer) = layer.shape.split_last()?;
        if layer.strides.last() != Some(&Dim::ONE) {
            return None;
        }
        let shape = outer.iter().copied().chain([bytes(row)?]).collect();
        let mut strides: Vec<Dim> =
            layer.strides[..outer.len()].iter().map(|&stride| bytes(stride)).collect::<Option<_>>()?;
        strides.push(Dim::ONE);
        let above = View::strided(shape, strides, bytes(layer.offset)?);
        result = Some(result.map_or_else(|| above.clone(), |below| below.then(&above)));
    }
    result
}

/// The half floats that `x` is a widened copy of.
fn halves_under(x: Expr<'_>) -> Option<Expr<'_>> {
    match x.definition()? {
        (Op::Cast(_), operands) => Some(operands[0]).filter(|source| source.dtype().is_half()),
        (Op::View(view), operands) => Some(halves_under(operands[0])?.view(view)),
        (Op::Concat { axis }, pieces) => {
            let pieces: Vec<Expr<'_>> = pieces.into_iter().map(halves_under).collect::<Option<_>>()?;
            let are_alike = pieces.iter().all(|piece| piece.dtype() == pieces[0].dtype());
            are_alike.then(|| x.builder().concat(axis as isize, &pieces))
        }
        _ => None,
    }
}
