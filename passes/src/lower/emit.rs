//! Writes the arithmetic of a kernel: the element of a value that a view picks at each point.
//!
//! A register for a half-precision value may hold `f32`, where [`super::rounding`] lets its rounding be
//! skipped. An explicit cast, a bitcast and a store always round.

use rustc_hash::FxHashMap;
use tensmith_ir::{BinaryOp, CompareOp, DType, Dim, Graph, Op, Real, Scalar, Value, View};
use tensmith_schedule::Need;
use tensmith_schedule::kernel::{InstrKind, Reg};

use super::Lowering;
use super::draft::Draft;
use super::ranges::Bounds;
use super::storage::Storage;
use crate::contraction::Score;
use crate::fusion::{Class, Member};

pub(super) struct Emitter<'l, 'a> {
    lowering: &'l mut Lowering<'a>,
    pub draft: Draft,
    /// The members of the group so far. Fusion has made sure that they are read at their placements.
    members: FxHashMap<Value, Reg>,
    computed: Vec<Value>,
    /// The function that is being written, if the kernel is on scores, and what there is of it so far.
    score: Option<Score>,
    scored: FxHashMap<(Value, View), Reg>,
}

impl<'l, 'a> Emitter<'l, 'a> {
    pub fn new(lowering: &'l mut Lowering<'a>, draft: Draft) -> Self {
        Emitter {
            lowering,
            draft,
            members: FxHashMap::default(),
            computed: Vec::new(),
            score: None,
            scored: FxHashMap::default(),
        }
    }

    /// The value of a score function at each point of `domain`, which is the draft's.
    pub fn score(&mut self, score: &Score, domain: &[Dim]) -> Reg {
        self.score = Some(score.clone());
        let result = self.read(score.root, &View::contiguous(domain));
        self.draft.cast(result, DType::F32)
    }

    /// The draft, and every value that it computes.
    pub fn finish(self) -> (Draft, Vec<Value>) {
        (self.draft, self.computed)
    }

    pub fn member(&mut self, member: &Member) -> Reg {
        let reg = self.compute(member.value, &member.frame);
        self.members.insert(member.value, reg);
        reg
    }

    /// The element of `value` that `view` picks.
    pub fn read(&mut self, value: Value, view: &View) -> Reg {
        let placed = self.lowering.placed;
        let (base, inner) = placed.under_view(value);
        let view = inner.map_or_else(|| view.clone(), |inner| inner.then(view));
        match &self.score {
            Some(score) if base == score.tile => {
                let product = self.draft.push(DType::F32, InstrKind::Tile);
                return self.rounded(base, product);
            }
            Some(score) if score.inlined.contains(&base) => {
                let key = (base, view);
                let known = self.scored.get(&key).copied();
                let reg = known.unwrap_or_else(|| self.compute(base, &key.1));
                self.scored.insert(key, reg);
                return reg;
            }
            None if self.lowering.usage[base.0].inlined => return self.compute(base, &view),
            _ => {}
        }
        if let Some(&reg) = self.members.get(&base) {
            return reg;
        }
        self.draft.load(&self.lowering.memory.of(base), &view, None, placed.graph[base].ty.dtype)
    }

