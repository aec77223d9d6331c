//! Chooses AVX2 instructions for a stage with lanes of one byte, such as the logic of masks.
//!
//! Invariant: a lane has the low byte of its 32-bit value, and nothing that is stored depends on the others.

use iced_x86::Code::*;

use super::select::Selector;
use super::step::Operand::{Any, Use};
use super::step::Value;
use crate::lane::{Bin, Cmp, Id, Node, Op, Storage, Ty};

/// Whether there are instructions for a node.
pub(super) fn fits(nodes: &[Node], node: &Node) -> bool {
    let is_unsigned_byte = |&id: &Id| matches!(nodes[id].op, Op::Load(Storage::U8) | Op::Const(..=255));
    match node.op {
        Op::Const(_) | Op::Given(_) => true,
        Op::Load(storage) | Op::Store(storage) => storage.bytes() == 1,
        Op::Bin(Bin::And | Bin::Or | Bin::Xor | Bin::Add | Bin::Sub) | Op::Select => node.ty == Ty::I32,
        Op::Cmp(_) => nodes[node.args[0]].ty == Ty::I32 && node.args.iter().all(is_unsigned_byte),
        _ => false,
    }
}

/// The low byte of `bits`, in every lane.
pub(super) fn splat(bits: u64) -> Value {
    Value::Splat(u32::from_le_bytes([bits as u8; 4]))
}

impl Selector<'_> {
    /// An operation that [`fits`], and is neither a load nor a store.
    pub fn on_bytes(&mut self, op: Op, operands: &[Value]) -> Value {
        match (op, operands) {
            (Op::Bin(Bin::Add), &[a, b]) => self.apply(VEX_Vpaddb_ymm_ymm_ymmm256, a, b),
            (Op::Bin(Bin::Sub), &[a, b]) => self.apply(VEX_Vpsubb_ymm_ymm_ymmm256, a, b),
            (Op::Bin(bitwise), &[a, b]) => self.binary(bitwise, Ty::I32, a, b),
            (Op::Cmp(Cmp::Eq), &[a, b]) => self.apply(VEX_Vpcmpeqb_ymm_ymm_ymmm256, a, b),
            (Op::Cmp(_), &[a, b]) => {
                let greater = self.apply(VEX_Vpmaxub_ymm_ymm_ymmm256, b, a);
                let is_not_less = self.apply(VEX_Vpcmpeqb_ymm_ymm_ymmm256, greater, a);
                self.binary(Bin::Xor, Ty::I32, is_not_less, Value::Splat(u32::MAX))
            }
            (Op::Select, &[mask, then, otherwise]) => {
                self.define(VEX_Vpblendvb_ymm_ymm_ymmm256_ymm, &[Use(otherwise, 4), Any(then), Use(mask, 4)])
            }
            _ => unreachable!("{op:?} does not fit lanes of bytes"),
        }
    }
}
