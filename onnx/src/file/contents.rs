//! The ways in which a file's contents are held: in memory, in the file until needed, or mapped.
//!
//! Invariant: unless the caller has promised [`Unchanging`], no file of the user's is mapped, so
//! nothing that is done to one can raise a signal or change bytes that were handed out.

use std::fs::File;
use std::io::{self, Read};
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use memmap2::Mmap;
use tensmith_ir::{DType, SharedBytes, Tensor, TensorError};

use super::watched::WatchedFile;

/// Files are simply read until they add up to this, which is too little to matter to the peak.
const READ_WHOLE_BYTES: u64 = 4 << 20;
/// A model may have a file for each weight, and a process can often hold only 1,024 open.
const MOST_OPEN_FILES: usize = 128;

/// How the files of a model get into memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Loading {
    /// Each weight is read when it is needed, which fails if its file has been written to since.
    #[default]
    OnDemand,
    /// They are read at once.
    Read,
    /// They are mapped, so only the pages in use take memory, and processes share those.
    Map(Unchanging),
}

/// The promise that mapping needs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Unchanging(());

impl Unchanging {
    /// # Safety
    /// No file that is opened with the result is written to or truncated while anything from it lives.
    pub unsafe fn promise() -> Unchanging {
        Unchanging(())
    }
}

/// The contents of one file. Cheap to clone.
#[derive(Clone)]
pub struct FileContents(Held);

#[derive(Clone)]
enum Held {
    Memory(Arc<dyn SharedBytes>),
    File(Arc<WatchedFile>),
}

impl FileContents {
    /// Opens a file that stands alone.
    pub fn open(path: &Path, loading: Loading) -> io::Result<FileContents> {
        Opener::new(loading).open(path)
    }

    /// Contents that are in memory already.
    pub fn in_memory(bytes: impl SharedBytes + 'static) -> FileContents {
        FileContents::sharing(Arc::new(bytes))
    }

    /// The length of the file.
    pub fn size_bytes(&self) -> usize {
        match &self.0 {
            Held::Memory(memory) => memory.bytes().len(),
            Held::File(file) => file.size_bytes(),
        }
    }

    /// The tensor over `range`, which lies within the file.
    pub fn tensor(&self, dtype: DType, shape: &[usize], range: Range<usize>) -> Result<Tensor, TensorError> {
        match &self.0 {
            Held::Memory(memory) => Tensor::shared(dtype, shape, memory.clone(), range),
            Held::File(file) => Tensor::stored(dtype, shape, file.clone(), range),
        }
    }

    /// The first `count` bytes, or all if there are fewer, as a tensor of `u8`.
    pub fn first_bytes(&self, count: usize) -> Result<Tensor, TensorError> {
        let count = count.min(self.size_bytes());
        self.tensor(DType::U8, &[count], 0..count)
    }

    pub(super) fn sharing(memory: Arc<dyn SharedBytes>) -> FileContents {
        FileContents(Held::Memory(memory))
    }

    pub(super) fn memory(&self) -> Option<&Arc<dyn SharedBytes>> {
        match &self.0 {
            Held::Memory(memory) => Some(memory),
            Held::File(_) => None,
        }
    }
}

/// Opens the files of one model.
pub(super) struct Opener {
    loading: Loading,
    read_bytes: u64,
    open_files: usize,
}

impl Opener {
    pub fn new(loading: Loading) -> Opener {
        Opener { loading, read_bytes: 0, open_files: 0 }
    }

    pub fn open(&mut self, path: &Path) -> io::Result<FileContents> {
        let mut file = File::open(path)?;
        let metadata = file.metadata()?;
        // A pipe can be read only once.
        if !metadata.is_file() {
            let mut bytes = Vec::new();
            file.read_to_end(&mut bytes)?;
            return Ok(FileContents::in_memory(bytes));
        }
        if let Loading::Map(_) = self.loading {
            // SAFETY: the caller has promised that the file does not change.
            return Ok(FileContents::in_memory(unsafe { Mapped::new(&file) }?));
        }

        let file = WatchedFile::new(path, file, &metadata)?;
        if self.loading == Loading::Read || self.read_bytes + metadata.len() <= READ_WHOLE_BYTES {
            self.read_bytes += metadata.len();
            return Ok(FileContents::in_memory(file.into_bytes()?));
        }
        if self.open_files == MOST_OPEN_FILES {
            return Ok(FileContents::sharing(file.private_copy(0..file.size_bytes())?));
        }
        self.open_files += 1;
        Ok(FileContents(Held::File(Arc::new(file))))
    }
}

pub(super) struct Mapped(Mmap);

impl Mapped {
    /// # Safety
    /// The file does not change while the result lives.
    pub unsafe fn new(file: &File) -> io::Result<Mapped> {
        // SAFETY: this is the caller's promise.
        unsafe { Mmap::map(file) }.map(Mapped)
    }
}

impl SharedBytes for Mapped {
    fn bytes(&self) -> &[u8] {
        &self.0
    }

    #[cfg(unix)]
    fn release(&self, range: Range<usize>) {
        if !range.is_empty() && range.end <= self.0.len() {
            // SAFETY: the range is inside a read-only mapping of a file that does not change, so a
            // dropped page reads back the same. This is only a hint, and its failure costs nothing.
            let _ = unsafe {
                self.0.unchecked_advise_range(memmap2::UncheckedAdvice::DontNeed, range.start, range.len())
            };
        }
    }
}
