//! Files from the Hugging Face Hub, kept in the cache that its other clients use.
//!
//! | Variable | Meaning | Default |
//! | --- | --- | --- |
//! | `HF_HUB_CACHE` | The cache | `$HF_HOME/hub` |
//! | `HF_HOME` | Holds the cache and the `token` file | `~/.cache/huggingface` |
//! | `HF_ENDPOINT` | The hub, or a mirror | `https://huggingface.co` |
//! | `HF_TOKEN` | For private and gated repositories. It is sent to the endpoint alone. | The `token` file |
//! | `HF_HUB_OFFLINE` | `1` uses only what is cached | |
//! | `HF_HUB_DOWNLOAD_TIMEOUT` | Seconds to wait for a silent server | 30 |
//! | `HF_HUB_DISABLE_PROGRESS_BARS` | `1` hides the bar, which is drawn only on a terminal | |

mod cache;
mod remote;

use std::path::PathBuf;
use std::time::Duration;

use crate::{Error, ErrorKind, Result};
use cache::Cache;
use remote::{Failure, Remote};

/// The path of `file` of the model `repo`, which is `OWNER/NAME` or `OWNER/NAME@REVISION`, or `None`
/// if the repository has no such file.
///
/// The hub is asked whether a cached file is current, unless the revision is a commit. If it cannot be
/// reached, the cached file is used. Files of one revision lie in one folder, as in the repository.
///
/// ```no_run
/// let tokenizer = tensmith::hub::download("Xenova/all-MiniLM-L6-v2", "tokenizer.json")?;
/// # Ok::<(), tensmith::Error>(())
/// ```
pub fn download(repo: &str, file: &str) -> Result<Option<PathBuf>> {
    Ok(Hub::from_environment()?.fetch(&File::new(repo, file)?)?.map(|found| found.path))
}

/// The path of the model `OWNER/REPO/FILE`, with its external data beside it.
pub(crate) fn model(address: &str) -> Result<PathBuf> {
    Hub::from_environment()?.model(address)
}

/// A file of a repository. Invariant: no part can lead out of the cache or change a URL's meaning.
#[derive(Clone, Copy)]
struct File<'a> {
    repo: &'a str,
    revision: &'a str,
    path: &'a str,
}

impl<'a> File<'a> {
    fn new(repo: &'a str, path: &'a str) -> Result<File<'a>> {
        let (repo, revision) = repo.split_once('@').unwrap_or((repo, "main"));
        let climbs = |part: &str| matches!(part, "" | "." | "..") || part.contains(['\\', ':', '\0']);
        let refuse = |name: &str, form: &str| {
            Err(Error::new(ErrorKind::Options, format!("`{name}` is not {form} on the Hugging Face Hub")))
        };
        if repo.split('/').count() > 2 || repo.split('/').any(climbs) {
            return refuse(repo, "the OWNER/NAME of a repository");
        }
        match [revision, path].into_iter().find(|name| name.split('/').any(climbs)) {
            Some(name) => refuse(name, "the name of a file or a revision"),
            None => Ok(File { repo, revision, path }),
        }
    }
}

struct Found {
    path: PathBuf,
    commit: String,
}

struct Hub {
    cache: Cache,
    /// `None` when offline.
    remote: Option<Remote>,
}

impl Hub {
    fn from_environment() -> Result<Hub> {
        Hub::configured(|name| std::env::var(name).ok(), ureq::Proxy::try_from_env())
    }

    fn configured(variable: impl Fn(&str) -> Option<String>, proxy: Option<ureq::Proxy>) -> Result<Hub> {
        let variable = |name: &str| variable(name).filter(|value| !value.is_empty());
        let folder = |name: &str| variable(name).map(PathBuf::from);
        let is_on = |name: &str| {
            variable(name).is_some_and(|value| ["1", "on", "yes", "true"].contains(&&*value.to_lowercase()))
        };
        let caches = folder("XDG_CACHE_HOME")
            .or_else(|| Some(folder("HOME").or_else(|| folder("USERPROFILE"))?.join(".cache")));
        let home = folder("HF_HOME").or_else(|| Some(caches?.join("huggingface")));
        let cache = folder("HF_HUB_CACHE").or_else(|| Some(home.as_ref()?.join("hub"))).ok_or_else(|| {
            Error::new(ErrorKind::Io, "there is no home folder to download into\nhelp: set HF_HOME")
        })?;
        let remote = (!is_on("HF_HUB_OFFLINE")).then(|| {
            let token = variable("HF_TOKEN").or_else(|| std::fs::read_to_string(home?.join("token")).ok());
            let seconds = variable("HF_HUB_DOWNLOAD_TIMEOUT").and_then(|text| text.parse::<u32>().ok());
            let endpoint = variable("HF_ENDPOINT").unwrap_or_else(|| "https://huggingface.co".into());
            Remote {
                agent: remote::agent(Duration::from_secs(seconds.unwrap_or(30).into()), proxy),
                endpoint: endpoint.trim_end_matches('/').to_owned(),
                token: token.map(|token| token.trim().to_owned()).filter(|token| !token.is_empty()),
                shows_progress: !is_on("HF_HUB_DISABLE_PROGRESS_BARS"),
            }
        });
        Ok(Hub { cache: Cache(cache), remote })
    }

    fn model(&self, address: &str) -> Result<PathBuf> {
        let Some((split, _)) = address.match_indices('/').nth(1) else {
            let help = "help: write hf:OWNER/REPO/FILE, such as hf:Xenova/all-MiniLM-L6-v2/onnx/model.onnx";
            return Err(Error::new(ErrorKind::Options, format!("`hf:{address}` names no file\n{help}")));
        };
        let file = File::new(&address[..split], &address[split + 1..])?;
        let model = self.require(&file)?;
        if !crate::model::is_text(&model.path) {
            let folder = &file.path[..file.path.rfind('/').map_or(0, |slash| slash + 1)];
            for location in tensmith_onnx::external_files(&model.path)? {
                let path = format!("{folder}{}", location.trim_start_matches("./"));
                // The data must be of the model's own commit, even if the branch has just moved.
                self.require(&File { revision: &model.commit, ..File::new(file.repo, &path)? })?;
            }
        }
        Ok(model.path)
    }

    fn require(&self, file: &File) -> Result<Found> {
        self.fetch(file)?.ok_or_else(|| {
            let help = "help: check the names against the repository's list of files";
            Error::new(ErrorKind::Io, format!("`{}` has no file `{}`\n{help}", file.repo, file.path))
        })
    }

    fn fetch(&self, file: &File) -> Result<Option<Found>> {
        let failed = |cause: &dyn std::fmt::Display| {
            Error::new(ErrorKind::Io, format!("cannot download `{}` of `{}`: {cause}", file.path, file.repo))
        };
        let cached = self.cache.find(file);
        let remote = match (&self.remote, cached.is_some() && cache::is_commit(file.revision)) {
            (Some(remote), false) => remote,
            _ => return cached.ok_or_else(|| failed(&"it is not cached, and HF_HUB_OFFLINE is set")),
        };
        match remote.describe(file) {
            Ok(Some(version)) => {
                let found = self.cache.store(file, &version, |out| remote.copy(file, &version, out));
                found.map(Some).map_err(|cause| failed(&cause))
            }
            Ok(None) => {
                self.cache.note_absent(file);
                Ok(None)
            }
            Err(Failure::Unreachable(cause)) => cached.ok_or_else(|| failed(&cause)),
            Err(Failure::Refused(cause)) => Err(failed(&cause)),
        }
    }
}

#[cfg(test)]
mod tests;
