//! Each thread's scratch. It is mapped straight from the operating system, so it costs nothing until
//! it is touched, and goes back when the thread ends.

use std::cell::Cell;

use memmap2::MmapMut;

/// Scratch is reserved in steps so large that a thread seldom has to map it twice.
const SCRATCH_STEP_BYTES: usize = 8 << 20;
/// Scratch larger than this is given back after the region.
const SCRATCH_KEPT_BYTES: usize = 32 << 20;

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
