//! Chooses the instructions of arithmetic, comparisons and selections.

use iced_x86::Code;
use iced_x86::Code::*;

use super::select::{CONDITION, Selector};
use super::step::Operand::{Any, Def, Immediate, Use};
use super::step::{Masking, Operand, Value, WideStep};
use super::{Encodings, Extension};
use crate::lane::{Bin, Cmp, Op, Shift, Ty, Un};

impl Selector<'_> {
    pub fn unary(&mut self, op: Un, x: Value) -> Value {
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

    pub fn binary(&mut self, op: Bin, ty: Ty, a: Value, b: Value) -> Value {
        let result = self.local();
        self.binary_into(result, op, ty, a, b)
    }

    pub fn binary_into(&mut self, result: Value, op: Bin, ty: Ty, a: Value, b: Value) -> Value {
        if let Some(code) = Self::double_instruction(op, ty) {
            self.steps.push(WideStep::Plain(code, vec![Def(result, 4), Use(a, 4), Any(b)], Masking::None));
            return result;
        }
        let encodings = match (op, ty) {
            (Bin::Greatest | Bin::Least, _) => {
                let unless_b_is_nan =
                    self.binary(if op == Bin::Greatest { Bin::Max } else { Bin::Min }, ty, b, a);
                let b_is_nan = self.compare(Cmp::Unordered, ty, b, b);
                return self.binary_into(result, Bin::Or, ty, unless_b_is_nan, b_is_nan);
            }
            (_, Ty::I64) if !matches!(op, Bin::And | Bin::Or | Bin::Xor) => {
                let value = self.emulate(op, a, b);
                return self.binary_into(result, Bin::Or, ty, value, value);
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
            (Bin::Shift(Shift::Left), _) => {
                [VEX_Vpsllvd_ymm_ymm_ymmm256, EVEX_Vpsllvd_zmm_k1z_zmm_zmmm512b32]
            }
            (Bin::Shift(Shift::RightSigned), _) => {
                [VEX_Vpsravd_ymm_ymm_ymmm256, EVEX_Vpsravd_zmm_k1z_zmm_zmmm512b32]
            }
            (Bin::Shift(Shift::RightUnsigned), _) => {
                [VEX_Vpsrlvd_ymm_ymm_ymmm256, EVEX_Vpsrlvd_zmm_k1z_zmm_zmmm512b32]
            }
            (Bin::And, _) => [VEX_Vandps_ymm_ymm_ymmm256, EVEX_Vandps_zmm_k1z_zmm_zmmm512b32],
            (Bin::Or, _) => [VEX_Vorps_ymm_ymm_ymmm256, EVEX_Vorps_zmm_k1z_zmm_zmmm512b32],
            (Bin::Xor, _) => [VEX_Vxorps_ymm_ymm_ymmm256, EVEX_Vxorps_zmm_k1z_zmm_zmmm512b32],
            _ => unreachable!("{op:?} on {ty:?} is not in vector stages"),
        };
        let code = self.extension.pick(encodings);
        self.steps.push(match (op, ty) {
            (Bin::Sub | Bin::Div | Bin::Shift(_), _) | (Bin::Max | Bin::Min, Ty::F32) => {
                WideStep::Plain(code, vec![Def(result, 4), Use(a, 4), Any(b)], Masking::None)
            }
            _ => WideStep::Commutative(code, [result, a, b]),
        });
        result
    }

    pub fn multiply_add(&mut self, op: Op, ty: Ty, [a, b, c]: [Value; 3]) -> Value {
        let forms = match (op, ty) {
            (Op::Fma, Ty::F64) => [
                [VEX_Vfmadd132pd_ymm_ymm_ymmm256, EVEX_Vfmadd132pd_zmm_k1z_zmm_zmmm512b64_er],
                [VEX_Vfmadd213pd_ymm_ymm_ymmm256, EVEX_Vfmadd213pd_zmm_k1z_zmm_zmmm512b64_er],
                [VEX_Vfmadd231pd_ymm_ymm_ymmm256, EVEX_Vfmadd231pd_zmm_k1z_zmm_zmmm512b64_er],
            ],
            (_, Ty::F64) => [
                [VEX_Vfnmadd132pd_ymm_ymm_ymmm256, EVEX_Vfnmadd132pd_zmm_k1z_zmm_zmmm512b64_er],
                [VEX_Vfnmadd213pd_ymm_ymm_ymmm256, EVEX_Vfnmadd213pd_zmm_k1z_zmm_zmmm512b64_er],
                [VEX_Vfnmadd231pd_ymm_ymm_ymmm256, EVEX_Vfnmadd231pd_zmm_k1z_zmm_zmmm512b64_er],
            ],
            (Op::Fma, _) => [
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

    pub fn predicate(op: Cmp) -> Operand {
        Immediate(match op {
            Cmp::Eq => 0,
            Cmp::Lt => 1,
            Cmp::Le => 2,
            Cmp::Unordered => 3,
        })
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
            _ => Self::predicate(op),
        };
        (
            pick([VEX_Vcmpps_ymm_ymm_ymmm256_imm8, EVEX_Vcmpps_kr_k1_zmm_zmmm512b32_imm8_sae]),
            vec![Use(a, 4), Any(b), predicate],
        )
    }

    pub fn compare(&mut self, op: Cmp, ty: Ty, a: Value, b: Value) -> Value {
        if ty.bytes() == 8 {
            return self.compare_doubles(op, ty, a, b);
        }
        if self.extension == Extension::Avx2 {
            let (code, operands) = self.comparison(op, ty, a, b);
            return self.define(code, &operands);
        }
        self.set_condition(op, ty, a, b);
        self.define(EVEX_Vpmovm2d_zmm_kr, &[Operand::Register(CONDITION)])
    }

    pub fn set_condition(&mut self, op: Cmp, ty: Ty, a: Value, b: Value) {
        let (code, mut operands) = self.comparison(op, ty, a, b);
        operands.insert(0, Operand::Register(CONDITION));
        self.steps.push(WideStep::Plain(code, operands, Masking::None));
    }

    pub fn blend(&mut self, then: Value, otherwise: Value) -> Value {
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
