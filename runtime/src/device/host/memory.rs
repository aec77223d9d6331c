//! Allocates host memory.

use tensmith_ir::schedule::ALIGNMENT_BYTES;

use crate::device::{DeviceSlice, Memory};
use crate::pool::Pages;

/// From this size on, memory is mapped: it then costs nothing until touched, and goes back to the
/// system when freed, which the heap does not promise.
const MAPPED_FROM_BYTES: usize = 32 << 10;

/// Zeroed and aligned memory, if there is that much.
pub(in crate::device) fn allocate(bytes: u64) -> Option<Memory> {
    let len = usize::try_from(bytes).ok()?;
    if len >= MAPPED_FROM_BYTES {
        let mut pages = Pages::zeroed(len).ok()?;
        return Some(Memory::new(
            DeviceSlice { address: pages.as_mut_ptr().expose_provenance() as u64, bytes },
            pages,
        ));
    }
    let mut block = vec![0u8; len + ALIGNMENT_BYTES as usize];
    let whole = DeviceSlice::of_host_mut(&mut block);
    Some(Memory::new(whole.part(whole.address.wrapping_neg() % ALIGNMENT_BYTES, bytes), block))
}

/// The machine's memory, and the part of it that is free.
pub(super) fn total_and_free_bytes() -> (u64, u64) {
    #[cfg(target_os = "linux")]
    {
        // SAFETY: `sysconf` only reads, and gives -1 for what it does not know.
        let [page, total, free] = [libc::_SC_PAGESIZE, libc::_SC_PHYS_PAGES, libc::_SC_AVPHYS_PAGES]
            .map(|name| unsafe { libc::sysconf(name) } as u64);
        (total.saturating_mul(page), free.saturating_mul(page))
    }
    #[cfg(not(target_os = "linux"))]
    (isize::MAX as u64, 0)
}
