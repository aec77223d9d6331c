//! The memory of a soft device: bounded, poisoned, and at addresses that the host cannot follow.
//!
//! Invariant: an address is never given out twice, and blocks do not adjoin, so a stale or a stray
//! address lies in no block. As on a GPU with virtual memory, freed bytes never fragment.

use std::collections::BTreeMap;
use std::sync::Arc;

use tensmith_ir::fork::{Guard, Lock};
use tensmith_schedule::ALIGNMENT_BYTES;

use crate::device::{Contents, DeviceError, DeviceSlice, Memory, POISON, host};

/// No processor maps addresses this high.
const FIRST_ADDRESS: u64 = 1 << 62;

pub(super) struct Arena {
    pub name: String,
    pub capacity_bytes: u64,
    ledger: Lock<Ledger>,
}

#[derive(Default)]
pub(super) struct Ledger {
    /// The host memory behind each block, by device address.
    blocks: BTreeMap<u64, Memory>,
    addresses_used: u64,
    pub used_bytes: u64,
    pub high_water_bytes: u64,
}

impl Arena {
    pub fn new(name: String, capacity_bytes: u64) -> Arena {
        Arena { name, capacity_bytes, ledger: Lock::default() }
    }

    pub fn ledger(&self) -> Guard<'_, Ledger> {
        self.ledger.lock()
    }

    pub fn allocate(self: &Arc<Arena>, bytes: u64, contents: Contents) -> Result<Memory, DeviceError> {
        let padded = bytes.checked_next_multiple_of(ALIGNMENT_BYTES).unwrap_or(u64::MAX);
        let mut ledger = self.ledger();
        let free = self.capacity_bytes - ledger.used_bytes;
        let backing = (padded <= free).then(|| host::memory::allocate(bytes)).flatten();
        let backing = backing.ok_or_else(|| DeviceError::OutOfMemory {
            device: self.name.clone(),
            needed: padded,
            free,
        })?;
        let (address, pointer) = (FIRST_ADDRESS + ledger.addresses_used, backing.slice().host_pointer());
        ledger.blocks.insert(address, backing);
        ledger.addresses_used += padded + ALIGNMENT_BYTES;
        ledger.used_bytes += padded;
        ledger.high_water_bytes = ledger.high_water_bytes.max(ledger.used_bytes);
        drop(ledger);
        if contents == Contents::Unspecified {
            // SAFETY: the block has `bytes` bytes, and nobody else knows its address yet.
            unsafe { pointer.write_bytes(POISON, bytes as usize) };
        }
        Ok(Memory::new(DeviceSlice { address, bytes }, Block { arena: self.clone(), address, padded }))
    }

    /// The host memory behind `slice`, which must lie within one block.
    pub fn translate(&self, slice: DeviceSlice) -> Result<DeviceSlice, DeviceError> {
        let ledger = self.ledger();
        match ledger.blocks.range(..=slice.address).next_back() {
            Some((start, block))
                if (slice.address - start).saturating_add(slice.bytes) <= block.slice().bytes =>
            {
                Ok(block.slice().part(slice.address - start, slice.bytes))
            }
            _ if slice.bytes == 0 => Ok(DeviceSlice::default()),
            _ => Err(self.out_of_bounds(format!(
                "{} bytes at {:#x} are not within an allocation",
                slice.bytes, slice.address
            ))),
        }
    }

    pub fn out_of_bounds(&self, access: String) -> DeviceError {
        DeviceError::OutOfBounds { device: self.name.clone(), access }
    }
}

struct Block {
    arena: Arc<Arena>,
    address: u64,
    padded: u64,
}

impl Drop for Block {
    fn drop(&mut self) {
        let mut ledger = self.arena.ledger();
        ledger.blocks.remove(&self.address);
        ledger.used_bytes -= self.padded;
    }
}
