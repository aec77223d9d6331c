//! Hands the memory of outputs that have been dropped to later runs.
//!
//! The system clears new memory page by page. For a large output that a run only
//! copies, such as a cache of keys, that takes several times as long as the copy.

use std::sync::{Arc, Weak};

use super::{SharedBytes, Storage, Tensor, TensorError, check_length};
use crate::DType;
use crate::fork::Lock;

/// The allocator keeps smaller blocks by itself.
const LEAST_RECYCLED_BYTES: usize = 32 << 10;
/// A block has room for its tensor to grow by one part in this many. Pages that are never touched cost nothing.
const ROOM_TO_GROW: usize = 4;
/// A block that so many runs have had no use for is freed.
const MOST_IDLE_RUNS: u64 = 2;

/// The bytes of an owned tensor.
#[derive(Clone)]
pub(super) struct Owned {
    pub bytes: Vec<u8>,
    /// Where they go when they are dropped, if that still exists.
    home: Weak<Lock<Idle>>,
}

/// Keeps the memory of the tensors that it made, once they are dropped, up to a limit.
pub struct Recycler(Arc<Lock<Idle>>);

#[derive(Default)]
struct Idle {
    /// Each with the number of runs at which it came back, the latest last.
    blocks: Vec<(Vec<u8>, u64)>,
    bytes: usize,
    limit_bytes: usize,
    runs: u64,
}

impl Recycler {
    /// One that keeps nothing until it is given a [limit](Recycler::end_run).
    #[expect(clippy::new_without_default, reason = "it has one user")]
    pub fn new() -> Recycler {
        Recycler(Arc::default())
    }

    /// An empty vector with room for `bytes`, if there is that much memory.
    pub fn room_for(&self, bytes: usize) -> Option<Vec<u8>> {
        let new = |bytes: usize| {
            let mut block = Vec::new();
            block.try_reserve_exact(bytes).ok().map(|()| block)
        };
        if bytes < LEAST_RECYCLED_BYTES {
            return new(bytes);
        }
        let roomy = bytes.saturating_add(bytes / ROOM_TO_GROW);
        let idle = self.0.lock().take(bytes, roomy);
        idle.or_else(|| new(roomy)).or_else(|| {
            self.release();
            new(bytes)
        })
    }

    /// A tensor that takes over `bytes`, in which its elements are all from `start` on, and gives them back.
    pub fn tensor(
        &self,
        dtype: DType,
        shape: Vec<usize>,
        bytes: Vec<u8>,
        start: usize,
    ) -> Result<Tensor, TensorError> {
        let range = start.min(bytes.len())..bytes.len();
        check_length(dtype, &shape, range.len())?;
        let home =
            if bytes.capacity() < LEAST_RECYCLED_BYTES { Weak::new() } else { Arc::downgrade(&self.0) };
        Ok(Tensor { dtype, shape, storage: Storage::Owned(Arc::new(Owned { bytes, home })), range })
    }

    /// Frees what has long been idle, and keeps at most `limit_bytes` from now on.
    pub fn end_run(&self, limit_bytes: usize) {
        let mut idle = self.0.lock();
        idle.runs += 1;
        idle.limit_bytes = limit_bytes;
        let runs = idle.runs;
        while idle.bytes > limit_bytes
            || idle.blocks.first().is_some_and(|(_, since)| since + MOST_IDLE_RUNS <= runs)
        {
            idle.remove(0);
        }
    }

    /// The bytes that are kept.
    pub fn idle_bytes(&self) -> usize {
        self.0.lock().bytes
    }

    /// Frees them.
    pub fn release(&self) {
        let mut idle = self.0.lock();
        idle.blocks.clear();
        idle.bytes = 0;
    }
}

impl Idle {
    /// A block of `least` to `most` bytes. If there is none, as much is freed as the caller will now allocate,
    /// so that what is idle never raises the peak.
    fn take(&mut self, least: usize, most: usize) -> Option<Vec<u8>> {
        if let Some(position) =
            self.blocks.iter().rposition(|(block, _)| (least..=most).contains(&block.capacity()))
        {
            return Some(self.remove(position));
        }
        let kept_bytes = self.bytes.saturating_sub(least);
        while self.bytes > kept_bytes {
            self.remove(0);
        }
        None
    }

    fn remove(&mut self, position: usize) -> Vec<u8> {
        let (block, _) = self.blocks.remove(position);
        self.bytes -= block.capacity();
        block
    }
}

impl Owned {
    pub fn new(bytes: Vec<u8>) -> Owned {
        Owned { bytes, home: Weak::new() }
    }
}

impl SharedBytes for Owned {
    fn bytes(&self) -> &[u8] {
        &self.bytes
    }
}

impl Drop for Owned {
    fn drop(&mut self) {
        let Some(home) = self.home.upgrade() else { return };
        let mut idle = home.lock();
        if idle.bytes + self.bytes.capacity() <= idle.limit_bytes {
            idle.bytes += self.bytes.capacity();
            let since = idle.runs;
            self.bytes.clear();
            idle.blocks.push((std::mem::take(&mut self.bytes), since));
        }
    }
}

#[test]
fn memory_comes_back_only_when_its_last_tensor_is_gone_and_is_not_kept_for_long() {
    let recycler = Recycler::new();
    recycler.end_run(1 << 20);
    let tensor = |len: usize| {
        let mut bytes = recycler.room_for(len).unwrap();
        bytes.resize(len, 0);
        recycler.tensor(DType::U8, vec![len], bytes, 0).unwrap()
    };
    let first = tensor(100_000);
    let (clone, address) = (first.clone(), first.bytes().as_ptr());
    drop(first);
    assert_eq!(recycler.idle_bytes(), 0);
    let second = tensor(100_000);

    drop(clone);
    assert_eq!(tensor(110_000).bytes().as_ptr(), address);
    recycler.end_run(1 << 20);
    assert!(recycler.idle_bytes() > 110_000);
    recycler.end_run(1 << 20);
    assert_eq!(recycler.idle_bytes(), 0);

    drop(second);
    drop(tensor(2 << 20));
    assert_eq!(recycler.idle_bytes(), 0);
}
