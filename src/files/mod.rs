//! Files: tensors as `.npz`, `.npy` and `.safetensors`, and text.
//!
//! Invariant: nothing is allocated on a header's word alone. Every size is first held to the number
//! of bytes that the file can really give.

mod npy;
mod npz;
mod replace;
mod safetensors;
mod text;

use std::path::Path;
use std::sync::Arc;

use tensmith_ir::SharedBytes;

use crate::{Error, ErrorKind, Result, Tensors};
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
        let path = path.as_ref();
        let bytes = std::fs::read(path).map_err(|cause| Error::io("read", path, cause))?;
        decode_file(path, Arc::new(bytes))
    }

    /// As [`Tensors::open`], but the tensors of a `.safetensors` file stay in it, and only the pages in use
    /// take memory. The file must not change while they live.
    pub fn map(path: impl AsRef<Path>) -> Result<Tensors> {
        let path = path.as_ref();
        let file = tensmith_onnx::load_file(path, tensmith_onnx::Loading::Map);
        decode_file(path, file.map_err(|cause| Error::io("read", path, cause))?)
    }

    /// As [`Tensors::open`], from the contents of a file. A lone `.npy` tensor is named `arr_0`.
    pub fn from_bytes(bytes: Vec<u8>) -> Result<Tensors> {
        decode("arr_0", Arc::new(bytes)).map_err(|cause| Error::new(ErrorKind::Input, cause))
    }

    /// Writes a `.safetensors` or `.npy` file if the path ends so, and otherwise a `.npz` file.
    ///
    /// The file appears whole or not at all. NumPy has no `bf16`, so its formats get those as `f32`.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        let path = path.as_ref();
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

fn decode_file(path: &Path, file: Arc<dyn SharedBytes>) -> Result<Tensors> {
    decode(&path.file_stem().unwrap_or_default().to_string_lossy(), file)
        .map_err(|cause| Error::new(ErrorKind::Input, format!("{}: {cause}", path.display())))
}

fn decode(lone_name: &str, file: Arc<dyn SharedBytes>) -> Result<Tensors, Malformed> {
    let bytes = file.bytes();
    if bytes.starts_with(npy::MAGIC) {
        Ok([(lone_name, npy::read(&mut &*bytes, bytes.len() as u64)?)].into_iter().collect())
    } else if bytes.get(8) == Some(&b'{') {
        safetensors::read(file)
    } else if bytes.starts_with(b"PK") {
        npz::read(bytes)
    } else {
        Err("this is not a .npz, .npy or .safetensors file\nhelp: write it with `numpy.savez`".into())
    }
}

#[cfg(test)]
mod tests;
