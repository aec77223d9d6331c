//! Emits a sweep: as a scalar loop, as 128-bit vectors with a scalar tail, or as calls of a wide loop.
//!
//! Invariant: the copies of an unrolled body are interleaved, which is safe because the lanes of a
//! vector stage do not depend on each other.

use cranelift_codegen::ir::condcodes::IntCC;
use cranelift_codegen::ir::types::{I32, I32X4, I64};
use cranelift_codegen::ir::{InstBuilder, StackSlotData, StackSlotKind, Value};

use super::flow::Variable;
use super::ops::{LANES, machine_type};
use super::{Emitter, PLAIN};
use crate::lane::{Node, Op, Ty};
use crate::plan::{LaneStage, Sweep, Width};
use crate::wide::{self, WideFunction, WideLoop};

/// The stack space for the records of the rows that one call of a wide loop runs.
const RECORDS_BYTES: usize = 2048;

/// How far an access moves from one lane to the next, if it counts from a base.
fn bytes_per_lane(node: &Node) -> Option<i64> {
    match node.op {
        Op::Load(storage) | Op::Store(storage) => Some(storage.bytes() as i64),
        Op::LoadEvery(step) => Some(4 * i64::from(step)),
        Op::LoadOfPair(_) => Some(8),
        Op::Interleave => Some(4 * (node.args.len() as i64 - 1)),
        _ => None,
    }
}

