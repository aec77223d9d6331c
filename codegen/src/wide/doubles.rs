//! Chooses AVX2 instructions for a stage with lanes of 64 bits.
//!
//! Invariant: a 32-bit value is in both halves of its lane. So the instructions for 32-bit lanes still
//! apply to it, and a mask of either width serves for both.

use iced_x86::Code;
use iced_x86::Code::*;

use super::function::LANE;
use super::select::Selector;
use super::step::Operand::{Any, Def, Immediate, Use};
use super::step::{Masking, Operand, Value, WideStep};
use crate::lane::{Bin, Cmp, Node, Op, Shift, Storage, Ty, Un};

/// The `vpermps` control that puts one half of each lane side by side, and the one that undoes it.
const GATHER_HALVES: Value = Value::Places(0x6420_6420);
const SPREAD_HALVES: Value = Value::Places(0x3322_1100);
/// The `vblendps` control that takes the high half of each lane.
const HIGH_HALVES: Operand = Immediate(0xaa);
const SIGN: u64 = 1 << 63;

/// Whether there are instructions for a node.
pub(super) fn fits(nodes: &[Node], node: &Node) -> bool {
    match node.op {
        Op::Const(_) | Op::Given(_) | Op::Lane | Op::Load(_) | Op::Store(_) => true,
        Op::Cmp(_) | Op::Fma | Op::Fnma | Op::Select | Op::Fold(..) => true,
        Op::Un(Un::FromUnsigned | Un::ToSignedSaturating | Un::ToUnsignedSaturating) => false,
        // Going through `f64` would round twice.
        Op::Un(Un::FromSigned) => (nodes[node.args[0]].ty, node.ty) != (Ty::I64, Ty::F32),
        Op::Un(_) => true,
        Op::Bin(Bin::Div | Bin::Rem | Bin::DivUnsigned | Bin::RemUnsigned) => node.ty.is_float(),
        Op::Bin(_) => true,
        _ => false,
    }
}

