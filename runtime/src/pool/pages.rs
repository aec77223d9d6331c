//! Memory mapped straight from the operating system: each thread's scratch, and packed weights.
//!
//! Pages cost nothing until they are touched, start as zeros, and go back when they are dropped.

use std::cell::Cell;

use memmap2::MmapMut;

/// Scratch is reserved in steps so large that a thread seldom has to map it twice.
const SCRATCH_STEP_BYTES: usize = 8 << 20;
/// Scratch larger than this is given back after the region.
const SCRATCH_KEPT_BYTES: usize = 32 << 20;
const HUGE_PAGE_BYTES: usize = 2 << 20;

/// Calls `body` with `bytes` bytes of this thread's scratch. A nested call gets other bytes.
pub(super) fn with_scratch(bytes: usize, body: impl FnOnce(&mut [u8])) {
    thread_local!(static SCRATCH: Cell<Option<MmapMut>> = const { Cell::new(None) });
    let kept = SCRATCH.try_with(Cell::take).ok().flatten().filter(|map| map.len() >= bytes);
    let mut map = kept.unwrap_or_else(|| {
        let reserved = bytes.max(1).next_multiple_of(SCRATCH_STEP_BYTES);
        MmapMut::map_anon(reserved).unwrap_or_else(|e| panic!("cannot map {reserved} bytes of scratch: {e}"))
    });
    body(&mut map[..bytes]);
    if map.len() <= SCRATCH_KEPT_BYTES {
        // This fails only while the thread is ending, and then there is nobody to keep it for.
        let _ = SCRATCH.try_with(|scratch| scratch.set(Some(map)));
    }
}

/// Zeroed, page-aligned bytes, on huge pages as far as they fill them.
pub(crate) struct Pages {
    map: MmapMut,
    start: usize,
    len: usize,
}

impl Pages {
    pub(crate) fn zeroed(len: usize) -> std::io::Result<Pages> {
        if len < HUGE_PAGE_BYTES {
            return Ok(Pages { map: MmapMut::map_anon(len)?, start: 0, len });
        }
        let map = MmapMut::map_anon(len.saturating_add(HUGE_PAGE_BYTES))?;
        let start = map.as_ptr().addr().wrapping_neg() % HUGE_PAGE_BYTES;
        // Only a hint: a kernel without huge pages refuses it.
        #[cfg(target_os = "linux")]
        let _ = map.advise_range(memmap2::Advice::HugePage, start, len - len % HUGE_PAGE_BYTES);
        Ok(Pages { map, start, len })
    }

    pub(crate) fn len(&self) -> usize {
        self.len
    }

    pub(crate) fn as_ptr(&self) -> *const u8 {
        self.map[self.start..].as_ptr()
    }

    pub(crate) fn bytes_mut(&mut self) -> &mut [u8] {
        &mut self.map[self.start..][..self.len]
    }
}
