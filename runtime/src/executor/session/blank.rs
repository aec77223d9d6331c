//! Memory for an output that a run is about to write. Filling it with zeros first would take as long as a
//! pointwise op.

use tensmith_ir::{DType, Recycler, Tensor, TensorError};
use tensmith_schedule::ALIGNMENT_BYTES;

use crate::device::DeviceSlice;

pub(super) struct Blank {
    dtype: DType,
    shape: Vec<usize>,
    /// The padding that aligns the elements, with room for those after it.
    padding: Vec<u8>,
    len: usize,
}

impl Blank {
    pub fn new(dtype: DType, shape: &[usize], recycler: &Recycler) -> Result<Blank, TensorError> {
        const ALIGNMENT: usize = ALIGNMENT_BYTES as usize;
        let len = Tensor::bytes_for(dtype, shape)?;
        let room = recycler.room_for(len + ALIGNMENT);
        let mut padding = room.ok_or_else(|| TensorError::TooLarge { dtype, shape: shape.to_vec() })?;
        prefer_huge_pages(&mut padding);
        padding.resize(padding.as_ptr().addr().wrapping_neg() % ALIGNMENT, 0);
        Ok(Blank { dtype, shape: shape.to_vec(), padding, len })
    }

    /// Where the elements go.
    pub fn slice(&mut self) -> DeviceSlice {
        let address = self.padding.as_mut_ptr().expose_provenance() + self.padding.len();
        DeviceSlice { address: address as u64, bytes: self.len as u64 }
    }

    /// # Safety
    /// Every byte of [`Blank::slice`] has been written.
    pub unsafe fn into_tensor(self, recycler: &Recycler) -> Tensor {
        let Blank { dtype, shape, padding: mut bytes, len } = self;
        let start = bytes.len();
        // SAFETY: this much was reserved, and the caller vouches that it is initialised.
        unsafe { bytes.set_len(start + len) };
        recycler.tensor(dtype, shape, bytes, start).expect("the length is that of the shape")
    }
}

/// The allocator maps a large block anew each time, and filling that by small pages takes many times as long as
/// writing it.
#[cfg(target_os = "linux")]
fn prefer_huge_pages(room: &mut Vec<u8>) {
    const HUGE_PAGE_BYTES: usize = 2 << 20;
    let skipped = room.as_ptr().addr().wrapping_neg() % HUGE_PAGE_BYTES;
    let bytes = room.capacity().saturating_sub(skipped) / HUGE_PAGE_BYTES * HUGE_PAGE_BYTES;
    if bytes > HUGE_PAGE_BYTES {
        // SAFETY: these are whole pages of the allocation. It is only a hint, and changes no byte.
        unsafe { libc::madvise(room.as_mut_ptr().add(skipped).cast(), bytes, libc::MADV_HUGEPAGE) };
    }
}

#[cfg(not(target_os = "linux"))]
fn prefer_huge_pages(_: &mut Vec<u8>) {}
