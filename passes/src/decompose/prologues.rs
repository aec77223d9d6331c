//! Lets a library call read narrow storage itself, so that the wide form is never written out.
//!
//! The result is the one place where a node's operands do not meet its typing rule: they are half
//! floats, or rows of quantized blocks, where the rule has `f32`.

use tensmith_ir::{BlockFormat, DType, Epilogues, Expr, Node, Op};

use super::Decomposer;

impl<'g> Decomposer<'g, '_> {
    /// `node` on its operands' storage, if any is narrow.
    pub(super) fn with_prologue(&self, node: &Node, operands: &[Expr<'g>]) -> Option<Expr<'g>> {
        if !self.target.expands_on_load || node.ty.dtype != DType::F32 {
            return None;
        }
        let call = |op: Op, stored: &[Expr<'g>]| self.g.apply_typed(op, stored, node.ty.clone());
        let product = |a: Expr<'g>, b: Expr<'g>| {
            let rows = self.columns_under(b).map(|(bytes, _)| bytes);
            // Where a BLAS would do the product, only weights are worth a kernel that is slower than it.
            let may_be_half = b.rank() == 2 || self.target.epilogues != Epilogues::Library;
            let stored =
                rows.or_else(|| half_under(b).filter(|_| may_be_half)).filter(|_| a.dtype() == DType::F32)?;
            Some(call(Op::MatMul { out: DType::F32 }, &[a, stored]))
        };
        match (&node.op, operands) {
            (Op::MatMul { .. }, &[a, b]) => product(a, b),
            (Op::AddMm { alpha, beta }, &[bias, a, b]) => {
                let scaled = |x: Expr<'g>, factor: f64| if factor == 1.0 { x } else { x * factor };
                let product = scaled(product(a, b)?, alpha.get());
                Some(if beta.get() == 0.0 { product } else { product + scaled(bias, beta.get()) })
            }
            (Op::Attention(_), &[q, k, v, ref mask @ ..]) => {
                self.target
                    .has_library_call(&node.op, &[&q.ty(), &k.ty(), &v.ty()], &node.ty)
                    .then_some(())?;
                let [k, v] = match [k, v].map(|x| self.blocks_under(x)) {
                    [Some((k, BlockFormat::Q8_0)), Some((v, BlockFormat::Q8_0))] => [k, v],
                    _ => [half_under(k)?, half_under(v)?],
                };
                Some(call(node.op.clone(), &[&[q, k, v], mask].concat()))
            }
            _ => None,
        }
    }

    fn blocks_under(&self, x: Expr<'g>) -> Option<(Expr<'g>, BlockFormat)> {
        self.blocks.get(&x.value()?).copied()
    }

    /// The row of blocks that each column of a matrix is expanded from. Matrices that a rule has put
    /// side by side are joined as they are stored.
    fn columns_under(&self, matrix: Expr<'g>) -> Option<(Expr<'g>, BlockFormat)> {
        match matrix.definition()? {
            _ if matrix.rank() != 2 => None,
            (Op::Concat { axis: 1 }, pieces) => {
                let stored = pieces.into_iter().map(|piece| self.columns_under(piece));
                let (rows, formats): (Vec<_>, Vec<_>) = stored.collect::<Option<_>>()?;
                formats
                    .iter()
                    .all(|&format| format == formats[0])
                    .then(|| (self.g.concat(0, &rows), formats[0]))
            }
            _ => self.blocks_under(matrix.transpose(0, 1)),
        }
    }
}

/// The half floats that `x` is a widened copy of.
fn half_under(x: Expr<'_>) -> Option<Expr<'_>> {
    match x.definition()? {
        (Op::Cast(_), operands) => Some(operands[0]).filter(|source| source.dtype().is_half()),
        (Op::View(view), operands) => Some(half_under(operands[0])?.view(view)),
        (Op::Concat { axis }, pieces) => {
            let pieces: Vec<Expr<'_>> = pieces.into_iter().map(half_under).collect::<Option<_>>()?;
            let are_alike = pieces.iter().all(|piece| piece.dtype() == pieces[0].dtype());
            are_alike.then(|| x.builder().concat(axis as isize, &pieces))
        }
        _ => None,
    }
}