    /// Where the element of `data` lies that the indices of a gather or a scatter, read through `view`, pick
    /// along `axis`: the part that the loops give, and the part that the index does.
    pub fn indexed(&mut self, value: Value, data: &Storage, axis: usize, view: &View) -> (Storage, Reg) {
        let node = &self.lowering.placed.graph[value];
        let indices = node.operands[1];
        let (layer, ty) = (data.layout.top(), &self.lowering.placed.graph[indices].ty);
        let mut index = self.read(indices, view);
        if ty.dtype == DType::U64 {
            // Wrapping would turn a huge index into a valid negative one.
            let largest =
                self.draft.push(DType::U64, InstrKind::Const(Scalar::from_int(DType::U64, i64::MAX.into())));
            index = self.draft.push(DType::U64, InstrKind::Binary(BinaryOp::Min, index, largest));
        }
        let index = self.draft.cast(index, DType::I64);
        let (size, bounds) = (layer.shape[axis], Bounds::of(&self.lowering.placed.graph, indices));
        let mut offset = if !self.lowering.placed.target(value).is_gpu() || !bounds.fit(size) {
            self.draft.check(DType::I64, InstrKind::CheckedIndex { index, size }, node.origins.first())
        } else if bounds.may_be_negative() {
            self.counted_from_start(index, size)
        } else {
            index
        };
        let mut strides = layer.strides.clone();
        let stride = std::mem::replace(&mut strides[axis], Dim::ZERO);
        if stride != Dim::ONE {
            let stride = self.draft.size(stride);
            offset = self.draft.push(DType::I64, InstrKind::Binary(BinaryOp::Mul, offset, stride));
        }
        (
            Storage { buffer: data.buffer, layout: View::strided(ty.shape.clone(), strides, layer.offset) },
            offset,
        )
    }

    fn counted_from_start(&mut self, index: Reg, size: Dim) -> Reg {
        let [zero, size] = [Dim::ZERO, size].map(|dim| self.draft.size(dim));
        let is_negative = self.draft.push(DType::Bool, InstrKind::Compare(CompareOp::Lt, index, zero));
        let from_end = self.draft.push(DType::I64, InstrKind::Binary(BinaryOp::Add, index, size));
        self.draft.push(DType::I64, InstrKind::Select(is_negative, from_end, index))
    }

    fn compute(&mut self, value: Value, view: &View) -> Reg {
        let graph = &self.lowering.placed.graph;
        let node = &graph[value];
        let dtype = node.ty.dtype;
        self.computed.push(value);
        let mut wide = |position: usize| {
            let operand = node.operands[position];
            let reg = self.read(operand, view);
            self.draft.cast(reg, graph[operand].ty.dtype.widened())
        };
        let kind = match node.op {
            Op::Unary(op) => InstrKind::Unary(op, wide(0)),
            Op::Binary(op) if op.refuses_zero(dtype) && may_hold_zero(graph, node.operands[1]) => {
                let dividend = wide(0);
                let check = InstrKind::CheckedDivisor(wide(1));
                InstrKind::Binary(op, dividend, self.draft.check(dtype, check, node.origins.first()))
            }
            Op::Binary(op) => InstrKind::Binary(op, wide(0), wide(1)),
            Op::Compare(op) => InstrKind::Compare(op, wide(0), wide(1)),
            Op::Select => InstrKind::Select(wide(0), wide(1), wide(2)),
            Op::Reduce { op, .. } => InstrKind::Reduce(op, wide(0)),
            Op::Scan { op, .. } => InstrKind::Scan(op, wide(0)),
            Op::Scalar(number) => return self.draft.push(dtype, InstrKind::Const(number)),
            Op::Iota(_) => return self.draft.index(view),
            Op::Size(size) => return self.draft.size(size),
            Op::Cast(_) => {
                let operand = self.read(node.operands[0], view);
                return self.draft.cast(operand, dtype);
            }
            Op::Bitcast(_) => {
                let operand = self.read(node.operands[0], view);
                let rounded = self.draft.cast(operand, graph[node.operands[0]].ty.dtype);
                return self.draft.push(dtype, InstrKind::Bitcast(rounded));
            }
            Op::Gather { axis } => {
                let data = self.lowering.in_memory(node.operands[0], Need::Strided);
                let (rest, offset) = self.indexed(value, &data, axis, view);
                return self.draft.load(&rest, view, Some(offset), dtype);
            }
            Op::Pad { ref widths } => return self.padded(value, widths, view),
            Op::AddMm { alpha, beta } | Op::BAddBmm { alpha, beta } => {
                let product = self.draft.push(DType::F32, InstrKind::Tile);
                let mut sum = self.scaled(product, alpha);
                // With beta 0 the bias is not read, so its NaNs cannot appear.
                if beta.get() != 0.0 {
                    let bias = self.read(node.operands[0], view);
                    let bias = self.draft.cast(bias, DType::F32);
                    let bias = self.scaled(bias, beta);
                    sum = self.draft.push(DType::F32, InstrKind::Binary(BinaryOp::Add, sum, bias));
                }
                return self.draft.cast(sum, dtype);
            }
            ref op => {
                debug_assert_eq!(Class::of(op), Class::Call, "only a product leads an epilogue");
                InstrKind::Tile
            }
        };
        let result = self.draft.push(dtype.widened(), kind);
        self.rounded(value, result)
    }

