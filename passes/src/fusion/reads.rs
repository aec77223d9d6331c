//! Finds what an anchored value reads, looking through views and inlined expressions.

use tensmith_ir::{Dim, Graph, Op, Span, Value, View};

use super::{Class, Usage};
use crate::cost::lane_ops;
use crate::decompose::Placed;

/// A read of a source or of an anchored value.
#[derive(PartialEq)]
pub(super) struct Read {
    pub value: Value,
    /// From the reader's elements to the value's. `None` if the value has to be in memory.
    pub view: Option<View>,
    /// How many elements are read, repeats included.
    pub count: Dim,
}

#[derive(Default)]
pub(super) struct Reads {
    pub reads: Vec<Read>,
    pub work: Vec<(Dim, u64)>,
    pub size: usize,
}

impl Reads {
    pub fn of(placed: &Placed<'_>, usage: &[Usage], value: Value) -> Reads {
        let (graph, mut found) = (&placed.graph, Reads::default());
        let node = &graph[value];
        let mut visit = |operand: Value, view: &View| found.visit(placed, usage, operand, view);
        match Class::of(&node.op) {
            Class::Assembly => {
                pieces(graph, value).iter().for_each(|piece| visit(piece.operand, &piece.source));
                if let Op::Scatter { .. } = node.op {
                    node.operands[1..].iter().for_each(|&x| visit(x, &View::contiguous(&graph[x].ty.shape)));
                }
            }
            _ => found.compute(placed, usage, value, &View::contiguous(space(graph, value))),
        }
        found
    }

    fn compute(&mut self, placed: &Placed<'_>, usage: &[Usage], value: Value, view: &View) {
        let (node, count) = (&placed.graph[value], Dim::product(view.shape()));
        self.size += 1;
        self.work.push((count, lane_ops(&node.op)));
        for (position, &operand) in placed.reads(value).iter().enumerate() {
            if let (Op::Pad { .. }, 0) = (&node.op, position) {
                self.reads.push(Read { value: placed.under_view(operand).0, view: None, count });
            } else if let Op::Pad { .. } = node.op {
                self.visit(placed, usage, operand, &View::broadcast(&[], view.shape()));
            } else if Class::reads_memory(&node.op, position) {
                let count = if Class::of(&node.op) == Class::Element {
                    count
                } else {
                    placed.graph[operand].ty.element_count()
                };
                self.reads.push(Read { value: placed.under_view(operand).0, view: None, count });
            } else if !node.operands[..position].contains(&operand) || !node.op.is_pointwise() {
                self.visit(placed, usage, operand, view);
            }
        }
    }

    fn visit(&mut self, placed: &Placed<'_>, usage: &[Usage], operand: Value, view: &View) {
        let (value, inner) = placed.under_view(operand);
        if Class::of(&placed.graph[value].op) == Class::Generated {
            return;
        }
        let view = inner.map_or_else(|| view.clone(), |inner| inner.then(view));
        if usage[value.0].inlined {
            return self.compute(placed, usage, value, &view);
        }
        let read = Read { value, count: Dim::product(view.shape()), view: Some(view) };
        if !self.reads.iter().rev().take(16).any(|earlier| *earlier == read) {
            self.reads.push(read);
        }
    }
}

/// The shape that computing `value` loops over.
pub(super) fn space(graph: &Graph, value: Value) -> &[Dim] {
    let node = &graph[value];
    &graph[if let Op::Reduce { .. } = node.op { node.operands[0] } else { value }].ty.shape
}

/// A box of an assembled tensor, and what is written to it.
#[derive(Clone)]
pub(crate) struct Piece {
    pub operand: Value,
    /// From the box to the operand's elements.
    pub source: View,
    /// From the box to the result's elements.
    pub destination: View,
}

/// The boxes that make up a concat, a pad, an update or the copy under a scatter, in the order of
/// writing. The piece at each position is the operand at that position, except for a pad's borders.
pub(crate) fn pieces(graph: &Graph, value: Value) -> Vec<Piece> {
    let node = &graph[value];
    let shape = &node.ty.shape;
    let piece = |operand: Value, destination: View| Piece {
        operand,
        source: View::contiguous(destination.shape()),
        destination,
    };
    let along = |operand: Value, axis: usize, start: Dim| {
        piece(operand, View::slice(shape, axis, Span::new(start, graph[operand].ty.shape[axis])))
    };
    match node.op {
        Op::Concat { axis } => {
            let next = |start: &mut Dim, &operand: &Value| {
                let end = *start + graph[operand].ty.shape[axis];
                Some(along(operand, axis, std::mem::replace(start, end)))
            };
            node.operands.iter().scan(Dim::ZERO, next).collect()
        }
        Op::Pad { ref widths } => {
            let (mut inner, mut pieces) = (View::contiguous(shape), Vec::new());
            for (axis, (&(before, after), &size)) in
                widths.iter().zip(&graph[node.operands[0]].ty.shape).enumerate()
            {
                let part = |start: Dim, len: Dim| {
                    inner.then(&View::slice(inner.shape(), axis, Span::new(start, len)))
                };
                for destination in [part(Dim::ZERO, before), part(before + size, after)] {
                    let source = View::broadcast(&[], destination.shape());
                    pieces.push(Piece { operand: node.operands[1], source, destination });
                }
                inner = part(before, size);
            }
            pieces.insert(0, piece(node.operands[0], inner));
            pieces
        }
        Op::Update { axis, start } => {
            vec![piece(node.operands[0], View::contiguous(shape)), along(node.operands[1], axis, start)]
        }
        _ => vec![piece(node.operands[0], View::contiguous(shape))],
    }
}
