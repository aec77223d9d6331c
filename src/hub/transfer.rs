//! Brings a file's contents to disk, and goes on from where a transfer broke off.
//!
//! Invariant: each byte is written at its own offset and nothing is cut off before the end, so two processes
//! that fill one file do each other no harm.

use std::fs;
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::path::Path;

use indicatif::{ProgressBar, ProgressStyle};
use ring::digest::{Context, SHA256};

use super::remote::{Contents, Failure, Remote, header};
use super::{File, is_hexadecimal};
use crate::files::Malformed;

const BUFFER_BYTES: usize = 256 << 10;

/// Leaves the whole of `file` at `path`. After a failure, a part stays only if the next run can go on from it.
pub(super) fn download(
    remote: &Remote,
    file: &File,
    contents: &Contents,
    path: &Path,
) -> Result<(), Malformed> {
    let opened = fs::File::options().read(true).write(true).create(true).truncate(false).open(path);
    let out = opened.map_err(|cause| format!("cannot write {}: {cause}", path.display()))?;
    let bar = match contents.size_bytes.filter(|_| remote.shows_progress) {
        Some(size_bytes) => ProgressBar::new(size_bytes),
        None => ProgressBar::hidden(),
    };
    let style = ProgressStyle::with_template("{msg} {wide_bar} {bytes}/{total_bytes}, {bytes_per_sec}")?;
    let bar = bar.with_style(style).with_message(file.path.to_owned());

    let mut transfer = Transfer { remote, file, contents, out, bar, received: 0 };
    let outcome = transfer.run();
    transfer.bar.finish_and_clear();
    let may_pass = matches!(outcome, Err(Stopped::Remote(Failure::Busy { .. } | Failure::Unreachable(_))));
    if outcome.is_err() && !(may_pass && transfer.is_checkable() && transfer.received > 0) {
        let _ = fs::remove_file(path);
    }
    outcome.map_err(|stopped| match stopped {
        Stopped::Remote(failure) => failure.into(),
        Stopped::Disk(cause) => format!("cannot write {}: {cause}", path.display()).into(),
    })
}

struct Transfer<'a> {
    remote: &'a Remote,
    file: &'a File<'a>,
    contents: &'a Contents,
    out: fs::File,
    bar: ProgressBar,
    /// The bytes at the start of `out` that need not be asked for.
    received: u64,
}

#[derive(Debug, thiserror::Error)]
enum Stopped {
    #[error(transparent)]
    Remote(#[from] Failure),
    #[error(transparent)]
    Disk(#[from] io::Error),
}

impl Transfer<'_> {
    fn run(&mut self) -> Result<(), Stopped> {
        // What an earlier run left may not have survived a crash, so it is used only if it can be checked.
        let left_bytes = if self.is_checkable() { self.out.metadata()?.len() } else { 0 };
        if left_bytes > 0 && self.contents.size_bytes.is_none_or(|size| left_bytes <= size) {
            self.received = left_bytes;
            self.receive_rest()?;
            if self.sha256()? == self.contents.etag {
                return Ok(());
            }
        }
        self.received = 0;
        self.receive_rest()
    }

    /// The ETag of a large file is the SHA-256 of its contents.
    fn is_checkable(&self) -> bool {
        is_hexadecimal(&self.contents.etag, 64)
    }

    fn receive_rest(&mut self) -> Result<(), Stopped> {
        let mut failures = 0;
        let mut furthest = self.received;
        while self.contents.size_bytes != Some(self.received) {
            let failure = match self.receive() {
                Ok(()) => break,
                Err(Stopped::Remote(failure)) => failure,
                Err(other) => return Err(other),
            };
            if self.received > furthest {
                furthest = self.received;
                failures = 0;
            }
            if !self.remote.waits_after(&failure, failures) {
                return Err(failure.into());
            }
            failures += 1;
        }
        self.out.set_len(self.received)?;
        Ok(self.out.sync_all()?)
    }

    /// One request.
    fn receive(&mut self) -> Result<(), Stopped> {
        let response = self.remote.get(self.file, self.received)?;
        let (first_byte, announced) = if response.status() == 206 {
            let range = header(&response, "content-range").and_then(parse_range);
            let range = range.filter(|&(first_byte, _)| first_byte <= self.received);
            range.ok_or_else(|| self.remote.not_a_hub("with another range than was asked for"))?
        } else {
            (0, header(&response, "content-length").and_then(|length| length.parse().ok()))
        };
        let due = self.contents.size_bytes.or(announced);
        if announced.is_some_and(|announced| Some(announced) != due) {
            return Err(self.remote.not_a_hub("with contents of another size than the file's").into());
        }

        self.received = self.out.seek(SeekFrom::Start(first_byte))?;
        let mut body = response.into_body().into_reader();
        let mut buffer = vec![0; BUFFER_BYTES];
        loop {
            let count = body.read(&mut buffer).map_err(broke_off)?;
            if count == 0 {
                break;
            }
            if due.is_some_and(|due| self.received + count as u64 > due) {
                return Err(self.remote.not_a_hub("with more bytes than the file has").into());
            }
            self.out.write_all(&buffer[..count])?;
            self.received += count as u64;
            self.bar.set_position(self.received);
        }
        match due {
            Some(due) if self.received < due => {
                Err(broke_off(format!("{} bytes of {due}", self.received)).into())
            }
            _ => Ok(()),
        }
    }

    fn sha256(&mut self) -> io::Result<String> {
        let mut hash = Context::new(&SHA256);
        let mut buffer = vec![0; BUFFER_BYTES];
        self.out.rewind()?;
        loop {
            match self.out.read(&mut buffer)? {
                0 => return Ok(hash.finish().as_ref().iter().map(|byte| format!("{byte:02x}")).collect()),
                count => hash.update(&buffer[..count]),
            }
        }
    }
}

/// The first byte and, if it is given, the whole size in `bytes FIRST-LAST/SIZE`.
fn parse_range(range: &str) -> Option<(u64, Option<u64>)> {
    let (span, size) = range.strip_prefix("bytes ")?.split_once('/')?;
    Some((span.split_once('-')?.0.parse().ok()?, size.parse().ok()))
}

fn broke_off(cause: impl std::fmt::Display) -> Failure {
    Failure::Busy { cause: format!("the transfer broke off ({cause})"), wait: None }
}
