//! Tensors at known places in a file of any format.

use std::path::Path;

use tensmith_ir::{DType, Tensor};
use tensmith_onnx::{FileContents, Loading};

use crate::{Error, ErrorKind, Result};

/// A file whose large tensors [stay in it](Tensor::is_in_file) until they are used, as with [`Tensors::map`](crate::Tensors::map).
pub struct RawFile(FileContents);

impl RawFile {
    /// Opens it. If it is written to later, the tensors that have not been used can no longer be read.
    pub fn open(path: impl AsRef<Path>) -> Result<RawFile> {
        let path = path.as_ref();
        FileContents::open(path, Loading::OnDemand).map(RawFile).map_err(|cause| Error::reading(path, cause))
    }

    /// Its length.
    pub fn size_bytes(&self) -> usize {
        self.0.size_bytes()
    }

    /// The row-major, little-endian tensor that starts `offset` bytes in.
    pub fn tensor(&self, dtype: DType, shape: &[usize], offset: usize) -> Result<Tensor> {
        let end =
            offset.checked_add(Tensor::bytes_for(dtype, shape)?).filter(|&end| end <= self.size_bytes());
        let Some(end) = end else {
            let cause = format!("a tensor of {dtype}{shape:?} at byte {offset} ends after the file does");
            return Err(Error::new(ErrorKind::Input, cause));
        };
        Ok(self.0.tensor(dtype, shape, offset..end)?)
    }
}
