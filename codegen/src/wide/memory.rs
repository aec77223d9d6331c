//! Chooses the instructions that load and store lanes, and that pack and unpack narrow elements.
//!
//! Invariant: in a tail, AVX-512 masks every access with `k1`. AVX2 can mask only elements that fill a lane of 32 or 64 bits,
//! and passes narrower ones through a stack slot.

use iced_x86::Code::*;
use iced_x86::{Code, Register};

use super::select::{Extent, Selector};
use super::step::Operand::{Any, Def, Immediate, Use};
use super::step::{Elements, Masking, Operand, Value, WideStep};
use super::{Encodings, Extension, LaneSize};
use crate::lane::Storage;
use crate::plan::Caching;

/// The mask register of a tail.
pub(super) const TAIL: Register = Register::K1;
pub(super) const LOAD: Encodings = [VEX_Vmovups_ymm_ymmm256, EVEX_Vmovups_zmm_k1z_zmmm512];
pub(super) const STORE: Encodings = [VEX_Vmovups_ymmm256_ymm, EVEX_Vmovups_zmmm512_k1z_zmm];

const WIDEN_U16: Encodings = [VEX_Vpmovzxwd_ymm_xmmm128, EVEX_Vpmovzxwd_zmm_k1z_ymmm256];
const FROM_HALF: Encodings = [VEX_Vcvtph2ps_ymm_xmmm128, EVEX_Vcvtph2ps_zmm_k1z_ymmm256_sae];
const TO_HALF: Encodings = [VEX_Vcvtps2ph_xmmm128_ymm_imm8, EVEX_Vcvtps2ph_ymmm256_k1z_zmm_imm8_sae];
const NEAREST_EVEN: Operand = Immediate(0);

