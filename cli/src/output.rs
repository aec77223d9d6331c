//! Keeps a command from writing over a file that it reads.

use std::path::Path;

use crate::Failure;

/// A file that a flag asks for.
#[derive(Clone, Copy)]
pub(crate) struct Output<'a> {
    pub flag: &'static str,
    pub path: &'a Path,
}

impl Output<'_> {
    /// Fails if it is `source` under any name. `role` says what that is to the command.
    pub(crate) fn must_spare(self, source: &Path, role: &str) -> Result<(), Failure> {
        // Writing to a device or a pipe destroys nothing.
        if !self.path.is_file() || identity(self.path).is_none_or(|own| Some(own) != identity(source)) {
            return Ok(());
        }
        Err(format!("{} {} would overwrite {role}\nhelp: name another file", self.flag, self.path.display())
            .into())
    }
}

#[cfg(unix)]
fn identity(path: &Path) -> Option<(u64, u64)> {
    use std::os::unix::fs::MetadataExt;

    path.metadata().ok().map(|file| (file.dev(), file.ino()))
}

#[cfg(not(unix))]
fn identity(path: &Path) -> Option<std::path::PathBuf> {
    path.canonicalize().ok()
}
