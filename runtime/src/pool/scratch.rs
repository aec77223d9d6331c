//! Each thread's scratch. It is mapped straight from the operating system, so it costs nothing until
//! it is touched, and goes back when the thread ends.

use std::cell::Cell;
use std::num::NonZeroUsize;

use memmap2::MmapMut;

/// Scratch grows in powers of two from this size, so that a thread seldom has to map it again.
const LEAST_BYTES: usize = 256 << 10;
/// Scratch larger than this is given back after the region.
const SCRATCH_KEPT_BYTES: usize = 32 << 20;

thread_local! {
    static SCRATCH: Cell<Option<MmapMut>> = const { Cell::new(None) };
    static SHORTFALL: Cell<Option<NonZeroUsize>> = const { Cell::new(None) };
}

#[repr(align(64))]
struct NoScratch([u8; 0]);

/// Calls `body` with `bytes` bytes of this thread's scratch, or notes a shortfall if the system has
/// none to give. A nested call gets other bytes.
pub(super) fn with_scratch(bytes: usize, body: impl FnOnce(&mut [u8])) {
    if bytes == 0 {
        return body(&mut NoScratch([]).0);
    }
    let kept = SCRATCH.try_with(Cell::take).ok().flatten().filter(|map| map.len() >= bytes);
    let Some(mut map) = kept.or_else(|| reserve(bytes)) else { return note_shortfall(bytes) };
    body(&mut map[..bytes]);
    if map.len() <= SCRATCH_KEPT_BYTES {
        // This fails only while the thread is ending, and then there is nobody to keep it for.
        let _ = SCRATCH.try_with(|scratch| scratch.set(Some(map)));
    }
}

fn reserve(bytes: usize) -> Option<MmapMut> {
    let reserved =
        if bytes > SCRATCH_KEPT_BYTES { bytes } else { bytes.next_power_of_two().max(LEAST_BYTES) };
    MmapMut::map_anon(reserved).ok()
}

#[cold]
pub(super) fn note_shortfall(bytes: usize) {
    SHORTFALL.set(NonZeroUsize::new(bytes));
}

/// The bytes of scratch that a region of this thread's could not get, if that has happened since the
/// last call. Some tasks of that region did not run, so what it wrote is not to be used.
#[inline]
pub fn take_shortfall() -> Option<usize> {
    SHORTFALL.take().map(NonZeroUsize::get)
}
