//! The layout of the cache: under `models--OWNER--NAME`, contents in `blobs/ETAG`, links to them in
//! `snapshots/COMMIT/FILE`, a branch's commit in `refs/BRANCH`, and missing files in `.no_exist/COMMIT`.
//!
//! Invariant: every file appears whole or not at all, so processes can share a cache with no lock.

use std::fs;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use super::remote::Version;
use super::{File, Found};
use crate::files::{Malformed, write_by_rename};

pub(super) struct Cache(pub(super) PathBuf);

pub(super) fn is_commit(revision: &str) -> bool {
    revision.len() == 40 && revision.bytes().all(|digit| digit.is_ascii_hexdigit())
}

impl Cache {
    /// What the hub last said, if it was ever asked: the file, or that there is none.
    pub(super) fn find(&self, file: &File) -> Option<Option<Found>> {
        let commit = self.commit(file)?;
        let under = |part: &str| self.folder(file).join(part).join(&commit).join(file.path);
        match under("snapshots") {
            path if path.is_file() => Some(Some(Found { path, commit })),
            _ => under(".no_exist").is_file().then_some(None),
        }
    }

    /// Makes `version` the cached one. `copy` is called only if its contents are not here yet.
    pub(super) fn store(
        &self,
        file: &File,
        version: &Version,
        copy: impl FnOnce(&mut dyn Write) -> Result<(), Malformed>,
    ) -> Result<Found, Malformed> {
        let folder = self.folder(file);
        let path = folder.join("snapshots").join(&version.commit).join(file.path);
        if !path.is_file() {
            let blob = folder.join("blobs").join(&version.etag);
            if !blob.is_file() {
                create_parent(&blob)?;
                write_by_rename(&blob, |out| copy(out))?;
            }
            create_parent(&path)?;
            let from_link = "../".repeat(file.path.split('/').count() + 1) + "blobs/" + &version.etag;
            // Without links the snapshot holds the file itself. Another process may have got there first.
            if link(&from_link, &path).is_err() && !path.is_file() {
                fs::rename(&blob, &path)?;
            }
        }
        if self.commit(file).as_ref() != Some(&version.commit) {
            let branch = folder.join("refs").join(file.revision);
            create_parent(&branch)?;
            write_by_rename(&branch, |out| Ok(out.write_all(version.commit.as_bytes())?))?;
        }
        Ok(Found { path, commit: version.commit.clone() })
    }

    /// Lets an offline run know that a file is missing. A cache that cannot be written still serves.
    pub(super) fn note_absent(&self, file: &File) {
        if let Some(commit) = self.commit(file) {
            let mark = self.folder(file).join(".no_exist").join(commit).join(file.path);
            let _ = create_parent(&mark).and_then(|()| Ok(fs::write(&mark, "")?));
        }
    }

    fn commit(&self, file: &File) -> Option<String> {
        if is_commit(file.revision) {
            return Some(file.revision.to_owned());
        }
        let stored = fs::read_to_string(self.folder(file).join("refs").join(file.revision)).ok()?;
        is_commit(stored.trim()).then(|| stored.trim().to_owned())
    }

    fn folder(&self, file: &File) -> PathBuf {
        self.0.join(format!("models--{}", file.repo.replace('/', "--")))
    }
}

fn create_parent(path: &Path) -> Result<(), Malformed> {
    let folder = path.parent().unwrap_or(path);
    fs::create_dir_all(folder).map_err(|cause| format!("cannot create {}: {cause}", folder.display()).into())
}

#[cfg(unix)]
fn link(target: &str, path: &Path) -> io::Result<()> {
    std::os::unix::fs::symlink(target, path)
}

#[cfg(not(unix))]
fn link(_target: &str, _path: &Path) -> io::Result<()> {
    Err(io::ErrorKind::Unsupported.into())
}
