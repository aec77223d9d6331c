//! Checks a kernel against the invariants that code generators rely on.

use tensmith_ir::DType;

use super::{Address, Affine, Instr, InstrKind, Kernel, LoopSet, Reg};

impl Kernel {
    /// Why the kernel is malformed, if it is.
    pub fn verify(&self) -> Result<(), String> {
        if self.parallel.is_empty() {
            return Err("it has no parallel loop".into());
        }
        if self.extents().count() > LoopSet::CAPACITY {
            return Err(format!("it has more than {} loops", LoopSet::CAPACITY));
        }
        if self.is_epilogue() && !self.serial.is_empty() {
            return Err("it has both a tile and serial loops".into());
        }
        for (position, instr) in self.body.iter().enumerate() {
            if let Some(operand) = instr.kind.operands().into_iter().find(|operand| operand.0 >= position) {
                return Err(format!("value {position} reads value {}, which is not before it", operand.0));
            }
            self.verify_instr(instr).map_err(|cause| format!("value {position} {cause}"))?;
        }
        for (position, store) in self.stores.iter().enumerate() {
            if store.operands().any(|operand| operand.0 >= self.body.len()) {
                return Err(format!("store {position} reads a value that does not exist"));
            }
            self.verify_access(&store.address, self.dtype(store.value))
                .map_err(|cause| format!("store {position} {cause}"))?;
        }
        Ok(())
    }

    fn dtype(&self, value: Reg) -> DType {
        self.body[value.0].dtype
    }

    fn verify_instr(&self, Instr { dtype, kind }: &Instr) -> Result<(), String> {
        let is_own = |value: &Reg| self.dtype(*value) == *dtype;
        let is_typed = match kind {
            InstrKind::Const(number) => number.dtype() == *dtype,
            InstrKind::Index(affine) => {
                self.verify_affine(affine)?;
                *dtype == DType::I64
            }
            InstrKind::Load(address) => return self.verify_access(address, *dtype),
            InstrKind::Tile => matches!(dtype, DType::F32 | DType::F64 | DType::I32),
            InstrKind::Unary(..) | InstrKind::Binary(..) | InstrKind::Reduce(..) | InstrKind::Scan(..) => {
                !dtype.is_half() && kind.operands().iter().all(is_own)
            }
            InstrKind::Compare(_, a, b) => {
                *dtype == DType::Bool && self.dtype(*a) == self.dtype(*b) && !self.dtype(*a).is_half()
            }
            InstrKind::Select(condition, a, b) => {
                self.dtype(*condition) == DType::Bool && is_own(a) && is_own(b)
            }
            InstrKind::Cast(_) => true,
            InstrKind::CheckedDivisor(divisor) => is_own(divisor),
            InstrKind::Bitcast(x) => self.dtype(*x).size_bytes() == dtype.size_bytes(),
            InstrKind::CheckedIndex { index, .. } => *dtype == DType::I64 && is_own(index),
        };
        if is_typed {
            Ok(())
        } else {
            Err(format!("is {dtype}, which does not suit its operation or operands"))
        }
    }

    fn verify_access(&self, address: &Address, dtype: DType) -> Result<(), String> {
        self.verify_affine(&address.affine)?;
        if self.buffers.get(address.buffer) != Some(&dtype) {
            return Err(format!("is {dtype}, and buffer {} is not", address.buffer));
        }
        if address.indirect.is_some_and(|index| self.dtype(index) != DType::I64) {
            return Err("has an index that is not i64".into());
        }
        Ok(())
    }

    fn verify_affine(&self, affine: &Affine) -> Result<(), String> {
        let loops = self.extents().count();
        if affine.strides.len() != loops {
            return Err(format!("has {} strides for {loops} loops", affine.strides.len()));
        }
        Ok(())
    }
}
