//! Memory with guard bytes on both sides, so that a kernel that strays is seen.

use tensmith_ir::{DType, Tensor};

use crate::Result;

/// More than any vector or tile that a kernel could write past an end.
pub(super) const GUARD_BYTES: usize = 1024;

/// NaN in every float dtype, so that a stray read and an unwritten output both spoil the answer.
const POISON: u8 = 0xff;

pub(super) struct Guarded(Tensor);

impl Guarded {
    /// `len` poisoned bytes.
    pub fn new(len: usize) -> Result<Guarded> {
        let mut memory = Tensor::zeros(DType::U8, &[len + 2 * GUARD_BYTES])?;
        memory.bytes_mut().fill(POISON);
        Ok(Guarded(memory))
    }

    /// A copy of `bytes`.
    pub fn holding(bytes: &[u8]) -> Result<Guarded> {
        let mut guarded = Guarded::new(bytes.len())?;
        guarded.bytes_mut().copy_from_slice(bytes);
        Ok(guarded)
    }

    pub fn bytes(&self) -> &[u8] {
        &self.0.bytes()[GUARD_BYTES..self.0.len() - GUARD_BYTES]
    }

    pub fn bytes_mut(&mut self) -> &mut [u8] {
        let end = self.0.len() - GUARD_BYTES;
        &mut self.0.bytes_mut()[GUARD_BYTES..end]
    }

    pub fn is_intact(&self) -> bool {
        let all = self.0.bytes();
        [&all[..GUARD_BYTES], &all[all.len() - GUARD_BYTES..]] == [&[POISON; GUARD_BYTES]; 2]
    }
}
