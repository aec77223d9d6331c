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
