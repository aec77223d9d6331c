//! Notices when a weight has changed, so that no packed copy of it is used stale.
//!
//! Anyone can write to host memory without telling ggml, so nothing is taken on trust. Bytes in a
//! read-only mapping are known by their file, which costs next to nothing. Any others are hashed.

use std::cell::OnceCell;
use std::ops::Range;

use twox_hash::XxHash3_128;

/// Fewer bytes than this are hashed sooner than the mappings are listed.
const SMALL_BYTES: usize = 64 << 10;

/// Equal stamps mean equal bytes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Stamp {
    File { version: FileVersion, range: Range<u64> },
    Hash(u128),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FileVersion {
    device: u64,
    inode: u64,
    changed: (i64, i64),
}

/// Makes stamps during one graph, for which the mappings are taken to stay as they are.
#[derive(Default)]
pub struct Stamper(OnceCell<Vec<Mapping>>);

struct Mapping {
    addresses: Range<usize>,
    offset: u64,
    version: FileVersion,
}

impl Stamper {
    pub fn stamp(&self, bytes: &[u8]) -> Stamp {
        let (start, len) = (bytes.as_ptr().addr(), bytes.len());
        let mappings = if len < SMALL_BYTES { &[][..] } else { self.0.get_or_init(read_only_mappings) };
        match mappings.iter().find(|map| map.addresses.start <= start && start + len <= map.addresses.end) {
            Some(Mapping { addresses, offset, version }) => {
                let first = offset + (start - addresses.start) as u64;
                Stamp::File { version: *version, range: first..first + len as u64 }
            }
            None => Stamp::Hash(XxHash3_128::oneshot(bytes)),
        }
    }
}

#[cfg(not(unix))]
fn read_only_mappings() -> Vec<Mapping> {
    Vec::new()
}

/// There are none on a system that does not list them.
#[cfg(unix)]
fn read_only_mappings() -> Vec<Mapping> {
    use std::os::unix::fs::MetadataExt;

    let parse = |line: &str| {
        let [addresses, "r--s", offset, _, inode, path] = line.splitn(6, ' ').collect::<Vec<_>>()[..] else {
            return None;
        };
        let (start, end) = addresses.split_once('-')?;
        // The name may have passed to another file since.
        let file =
            std::fs::metadata(path.trim_start()).ok().filter(|file| inode.parse() == Ok(file.ino()))?;
        Some(Mapping {
            addresses: usize::from_str_radix(start, 16).ok()?..usize::from_str_radix(end, 16).ok()?,
            offset: u64::from_str_radix(offset, 16).ok()?,
            version: FileVersion {
                device: file.dev(),
                inode: file.ino(),
                changed: (file.ctime(), file.ctime_nsec()),
            },
        })
    };
    let listing = std::fs::read("/proc/self/maps").unwrap_or_default();
    String::from_utf8_lossy(&listing)
        .lines()
        .filter(|line| line.contains(" r--s "))
        .filter_map(parse)
        .collect()
}
