//! Lowers concat, pad, update and scatter: one kernel for each part of the result that is not yet in place.

use tensmith_ir::{Dim, Op, ReduceOp, Value, View};
use tensmith_schedule::{Action, Need};

use super::Lowering;
use super::draft::{Draft, Loops, Write};
use super::storage::Storage;
use crate::axis_order::layout_like;
use crate::fusion::{Piece, pieces};

impl Lowering<'_> {
    pub(super) fn assemble(&mut self, value: Value) {
        let node = &self.placed.graph[value];
        for (position, piece) in pieces(&self.placed.graph, value).iter().enumerate() {
            let is_home =
                self.usage[self.placed.under_view(piece.operand).0.0].home == Some((value, position));
            if !is_home && !piece.destination.shape().contains(&Dim::ZERO) {
                self.write_piece(value, piece);
            }
        }
        // An empty result has no piece that would have placed it.
        self.memory.place(value, View::contiguous(&node.ty.shape), Need::Strided);
        if let Op::Scatter { axis, combine } = node.op {
            self.scatter(value, axis, combine);
        }
    }

    fn write_piece(&mut self, value: Value, piece: &Piece) {
        let ty = &self.placed.graph[value].ty;
        let mut emitter = self.emitter(Draft::new(piece.destination.shape(), &[], Loops::Free));
        let element = emitter.read(piece.operand, &piece.source);
        let (mut draft, mut values) = emitter.finish();
        let natural = draft
            .main_load()
            .map_or_else(|| View::contiguous(&ty.shape), |load| layout_like(&ty.shape, load));
        let storage = self.memory.place(value, natural, Need::Strided);
        draft.store(&storage, &piece.destination, element, ty.dtype);
        values.push(value);
        let launch = self.launch(draft);
        self.push(Action::Kernel(launch), value, &values);
    }

    /// Updates that differ on another axis never meet, so only the scattered axis has to run in order.
    fn scatter(&mut self, value: Value, axis: usize, combine: Option<ReduceOp>) {
        let graph = &self.placed.graph;
        let updates = graph[value].operands[2];
        let (ty, result): (_, Storage) = (&graph[updates].ty, self.memory.of(value));
        if ty.shape.contains(&Dim::ZERO) {
            return;
        }
        let all = View::contiguous(&ty.shape);
        let mut emitter = self.emitter(Draft::new(&ty.shape, &[axis], Loops::Free));
        let update = emitter.read(updates, &all);
        let (rest, offset) = emitter.indexed(value, &result, axis, &all);
        let (mut draft, mut values) = emitter.finish();
        let write = Write {
            access: draft.access(&rest, &all, Some(offset)),
            value: draft.cast(update, ty.dtype),
            combine,
            is_sorted: self.placed.sorted_scatters.contains(&value),
        };
        draft.writes.push(write);
        values.push(value);
        let launch = self.launch(draft);
        self.push(Action::Kernel(launch), value, &values);
    }
}