    /// The element of a pad that `view` picks. Along an axis on which it lies outside, the load goes to the operand's edge.
    fn padded(&mut self, value: Value, widths: &[(Dim, Dim)], view: &View) -> Reg {
        let node = &self.lowering.placed.graph[value];
        let (shape, dtype) = (&node.ty.shape, node.ty.dtype);
        let data = self.lowering.in_memory(node.operands[0], Need::Strided);
        let layer = data.layout.top();
        let mut offset = layer.offset;
        let mut outside: Option<(Reg, Reg)> = None;
        for (axis, &(before, _)) in
            widths.iter().enumerate().filter(|(_, width)| **width != (Dim::ZERO, Dim::ZERO))
        {
            let along = |step: Dim| {
                let mut strides = vec![Dim::ZERO; shape.len()];
                strides[axis] = step;
                View::strided(shape.clone(), strides, -before * step).then(view)
            };
            offset = offset - before * layer.strides[axis];
            // Unsigned, an index before the start is past the end too.
            let unsigned = if shape[axis].at_most(i32::MAX).is_yes() { DType::U32 } else { DType::U64 };
            let draft = &mut self.draft;
            let [index, size] = [draft.index(&along(Dim::ONE)), draft.size(layer.shape[axis])]
                .map(|x| draft.cast(x, unsigned));
            let is_out = draft.push(DType::Bool, InstrKind::Compare(CompareOp::Le, size, index));
            let (back, none) = (draft.index(&along(-layer.strides[axis])), draft.size(Dim::ZERO));
            let back = draft.push(DType::I64, InstrKind::Select(is_out, back, none));
            outside = Some(outside.map_or((is_out, back), |(any, all)| {
                let any = draft.push(DType::Bool, InstrKind::Binary(BinaryOp::Or, any, is_out));
                (any, draft.push(DType::I64, InstrKind::Binary(BinaryOp::Add, all, back)))
            }));
        }
        let extended =
            Storage { layout: View::strided(shape.clone(), layer.strides.clone(), offset), ..data };
        let element = self.draft.load(&extended, view, outside.map(|(_, back)| back), dtype);
        let Some((is_out, _)) = outside else { return element };
        let fill = self.read(node.operands[1], &View::broadcast(&[], view.shape()));
        let fill = self.draft.cast(fill, dtype);
        self.draft.push(dtype, InstrKind::Select(is_out, fill, element))
    }

    /// `wide`, which holds `value`, rounded to the value's dtype unless that may be skipped.
    fn rounded(&mut self, value: Value, wide: Reg) -> Reg {
        let dtype = self.lowering.placed.graph[value].ty.dtype;
        if self.lowering.is_rounded[value.0] { self.draft.cast(wide, dtype) } else { wide }
    }

    fn scaled(&mut self, x: Reg, factor: Real) -> Reg {
        if factor == Real::ONE {
            return x;
        }
        let factor =
            self.draft.push(DType::F32, InstrKind::Const(Scalar::from_f64(DType::F32, factor.get())));
        self.draft.push(DType::F32, InstrKind::Binary(BinaryOp::Mul, x, factor))
    }
}

/// Whether an integer tensor could have an element that is 0.
fn may_hold_zero(graph: &Graph, value: Value) -> bool {
    match &graph[value].op {
        Op::Scalar(number) => number.bits() == 0,
        Op::Constant(constant) => constant.tensor().iter().any(|number| number.bits() == 0),
        Op::Size(size) => !size.at_least(1).is_yes(),
        Op::View(_) => may_hold_zero(graph, graph[value].operands[0]),
        _ => true,
    }
}
