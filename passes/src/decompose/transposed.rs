//! Writes a transposed convolution as ordinary ones, whose steps leave out their padding.

use tensmith_ir::builder::expand::{conv_by_phases, conv_by_scattering};
use tensmith_ir::{Builder, ConvSpec, Expr, Op};

use super::{Decomposer, under_view};

impl<'g> Decomposer<'g, '_> {
    pub(super) fn conv_transposed(&self, operands: &[Expr<'g>], spec: &ConvSpec) -> Expr<'g> {
        self.expanded(operands, |x, weights| conv_by_phases(x, weights, spec))
            .or_else(|| self.expanded(operands, |x, weights| conv_by_scattering(x, weights, spec)))
            .expect("scattering needs no convolution")
    }

    /// Decomposes each node of an expansion in turn. There is none if a weight would meet padded zeros.
    fn expanded(
        &self,
        operands: &[Expr<'g>],
        expand: impl for<'p> Fn(Expr<'p>, Expr<'p>) -> Expr<'p>,
    ) -> Option<Expr<'g>> {
        let parts = Builder::new();
        let [x, weights] =
            [0, 1].map(|at| parts.input(&at.to_string(), operands[at].dtype(), operands[at].shape()));
        parts.output("", expand(x, weights));
        let parts = match parts.into_graph() {
            Ok(parts) => parts.compacted(),
            Err(mistake) => return Some(self.g.fail(mistake.cause())),
        };
        let mut built = operands.to_vec();
        for (_, node) in parts.nodes().skip(operands.len()) {
            let operands: Vec<Expr<'g>> = node.operands.iter().map(|operand| built[operand.0]).collect();
            let part = self.node(node, &operands);
            if matches!(&node.op, Op::Conv(conv) if conv.is_padded() && conv.out.is_float()) {
                let sums = Some(under_view(part).0)
                    .filter(|sums| matches!(sums.definition(), Some((Op::Conv(_), _))));
                self.notes.borrow_mut().sources.get_mut(&sums?.value()?)?.skips_padding = true;
            }
            built.push(part);
        }
        Some(built[parts.outputs[0].value.0])
    }
}
