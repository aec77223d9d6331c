//! Writes a file so that it appears whole or not at all.

use std::fs::File;
use std::io::{BufWriter, Seek, Write};
use std::path::Path;

use tempfile::{NamedTempFile, TempPath};

use super::Malformed;
use crate::{Error, Result};

/// Writes beside `path` and renames, so that a reader never sees half a file. Only a regular file is ever
/// replaced: a link is followed, and a device or a pipe is sent the finished contents.
pub(crate) fn write_by_rename(
    path: &Path,
    write: impl FnOnce(&mut BufWriter<&File>) -> Result<(), Malformed>,
) -> Result<()> {
    let attempt = || -> Result<(), Malformed> {
        let existing = std::fs::metadata(path).ok();
        if existing.as_ref().is_some_and(|existing| !existing.is_file()) {
            // An archive is written with seeks, which a pipe does not take.
            let mut contents = tempfile::tempfile()?;
            fill(&contents, write)?;
            contents.rewind()?;
            std::io::copy(&mut contents, &mut File::options().write(true).open(path)?)?;
            return Ok(());
        }
        let path = if existing.is_some() { path.canonicalize()? } else { path.to_owned() };
        let folder = path.parent().filter(|folder| *folder != Path::new("")).unwrap_or(Path::new("."));
        let draft = Draft::create(folder)?;
        if let Some(existing) = existing {
            draft.file().set_permissions(existing.permissions())?;
        }
        fill(draft.file(), write)?;
        Ok(draft.into_path(folder)?.persist(path).map_err(|failure| failure.error)?)
    };
    attempt().map_err(|cause| Error::io("write", path, cause))
}

fn fill(
    file: &File,
    write: impl FnOnce(&mut BufWriter<&File>) -> Result<(), Malformed>,
) -> Result<(), Malformed> {
    let mut out = BufWriter::new(file);
    write(&mut out)?;
    Ok(out.flush()?)
}

/// A file that is being written. It has the usual permissions, where `tempfile`'s own are private to the user.
enum Draft {
    /// Nothing is left of it even if a signal ends the process.
    #[cfg(target_os = "linux")]
    Unnamed(File),
    Named(NamedTempFile),
}

impl Draft {
    fn create(folder: &Path) -> std::io::Result<Draft> {
        #[cfg(target_os = "linux")]
        if let Some(file) = unnamed::create(folder) {
            return Ok(Draft::Unnamed(file));
        }
        tempfile::Builder::new().make_in(folder, |path| File::create_new(path)).map(Draft::Named)
    }

    fn file(&self) -> &File {
        match self {
            #[cfg(target_os = "linux")]
            Draft::Unnamed(file) => file,
            Draft::Named(file) => file.as_file(),
        }
    }

    #[cfg_attr(not(target_os = "linux"), allow(unused_variables))]
    fn into_path(self, folder: &Path) -> std::io::Result<TempPath> {
        match self {
            #[cfg(target_os = "linux")]
            Draft::Unnamed(file) => unnamed::name(file, folder),
            Draft::Named(file) => Ok(file.into_temp_path()),
        }
    }
}

#[cfg(target_os = "linux")]
mod unnamed {
    use std::fs::File;
    use std::io::{self, Seek};
    use std::os::fd::AsRawFd;
    use std::path::Path;

    use rustix::fs::{AtFlags, CWD, Mode, OFlags};
    use tempfile::{Builder, TempPath};

    /// There is none on a file system that lacks `O_TMPFILE`.
    pub fn create(folder: &Path) -> Option<File> {
        let flags = OFlags::TMPFILE | OFlags::RDWR | OFlags::CLOEXEC;
        rustix::fs::open(folder, flags, Mode::from_raw_mode(0o666)).ok().map(File::from)
    }

    pub fn name(mut file: File, folder: &Path) -> io::Result<TempPath> {
        let open_file = format!("/proc/self/fd/{}", file.as_raw_fd());
        let link = |path: &Path| Ok(rustix::fs::linkat(CWD, &open_file, CWD, path, AtFlags::SYMLINK_FOLLOW)?);
        if let Ok(linked) = Builder::new().make_in(folder, link) {
            return Ok(linked.into_temp_path());
        }
        // A sandbox may have no `/proc`, or forbid links.
        let mut copy = Builder::new().tempfile_in(folder)?;
        file.rewind()?;
        io::copy(&mut file, &mut copy)?;
        copy.as_file().set_permissions(file.metadata()?.permissions())?;
        Ok(copy.into_temp_path())
    }
}
