//! Chooses the instructions of a stage's body.
//!
//! Invariants: every load comes before every store. A mask is a vector of zeros and ones under both
//! extensions; AVX-512's `k2` holds one only from one step to the next.

use iced_x86::Code::*;
use iced_x86::{Code, MemoryOperand, Register};
use rustc_hash::FxHashMap;
use tensmith_ir::Arrange;

use super::function::NARROW_LANE;
use super::step::Operand::{Any, Def, Immediate, Use};
use super::step::{Masking, Operand, Value, WideStep};
use super::{Extension, LaneSize, WideLoop, bytes};
use crate::lane::{Bin, Id, Node, Op, Storage, Ty, Un};
use crate::plan::LaneStage;

pub(super) const CONDITION: Register = Register::K2;

/// How many lanes a body runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Extent {
    /// This many whole vectors, interleaved so that their latencies overlap.
    Copies(usize),
    Tail,
}

pub(super) struct Selector<'a> {
    pub stage: &'a LaneStage,
    pub extension: Extension,
    pub lane_size: LaneSize,
    pub extent: Extent,
    pub steps: Vec<WideStep>,
    /// The result of each permutation so far, by its source and its places.
    pub permutations: FxHashMap<(Value, u64), Value>,
    /// The two vectors that hold the pairs at a base, by that and the copy of the body.
    pub pairs: FxHashMap<(Value, usize), [Value; 2]>,
    locals: usize,
}

/// The steps of one trip of a loop.
pub(super) fn body(wide: &WideLoop, extent: Extent) -> Vec<WideStep> {
    let stage = &wide.stage;
    let mut selector = Selector::new(wide, extent);
    let initial = |node: &Node| match node.op {
        Op::Const(bits) if wide.lane_size == LaneSize::Byte => bytes::splat(bits),
        Op::Const(bits) => Value::constant(bits, node.ty.bytes()),
        Op::Given(input) => Value::Input(input),
        _ => Value::Splat(0),
    };
    let copies = if let Extent::Copies(copies) = extent { copies } else { 1 };
    let mut values: Vec<Vec<Value>> = vec![stage.nodes.iter().map(initial).collect(); copies];
    for id in selector.order() {
        for (copy, values) in values.iter_mut().enumerate() {
            let operands: Vec<Value> =
                selector.operands(id).into_iter().map(|operand| values[operand]).collect();
            values[id] = selector.node(id, &operands, copy);
        }
    }
    selector.steps
}

/// The steps that combine the partial results of every fold, and write each to `result_of(fold)`.
pub(super) fn totals(
    wide: &WideLoop,
    copies: usize,
    result_of: &dyn Fn(usize) -> MemoryOperand,
) -> Vec<WideStep> {
    let WideLoop { ref stage, extension, lane_size } = *wide;
    let mut selector = Selector::new(wide, Extent::Copies(copies));
    for (fold, (_, op, ty)) in stage.folds().into_iter().enumerate() {
        let mut partials: Vec<Value> = (0..copies).map(|copy| Value::Partial { fold, copy }).collect();
        while let [a, b, ..] = partials[..] {
            let both = selector.binary(op, ty, a, b);
            partials.drain(..2);
            partials.push(both);
        }
        let mut total = partials[0];
        let (across, swaps): (Code, &[i32]) = match extension {
            Extension::Avx2 => (VEX_Vperm2f128_ymm_ymm_ymmm256_imm8, &[1]),
            Extension::Avx512 => (EVEX_Vshuff32x4_zmm_k1z_zmm_zmmm512b32_imm8, &[0x4e, 0xb1]),
        };
        for &swap in swaps {
            let swapped = selector.define(across, &[Use(total, 4), Any(total), Immediate(swap)]);
            total = selector.binary(op, ty, total, swapped);
        }
        let swaps: &[i32] = if lane_size == LaneSize::Double { &[0x4e] } else { &[0x4e, 0xb1] };
        for &swap in swaps {
            let within =
                extension.pick([VEX_Vpermilps_ymm_ymmm256_imm8, EVEX_Vpermilps_zmm_k1z_zmmm512b32_imm8]);
            let swapped = selector.define(within, &[Any(total), Immediate(swap)]);
            total = selector.binary(op, ty, total, swapped);
        }
        let store = match ty.bytes() {
            8 => VEX_Vmovsd_m64_xmm,
            _ => extension.pick([VEX_Vmovss_m32_xmm, EVEX_Vmovss_m32_k1_xmm]),
        };
        selector.steps.push(WideStep::Plain(
            store,
            vec![Operand::Memory(result_of(fold)), Use(total, 1)],
            Masking::None,
        ));
    }
    selector.steps
}

