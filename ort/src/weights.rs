//! Takes the weights over from ONNX Runtime, which frees them once the graph has been partitioned.
//!
//! They go to a nameless temporary file, where only the pages in use take memory. Packing waits until ONNX
//! Runtime has let go of its own, so no weight is in memory twice, and a later compilation still finds them.
//!
//! Invariant: partitions that read one constant get the same bytes, and so share their packed form.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use memmap2::Mmap;
use tensmith::{DType, SharedBytes, Tensor};

use crate::Result;
use crate::api::Logger;
use crate::blueprint::Weight;

/// Less than this is not worth a file.
const SPILLED_FROM_BYTES: usize = 1 << 20;
/// Each weight starts on a cache line.
const ALIGNMENT: usize = 64;

/// The weights of one session, by name.
#[derive(Default)]
pub struct Store(HashMap<String, Arc<dyn SharedBytes>>);

impl Store {
    /// A copy of each of `weights`. `folder` is that of the model, if it was opened from a file.
    pub fn keep(
        &mut self,
        weights: &[Weight<'_>],
        folder: Option<&Path>,
        logger: Logger,
    ) -> Result<Vec<Arc<dyn SharedBytes>>> {
        let known: Vec<_> = weights.iter().map(|weight| self.find(weight)).collect();
        let new = weights.iter().zip(&known).filter(|(_, known)| known.is_none());
        let new: Vec<Weight<'_>> = new.map(|(weight, _)| *weight).collect();
        let mut copies = copy(&new, folder, logger)?.into_iter();
        let kept: Vec<_> = known.into_iter().filter_map(|known| known.or_else(|| copies.next())).collect();
        self.0.extend(weights.iter().map(|weight| weight.name.to_owned()).zip(kept.iter().cloned()));
        Ok(kept)
    }

    /// Two subgraphs may each have a constant of one name, so the bytes are compared.
    fn find(&self, weight: &Weight<'_>) -> Option<Arc<dyn SharedBytes>> {
        let known = self.0.get(weight.name)?;
        let is_same = known.bytes() == weight.bytes;
        known.release(0..known.bytes().len());
        is_same.then(|| known.clone())
    }
}

fn copy(weights: &[Weight<'_>], folder: Option<&Path>, logger: Logger) -> Result<Vec<Arc<dyn SharedBytes>>> {
    if weights.iter().map(|weight| weight.bytes.len()).sum::<usize>() >= SPILLED_FROM_BYTES {
        match spill(weights, folder) {
            Ok(copies) => return Ok(copies),
            Err(cause) => logger.warn(&format!(
                "the weights stay in memory beside their packed form, as a temporary file failed: {cause}\n\
                 help: set TMPDIR to a folder that has room"
            )),
        }
    }
    let in_memory = |Weight { bytes, .. }: &Weight<'_>| -> Result<Arc<dyn SharedBytes>> {
        Ok(Arc::new(InMemory(Tensor::from_bytes(DType::U8, &[bytes.len()], bytes)?)))
    };
    weights.iter().map(in_memory).collect()
}

/// The file that ONNX Runtime has mapped a weight from, at its start. Reading through the mapping would make
/// every page of the model resident at once.
fn open_external(weight: &Weight<'_>, folder: &Path) -> Option<File> {
    let (path, offset) = weight.value.external_data().ok()??;
    let (mut file, offset) = (File::open(folder.join(path)).ok()?, u64::try_from(offset).ok()?);
    file.seek(SeekFrom::Start(offset)).ok()?;
    Some(file)
}

fn spill(weights: &[Weight<'_>], folder: Option<&Path>) -> io::Result<Vec<Arc<dyn SharedBytes>>> {
    let mut file = tempfile::tempfile()?;
    let (mut ranges, mut start) = (Vec::new(), 0);
    for weight in weights {
        let size_bytes = weight.bytes.len();
        let copied_bytes = match folder.and_then(|folder| open_external(weight, folder)) {
            Some(source) => io::copy(&mut source.take(size_bytes as u64), &mut file)? as usize,
            None => 0,
        };
        let padded_bytes = size_bytes.next_multiple_of(ALIGNMENT);
        file.write_all(&weight.bytes[copied_bytes..])?;
        file.write_all(&[0; ALIGNMENT][..padded_bytes - size_bytes])?;
        ranges.push(start..start + size_bytes);
        start += padded_bytes;
    }
    // SAFETY: the file has no name, and this, its only handle, is closed on return.
    let file = Arc::new(unsafe { Mmap::map(&file) }?);
    Ok(ranges.into_iter().map(|range| Arc::new(Spilled { file: file.clone(), range }) as _).collect())
}

struct InMemory(Tensor);

impl SharedBytes for InMemory {
    fn bytes(&self) -> &[u8] {
        self.0.bytes()
    }
}

struct Spilled {
    file: Arc<Mmap>,
    range: Range<usize>,
}

impl SharedBytes for Spilled {
    fn bytes(&self) -> &[u8] {
        &self.file[self.range.clone()]
    }

    #[cfg(unix)]
    fn release(&self, range: Range<usize>) {
        if !range.is_empty() && range.end <= self.range.len() {
            let start = self.range.start + range.start;
            // SAFETY: the range is inside a read-only mapping of a file that does not change, so a dropped
            // page reads back the same. This is only a hint, and its failure costs nothing.
            let _ = unsafe {
                self.file.unchecked_advise_range(memmap2::UncheckedAdvice::DontNeed, start, range.len())
            };
        }
    }
}

/// ONNX Runtime's own bytes, for an import that is over before it frees them.
pub struct Borrowed(&'static [u8]);

impl Borrowed {
    /// # Safety
    /// The result, and every model made from it, is dropped while `weight` is valid.
    pub unsafe fn share(weight: &Weight<'_>) -> Arc<dyn SharedBytes> {
        // SAFETY: this is the caller's promise.
        Arc::new(Borrowed(unsafe { std::slice::from_raw_parts(weight.bytes.as_ptr(), weight.bytes.len()) }))
    }
}

impl SharedBytes for Borrowed {
    fn bytes(&self) -> &[u8] {
        self.0
    }
}

/// Gives freed memory back to the system. ONNX Runtime's weights were many small blocks, which the allocator
/// keeps though nothing of their size will be asked for again.
pub fn trim_heap() {
    // SAFETY: it has no preconditions.
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    let _ = unsafe { libc::malloc_trim(0) };
}
