//! An open file whose parts are read as they are needed.
//!
//! Invariant: a read gives what the file held when it was opened, or fails. Renaming, replacing or
//! deleting the file changes nothing, and a write to it shows in its length or its time of change.

use std::collections::BTreeMap;
use std::fs::{File, Metadata};
use std::io::{self, Write};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use tensmith_ir::fork::Lock;
use tensmith_ir::{DType, SharedBytes, StoredBytes, Tensor, TensorError};

use super::contents::Mapped;

/// From this size on a copy goes to a temporary file, where only the pages in use take memory. Runs
/// read few rows of most embedding tables.
const SPILLED_FROM_BYTES: usize = 4 << 20;
/// A copy passes through a buffer that stays in cache.
const PIECE_BYTES: usize = 256 << 10;
const CHANGED: &str = "it was written to after it was opened\n\
    help: open it again; a file that is replaced by renaming another over it can still be read";

pub(super) struct WatchedFile {
    path: PathBuf,
    file: File,
    size_bytes: usize,
    modified: Option<SystemTime>,
    copies: Lock<Copies>,
}

/// The parts that have been kept.
#[derive(Default)]
struct Copies {
    by_start_and_end: BTreeMap<(usize, usize), Tensor>,
    longest_bytes: usize,
}

impl WatchedFile {
    pub fn new(path: &Path, file: File, metadata: &Metadata) -> io::Result<WatchedFile> {
        Ok(WatchedFile {
            path: path.to_owned(),
            file,
            size_bytes: metadata.len().try_into().map_err(|_| io::ErrorKind::FileTooLarge)?,
            modified: metadata.modified().ok(),
            copies: Lock::default(),
        })
    }

    pub fn size_bytes(&self) -> usize {
        self.size_bytes
    }

    pub fn into_bytes(self) -> io::Result<Vec<u8>> {
        self.read_range(0..self.size_bytes)
    }

    /// A copy of `range` that nobody else can change.
    pub fn private_copy(&self, range: Range<usize>) -> io::Result<Arc<dyn SharedBytes>> {
        if range.len() >= SPILLED_FROM_BYTES
            && let Ok(spilled) = self.spill(range.clone())
        {
            return Ok(Arc::new(spilled));
        }
        // With no room for a temporary file, memory serves as well. If the read failed, it fails again here.
        Ok(Arc::new(self.read_range(range)?))
    }

    fn spill(&self, range: Range<usize>) -> io::Result<Mapped> {
        let mut copy = tempfile::tempfile()?;
        let mut buffer = vec![0; PIECE_BYTES];
        for start in range.clone().step_by(PIECE_BYTES) {
            let piece = &mut buffer[..PIECE_BYTES.min(range.end - start)];
            self.read_unchanged(start, piece)?;
            copy.write_all(piece)?;
        }
        // SAFETY: the file has no name, and this, its only handle, is closed on return.
        unsafe { Mapped::new(&copy) }
    }

    fn read_range(&self, range: Range<usize>) -> io::Result<Vec<u8>> {
        let mut bytes = bytemuck::try_zeroed_vec(range.len()).map_err(|()| io::ErrorKind::OutOfMemory)?;
        self.read_unchanged(range.start, &mut bytes)?;
        Ok(bytes)
    }

    fn read_unchanged(&self, offset: usize, into: &mut [u8]) -> io::Result<()> {
        let read = read_at(&self.file, offset as u64, into);
        // A write sets the time before it changes any byte, so looking afterwards misses none that was read.
        let now = self.file.metadata()?;
        if now.len() != self.size_bytes as u64 || now.modified().ok() != self.modified {
            return Err(io::Error::other(CHANGED));
        }
        read
    }

    fn failure(&self, cause: io::Error, size_bytes: usize) -> TensorError {
        match cause.kind() {
            io::ErrorKind::OutOfMemory => TensorError::TooLarge { dtype: DType::U8, shape: vec![size_bytes] },
            _ => TensorError::Unreadable { file: self.path.display().to_string(), cause: cause.to_string() },
        }
    }
}

impl StoredBytes for WatchedFile {
    fn read(&self, offset: usize, into: &mut [u8]) -> Result<(), TensorError> {
        match self.kept(offset..offset + into.len()) {
            Some(copy) => {
                into.copy_from_slice(copy.bytes());
                copy.release();
                Ok(())
            }
            None => self.read_unchanged(offset, into).map_err(|cause| self.failure(cause, into.len())),
        }
    }

    fn keep(&self, range: Range<usize>) -> Result<Tensor, TensorError> {
        if let Some(copy) = self.kept(range.clone()) {
            return Ok(copy);
        }
        let size_bytes = range.len();
        let copy = if size_bytes < SPILLED_FROM_BYTES {
            // A tensor's own memory starts on a cache line.
            let mut copy = Tensor::zeros(DType::U8, &[size_bytes])?;
            self.read(range.start, copy.bytes_mut())?;
            copy
        } else {
            let owner = self.private_copy(range.clone()).map_err(|cause| self.failure(cause, size_bytes))?;
            Tensor::shared(DType::U8, &[size_bytes], owner, 0..size_bytes)?
        };
        let mut copies = self.copies.lock();
        copies.longest_bytes = copies.longest_bytes.max(size_bytes);
        Ok(copies.by_start_and_end.entry((range.start, range.end)).or_insert(copy).clone())
    }

    fn kept(&self, range: Range<usize>) -> Option<Tensor> {
        let copies = self.copies.lock();
        let earliest = range.end.saturating_sub(copies.longest_bytes).min(range.start);
        let mut candidates = copies.by_start_and_end.range((earliest, 0)..=(range.start, usize::MAX));
        let (&(start, _), copy) = candidates.find(|((_, end), _)| *end >= range.end)?;
        copy.slice(range.start - start..range.end - start)
    }
}

#[cfg(unix)]
fn read_at(file: &File, offset: u64, into: &mut [u8]) -> io::Result<()> {
    std::os::unix::fs::FileExt::read_exact_at(file, into, offset)
}

#[cfg(not(unix))]
fn read_at(mut file: &File, offset: u64, into: &mut [u8]) -> io::Result<()> {
    static POSITION: Lock<()> = Lock::new(());
    let _position = POSITION.lock();
    io::Seek::seek(&mut file, io::SeekFrom::Start(offset))?;
    io::Read::read_exact(&mut file, into)
}
