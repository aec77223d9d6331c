//! What each op needs of its operands to compute a box of its result.

use std::sync::Arc;

use tensmith_ir::{AttentionSpec, ConvSpec, Dim, Graph, Node, Op, Slide, Span, Value};

use super::boxes::{Part, last, read_by, whole, within};

/// How a box of a value is computed.
#[derive(Clone)]
pub(super) struct Needs {
    /// What is computed, which holds what was asked for.
    pub result: Part,
    pub op: Op,
    /// `None` for an operand that is left out.
    pub operands: Vec<Option<Part>>,
}

/// There are none for an op that is always computed whole, as are those that can fail a run.
pub(super) fn of(graph: &Graph, node: &Node, asked: Part) -> Option<Needs> {
    let shape = |position: usize| &graph[node.operands[position]].ty.shape[..];
    let operands = node.operands.iter().map(|&operand| Some(whole(&graph[operand].ty.shape))).collect();
    let mut needs = Needs { result: whole(&node.ty.shape), op: node.op.clone(), operands };
    let rank = node.ty.rank();
    let all = 0..node.operands.len();
    match &node.op {
        Op::View(view) => {
            let restricted = view.then(&within(&needs.result, &asked));
            // Most views hold all of their source, and are not worth a closer look.
            let is_plain = asked == needs.result && Dim::product(view.shape()) == Dim::product(shape(0));
            let read = (!is_plain).then(|| read_by(&restricted, shape(0)))?;
            needs = Needs { result: asked, op: Op::View(restricted), operands: vec![Some(read)] };
        }
        Op::Binary(op) if op.refuses_zero(node.ty.dtype) => return None,
        op if op.is_pointwise() => needs.pass(&asked, 0..rank, all),
        Op::Reduce { axes, .. } | Op::Mean { axes } => {
            needs.pass(&asked, (0..rank).filter(|axis| !axes.contains(axis)), all);
        }
        Op::Scan { axis, .. }
        | Op::ArgSort { axis, .. }
        | Op::Softmax { axis }
        | Op::LogSoftmax { axis }
        | Op::LayerNorm { axis, .. }
        | Op::RmsNorm { axis, .. }
        | Op::Update { axis, .. } => needs.pass(&asked, (0..rank).filter(|other| other != axis), all),
        Op::Pad { widths } => {
            needs.pass(&asked, (0..rank).filter(|&axis| widths[axis] == Slide::DENSE.pad), 0..1)
        }
        Op::Concat { axis } => {
            needs.pass(&asked, (0..rank).filter(|other| other != axis), all.clone());
            needs.keep_one_piece(asked[*axis], *axis, all.map(|piece| shape(piece)[*axis]));
        }
        Op::MatMul { .. } | Op::AddMm { .. } | Op::BAddBmm { .. } => {
            let right = node.operands.len() - 1;
            needs.pass(&asked, 0..rank - 1, 0..right);
            needs.pass(&asked, 0..shape(right).len() - 2, right..=right);
            if may_be_cut(graph, node.operands[right]) {
                needs.pass(&asked, rank - 1..rank, 0..right - 1);
                needs.take(right, shape(right).len() - 1, asked[rank - 1]);
            }
        }
        Op::Conv(spec) => {
            needs.pass(&asked, 0..1, 0..1);
            needs.keep_pixels(&asked, spec, shape(0), shape(1));
            if spec.groups == 1 && may_be_cut(graph, node.operands[1]) {
                needs.result[rank - 1] = asked[rank - 1];
                needs.take(1, 0, asked[rank - 1]);
            }
        }
        Op::ConvTransposed(_) => needs.pass(&asked, 0..1, 0..1),
        Op::Attention(spec) => {
            needs.pass(&asked, 0..rank - 3, all);
            needs.keep_queries(asked[rank - 2], spec, shape(0)[rank - 2], shape(1)[rank - 2]);
        }
        _ => return None,
    }
    Some(needs)
}

/// Whether a slice of a product's right operand is as good as the whole. That of quantized weights would have to
/// be expanded.
fn may_be_cut(graph: &Graph, operand: Value) -> bool {
    let node = &graph[operand];
    match node.op {
        Op::View(_) => may_be_cut(graph, node.operands[0]),
        Op::Dequantize(_) | Op::Binary(_) | Op::Cast(_) => false,
        _ => true,
    }
}

impl Needs {
    /// Computes what was asked along `axes`, which are the same axes of these operands.
    fn pass(
        &mut self,
        asked: &Part,
        axes: impl Iterator<Item = usize>,
        operands: impl Iterator<Item = usize> + Clone,
    ) {
        for axis in axes {
            self.result[axis] = asked[axis];
            operands.clone().for_each(|operand| self.take(operand, axis, asked[axis]));
        }
    }

    fn take(&mut self, operand: usize, axis: usize, span: Span) {
        if let Some(Some(part)) = self.operands.get_mut(operand) {
            part[axis] = span;
        }
    }

    /// Leaves out every other piece of a concat, if `span` lies in one.
    fn keep_one_piece(&mut self, span: Span, axis: usize, sizes: impl Iterator<Item = Dim>) {
        let mut start = Dim::ZERO;
        for (piece, size) in sizes.enumerate() {
            if span.start.at_least(start).is_yes() && last(span).at_most(start + size - 1).is_yes() {
                self.result[axis] = span;
                self.take(piece, axis, Span { start: span.start - start, ..span });
                let others = self.operands.iter_mut().enumerate().filter(|(other, _)| *other != piece);
                return others.for_each(|(_, part)| *part = None);
            }
            start = start + size;
        }
    }

    /// Convolves only the pixels that the windows which were asked for lie on.
    fn keep_pixels(&mut self, asked: &Part, spec: &ConvSpec, image: &[Dim], filters: &[Dim]) {
        let mut slides = spec.slides.clone();
        for (axis, slide) in (1..).zip(&mut slides) {
            let span = asked[axis];
            let first = span.start * slide.stride - slide.pad.0;
            let end = last(span) * slide.stride - slide.pad.0 + (filters[axis] - 1) * slide.dilation + 1;
            let inside = Span::new(first.maximum(0), end.minimum(image[axis]) - first.maximum(0));
            let pad = (inside.start - first, end - inside.start - inside.len);
            let Some(stride) = slide.stride.checked_mul(span.step as usize) else { continue };
            let narrow = Slide { stride, pad, ..*slide };
            let fits = inside.len.at_least(1).is_yes() && narrow.count(inside.len, filters[axis]) == span.len;
            if fits && span != self.result[axis] {
                *slide = narrow;
                self.result[axis] = span;
                self.take(0, axis, inside);
            }
        }
        self.op = Op::Conv(Arc::new(ConvSpec { slides, ..*spec }));
    }

    /// Causal attention lines its last query up with its last key, so the keys after that go too.
    fn keep_queries(&mut self, span: Span, spec: &AttentionSpec, queries: Dim, keys: Dim) {
        let [q, k, v, mask] = [0, 1, 2, 3];
        let axis = self.result.len() - 2;
        let seen = if spec.causal { span.start + span.len + keys - queries } else { keys };
        if spec.causal && (span.step > 1 || (seen != keys && !seen.at_least(1).is_yes())) {
            return;
        }
        self.result[axis] = span;
        self.take(q, axis, span);
        self.take(mask, axis, span);
        for (operand, axis) in [(k, axis), (v, axis), (mask, axis + 1)] {
            self.take(operand, axis, Span::new(0, seen));
        }
    }
}
