//! Tensors whose elements stay in a file until they are needed, as most weights are only once: to be packed.
//!
//! Invariant: such a tensor reads as it did when its file was opened, or gives an error. Once it is
//! [kept](Tensor::keep), nothing that happens to the file matters to it.

use std::ops::Range;
use std::sync::{Arc, OnceLock};

use super::{Storage, Tensor, TensorError, check_length};
use crate::{DType, fork};

/// The contents that a file had when it was opened.
pub trait StoredBytes: Send + Sync {
    /// Fills `into` with the bytes from `offset` on.
    fn read(&self, offset: usize, into: &mut [u8]) -> Result<(), TensorError>;

    /// The bytes of `range`, as `u8`, in a copy that does not depend on the file.
    fn keep(&self, range: Range<usize>) -> Result<Tensor, TensorError>;

    /// That copy, if it has been made.
    fn kept(&self, range: Range<usize>) -> Option<Tensor>;
}

pub(super) struct Stored {
    pub file: Arc<dyn StoredBytes>,
    /// The bytes of the tensor's range.
    pub kept: OnceLock<Tensor>,
}

impl Storage {
    pub(super) fn stored(file: Arc<dyn StoredBytes>) -> Storage {
        Storage::Stored(Arc::new(Stored { file, kept: OnceLock::new() }))
    }
}

impl Stored {
    pub fn keep(&self, range: &Range<usize>) -> Result<&Tensor, TensorError> {
        if let Some(kept) = self.kept.get() {
            return Ok(kept);
        }
        let kept = self.file.keep(range.clone())?;
        Ok(fork::get_or_init(&self.kept, || kept))
    }
}

impl Tensor {
    /// A tensor of fewer bytes than this is never left in its file, since the compiler looks into some.
    pub const LEAST_STORED_BYTES: usize = 16 << 10;

    /// A tensor over `range` of `file`, which is not read yet unless it is small.
    pub fn stored(
        dtype: DType,
        shape: &[usize],
        file: Arc<dyn StoredBytes>,
        range: Range<usize>,
    ) -> Result<Tensor, TensorError> {
        check_length(dtype, shape, range.len())?;
        let tensor = Tensor { dtype, shape: shape.to_vec(), storage: Storage::stored(file), range };
        if tensor.size_bytes() < Tensor::LEAST_STORED_BYTES {
            tensor.keep()?;
        }
        Ok(tensor)
    }

    /// Whether the elements are only in a file, so that reading them can fail.
    pub fn is_in_file(&self) -> bool {
        let Storage::Stored(stored) = &self.storage else { return false };
        stored.kept.get().is_none() && stored.file.kept(self.range.clone()).is_none()
    }

    /// Makes the tensor and its clones independent of any file. A large one then takes memory only for
    /// the pages in use.
    pub fn keep(&self) -> Result<(), TensorError> {
        match &self.storage {
            Storage::Stored(stored) => stored.keep(&self.range).map(drop),
            _ => Ok(()),
        }
    }

    /// The tensor in memory. If it is in a file, this is a copy, which is freed when it is dropped.
    pub fn loaded(&self) -> Result<Tensor, TensorError> {
        if !self.is_in_file() {
            return Ok(self.clone());
        }
        let mut copy = Tensor::zeros(self.dtype, &self.shape)?;
        self.read_bytes(0, copy.bytes_mut())?;
        Ok(copy)
    }

    /// Fills `into` with the bytes from `offset` on, and keeps nothing of a file.
    ///
    /// # Panics
    /// If the tensor has fewer.
    pub fn read_bytes(&self, offset: usize, into: &mut [u8]) -> Result<(), TensorError> {
        assert!(into.len() <= self.size_bytes().saturating_sub(offset), "the tensor has too few bytes");
        match &self.storage {
            Storage::Stored(stored) => return stored.file.read(self.range.start + offset, into),
            _ => into.copy_from_slice(&self.bytes()[offset..][..into.len()]),
        }
        Ok(())
    }
}