impl Emitter<'_> {
    pub(super) fn sweep(&mut self, sweep: &Sweep) {
        let stage = &sweep.stage;
        let lanes = [sweep.start, sweep.end].map(|id| self.value(id));
        if let Some(wide) = self.extension.and_then(|extension| WideLoop::of(sweep, extension)) {
            return self.wide_sweep(sweep, lanes, wide);
        }
        self.nest(&sweep.nest, &stage.inputs, &mut |this| {
            let inputs: Vec<Value> = stage.inputs.iter().map(|&id| this.value(id)).collect();
            let [start, end] = lanes;
            let done = if stage.width == Width::Vector {
                this.vector_loops(stage, &inputs, start, end)
            } else {
                start
            };
            this.count(done, end, 1, &mut |this, lane| {
                this.lane_body(stage, &inputs, lane, Width::Scalar, &[Vec::new()])
            });
        });
    }

    /// Runs the whole vectors of `start..end`, and gives where they end.
    fn vector_loops(&mut self, stage: &LaneStage, inputs: &[Value], start: Value, end: Value) -> Value {
        let folds = stage.folds();
        // Cranelift's compile time grows faster than the gain from a long body's second copy.
        let copies = match stage.nodes.len() {
            ..16 => 4,
            16..80 => 2,
            _ => 1,
        };
        let mut partials: Vec<Vec<Variable>> = vec![Vec::new(); copies];
        for copy in &mut partials {
            for &(_, op, ty) in &folds {
                let identity = self.constant(machine_type(ty, Width::Vector), op.identity(ty));
                copy.push(self.variable(identity));
            }
        }
        let splat = |this: &mut Self, input: Value| match this.type_of(input).by(LANES as u32) {
            Some(vector) if vector.bytes() == 16 => this.builder.ins().splat(vector, input),
            _ => input,
        };
        let inputs: Vec<Value> = inputs.iter().map(|&input| splat(self, input)).collect();
        let mut done = start;
        for copies in [copies].into_iter().chain((copies > 1).then_some(1)) {
            let step = LANES * copies as i64;
            let from = std::mem::replace(&mut done, self.end_of_groups(start, end, step));
            self.count(from, done, step, &mut |this, lane| {
                this.lane_body(stage, &inputs, lane, Width::Vector, &partials[..copies])
            });
        }
        for (position, &(total, op, _)) in folds.iter().enumerate() {
            let vectors: Vec<Value> = partials.iter().map(|copy| self.read(copy[position])).collect();
            let vector = vectors[1..].iter().fold(vectors[0], |so_far, &next| self.binary(op, so_far, next));
            let [a, b, c, d] = [0, 1, 2, 3].map(|lane| self.builder.ins().extractlane(vector, lane));
            let (low, high) = (self.binary(op, a, b), self.binary(op, c, d));
            let all = self.binary(op, low, high);
            self.fold(total, op, all);
        }
        done
    }

    /// Emits one copy of the stage for each list of `partials`, into which vectors fold.
    fn lane_body(
        &mut self,
        stage: &LaneStage,
        inputs: &[Value],
        lane: Value,
        width: Width,
        partials: &[Vec<Variable>],
    ) {
        let mut copies: Vec<Vec<Value>> = vec![Vec::new(); partials.len()];
        let mut folded = 0;
        for node in &stage.nodes {
            for (copy, values) in copies.iter_mut().enumerate() {
                let mut operands: Vec<Value> = node.args.iter().map(|&arg| values[arg]).collect();
                if let Some(size) = bytes_per_lane(node) {
                    let offset = self.builder.ins().imul_imm_s(lane, size);
                    let first = self.builder.ins().iadd(operands[0], offset);
                    operands[0] = self.builder.ins().iadd_imm_s(first, copy as i64 * LANES * size);
                }
                values.push(match node.op {
                    Op::Given(input) => inputs[input],
                    Op::Lane if node.ty == Ty::I32 => self.narrow_lanes(lane, copy as i64 * LANES, width),
                    Op::Lane => lane,
                    Op::Fold(_, op) if width == Width::Vector => {
                        let so_far = self.read(partials[copy][folded]);
                        let partial = self.binary(op, so_far, operands[0]);
                        self.assign(partials[copy][folded], partial);
                        partial
                    }
                    _ => self.operation(node, &operands, width),
                });
            }
            folded += usize::from(matches!(node.op, Op::Fold(..)));
        }
    }

    /// The low bits of the counters of the lanes that start `ahead` after `lane`.
    fn narrow_lanes(&mut self, lane: Value, ahead: i64, width: Width) -> Value {
        let first = self.builder.ins().ireduce(I32, lane);
        if width == Width::Scalar {
            return first;
        }
        let steps: Vec<u8> = (ahead..ahead + LANES).flat_map(|step| (step as i32).to_le_bytes()).collect();
        let steps = self.builder.func.dfg.constants.insert(steps.into());
        let steps = self.builder.ins().vconst(I32X4, steps);
        let first = self.builder.ins().splat(I32X4, first);
        self.builder.ins().iadd(first, steps)
    }

    /// Writes a record for each point of the nest, and calls the wide loop on as many as fit at once.
    fn wide_sweep(&mut self, sweep: &Sweep, [start, end]: [Value; 2], wide: WideLoop) {
        let (stage, folds) = (&sweep.stage, sweep.stage.folds());
        let record_bytes = wide::record_bytes(stage);
        let batched = folds.is_empty() && !sweep.nest.is_empty();
        let capacity =
            if batched { (RECORDS_BYTES / record_bytes).max(1) * record_bytes } else { record_bytes };
        let slot = self.builder.func.create_sized_stack_slot(StackSlotData::new(
            StackSlotKind::ExplicitSlot,
            capacity as u32,
            3,
        ));
        let first = self.builder.ins().stack_addr(I64, slot, 0);
        let full = self.builder.ins().iadd_imm_s(first, capacity as i64);

        let callee = self.wide_callee(WideFunction::Loop(wide), 4);
        let cursor = self.variable(first);
        let flush = |this: &mut Self, last: Value| {
            this.builder.ins().call(callee, &[first, last, start, end]);
            this.assign(cursor, first);
        };

        self.nest(&sweep.nest, &stage.inputs, &mut |this| {
            let record = if batched { this.read(cursor) } else { first };
            for (position, &input) in stage.inputs.iter().enumerate() {
                let value = this.value(input);
                this.builder.ins().store(PLAIN, value, record, wide::input_offset(position));
            }
            if batched {
                let next = this.builder.ins().iadd_imm_s(record, record_bytes as i64);
                this.assign(cursor, next);
                let is_full = this.builder.ins().icmp(IntCC::Equal, next, full);
                return this.when(is_full, &mut |this| flush(this, full));
            }
            flush(this, full);
            for (position, &(total, op, ty)) in folds.iter().enumerate() {
                let offset = wide::result_offset(stage, position);
                let partial = this.builder.ins().load(machine_type(ty, Width::Scalar), PLAIN, first, offset);
                this.fold(total, op, partial);
            }
        });
        if batched {
            let last = self.read(cursor);
            let any = self.builder.ins().icmp(IntCC::NotEqual, last, first);
            self.when(any, &mut |this| flush(this, last));
        }
    }
}
