//! Lays functions out in one mapping, fills in the addresses that they call, and makes it executable.
//!
//! Invariant: the mapping is never writable and executable at once.

use std::fmt::Write as _;
use std::io::Write as _;
use std::ops::Range;

use memmap2::{Mmap, MmapMut};

use crate::CodegenError;

/// Functions start at a cache line, which wide loops rely on to align their constants.
const ALIGNMENT: usize = 64;

/// What to do where the system will not make memory executable.
const EXECUTE_HELP: &str = if cfg!(target_vendor = "apple") {
    "help: under the hardened runtime, sign the program with `com.apple.security.cs.allow-unsigned-executable-memory`"
} else {
    "help: the process must be allowed to run code that it generates"
};

/// Code that has no address yet.
#[derive(Default)]
pub(crate) struct Image {
    bytes: Vec<u8>,
    /// The name and the bytes of each function.
    functions: Vec<(String, Range<usize>)>,
    /// Where the code holds an address, and of what.
    addresses: Vec<(usize, Callee)>,
}

#[derive(Clone, Copy)]
pub(crate) enum Callee {
    /// The function at this offset of the image.
    Own(usize),
    /// The one at this address of the process.
    Library(usize),
}

impl Image {
    /// Adds a function, and gives its offset. `calls` are the offsets in `code` of the addresses that it calls.
    pub fn add(&mut self, name: String, code: &[u8], calls: &[(usize, Callee)]) -> usize {
        let start = self.bytes.len().next_multiple_of(ALIGNMENT);
        self.bytes.resize(start, 0);
        self.bytes.extend_from_slice(code);
        self.functions.push((name, start..self.bytes.len()));
        for &(offset, callee) in calls {
            self.addresses.push((start + offset, callee));
        }
        start
    }

    /// The code, ready for any thread to run.
    pub fn load(&self) -> Result<Mmap, CodegenError> {
        let len = self.bytes.len();
        let mut mapping = MmapMut::map_anon(len).map_err(|_| CodegenError::OutOfMemory(len))?;
        mapping.copy_from_slice(&self.bytes);
        let base = mapping.as_ptr().expose_provenance();
        for &(offset, callee) in &self.addresses {
            let address = match callee {
                Callee::Own(start) => base + start,
                Callee::Library(address) => address,
            };
            mapping[offset..][..size_of::<u64>()].copy_from_slice(&(address as u64).to_ne_bytes());
        }

        // Arm processors do not see new code by themselves.
        // SAFETY: these bytes are mapped, and the pipelines are flushed below, before any thread runs them.
        unsafe { icache::clear_cache(mapping.as_ptr().cast(), len) }.map_err(CodegenError::backend)?;
        let code = mapping.make_exec().map_err(|cause| {
            CodegenError::backend(format!("cannot make memory executable: {cause}\n{EXECUTE_HELP}"))
        })?;
        icache::pipeline_flush_mt().map_err(CodegenError::backend)?;

        if std::env::var_os("TENSMITH_PERF_MAP").is_some() {
            self.write_perf_map(base)?;
        } else if std::env::var_os("PERF_BUILDID_DIR").is_some() {
            // `perf record` sets this. Nobody asked for the names, so the run goes on without them.
            let _ = self.write_perf_map(base);
        }
        Ok(code)
    }

    fn write_perf_map(&self, base: usize) -> Result<(), CodegenError> {
        let mut lines = String::new();
        for (name, bytes) in &self.functions {
            // Writing to a string cannot fail.
            let _ = writeln!(lines, "{:x} {:x} {name}", base + bytes.start, bytes.len());
        }
        let path = format!("/tmp/perf-{}.map", std::process::id());
        let file = std::fs::File::options().create(true).append(true).open(&path);
        let written = file.and_then(|mut file| file.write_all(lines.as_bytes()));
        written.map_err(|source| CodegenError::PerfMap { path, source })
    }
}
