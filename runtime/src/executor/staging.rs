//! Holds weights that are in a file for the short time that it takes to pack or convert them.
//!
//! New pages cost more than the reading does, so one weight's memory is used again for the next.

use std::sync::{Mutex, OnceLock, PoisonError};

use tensmith_ir::{Tensor, TensorError};

use super::RunError;
use crate::device::{Contents, Device, Memory};

/// How much of a weight one task reads.
const PIECE_BYTES: usize = 512 << 10;
/// A block that is over this many times too large is given back, or it would add to the peak to the end.
const MOST_SLACK: u64 = 2;
/// A block of up to this size adds too little to the peak to matter.
const SMALL_BLOCK_BYTES: u64 = 4 << 20;

#[derive(Default)]
pub(super) struct Staging {
    spare: Vec<Memory>,
}

impl Staging {
    /// Memory of `host` that starts with the bytes of `weight`.
    pub fn load(&mut self, weight: &Tensor, host: &dyn Device) -> Result<Memory, RunError> {
        let memory = self.block(weight.size_bytes() as u64, host)?;
        // SAFETY: the block is host memory of at least this size, which nothing else refers to.
        let bytes =
            unsafe { std::slice::from_raw_parts_mut(memory.slice().host_pointer(), weight.size_bytes()) };
        read(weight, bytes, host)?;
        Ok(memory)
    }

    pub fn give_back(&mut self, memory: Memory) {
        self.spare.push(memory);
    }

    fn block(&mut self, bytes: u64, host: &dyn Device) -> Result<Memory, RunError> {
        let suitable = bytes..=bytes.saturating_mul(MOST_SLACK).max(SMALL_BLOCK_BYTES);
        match self.spare.iter().position(|block| suitable.contains(&block.slice().bytes)) {
            Some(position) => Ok(self.spare.swap_remove(position)),
            None => {
                self.spare.clear();
                Ok(host.allocate(bytes, Contents::Unspecified)?)
            }
        }
    }
}

fn read(weight: &Tensor, into: &mut [u8], host: &dyn Device) -> Result<(), TensorError> {
    let Some(pool) = host.thread_pool() else { return weight.read_bytes(0, into) };
    let pieces: Vec<Mutex<&mut [u8]>> = into.chunks_mut(PIECE_BYTES).map(Mutex::new).collect();
    let failure = OnceLock::new();
    pool.for_each(pieces.len(), 0, |index, _| {
        let mut piece = pieces[index].lock().unwrap_or_else(PoisonError::into_inner);
        if let Err(error) = weight.read_bytes(index * PIECE_BYTES, &mut piece) {
            failure.get_or_init(|| error);
        }
    });
    failure.into_inner().map_or(Ok(()), Err)
}
