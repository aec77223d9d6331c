//! Says which products may round their operands to TF32.
//!
//! Leave is given for the model's matmuls and its convolutions apart. Rules turn the one into the other, so a
//! product is known by the nodes that it stands for.

use std::sync::Arc;

use rustc_hash::FxHashSet;
use tensmith_ir::{Graph, Op, Origins};

/// The nodes of a model that may use TF32, and those that may not.
#[derive(Clone, Debug, Default)]
pub struct Tf32 {
    allowed: FxHashSet<Arc<str>>,
    refused: FxHashSet<Arc<str>>,
}

impl Tf32 {
    /// For the model as it was imported.
    pub fn new(source: &Graph, in_matmuls: bool, in_convolutions: bool) -> Tf32 {
        let mut tf32 = Tf32::default();
        let mut matmuls = FxHashSet::default();
        let mut convolutions = FxHashSet::default();
        let mut pending = Vec::from_iter((in_matmuls || in_convolutions).then_some(source));
        while let Some(graph) = pending.pop() {
            for (_, node) in graph.nodes() {
                pending.extend(node.op.regions().into_iter().map(|region| &**region));
                let names = node.origins.names().iter().cloned();
                match node.op {
                    Op::Conv(_) | Op::ConvTransposed(_) => convolutions.extend(names),
                    Op::MatMul { .. } | Op::AddMm { .. } | Op::BAddBmm { .. } => matmuls.extend(names),
                    _ => {}
                }
            }
        }
        // A node with both, such as a convolution's gradient, is a convolution.
        matmuls.retain(|name| !convolutions.contains(name));
        for (names, is_allowed) in [(matmuls, in_matmuls), (convolutions, in_convolutions)] {
            if is_allowed { &mut tf32.allowed } else { &mut tf32.refused }.extend(names);
        }
        tf32
    }

    pub(super) fn allows(&self, product: &Origins) -> bool {
        let is_among = |names: &FxHashSet<Arc<str>>| product.names().iter().any(|name| names.contains(name));
        is_among(&self.allowed) && !is_among(&self.refused)
    }
}
