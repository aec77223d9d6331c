//! The layout of the cache. Under `models--OWNER--NAME`, contents are in `blobs/ETAG`, links to them in
//! `snapshots/COMMIT/FILE`, a branch's commit in `refs/BRANCH`, marks for missing files in
//! `.no_exist/COMMIT/FILE`, and the list of a commit's files, if `hf download` left one, in `trees/COMMIT.json`.
//!
//! Invariant: other clients trust all of this for good. So only what the hub itself said is recorded, and
//! every file appears whole or not at all. Locks only save a second download.

use std::fs;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use super::{File, is_commit};
use crate::files::{Malformed, write_by_rename};

#[derive(Clone)]
pub(super) struct Cache {
    pub root: PathBuf,
    pub uses_links: bool,
}

/// What the cache knows about a file of a commit.
pub(super) enum Cached {
    Present(PathBuf),
    /// The commit has no such file.
    Absent,
    /// Other files of the commit are here, and nothing says whether it has this one.
    Unrecorded,
    /// It is listed but was not downloaded, or nothing of the commit is here.
    Unavailable,
}

impl Cache {
    /// The commit that `revision` named when the hub was last asked.
    pub(super) fn commit(&self, repo: &str, revision: &str) -> Option<String> {
        if is_commit(revision) {
            return Some(revision.to_owned());
        }
        let stored = fs::read_to_string(self.folder(repo).join("refs").join(revision)).ok()?;
        is_commit(stored.trim()).then(|| stored.trim().to_owned())
    }

    /// Here and below, the revision of `file` is a commit.
    pub(super) fn find(&self, file: &File) -> Cached {
        let path = self.place("snapshots", file);
        if path.is_file() {
            self.forget_absence(file);
            return Cached::Present(path);
        }
        match self.is_listed(file) {
            Some(true) => Cached::Unavailable,
            Some(false) => Cached::Absent,
            None if self.place(".no_exist", file).is_file() => Cached::Absent,
            None if self.has_snapshot(file.repo, file.revision) => Cached::Unrecorded,
            None => Cached::Unavailable,
        }
    }

    /// Puts `file` in its snapshot. If its contents are not here yet, `download` is to leave them at the path
    /// that it is given, where an earlier attempt may have left a part.
    pub(super) fn store(
        &self,
        file: &File,
        etag: &str,
        download: impl FnOnce(&Path) -> Result<(), Malformed>,
    ) -> Result<PathBuf, Malformed> {
        self.forget_absence(file);
        let path = self.place("snapshots", file);
        if path.is_file() {
            return Ok(path);
        }
        let blob = self.folder(file.repo).join("blobs").join(etag);
        let partial = blob.with_extension("tensmith.incomplete");
        create_parent(&blob)?;
        let _lock = self.lock(file.repo, etag);
        if path.is_file() {
            return Ok(path);
        }
        let is_new = !blob.is_file();
        if is_new {
            download(&partial)?;
            // Where locks do not work, another process may have moved it already.
            fs::rename(&partial, &blob).or_else(|cause| if blob.is_file() { Ok(()) } else { Err(cause) })?;
        } else {
            let _ = fs::remove_file(&partial);
        }

        create_parent(&path)?;
        if path.is_symlink() && !path.is_file() {
            let _ = fs::remove_file(&path);
        }
        let from_link = "../".repeat(file.path.split('/').count() + 1) + "blobs/" + etag;
        if (self.uses_links && link(&from_link, &path).is_ok()) || path.is_file() {
            return Ok(path);
        }
        // Without a link the snapshot holds the file itself. Other snapshots may link to an older blob.
        if is_new {
            fs::rename(&blob, &path)?;
        } else {
            write_by_rename(&path, |out| Ok(io::copy(&mut fs::File::open(&blob)?, out).map(drop)?))?;
        }
        Ok(path)
    }

    /// Points `branch` to `commit`, and gives whether that is done. A branch never points to a commit of which
    /// no file is here. A cache that cannot be written still serves.
    pub(super) fn record_branch(&self, repo: &str, branch: &str, commit: &str) -> bool {
        if self.commit(repo, branch).as_deref() == Some(commit) {
            return true;
        }
        let path = self.folder(repo).join("refs").join(branch);
        self.has_snapshot(repo, commit)
            && create_parent(&path).is_ok()
            && write_by_rename(&path, |out| Ok(out.write_all(commit.as_bytes())?)).is_ok()
    }

    /// Lets an offline run know that a file is missing.
    pub(super) fn record_absence(&self, file: &File) {
        let mark = self.place(".no_exist", file);
        if !self.place("snapshots", file).is_file() && create_parent(&mark).is_ok() {
            let _ = fs::write(&mark, "");
        }
    }

    /// Removes a mark that has proved false, since `huggingface_hub` believes it over the file itself.
    fn forget_absence(&self, file: &File) {
        let _ = fs::remove_file(self.place(".no_exist", file));
    }

    fn is_listed(&self, file: &File) -> Option<bool> {
        let path = self.folder(file.repo).join("trees").join(format!("{}.json", file.revision));
        let listing: serde_json::Value = serde_json::from_slice(&fs::read(path).ok()?).ok()?;
        let files = listing["files"].as_object().filter(|_| listing["format_version"] == 1)?;
        Some(files.contains_key(file.path))
    }

    /// Waits for the lock under which `huggingface_hub` downloads a blob, where the file system has locks.
    fn lock(&self, repo: &str, etag: &str) -> Option<fs::File> {
        let path = self.root.join(".locks").join(folder_name(repo)).join(format!("{etag}.lock"));
        create_parent(&path).ok()?;
        let lock = fs::File::options().append(true).create(true).open(path).ok()?;
        lock.lock().ok()?;
        Some(lock)
    }

    fn has_snapshot(&self, repo: &str, commit: &str) -> bool {
        self.folder(repo).join("snapshots").join(commit).is_dir()
    }

    fn place(&self, part: &str, file: &File) -> PathBuf {
        self.folder(file.repo).join(part).join(file.revision).join(file.path)
    }

    fn folder(&self, repo: &str) -> PathBuf {
        self.root.join(folder_name(repo))
    }
}

fn folder_name(repo: &str) -> String {
    format!("models--{}", repo.replace('/', "--"))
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
