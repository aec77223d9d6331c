//! Large blocks of memory, mapped straight from the operating system, on huge pages.
//!
//! Huge pages fill several times faster than small ones, and are streamed without misses in the
//! address cache. Most weights are smaller than a few of them, so weights share large mappings.
//!
//! Invariant: no two [`Pages`] of a mapping have a small page in common, and none is ever handed out twice.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::thread::JoinHandle;

use memmap2::{MmapOptions, MmapRaw};
use tensmith_ir::fork::Lock;

use super::Pool;

/// No system has larger small pages.
const PAGE_BYTES: usize = if cfg!(target_arch = "x86_64") { 4 << 10 } else { 64 << 10 };
const HUGE_PAGE_BYTES: usize = 2 << 20;
/// Pages cost nothing until they are touched, but they count against limits on address space. So each
/// mapping is this many times the last one, or the weight that it starts with, within the bounds below.
const GROWTH: usize = 4;
const LEAST_MAPPING_BYTES: usize = 128 << 10;
const MOST_MAPPING_BYTES: usize = 128 << 20;
/// Fewer huge pages are not worth a thread.
const FEWEST_PAGES_AHEAD: usize = 4;

/// Hands out [`Pages`], one after another, from the newest mapping.
#[derive(Debug, Default)]
pub(crate) struct Arena(Lock<Newest>);

#[derive(Debug, Default)]
struct Newest {
    mapping: Weak<MmapRaw>,
    used_bytes: usize,
    /// How many huge pages, from the first on, need no more filling.
    filled: usize,
    /// The addresses that are left, if the arena was lent its memory and maps none.
    lent: Option<Range<usize>>,
    /// A thread that fills pages ahead, and the flag that stops it.
    filler: Option<(JoinHandle<()>, Arc<AtomicBool>)>,
}

/// Memory that is being provided for weights that are still to be packed. That can take as long as planning does,
/// above all in a virtual machine. What is unused when this is dropped goes back.
#[derive(Debug)]
pub struct Room {
    arena: Arc<Arena>,
    _mapping: Arc<MmapRaw>,
}

/// Bytes that start as zeros, are aligned to a page, and go back to the system when dropped. Lent bytes
/// start as they were, and stay.
pub(crate) struct Pages {
    /// Without one, `start` is an address.
    mapping: Option<Arc<MmapRaw>>,
    start: usize,
    len: usize,
}

impl Arena {
    /// An arena that hands out these bytes.
    ///
    /// # Safety
    /// They are initialised, and nothing else uses them while its pages live.
    pub(crate) unsafe fn within(start: *mut u8, len: usize) -> Arena {
        let arena = Arena::default();
        arena.0.lock().lent = Some(start.expose_provenance()..start.addr() + len);
        arena
    }

    /// Has a thread fill about `len` bytes of a new arena, until pages are first asked for.
    pub(crate) fn make_room(self: &Arc<Arena>, len: usize) -> Option<Room> {
        let (mut newest, pages) = (self.0.lock(), len.min(MOST_MAPPING_BYTES) / HUGE_PAGE_BYTES);
        let is_new = newest.mapping.strong_count() == 0 && newest.used_bytes == 0 && newest.lent.is_none();
        if !cfg!(target_os = "linux") || !is_new || pages < FEWEST_PAGES_AHEAD {
            return None;
        }
        let mapping = map(len.saturating_mul(GROWTH).min(MOST_MAPPING_BYTES)).ok()?;
        let is_stopped = Arc::new(AtomicBool::new(false));
        let (must_stop, filled) = (is_stopped.clone(), mapping.clone());
        let fill_ahead = move || {
            for page in (0..pages).take_while(|_| !must_stop.load(Relaxed)) {
                // SAFETY: the byte is in the mapping, of which nothing is handed out until this thread has ended.
                // Unlike `fill`, a write does not hold up other threads that map memory.
                unsafe { filled.as_mut_ptr().add(page * HUGE_PAGE_BYTES).write_volatile(0) };
            }
        };
        newest.filler = Some((std::thread::Builder::new().spawn(fill_ahead).ok()?, is_stopped));
        newest.mapping = Arc::downgrade(&mapping);
        Some(Room { arena: self.clone(), _mapping: mapping })
    }