impl<'a> Selector<'a> {
    fn new(wide: &'a WideLoop, extent: Extent) -> Selector<'a> {
        let WideLoop { ref stage, extension, lane_size } = *wide;
        Selector {
            stage,
            extension,
            lane_size,
            extent,
            steps: Vec::new(),
            permutations: FxHashMap::default(),
            pairs: FxHashMap::default(),
            locals: 0,
        }
    }

    pub fn lanes(&self) -> usize {
        self.extension.bytes() / self.lane_size as usize
    }

    /// The operand of a node that the node's own instruction does the work of.
    pub fn absorbed(&self, id: Id) -> Option<&Node> {
        let node = &self.stage.nodes[id];
        let operand = &self.stage.nodes[*node.args.get(usize::from(matches!(node.op, Op::Store(_))))?];
        match (node.op, operand.op) {
            _ if self.lane_size != LaneSize::Word => None,
            (Op::Un(Un::FromHalf), Op::Load(Storage::U16))
            | (Op::Store(Storage::U16), Op::Un(Un::ToHalf)) => Some(operand),
            (Op::Select, Op::Cmp(_)) if self.extension == Extension::Avx512 => Some(operand),
            _ => None,
        }
    }

    /// The nodes whose values a node's instructions read.
    fn operands(&self, id: Id) -> Vec<Id> {
        let node = &self.stage.nodes[id];
        match (node.op, self.absorbed(id)) {
            (Op::Store(_), Some(inner)) => vec![node.args[0], inner.args[0]],
            (_, Some(inner)) => [&inner.args, &node.args[1..]].concat(),
            (_, None) => node.args.clone(),
        }
    }

    /// The per-lane nodes, depth first and with the deeper operand first, which needs few registers.
    fn order(&self) -> Vec<Id> {
        let nodes = &self.stage.nodes;
        let mut depths: Vec<usize> = Vec::new();
        for node in nodes {
            depths.push(node.args.iter().map(|&arg| depths[arg] + 1).max().unwrap_or(0));
        }
        let (mut order, mut stores) = (Vec::new(), Vec::new());
        let mut seen: Vec<bool> = nodes.iter().map(|node| !node.per_lane).collect();
        // A node is pending twice: to have its operands visited, and then to be listed.
        let mut pending: Vec<(Id, bool)> =
            (0..nodes.len()).rev().filter(|&id| nodes[id].op.is_ordered()).map(|id| (id, false)).collect();
        while let Some((id, is_ready)) = pending.pop() {
            if is_ready {
                if nodes[id].op.is_store() { &mut stores } else { &mut order }.push(id);
            } else if !std::mem::replace(&mut seen[id], true) {
                let mut operands = self.operands(id);
                operands.arrange_by_key(|&operand| depths[operand]);
                pending.push((id, true));
                pending.extend(operands.into_iter().map(|operand| (operand, false)));
            }
        }
        [order, stores].concat()
    }

    pub fn local(&mut self) -> Value {
        self.locals += 1;
        Value::Local(self.locals)
    }

    /// An instruction that gives a whole vector.
    pub fn define(&mut self, code: Code, operands: &[Operand]) -> Value {
        self.define_masked(code, operands, Masking::None)
    }

    /// The same, of two vectors.
    pub fn apply(&mut self, code: Code, a: Value, b: Value) -> Value {
        self.define(code, &[Use(a, 4), Any(b)])
    }

    pub fn define_masked(&mut self, code: Code, operands: &[Operand], masking: Masking) -> Value {
        let result = self.local();
        self.steps.push(WideStep::Plain(code, [&[Def(result, 4)], operands].concat(), masking));
        result
    }

    fn node(&mut self, id: Id, operands: &[Value], copy: usize) -> Value {
        let nodes = &self.stage.nodes;
        let node = &nodes[id];
        match (node.op, operands) {
            (Op::Load(storage), &[base]) => self.load(storage, base, copy),
            (Op::Un(Un::FromHalf), &[base]) if self.absorbed(id).is_some() => self.load_half(base, copy),
            (Op::Store(_), &[base, value]) if self.absorbed(id).is_some() => {
                self.store_half(base, value, copy)
            }
            (Op::Store(storage), &[base, value]) => self.store(storage, base, value, copy),
            (op, _) if self.lane_size == LaneSize::Byte => self.on_bytes(op, operands),
            (Op::LoadEvery(step), &[base]) => self.load_every(step.into(), base, copy),
            (Op::LoadOfPair(side), &[base]) => self.load_of_pair(side.into(), base, copy),
            (Op::Interleave, &[base, ref values @ ..]) => self.interleave(base, values, copy),
            (Op::Fold(_, op), &[value]) => {
                let fold = nodes[..id].iter().filter(|earlier| matches!(earlier.op, Op::Fold(..))).count();
                let identity = Value::constant(op.identity(node.ty), node.ty.bytes());
                let value = match self.extent {
                    Extent::Tail => self.select(Value::TailMask, value, identity),
                    Extent::Copies(_) => value,
                };
                let partial = Value::Partial { fold, copy };
                self.binary_into(partial, op, node.ty, partial, value)
            }
            (Op::Lane, []) if self.lane_size == LaneSize::Double => self.double_counters(node.ty, copy),
            (Op::Lane, []) => self.lane_counters(copy),
            (Op::Un(op), &[x]) if node.ty.bytes() == 8 || nodes[node.args[0]].ty.bytes() == 8 => {
                self.double_unary(op, nodes[node.args[0]].ty, x)
            }
            (Op::Un(op), &[x]) => self.unary(op, x),
            (Op::Bin(op), &[a, b]) => self.binary(op, node.ty, a, b),
            (Op::Cmp(op), &[a, b]) => self.compare(op, nodes[node.args[0]].ty, a, b),
            (Op::Fma | Op::Fnma, &[a, b, c]) => self.multiply_add(node.op, node.ty, [a, b, c]),
            (Op::Select, &[mask, then, otherwise]) => self.select(mask, then, otherwise),
            (Op::Select, &[a, b, then, otherwise]) => {
                let Node { op: Op::Cmp(op), args, .. } = &nodes[node.args[0]] else {
                    unreachable!("only comparisons are absorbed")
                };
                self.set_condition(*op, nodes[args[0]].ty, a, b);
                self.blend(then, otherwise)
            }
            _ => unreachable!("{node:?} is not in vector stages"),
        }
    }

    /// The low 32 bits of each lane's counter.
    fn lane_counters(&mut self, copy: usize) -> Value {
        let counter = Operand::Register(NARROW_LANE);
        let first = match self.extension {
            Extension::Avx512 => self.define(EVEX_Vpbroadcastd_zmm_k1z_r32, &[counter]),
            Extension::Avx2 => {
                let low = self.local();
                self.steps.push(WideStep::Plain(
                    VEX_Vmovd_xmm_rm32,
                    vec![Def(low, 1), counter],
                    Masking::None,
                ));
                self.define(VEX_Vpbroadcastd_ymm_xmmm32, &[Use(low, 1)])
            }
        };
        self.binary(Bin::Add, Ty::I32, first, Value::Counting(copy * self.lanes()))
    }
}
