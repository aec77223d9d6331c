//! Lets a library call read narrow storage itself, so that the wide form is never written out.
//!
//! The result is the one place where a node's operands do not meet its typing rule: they are half
//! floats, or rows of quantized blocks, where the rule has `f32`.

use tensmith_ir::{BlockFormat, DType, Expr, Node, Op};

use super::Decomposer;

impl<'g> Decomposer<'g, '_> {
    /// `node` on its operands' storage, if any is narrow. `is_constant` is asked of operand positions.
    pub(super) fn with_prologue(
        &self,
        node: &Node,
        operands: &[Expr<'g>],
        is_constant: &dyn Fn(usize) -> bool,
    ) -> Option<Expr<'g>> {
        if !self.target.expands_on_load || node.ty.dtype != DType::F32 {
            return None;
        }
        let mut stored = operands.to_vec();
        match node.op {
            // Quantized weights are multiplied only in packed form, which takes a constant matrix.
            Op::MatMul { .. } if operands[0].dtype() == DType::F32 => {
                let is_packed = is_constant(1) && operands[1].rank() == 2;
                let rows = is_packed.then(|| self.blocks_under(operands[1].transpose(0, 1))).flatten();
                stored[1] = rows.map(|(bytes, _)| bytes).or_else(|| half_under(operands[1]))?;
            }
            Op::Attention(_) => {
                let [k, v] = match [operands[1], operands[2]].map(|x| self.blocks_under(x)) {
                    [Some((k, BlockFormat::Q8_0)), Some((v, BlockFormat::Q8_0))] => [k, v],
                    _ => [half_under(operands[1])?, half_under(operands[2])?],
                };
                (stored[1], stored[2]) = (k, v);
            }
            _ => return None,
        }
        Some(self.g.apply_typed(node.op.clone(), &stored, node.ty.clone()))
    }

    fn blocks_under(&self, x: Expr<'g>) -> Option<(Expr<'g>, BlockFormat)> {
        self.blocks.get(&x.value()?).copied()
    }
}

/// The half floats that `x` is a widened copy of.
fn half_under(x: Expr<'_>) -> Option<Expr<'_>> {
    match x.definition()? {
        (Op::Cast(_), operands) => Some(operands[0]).filter(|source| source.dtype().is_half()),
        (Op::View(view), operands) => Some(half_under(operands[0])?.view(view)),
        _ => None,
    }
}
