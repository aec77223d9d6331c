//! NumPy's `.npz` format: a zip archive of `.npy` files, stored or deflated.

use std::io::{self, Cursor, Seek, SeekFrom, Write};

use tensmith_ir::TensorError;
use zip::write::SimpleFileOptions;
use zip::{CompressionMethod, ZipArchive, ZipWriter};

use super::{Malformed, npy};
use crate::Tensors;

/// Deflate cannot expand its input further: a run of 258 bytes takes two bits at least.
const MAX_EXPANSION: u64 = 1032;

pub(super) fn read(bytes: &[u8]) -> Result<Tensors, Malformed> {
    let mut archive = ZipArchive::new(Cursor::new(bytes))
        .map_err(|cause| format!("the .npz file is cut short or damaged ({cause})"))?;
    // Shared by all entries, since those of a damaged archive can overlap.
    let mut unread = bytes.len() as u64;
    let mut tensors = Tensors::new();
    for position in 0..archive.len() {
        let mut entry = archive.by_index(position)?;
        let Some(name) = entry.name().strip_suffix(".npy").map(str::to_owned) else {
            return Err(format!(
                "the archive holds {:?}, which is not a NumPy array\nhelp: write it with `numpy.savez`",
                entry.name()
            )
            .into());
        };
        unread = unread.checked_sub(entry.compressed_size()).ok_or("the entries are larger than the file")?;
        let expansion = if entry.compression() == CompressionMethod::Stored { 1 } else { MAX_EXPANSION };
        let available = entry.size().min(entry.compressed_size().saturating_mul(expansion));
        let tensor = npy::read(&mut entry, available).map_err(|cause| match cause.downcast_ref() {
            Some(TensorError::TooLarge { .. }) => cause,
            _ => format!("`{name}`: {cause}").into(),
        })?;
        // The checksum is tested on reaching the end.
        match std::io::Read::read(&mut entry, &mut [0]) {
            Ok(0) => tensors.insert(name, tensor),
            Ok(_) => return Err(format!("`{name}` has more bytes than its shape accounts for").into()),
            Err(cause) => return Err(format!("`{name}` is damaged ({cause})").into()),
        };
    }
    Ok(tensors)
}

pub(super) fn write(tensors: &Tensors, out: impl Write + Seek) -> Result<(), Malformed> {
    let mut out = Unfailing { out, failure: None, position: 0, len: 0 };
    let mut archive = ZipWriter::new(&mut out);
    let options = SimpleFileOptions::default().compression_method(CompressionMethod::Stored).large_file(true);
    for (name, tensor) in tensors.iter() {
        archive.start_file(format!("{name}.npy"), options)?;
        npy::write(tensor, &mut archive)?;
    }
    archive.finish()?;
    out.failure.map_or(Ok(()), |cause| Err(cause.into()))
}

/// Keeps the first error for later, and only counts bytes after it. A `ZipWriter` that has met an error
/// prints a complaint when it is dropped.
struct Unfailing<W> {
    /// It starts empty.
    out: W,
    failure: Option<io::Error>,
    position: u64,
    len: u64,
}

impl<W> Unfailing<W> {
    fn attempt<T>(&mut self, action: impl FnOnce(&mut W) -> io::Result<T>) {
        if self.failure.is_none() {
            self.failure = action(&mut self.out).err();
        }
    }
}

impl<W: Write> Write for Unfailing<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.attempt(|out| out.write_all(bytes));
        self.position += bytes.len() as u64;
        self.len = self.len.max(self.position);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.attempt(W::flush);
        Ok(())
    }
}

impl<W: Seek> Seek for Unfailing<W> {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        self.attempt(|out| out.seek(to));
        self.position = match to {
            SeekFrom::Start(position) => position,
            SeekFrom::Current(offset) => self.position.saturating_add_signed(offset),
            SeekFrom::End(offset) => self.len.saturating_add_signed(offset),
        };
        Ok(self.position)
    }
}
