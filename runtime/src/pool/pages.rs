//! Large blocks of memory, mapped straight from the operating system, on huge pages.
//!
//! Huge pages fill several times faster than small ones, and are streamed without misses in the
//! address cache. Most weights are smaller than a few of them, so weights share large mappings.
//!
//! Invariant: no two [`Pages`] have a small page in common, and none is ever handed out twice.

use std::ops::Range;
use std::sync::{Arc, Mutex, PoisonError, Weak};

use memmap2::{MmapOptions, MmapRaw};

use super::Pool;

/// No system has larger small pages.
const PAGE_BYTES: usize = if cfg!(target_arch = "x86_64") { 4 << 10 } else { 64 << 10 };
const HUGE_PAGE_BYTES: usize = 2 << 20;
/// Address space only: a mapping's pages cost nothing until they are touched.
const MAPPING_BYTES: usize = 128 << 20;

/// Hands out [`Pages`], one after another, from the newest mapping.
#[derive(Debug, Default)]
pub(crate) struct Arena(Mutex<Newest>);

#[derive(Debug, Default)]
struct Newest {
    mapping: Weak<MmapRaw>,
    used_bytes: usize,
    /// How many huge pages, from the first on, need no more filling.
    filled: usize,
}

/// Bytes that start as zeros, are aligned to a page, and go back to the system when dropped.
pub(crate) struct Pages {
    mapping: Arc<MmapRaw>,
    start: usize,
    len: usize,
}

impl Arena {
    /// New pages, which the caller is about to write in full.
    pub(crate) fn zeroed(&self, len: usize, pool: &Pool) -> std::io::Result<Pages> {
        let mut newest = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let mapping =
            match newest.mapping.upgrade().filter(|mapping| len <= mapping.len() - newest.used_bytes) {
                Some(mapping) => mapping,
                None => {
                    // The start stays on small pages, so that a small program takes little memory.
                    let reserved = len.max(MAPPING_BYTES);
                    let mapping = map(reserved, HUGE_PAGE_BYTES / 2..reserved)?;
                    *newest = Newest { mapping: Arc::downgrade(&mapping), used_bytes: 0, filled: 1 };
                    mapping
                }
            };
        let start = newest.used_bytes;
        newest.used_bytes += len.next_multiple_of(PAGE_BYTES);

        // Threads that pack one weight would all wait for the same huge page to be cleared. So each
        // clears one of its own first, even if that runs a little ahead of what is needed.
        let (first, needed) = (newest.filled, newest.used_bytes.div_ceil(HUGE_PAGE_BYTES));
        let wanted = needed.saturating_sub(first).next_multiple_of(pool.threads());
        let end = (first + wanted).min(needed + needed / 8).min(mapping.len() / HUGE_PAGE_BYTES).max(first);
        newest.filled = end;
        drop(newest);
        pool.for_each(end - first, 0, |page, _| fill(&mapping, first + page));
        Ok(Pages { mapping, start, len })
    }
}

/// Has the system provide a huge page now. It is only a hint, and changes no byte.
#[cfg_attr(not(target_os = "linux"), allow(unused_variables))]
fn fill(mapping: &MmapRaw, page: usize) {
    #[cfg(target_os = "linux")]
    let _ = mapping.advise_range(memmap2::Advice::PopulateWrite, page * HUGE_PAGE_BYTES, HUGE_PAGE_BYTES);
}

/// Maps at least `len` bytes, and asks for huge pages in the range `huge` of them.
fn map(len: usize, huge: Range<usize>) -> std::io::Result<Arc<MmapRaw>> {
    // Linux aligns a mapping to a huge page if its length is a multiple of one.
    let len = len.max(1).checked_next_multiple_of(HUGE_PAGE_BYTES).unwrap_or(usize::MAX);
    let mapping = MmapRaw::from(MmapOptions::new().len(len).map_anon()?);
    if !huge.is_empty() {
        // Only a hint: a kernel without huge pages refuses it.
        #[cfg(target_os = "linux")]
        let _ = mapping.advise_range(memmap2::Advice::HugePage, huge.start, huge.len());
    }
    Ok(Arc::new(mapping))
}

impl Pages {
    /// A mapping of its own, on huge pages as far as it fills them.
    pub(crate) fn zeroed(len: usize) -> std::io::Result<Pages> {
        Ok(Pages { mapping: map(len, 0..len - len % HUGE_PAGE_BYTES)?, start: 0, len })
    }

    pub(crate) fn as_mut_ptr(&mut self) -> *mut u8 {
        self.bytes_mut().as_mut_ptr()
    }

    pub(crate) fn len(&self) -> usize {
        self.len
    }

    pub(crate) fn as_ptr(&self) -> *const u8 {
        self.mapping.as_ptr().wrapping_add(self.start)
    }

    pub(crate) fn bytes_mut(&mut self) -> &mut [u8] {
        // SAFETY: these bytes of the mapping belong to `self` alone.
        unsafe { std::slice::from_raw_parts_mut(self.mapping.as_mut_ptr().add(self.start), self.len) }
    }
}

#[cfg(unix)]
impl Drop for Pages {
    /// Gives the pages back now, since the mapping may live on.
    fn drop(&mut self) {
        // SAFETY: these pages belong to `self` alone, and nobody reads them again.
        let _ = unsafe {
            self.mapping.unchecked_advise_range(memmap2::UncheckedAdvice::DontNeed, self.start, self.len)
        };
    }
}

#[test]
fn dropping_pages_leaves_their_neighbours_alone() {
    let (arena, pool) = (Arena::default(), Pool::new(3).unwrap());
    let mut all =
        [100, 5000, 0, 3 << 20, MAPPING_BYTES + 1, 7].map(|len| Some(arena.zeroed(len, &pool).unwrap()));
    for pages in all.iter_mut().flatten().filter(|pages| pages.len() < MAPPING_BYTES) {
        assert!(
            pages.as_ptr().addr().is_multiple_of(4096) && pages.bytes_mut().iter().all(|&byte| byte == 0)
        );
        pages.bytes_mut().fill(1);
    }
    (all[1], all[2], all[4]) = (None, None, None);
    assert!(all.iter_mut().flatten().all(|pages| pages.bytes_mut().iter().all(|&byte| byte == 1)));
    assert!(arena.zeroed(usize::MAX, &pool).is_err());
}