impl Selector<'_> {
    pub fn elements(&self, base: Value, size: usize, copy: usize) -> Elements {
        let Value::Input(input) = base else { unreachable!("a base is the same for every lane") };
        Elements { input, size, step: 1, ahead: (copy * self.lanes()) as i64 }
    }

    pub fn load(&mut self, storage: Storage, base: Value, copy: usize) -> Value {
        let encodings = match storage {
            _ if storage.bytes() == self.lane_size as usize => LOAD,
            _ if self.lane_size == LaneSize::Double => return self.load_doubled(storage, base, copy),
            Storage::U8 => [VEX_Vpmovzxbd_ymm_xmmm64, EVEX_Vpmovzxbd_zmm_k1z_xmmm128],
            Storage::I8 => [VEX_Vpmovsxbd_ymm_xmmm64, EVEX_Vpmovsxbd_zmm_k1z_xmmm128],
            Storage::U16 => WIDEN_U16,
            Storage::I16 => [VEX_Vpmovsxwd_ymm_xmmm128, EVEX_Vpmovsxwd_zmm_k1z_ymmm256],
            Storage::Whole(_) => LOAD,
        };
        self.read(self.extension.pick(encodings), self.elements(base, storage.bytes(), copy))
    }

    pub fn load_half(&mut self, base: Value, copy: usize) -> Value {
        self.read(self.extension.pick(FROM_HALF), self.elements(base, 2, copy))
    }

    fn has_masked_moves(&self, elements: Elements) -> bool {
        elements.size == self.lane_size as usize && self.lane_size != LaneSize::Byte
    }

    pub fn read(&mut self, code: Code, elements: Elements) -> Value {
        let memory = Operand::Elements(elements);
        match (self.extent, self.extension) {
            (Extent::Copies(_), _) => self.define(code, &[memory]),
            (Extent::Tail, Extension::Avx512) => self.define_masked(code, &[memory], Masking::Zero(TAIL)),
            _ if self.has_masked_moves(elements) => {
                self.define(VEX_Vmaskmovps_ymm_ymm_m256, &[Use(Value::TailMask, 4), memory])
            }
            _ => {
                self.steps.push(WideStep::LaneStage(elements));
                self.define(code, &[Operand::Staging])
            }
        }
    }

    pub fn store(&mut self, storage: Storage, base: Value, value: Value, copy: usize) -> Value {
        let size = storage.bytes();
        let (code, source) = match (size, self.extension) {
            (..8, _) if self.lane_size == LaneSize::Double => {
                return self.store_doubled(storage, base, value, copy);
            }
            (4, _) if self.stage.caching == Caching::Bypass && self.extent != Extent::Tail => {
                (self.extension.pick([VEX_Vmovntps_m256_ymm, EVEX_Vmovntps_m512_zmm]), Use(value, 4))
            }
            _ if size == self.lane_size as usize => (self.extension.pick(STORE), Use(value, 4)),
            (2, Extension::Avx512) => (EVEX_Vpmovdw_ymmm256_k1z_zmm, Use(value, 4)),
            (_, Extension::Avx512) => (EVEX_Vpmovdb_xmmm128_k1z_zmm, Use(value, 4)),
            (2, Extension::Avx2) => (VEX_Vmovups_xmmm128_xmm, Use(self.pack(value, size), size)),
            (_, Extension::Avx2) => (VEX_Vmovq_xmmm64_xmm, Use(self.pack(value, size), size)),
        };
        self.write(code, self.elements(base, size, copy), &[source]);
        value
    }

    pub fn store_half(&mut self, base: Value, value: Value, copy: usize) -> Value {
        self.write(
            self.extension.pick(TO_HALF),
            self.elements(base, 2, copy),
            &[Use(value, 4), NEAREST_EVEN],
        );
        value
    }

    pub fn write(&mut self, code: Code, elements: Elements, sources: &[Operand]) {
        let to = |targets: &[Operand]| [targets, sources].concat();
        let memory = Operand::Elements(elements);
        match (self.extent, self.extension) {
            (Extent::Copies(_), _) => self.steps.push(WideStep::Plain(code, to(&[memory]), Masking::None)),
            (Extent::Tail, Extension::Avx512) => {
                self.steps.push(WideStep::Plain(code, to(&[memory]), Masking::Merge(TAIL)))
            }
            _ if self.has_masked_moves(elements) => {
                self.steps.push(WideStep::Plain(
                    VEX_Vmaskmovps_m256_ymm_ymm,
                    to(&[memory, Use(Value::TailMask, 4)]),
                    Masking::None,
                ));
            }
            _ => self.steps.extend([
                WideStep::Plain(code, to(&[Operand::Staging]), Masking::None),
                WideStep::Unstage(elements),
            ]),
        }
    }

    /// The low `size` bytes of each lane, side by side. AVX-512 needs it only for 2.
    fn pack(&mut self, value: Value, size: usize) -> Value {
        if self.extension == Extension::Avx512 {
            return self.narrowed(EVEX_Vpmovdw_ymmm256_k1z_zmm, &[Use(value, 4)]);
        }
        let halves = self.define(VEX_Vpshufb_ymm_ymm_ymmm256, &[Use(value, 4), Any(Value::LowBytes(size))]);
        self.define(VEX_Vpermd_ymm_ymm_ymmm256, &[Use(Value::JoinHalves(size), 4), Any(halves)])
    }

    /// An instruction that gives two bytes for each lane.
    pub fn narrowed(&mut self, code: Code, operands: &[Operand]) -> Value {
        let result = self.local();
        self.steps.push(WideStep::Plain(code, [&[Def(result, 2)], operands].concat(), Masking::None));
        result
    }

    pub fn widen_half(&mut self, bits: Value) -> Value {
        let packed = self.pack(bits, 2);
        self.define(self.extension.pick(FROM_HALF), &[Use(packed, 2)])
    }

    pub fn round_to_half(&mut self, value: Value) -> Value {
        let packed = self.narrowed(self.extension.pick(TO_HALF), &[Use(value, 4), NEAREST_EVEN]);
        self.define(self.extension.pick(WIDEN_U16), &[Use(packed, 2)])
    }
}
