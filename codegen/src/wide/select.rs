//! Chooses the instructions of a stage's body.
//!
//! Invariants: every load comes before every store. A mask is a vector of zeros and ones under both
//! extensions; AVX-512's `k2` holds one only from one step to the next.

use iced_x86::Code::*;
use iced_x86::{Code, MemoryOperand, Register};

use super::function::NARROW_LANE;
use super::step::Operand::{Any, Def, Immediate, Use};
use super::step::{Masking, Operand, Value, WideStep};
use super::{Encodings, Extension};
use crate::lane::{Bin, Cmp, Id, Node, Op, Shift, Storage, Ty, Un};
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
    pub extent: Extent,
    pub steps: Vec<WideStep>,
    locals: usize,
}

/// The steps of one trip of a loop.
pub(super) fn body(stage: &LaneStage, extension: Extension, extent: Extent) -> Vec<WideStep> {
    let mut selector = Selector { stage, extension, extent, steps: Vec::new(), locals: 0 };
    let initial = |node: &Node| match node.op {
        Op::Const(bits) => Value::Splat(bits as u32),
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
    stage: &LaneStage,
    extension: Extension,
    copies: usize,
    result_of: &dyn Fn(usize) -> MemoryOperand,
) -> Vec<WideStep> {
    let mut selector =
        Selector { stage, extension, extent: Extent::Copies(copies), steps: Vec::new(), locals: 0 };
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
        for swap in [0x4e, 0xb1] {
            let within =
                extension.pick([VEX_Vpermilps_ymm_ymmm256_imm8, EVEX_Vpermilps_zmm_k1z_zmmm512b32_imm8]);
            let swapped = selector.define(within, &[Any(total), Immediate(swap)]);
            total = selector.binary(op, ty, total, swapped);
        }
        let store = extension.pick([VEX_Vmovss_m32_xmm, EVEX_Vmovss_m32_k1_xmm]);
        selector.steps.push(WideStep::Plain(
            store,
            vec![Operand::Memory(result_of(fold)), Use(total, 1)],
            Masking::None,
        ));
    }
    selector.steps
}

