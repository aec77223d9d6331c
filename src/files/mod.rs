//! Files: tensors as `.npz`, `.npy` and `.safetensors`, and text.
//!
//! Invariant: nothing is allocated on a header's word alone. Every size is first held to the number
//! of bytes that the file can really give.

mod npy;
mod npz;
mod raw;
mod replace;
mod safetensors;
mod text;

use std::path::Path;

use tensmith_ir::TensorError;
use tensmith_onnx::{FileContents, Loading};

use crate::{Error, ErrorKind, Result, Tensors};
pub use raw::RawFile;
pub(crate) use replace::write_by_rename;
pub use text::read_text;

/// Why some bytes are not a tensor file.
pub(crate) type Malformed = Box<dyn std::error::Error + Send + Sync>;

impl Tensors {
    /// Reads a `.npz`, `.npy` or `.safetensors` file, told apart by their contents.
    ///
    /// The one tensor of a `.npy` file is named after the file. Fortran order and big-endian numbers
    /// are converted.
    pub fn open(path: impl AsRef<Path>) -> Result<Tensors> {
        decode_file(path.as_ref(), Loading::Read)
    }

    /// As [`Tensors::open`], but large tensors of a `.safetensors` file [stay in it](crate::Tensor::is_in_file)
    /// until they are used. One that is only compiled into a program as a weight is never held twice.
    ///
    /// If the file is written to meanwhile, those that have not been used can no longer be read.
    pub fn map(path: impl AsRef<Path>) -> Result<Tensors> {
        decode_file(path.as_ref(), Loading::OnDemand)
    }

    /// As [`Tensors::open`], from the contents of a file. A lone `.npy` tensor is named `arr_0`.
    pub fn from_bytes(bytes: Vec<u8>) -> Result<Tensors> {
        decode("arr_0", &FileContents::in_memory(bytes)).map_err(|cause| Error::new(kind_of(&cause), cause))
    }

    /// Writes a `.safetensors` or `.npy` file if the path ends so, and otherwise a `.npz` file.
    ///
    /// The file appears whole or not at all. NumPy has no `bf16`, so its formats get those as `f32`.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        let path = path.as_ref();
        self.iter().try_for_each(|(_, tensor)| tensor.keep())?;
        write_by_rename(path, |out| match path.extension().and_then(|ending| ending.to_str()) {
            Some("safetensors") => safetensors::write(self, out),
            Some("npy") => match self.iter().next() {
                Some((_, tensor)) if self.len() == 1 => npy::write(tensor, out),
                _ => Err(format!("a .npy file holds one tensor, not {}\nhelp: use .npz", self.len()).into()),
            },
            _ => npz::write(self, out),
        })
    }
}

fn decode_file(path: &Path, loading: Loading) -> Result<Tensors> {
    let file = FileContents::open(path, loading).map_err(|cause| Error::reading(path, cause))?;
    decode(&path.file_stem().unwrap_or_default().to_string_lossy(), &file)
        .map_err(|cause| Error::new(kind_of(&cause), format!("{}: {cause}", path.display())))
}

fn kind_of(cause: &Malformed) -> ErrorKind {
    cause.downcast_ref::<TensorError>().map_or(ErrorKind::Input, |cause| Error::from(cause.clone()).kind())
}

fn decode(lone_name: &str, file: &FileContents) -> Result<Tensors, Malformed> {
    /// A `.safetensors` file starts with the length of its header, and then that header's brace.
    const BRACE_POSITION: usize = size_of::<u64>();
    let start = file.first_bytes(BRACE_POSITION + 1)?;
    let whole = || file.first_bytes(usize::MAX)?.loaded();
    if start.bytes().starts_with(npy::MAGIC) {
        let tensor = npy::read(&mut whole()?.bytes(), file.size_bytes() as u64)?;
        Ok([(lone_name, tensor)].into_iter().collect())
    } else if start.bytes().get(BRACE_POSITION) == Some(&b'{') {
        safetensors::read(file)
    } else if start.bytes().starts_with(b"PK") {
        npz::read(whole()?.bytes())
    } else {
        Err("this is not a .npz, .npy or .safetensors file\nhelp: write it with `numpy.savez`".into())
    }
}

#[cfg(test)]
mod tests;
