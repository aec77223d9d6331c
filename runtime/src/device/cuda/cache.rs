//! Keeps compiled functions and the results of trials on disk, for later processes.
//!
//! Invariant: a file appears whole, by a rename, and starts with a hash of its key and contents. So any number
//! of processes may share the folder, and a damaged file is only a miss.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::SystemTime;

use tensmith_ir::Arrange;
use twox_hash::XxHash3_128;

const FOLDER_VARIABLE: &str = "TENSMITH_CACHE";
/// Some twenty thousand functions.
const MOST_BYTES: u64 = 1 << 30;
const EXTENSION: &str = "tensmith";

pub(super) struct Cache {
    folder: PathBuf,
}

/// The hash of all that an entry depends on.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Key(u128);

impl Key {
    pub fn of<'a>(parts: impl IntoIterator<Item = &'a str>) -> Key {
        let mut hasher = XxHash3_128::new();
        for part in parts {
            hasher.write(&part.len().to_le_bytes());
            hasher.write(part.as_bytes());
        }
        Key(hasher.finish_128())
    }

    fn seal(self, contents: &[u8]) -> [u8; 16] {
        (XxHash3_128::oneshot(contents) ^ self.0).to_le_bytes()
    }
}

impl Cache {
    /// The user's cache, or why there is none.
    pub fn open() -> Result<Cache, String> {
        let variable =
            |name: &str| std::env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
        let common = || variable("XDG_CACHE_HOME").or_else(|| Some(std::env::home_dir()?.join(".cache")));
        let help = format!("help: set {FOLDER_VARIABLE} to a folder that can be written");
        let folder = variable(FOLDER_VARIABLE).or_else(|| Some(common()?.join("tensmith")));
        let folder = folder.ok_or_else(|| format!("tuning has no folder for its cache\n{help}"))?;
        Cache::in_folder(&folder, MOST_BYTES)
            .map_err(|cause| format!("tuning cannot keep its cache in {}: {cause}\n{help}", folder.display()))
    }

    /// Makes the folder if need be, and removes the entries that were used least recently until the rest fit.
    fn in_folder(folder: &Path, most_bytes: u64) -> std::io::Result<Cache> {
        fs::create_dir_all(folder)?;
        let described = |entry: fs::DirEntry| {
            let path =
                Some(entry.path()).filter(|path| path.extension().is_some_and(|end| end == EXTENSION))?;
            let metadata = entry.metadata().ok()?;
            Some((metadata.modified().ok()?, metadata.len(), path))
        };
        let mut entries: Vec<_> = fs::read_dir(folder)?.flatten().filter_map(described).collect();
        entries.arrange();
        let mut newer_bytes = 0;
        for (_, bytes, path) in entries.iter().rev() {
            newer_bytes += bytes;
            if newer_bytes > most_bytes {
                // Another process may have been quicker.
                let _ = fs::remove_file(path);
            }
        }
        Ok(Cache { folder: folder.into() })
    }

    pub fn get(&self, key: Key) -> Option<Vec<u8>> {
        let path = self.path(key, "");
        let bytes = fs::read(&path).ok()?;
        let (seal, contents) = bytes.split_first_chunk()?;
        // The date only orders removals.
        let _ = fs::File::open(&path).and_then(|file| file.set_modified(SystemTime::now()));
        (*seal == key.seal(contents)).then(|| contents.to_vec())
    }

    /// If the disk is full or read-only, the next process does the work again.
    pub fn put(&self, key: Key, contents: &[u8]) {
        static WRITES: AtomicU64 = AtomicU64::new(0);
        let draft = self.path(key, &format!("-{}-{}", std::process::id(), WRITES.fetch_add(1, Relaxed)));
        let written = fs::write(&draft, [&key.seal(contents), contents].concat());
        if written.and_then(|()| fs::rename(&draft, self.path(key, ""))).is_err() {
            let _ = fs::remove_file(draft);
        }
    }

    fn path(&self, key: Key, suffix: &str) -> PathBuf {
        self.folder.join(format!("{:032x}{suffix}.{EXTENSION}", key.0))
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    fn new_cache() -> (tempfile::TempDir, Cache) {
        let folder = tempfile::tempdir().unwrap();
        let cache = Cache::in_folder(&folder.path().join("new"), MOST_BYTES).unwrap();
        (folder, cache)
    }

    #[test]
    fn a_damaged_entry_is_a_miss_and_is_replaced() {
        let (_folder, cache) = new_cache();
        let [key, other] = [["ab", "c"], ["a", "bc"]].map(Key::of);
        cache.put(other, b"other");
        cache.put(key, b"code");
        let whole = fs::read(cache.path(key, "")).unwrap();
        let flipped = |at: usize| [&whole[..at], &[!whole[at]], &whole[at + 1..]].concat();
        let cut = |at: usize| whole[..at].to_vec();
        let misplaced = fs::read(cache.path(other, "")).unwrap();
        for damaged in (0..whole.len()).flat_map(|at| [flipped(at), cut(at)]).chain([misplaced]) {
            fs::write(cache.path(key, ""), damaged).unwrap();
            assert_eq!(cache.get(key), None);
            cache.put(key, b"code");
            assert_eq!(cache.get(key).unwrap(), b"code");
        }
    }

    #[test]
    fn a_reader_among_writers_gets_whole_entries() {
        let (_folder, cache) = new_cache();
        let key = Key::of(["key"]);
        cache.put(key, &[0; 50_000]);
        std::thread::scope(|scope| {
            for writer in 1..4 {
                let cache = &cache;
                scope.spawn(move || (0..30).for_each(|_| cache.put(key, &[writer; 50_000])));
            }
            for _ in 0..100 {
                let contents = cache.get(key).unwrap();
                assert_eq!(contents, [contents[0]; 50_000]);
            }
        });
        assert_eq!(fs::read_dir(&cache.folder).unwrap().count(), 1);
    }

    #[test]
    fn the_least_recently_used_entries_go_and_other_files_stay() {
        let (_folder, cache) = new_cache();
        let keys = [["used again"], ["old"], ["new"]].map(Key::of);
        for (seconds, key) in (1..).zip(keys) {
            cache.put(key, &[0; 1000]);
            let file = fs::File::open(cache.path(key, "")).unwrap();
            file.set_modified(SystemTime::UNIX_EPOCH + Duration::from_secs(seconds)).unwrap();
        }
        cache.get(keys[0]).unwrap();
        fs::write(cache.folder.join("notes.txt"), [0; 5000]).unwrap();
        let cache = Cache::in_folder(&cache.folder, 2500).unwrap();
        assert_eq!(keys.map(|key| cache.get(key).is_some()), [true, false, true]);
        assert!(cache.folder.join("notes.txt").exists());
    }
}