impl Selector<'_> {
    /// The operand of a node that the node's own instruction does the work of.
    pub fn absorbed(&self, id: Id) -> Option<&Node> {
        let node = &self.stage.nodes[id];
        let operand = &self.stage.nodes[*node.args.get(usize::from(matches!(node.op, Op::Store(_))))?];
        match (node.op, operand.op) {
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
                operands.sort_by_key(|&operand| depths[operand]);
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
            (Op::LoadEvery(step), &[base]) => self.load_every(step.into(), base, copy),
            (Op::Interleave, &[base, ref values @ ..]) => self.interleave(base, values, copy),
            (Op::Fold(_, op), &[value]) => {
                let fold = nodes[..id].iter().filter(|earlier| matches!(earlier.op, Op::Fold(..))).count();
                let value = match self.extent {
                    Extent::Tail => self.select(Value::TailMask, value, Value::Splat(op.identity(node.ty))),
                    Extent::Copies(_) => value,
                };
                let partial = Value::Partial { fold, copy };
                self.binary_into(partial, op, node.ty, partial, value)
            }
            (Op::Lane, []) => self.lane_counters(copy),
            (Op::Un(op), &[x]) => self.unary(op, x),
            (Op::Bin(op), &[a, b]) => self.binary(op, node.ty, a, b),
            (Op::Cmp(op), &[a, b]) => self.compare(op, nodes[node.args[0]].ty, a, b),
            (Op::Fma | Op::Fnma, &[a, b, c]) => self.multiply_add(node.op, a, b, c),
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
        self.binary(Bin::Add, Ty::I32, first, Value::Counting(copy * self.extension.lanes()))
    }

    fn unary(&mut self, op: Un, x: Value) -> Value {
        const ROUND: Encodings =
            [VEX_Vroundps_ymm_ymmm256_imm8, EVEX_Vrndscaleps_zmm_k1z_zmmm512b32_imm8_sae];
        let (encodings, immediate) = match op {
            Un::Bitcast => return x,
            Un::FromHalf => return self.widen_half(x),
            Un::ToHalf => return self.round_to_half(x),
            Un::Sqrt => ([VEX_Vsqrtps_ymm_ymmm256, EVEX_Vsqrtps_zmm_k1z_zmmm512b32_er], None),
            Un::Nearest => (ROUND, Some(8)),
            Un::Floor => (ROUND, Some(9)),
            Un::Ceil => (ROUND, Some(10)),
            Un::Trunc => (ROUND, Some(11)),
            Un::FromSigned => ([VEX_Vcvtdq2ps_ymm_ymmm256, EVEX_Vcvtdq2ps_zmm_k1z_zmmm512b32_er], None),
            Un::ToInt => ([VEX_Vcvttps2dq_ymm_ymmm256, EVEX_Vcvttps2dq_zmm_k1z_zmmm512b32_sae], None),
            Un::Shift(Shift::Left, count) => {
                ([VEX_Vpslld_ymm_ymm_imm8, EVEX_Vpslld_zmm_k1z_zmmm512b32_imm8], Some(count))
            }
            Un::Shift(Shift::RightSigned, count) => {
                ([VEX_Vpsrad_ymm_ymm_imm8, EVEX_Vpsrad_zmm_k1z_zmmm512b32_imm8], Some(count))
            }
            Un::Shift(Shift::RightUnsigned, count) => {
                ([VEX_Vpsrld_ymm_ymm_imm8, EVEX_Vpsrld_zmm_k1z_zmmm512b32_imm8], Some(count))
            }
            _ => unreachable!("{op:?} is not in vector stages"),
        };
        let operands: Vec<Operand> =
            [Use(x, 4)].into_iter().chain(immediate.map(|byte: u8| Immediate(byte.into()))).collect();
        self.define(self.extension.pick(encodings), &operands)
    }

    fn binary(&mut self, op: Bin, ty: Ty, a: Value, b: Value) -> Value {
        let result = self.local();
        self.binary_into(result, op, ty, a, b)
    }

    fn binary_into(&mut self, result: Value, op: Bin, ty: Ty, a: Value, b: Value) -> Value {
        let encodings = match (op, ty) {
            (Bin::Greatest | Bin::Least, _) => {
                let unless_b_is_nan =
                    self.binary(if op == Bin::Greatest { Bin::Max } else { Bin::Min }, ty, b, a);
                let b_is_nan = self.compare(Cmp::Unordered, ty, b, b);
                return self.binary_into(result, Bin::Or, ty, unless_b_is_nan, b_is_nan);
            }
            (Bin::Add, Ty::F32) => [VEX_Vaddps_ymm_ymm_ymmm256, EVEX_Vaddps_zmm_k1z_zmm_zmmm512b32_er],
            (Bin::Sub, Ty::F32) => [VEX_Vsubps_ymm_ymm_ymmm256, EVEX_Vsubps_zmm_k1z_zmm_zmmm512b32_er],
            (Bin::Mul, Ty::F32) => [VEX_Vmulps_ymm_ymm_ymmm256, EVEX_Vmulps_zmm_k1z_zmm_zmmm512b32_er],
            (Bin::Div, Ty::F32) => [VEX_Vdivps_ymm_ymm_ymmm256, EVEX_Vdivps_zmm_k1z_zmm_zmmm512b32_er],
            (Bin::Max, Ty::F32) => [VEX_Vmaxps_ymm_ymm_ymmm256, EVEX_Vmaxps_zmm_k1z_zmm_zmmm512b32_sae],
            (Bin::Min, Ty::F32) => [VEX_Vminps_ymm_ymm_ymmm256, EVEX_Vminps_zmm_k1z_zmm_zmmm512b32_sae],
            (Bin::Add, _) => [VEX_Vpaddd_ymm_ymm_ymmm256, EVEX_Vpaddd_zmm_k1z_zmm_zmmm512b32],
            (Bin::Sub, _) => [VEX_Vpsubd_ymm_ymm_ymmm256, EVEX_Vpsubd_zmm_k1z_zmm_zmmm512b32],
            (Bin::Mul, _) => [VEX_Vpmulld_ymm_ymm_ymmm256, EVEX_Vpmulld_zmm_k1z_zmm_zmmm512b32],
            (Bin::Max, _) => [VEX_Vpmaxsd_ymm_ymm_ymmm256, EVEX_Vpmaxsd_zmm_k1z_zmm_zmmm512b32],
            (Bin::Min, _) => [VEX_Vpminsd_ymm_ymm_ymmm256, EVEX_Vpminsd_zmm_k1z_zmm_zmmm512b32],
            (Bin::MaxUnsigned, _) => [VEX_Vpmaxud_ymm_ymm_ymmm256, EVEX_Vpmaxud_zmm_k1z_zmm_zmmm512b32],
            (Bin::MinUnsigned, _) => [VEX_Vpminud_ymm_ymm_ymmm256, EVEX_Vpminud_zmm_k1z_zmm_zmmm512b32],
            (Bin::And, _) => [VEX_Vandps_ymm_ymm_ymmm256, EVEX_Vandps_zmm_k1z_zmm_zmmm512b32],
            (Bin::Or, _) => [VEX_Vorps_ymm_ymm_ymmm256, EVEX_Vorps_zmm_k1z_zmm_zmmm512b32],
            (Bin::Xor, _) => [VEX_Vxorps_ymm_ymm_ymmm256, EVEX_Vxorps_zmm_k1z_zmm_zmmm512b32],
            _ => unreachable!("{op:?} on {ty:?} is not in vector stages"),
        };
        let code = self.extension.pick(encodings);
        self.steps.push(match (op, ty) {
            (Bin::Sub | Bin::Div, _) | (Bin::Max | Bin::Min, Ty::F32) => {
                WideStep::Plain(code, vec![Def(result, 4), Use(a, 4), Any(b)], Masking::None)
            }
            _ => WideStep::Commutative(code, [result, a, b]),
        });
        result
    }

    fn multiply_add(&mut self, op: Op, a: Value, b: Value, c: Value) -> Value {
        let forms = match op {
            Op::Fma => [
                [VEX_Vfmadd132ps_ymm_ymm_ymmm256, EVEX_Vfmadd132ps_zmm_k1z_zmm_zmmm512b32_er],
                [VEX_Vfmadd213ps_ymm_ymm_ymmm256, EVEX_Vfmadd213ps_zmm_k1z_zmm_zmmm512b32_er],
                [VEX_Vfmadd231ps_ymm_ymm_ymmm256, EVEX_Vfmadd231ps_zmm_k1z_zmm_zmmm512b32_er],
            ],
            _ => [
                [VEX_Vfnmadd132ps_ymm_ymm_ymmm256, EVEX_Vfnmadd132ps_zmm_k1z_zmm_zmmm512b32_er],
                [VEX_Vfnmadd213ps_ymm_ymm_ymmm256, EVEX_Vfnmadd213ps_zmm_k1z_zmm_zmmm512b32_er],
                [VEX_Vfnmadd231ps_ymm_ymm_ymmm256, EVEX_Vfnmadd231ps_zmm_k1z_zmm_zmmm512b32_er],
            ],
        };
        let result = self.local();
        self.steps
            .push(WideStep::MultiplyAdd(forms.map(|form| self.extension.pick(form)), [result, a, b, c]));
        result
    }

    /// The instruction of a comparison, and its operands but the result.
    fn comparison(&self, op: Cmp, ty: Ty, a: Value, b: Value) -> (Code, Vec<Operand>) {
        let pick = |encodings| self.extension.pick(encodings);
        let predicate = match (op, ty) {
            (Cmp::Eq, Ty::I32) => {
                return (
                    pick([VEX_Vpcmpeqd_ymm_ymm_ymmm256, EVEX_Vpcmpeqd_kr_k1_zmm_zmmm512b32]),
                    vec![Use(a, 4), Any(b)],
                );
            }
            (_, Ty::I32) => {
                return (
                    pick([VEX_Vpcmpgtd_ymm_ymm_ymmm256, EVEX_Vpcmpgtd_kr_k1_zmm_zmmm512b32]),
                    vec![Use(b, 4), Any(a)],
                );
            }
            (Cmp::Eq, _) => 0,
            (Cmp::Lt, _) => 1,
            (Cmp::Le, _) => 2,
            (Cmp::Unordered, _) => 3,
        };
        (
            pick([VEX_Vcmpps_ymm_ymm_ymmm256_imm8, EVEX_Vcmpps_kr_k1_zmm_zmmm512b32_imm8_sae]),
            vec![Use(a, 4), Any(b), Immediate(predicate)],
        )
    }

    fn compare(&mut self, op: Cmp, ty: Ty, a: Value, b: Value) -> Value {
        if self.extension == Extension::Avx2 {
            let (code, operands) = self.comparison(op, ty, a, b);
            return self.define(code, &operands);
        }
        self.set_condition(op, ty, a, b);
        self.define(EVEX_Vpmovm2d_zmm_kr, &[Operand::Register(CONDITION)])
    }

    fn set_condition(&mut self, op: Cmp, ty: Ty, a: Value, b: Value) {
        let (code, mut operands) = self.comparison(op, ty, a, b);
        operands.insert(0, Operand::Register(CONDITION));
        self.steps.push(WideStep::Plain(code, operands, Masking::None));
    }

    fn blend(&mut self, then: Value, otherwise: Value) -> Value {
        self.define_masked(
            EVEX_Vblendmps_zmm_k1z_zmm_zmmm512b32,
            &[Use(otherwise, 4), Any(then)],
            Masking::Merge(CONDITION),
        )
    }

    pub fn select(&mut self, mask: Value, then: Value, otherwise: Value) -> Value {
        if self.extension == Extension::Avx2 {
            return self
                .define(VEX_Vblendvps_ymm_ymm_ymmm256_ymm, &[Use(otherwise, 4), Any(then), Use(mask, 4)]);
        }
        self.steps.push(WideStep::Plain(
            EVEX_Vpmovd2m_kr_zmm,
            vec![Operand::Register(CONDITION), Use(mask, 4)],
            Masking::None,
        ));
        self.blend(then, otherwise)
    }
}