    /// New pages, which the caller is about to write in full.
    pub(crate) fn zeroed(&self, len: usize, pool: &Pool) -> std::io::Result<Pages> {
        let mut newest = self.0.lock();
        newest.stop_filling();
        if let Some(left) = &mut newest.lent {
            let start = left.start;
            left.start = start
                .checked_add(len)
                .filter(|&end| end <= left.end)
                .ok_or(std::io::ErrorKind::OutOfMemory)?;
            return Ok(Pages { mapping: None, start, len });
        }
        // Only Linux has the huge pages that sharing is for. Windows would charge for all the room to grow, and
        // neither it nor macOS takes back part of a mapping at once.
        if !cfg!(target_os = "linux") {
            return Pages::zeroed(len);
        }
        let mapping = match newest.mapping.upgrade() {
            Some(mapping) if len <= mapping.len() - newest.used_bytes => mapping,
            full => {
                let wanted = full.map_or(0, |full| full.len()).max(len).saturating_mul(GROWTH);
                let reserved = wanted.clamp(LEAST_MAPPING_BYTES, MOST_MAPPING_BYTES).max(len);
                // Near a limit on address space, what is needed may fit where room to grow does not.
                let mapping = map(reserved).or_else(|_| map(len))?;
                newest.release_unused();
                *newest = Newest { mapping: Arc::downgrade(&mapping), ..Newest::default() };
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
        Ok(Pages { mapping: Some(mapping), start, len })
    }
}

impl Newest {
    fn stop_filling(&mut self) {
        if let Some((filler, is_stopped)) = self.filler.take() {
            is_stopped.store(true, Relaxed);
            filler.join().expect("filling does not panic");
        }
    }

    /// Gives back the huge pages that were filled ahead and not needed.
    fn release_unused(&mut self) {
        self.filled = self.filled.min(self.used_bytes.div_ceil(HUGE_PAGE_BYTES));
        #[cfg(target_os = "linux")]
        if let Some(mapping) = self.mapping.upgrade() {
            let end = self.used_bytes.next_multiple_of(HUGE_PAGE_BYTES).min(mapping.len());
            // SAFETY: none of these pages has been handed out.
            let _ = unsafe {
                mapping.unchecked_advise_range(memmap2::UncheckedAdvice::DontNeed, end, mapping.len() - end)
            };
        }
    }
}

impl Drop for Room {
    fn drop(&mut self) {
        let mut newest = self.arena.0.lock();
        newest.stop_filling();
        newest.release_unused();
    }
}

/// Has the system provide a huge page now. It is only a hint, and changes no byte.
#[cfg_attr(not(target_os = "linux"), allow(unused_variables))]
fn fill(mapping: &MmapRaw, page: usize) {
    #[cfg(target_os = "linux")]
    let _ = mapping.advise_range(memmap2::Advice::PopulateWrite, page * HUGE_PAGE_BYTES, HUGE_PAGE_BYTES);
}

/// Maps at least `len` bytes, on huge pages as far as `len` fills them.
fn map(len: usize) -> std::io::Result<Arc<MmapRaw>> {
    let huge_bytes = len - len % HUGE_PAGE_BYTES;
    // Linux aligns a mapping to a huge page if its length is a multiple of one.
    let unit = if huge_bytes > 0 { HUGE_PAGE_BYTES } else { PAGE_BYTES };
    let len = len.max(1).checked_next_multiple_of(unit).unwrap_or(usize::MAX);
    let mapping = MmapRaw::from(MmapOptions::new().len(len).map_anon()?);
    if huge_bytes > 0 {
        // Only a hint: a kernel without huge pages refuses it.
        #[cfg(target_os = "linux")]
        let _ = mapping.advise_range(memmap2::Advice::HugePage, 0, huge_bytes);
    }
    Ok(Arc::new(mapping))
}

impl Pages {
    /// A mapping of its own, on huge pages as far as it fills them.
    pub(crate) fn zeroed(len: usize) -> std::io::Result<Pages> {
        Ok(Pages { mapping: Some(map(len)?), start: 0, len })
    }

    pub(crate) fn as_mut_ptr(&mut self) -> *mut u8 {
        self.bytes_mut().as_mut_ptr()
    }

    pub(crate) fn len(&self) -> usize {
        self.len
    }

    pub(crate) fn as_ptr(&self) -> *const u8 {
        self.first()
    }

    fn first(&self) -> *mut u8 {
        let lent = std::ptr::with_exposed_provenance_mut(self.start);
        self.mapping.as_ref().map_or(lent, |mapping| mapping.as_mut_ptr().wrapping_add(self.start))
    }

    pub(crate) fn bytes_mut(&mut self) -> &mut [u8] {
        // SAFETY: these bytes belong to `self` alone.
        unsafe { std::slice::from_raw_parts_mut(self.first(), self.len) }
    }
}

#[cfg(target_os = "linux")]
impl Drop for Pages {
    /// Gives the pages back now, since the mapping may live on.
    fn drop(&mut self) {
        let Some(mapping) = &self.mapping else { return };
        // SAFETY: these pages belong to `self` alone, and nobody reads them again.
        let _ = unsafe {
            mapping.unchecked_advise_range(memmap2::UncheckedAdvice::DontNeed, self.start, self.len)
        };
    }
}

#[test]
fn dropping_pages_leaves_their_neighbours_alone() {
    let (arena, pool) = (Arena::default(), Pool::new(3).unwrap());
    let mut all =
        [100, 5000, 0, 3 << 20, MOST_MAPPING_BYTES + 1, 7].map(|len| Some(arena.zeroed(len, &pool).unwrap()));
    for pages in all.iter_mut().flatten().filter(|pages| pages.len() < MOST_MAPPING_BYTES) {
        assert!(
            pages.as_ptr().addr().is_multiple_of(4096) && pages.bytes_mut().iter().all(|&byte| byte == 0)
        );
        pages.bytes_mut().fill(1);
    }
    (all[1], all[2], all[4]) = (None, None, None);
    assert!(all.iter_mut().flatten().all(|pages| pages.bytes_mut().iter().all(|&byte| byte == 1)));
    assert!(arena.zeroed(usize::MAX, &pool).is_err());
}

#[cfg(target_os = "linux")]
#[test]
fn room_is_used_first_and_only_its_unused_pages_go_back() {
    let (arena, pool) = (Arc::new(Arena::default()), Pool::new(2).unwrap());
    let room = arena.make_room(16 * HUGE_PAGE_BYTES).unwrap();
    assert!(arena.make_room(16 * HUGE_PAGE_BYTES).is_none());
    let mut pages = arena.zeroed(3 << 20, &pool).unwrap();
    assert_eq!(pages.as_ptr(), room._mapping.as_ptr());
    pages.bytes_mut().fill(1);
    let after_them = pages.as_mut_ptr().wrapping_add(2 * HUGE_PAGE_BYTES);
    // SAFETY: the byte is in the mapping, which `pages` keeps, and nothing else uses it.
    unsafe {
        after_them.write_volatile(1);
        drop(room);
        assert_eq!(after_them.read_volatile(), 0);
    }
    assert!(pages.bytes_mut().iter().all(|&byte| byte == 1));
}

#[test]
fn an_arena_reserves_in_proportion_to_what_it_holds() {
    let arena = Arena::default();
    let pool = Pool::new(1).unwrap();
    let mut held = Vec::new();
    for count in 1..100 {
        held.push(arena.zeroed(PAGE_BYTES * 16, &pool).unwrap());
        assert!(
            held[count - 1].mapping.as_ref().unwrap().len() <= GROWTH * count * PAGE_BYTES * 16,
            "{count} weights"
        );
    }
}