impl Selector<'_> {
    pub fn load_doubled(&mut self, storage: Storage, base: Value, copy: usize) -> Value {
        let code = match storage {
            Storage::U8 => VEX_Vpmovzxbq_ymm_xmmm32,
            Storage::I8 => VEX_Vpmovsxbq_ymm_xmmm32,
            Storage::U16 => VEX_Vpmovzxwq_ymm_xmmm64,
            Storage::I16 => VEX_Vpmovsxwq_ymm_xmmm64,
            Storage::Whole(_) => VEX_Vpmovzxdq_ymm_xmmm128,
        };
        let extended = self.read(code, self.elements(base, storage.bytes(), copy));
        self.low_halves(extended)
    }

    pub fn store_doubled(&mut self, storage: Storage, base: Value, value: Value, copy: usize) -> Value {
        let size = storage.bytes();
        let mut packed = self.gather_halves(value);
        if size < 4 {
            packed = self.define(VEX_Vpshufb_ymm_ymm_ymmm256, &[Use(packed, 4), Any(Value::LowBytes(size))]);
        }
        let code = match size {
            1 => VEX_Vmovss_m32_xmm,
            2 => VEX_Vmovq_xmmm64_xmm,
            _ => VEX_Vmovups_xmmm128_xmm,
        };
        self.write(code, self.elements(base, size, copy), &[Use(packed, 2)]);
        value
    }

    pub fn double_counters(&mut self, ty: Ty, copy: usize) -> Value {
        let low = self.local();
        let operands = vec![Def(low, 1), Operand::Register(LANE)];
        self.steps.push(WideStep::Plain(VEX_Vmovq_xmm_rm64, operands, Masking::None));
        let first = self.define(VEX_Vpbroadcastq_ymm_xmmm64, &[Use(low, 1)]);
        let counters = self.binary(Bin::Add, Ty::I64, first, Value::CountingDoubles(copy * self.lanes()));
        if ty == Ty::I32 { self.low_halves(counters) } else { counters }
    }

    /// An operation whose operand or result has 64 bits.
    pub fn double_unary(&mut self, op: Un, from: Ty, x: Value) -> Value {
        let mut round = |mode| self.define(VEX_Vroundpd_ymm_ymmm256_imm8, &[Any(x), Immediate(mode)]);
        match (op, from) {
            (Un::Bitcast, _) => x,
            (Un::Nearest, _) => round(8),
            (Un::Floor, _) => round(9),
            (Un::Ceil, _) => round(10),
            (Un::Trunc, _) => round(11),
            (Un::Sqrt, _) => self.define(VEX_Vsqrtpd_ymm_ymmm256, &[Any(x)]),
            (Un::Resize, Ty::F32) => self.widen(VEX_Vcvtps2pd_ymm_xmmm128, x),
            (Un::Resize, Ty::I32) => self.widen(VEX_Vpmovsxdq_ymm_xmmm128, x),
            (Un::Resize, Ty::I64) => self.low_halves(x),
            (Un::Resize, Ty::F64) => {
                let packed = self.narrowed(VEX_Vcvtpd2ps_xmm_ymmm256, &[Use(x, 4)]);
                self.apply(VEX_Vpermps_ymm_ymm_ymmm256, SPREAD_HALVES, packed)
            }
            (Un::ZeroExtend, _) => self.shift_doubles(VEX_Vpsrlq_ymm_ymm_imm8, x, 32),
            (Un::FromSigned, Ty::I32) => self.widen(VEX_Vcvtdq2pd_ymm_xmmm128, x),
            (Un::FromSigned, _) => self.integers_to_doubles(x),
            (Un::Shift(Shift::Left, count), _) => self.shift_doubles(VEX_Vpsllq_ymm_ymm_imm8, x, count),
            (Un::Shift(Shift::RightUnsigned, count), _) => {
                self.shift_doubles(VEX_Vpsrlq_ymm_ymm_imm8, x, count)
            }
            (Un::Shift(shift, count), _) => {
                self.binary(Bin::Shift(shift), from, x, Value::Double(count.into()))
            }
            _ => unreachable!("{op:?} of {from:?} does not fit 64-bit lanes"),
        }
    }

    /// The one instruction of an operation on 64 bits, if it has one.
    pub fn double_instruction(op: Bin, ty: Ty) -> Option<Code> {
        Some(match (op, ty) {
            (Bin::Add, Ty::F64) => VEX_Vaddpd_ymm_ymm_ymmm256,
            (Bin::Sub, Ty::F64) => VEX_Vsubpd_ymm_ymm_ymmm256,
            (Bin::Mul, Ty::F64) => VEX_Vmulpd_ymm_ymm_ymmm256,
            (Bin::Div, Ty::F64) => VEX_Vdivpd_ymm_ymm_ymmm256,
            (Bin::Max, Ty::F64) => VEX_Vmaxpd_ymm_ymm_ymmm256,
            (Bin::Min, Ty::F64) => VEX_Vminpd_ymm_ymm_ymmm256,
            (Bin::Add, Ty::I64) => VEX_Vpaddq_ymm_ymm_ymmm256,
            (Bin::Sub, Ty::I64) => VEX_Vpsubq_ymm_ymm_ymmm256,
            (Bin::Shift(Shift::Left), Ty::I64) => VEX_Vpsllvq_ymm_ymm_ymmm256,
            (Bin::Shift(Shift::RightUnsigned), Ty::I64) => VEX_Vpsrlvq_ymm_ymm_ymmm256,
            _ => return None,
        })
    }

    /// The operations on 64-bit integers that take several instructions.
    pub fn emulate(&mut self, op: Bin, a: Value, b: Value) -> Value {
        match op {
            Bin::Mul => {
                let [a_high, b_high] = [a, b].map(|x| self.shift_doubles(VEX_Vpsrlq_ymm_ymm_imm8, x, 32));
                let [low, left, right] = [(a, b), (a_high, b), (a, b_high)]
                    .map(|(a, b)| self.apply(VEX_Vpmuludq_ymm_ymm_ymmm256, a, b));
                let middle = self.binary(Bin::Add, Ty::I64, left, right);
                let high = self.shift_doubles(VEX_Vpsllq_ymm_ymm_imm8, middle, 32);
                self.binary(Bin::Add, Ty::I64, low, high)
            }
            Bin::Max | Bin::Min | Bin::MaxUnsigned | Bin::MinUnsigned => {
                let [left, right] = match op {
                    Bin::Max | Bin::Min => [a, b],
                    _ => [a, b].map(|x| self.binary(Bin::Xor, Ty::I64, x, Value::Double(SIGN))),
                };
                let is_less = self.compare_doubles(Cmp::Lt, Ty::I64, left, right);
                let (then, otherwise) =
                    if matches!(op, Bin::Min | Bin::MinUnsigned) { (a, b) } else { (b, a) };
                self.select(is_less, then, otherwise)
            }
            Bin::Shift(Shift::RightSigned) => {
                let is_negative = self.compare_doubles(Cmp::Lt, Ty::I64, a, Value::Splat(0));
                let flipped = self.binary(Bin::Xor, Ty::I64, a, is_negative);
                let shifted = self.binary(Bin::Shift(Shift::RightUnsigned), Ty::I64, flipped, b);
                self.binary(Bin::Xor, Ty::I64, shifted, is_negative)
            }
            _ => unreachable!("{op:?} does not fit 64-bit lanes"),
        }
    }

    pub fn compare_doubles(&mut self, op: Cmp, ty: Ty, a: Value, b: Value) -> Value {
        match (op, ty) {
            (Cmp::Eq, Ty::I64) => self.apply(VEX_Vpcmpeqq_ymm_ymm_ymmm256, a, b),
            (_, Ty::I64) => self.apply(VEX_Vpcmpgtq_ymm_ymm_ymmm256, b, a),
            _ => self.define(VEX_Vcmppd_ymm_ymm_ymmm256_imm8, &[Use(a, 4), Any(b), Self::predicate(op)]),
        }
    }

    /// Each half becomes the fraction of a power of two. Taking the powers away is exact, and the sum rounds once.
    fn integers_to_doubles(&mut self, x: Value) -> Value {
        const LOW_POWER: f64 = (1u64 << 52) as f64;
        const HIGH_POWER: f64 = (1u128 << 84) as f64;
        /// With this added, the signed high half is not negative.
        const BIAS: u64 = 1 << 31;
        let low_power = Value::Double(LOW_POWER.to_bits());
        let low = self.define(VEX_Vblendps_ymm_ymm_ymmm256_imm8, &[Use(x, 4), Any(low_power), HIGH_HALVES]);
        let high = self.shift_doubles(VEX_Vpsrlq_ymm_ymm_imm8, x, 32);
        let high = self.binary(Bin::Xor, Ty::I64, high, Value::Double(HIGH_POWER.to_bits() | BIAS));
        let excess = HIGH_POWER + (BIAS << 32) as f64 + LOW_POWER;
        let high = self.binary(Bin::Sub, Ty::F64, high, Value::Double(excess.to_bits()));
        self.binary(Bin::Add, Ty::F64, high, low)
    }

    fn shift_doubles(&mut self, code: Code, x: Value, count: u8) -> Value {
        self.define(code, &[Use(x, 4), Immediate(count.into())])
    }

    /// The low half of each lane, as a 32-bit value.
    fn low_halves(&mut self, x: Value) -> Value {
        self.define(VEX_Vmovsldup_ymm_ymmm256, &[Any(x)])
    }

    fn gather_halves(&mut self, x: Value) -> Value {
        self.apply(VEX_Vpermps_ymm_ymm_ymmm256, GATHER_HALVES, x)
    }

    fn widen(&mut self, code: Code, x: Value) -> Value {
        let packed = self.gather_halves(x);
        self.define(code, &[Use(packed, 2)])
    }
}
