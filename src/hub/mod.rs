//! Files from the Hugging Face Hub, kept in the cache that its other clients use.
//!
//! These variables mean what they do to `huggingface_hub`. In a path, `~` and `$NAME` are expanded.
//!
//! | Variable | Meaning | Default |
//! | --- | --- | --- |
//! | `HF_HOME` | Holds the cache and the `token` file | `~/.cache/huggingface` |
//! | `HF_HUB_CACHE` | The cache | `$HF_HOME/hub` |
//! | `HF_ENDPOINT` | The hub, or a mirror | `https://huggingface.co` |
//! | `HF_TOKEN` | For private and gated repositories. It is sent to the endpoint alone. | The token file |
//! | `HF_TOKEN_PATH` | The token file | `$HF_HOME/token` |
//! | `HF_HUB_DISABLE_IMPLICIT_TOKEN` | `1` sends no token | |
//! | `HF_HUB_OFFLINE` | `1` uses only what is cached | |
//! | `HF_HUB_DOWNLOAD_TIMEOUT` | Seconds to wait for a silent server | 30 |
//! | `HF_HUB_DISABLE_SYMLINKS` | `1` puts files in the cache, not links to them | |
//! | `HF_HUB_DISABLE_PROGRESS_BARS` | `1` hides the bar, which is drawn only on a terminal | |

mod cache;
mod environment;
mod remote;
mod repository;
mod transfer;

use std::path::PathBuf;

use crate::{Error, ErrorKind, Result};
use cache::Cache;
use remote::Remote;
pub use repository::Repository;

/// The path of `file` of the model `repo`, which is `OWNER/NAME` or `OWNER/NAME@REVISION`, or `None`
/// if the repository has no such file. For several files that must be of one commit, use a [`Repository`].
///
/// ```no_run
/// let tokenizer = tensmith::hub::download("Xenova/all-MiniLM-L6-v2", "tokenizer.json")?;
/// # Ok::<(), tensmith::Error>(())
/// ```
pub fn download(repo: &str, file: &str) -> Result<Option<PathBuf>> {
    Repository::open(repo)?.download(file)
}

/// The path of the `.onnx` or `.tir` file `OWNER/REPO/FILE`, with its external data beside it.
pub fn download_model(address: &str) -> Result<PathBuf> {
    Hub::from_environment()?.model(address)
}

#[derive(Clone)]
struct Hub {
    cache: Cache,
    /// `None` when offline.
    remote: Option<Remote>,
}

impl Hub {
    fn model(self, address: &str) -> Result<PathBuf> {
        let Some((split, _)) = address.match_indices('/').nth(1) else {
            let help = "help: write hf:OWNER/REPO/FILE, such as hf:Xenova/all-MiniLM-L6-v2/onnx/model.onnx";
            return Err(Error::new(ErrorKind::Options, format!("`hf:{address}` names no file\n{help}")));
        };
        let mut repository = Repository::on(self, &address[..split])?;
        let path = &address[split + 1..];
        let model = repository.require(path)?;
        if !crate::model::is_text(&model) {
            let folder = &path[..path.rfind('/').map_or(0, |slash| slash + 1)];
            for location in tensmith_onnx::external_files(&model)? {
                repository.require(&format!("{folder}{}", location.trim_start_matches("./")))?;
            }
        }
        Ok(model)
    }
}

/// A file of a repository. Invariant: no part can lead out of the cache or change a URL's meaning.
#[derive(Clone, Copy)]
struct File<'a> {
    repo: &'a str,
    revision: &'a str,
    path: &'a str,
}

fn is_commit(revision: &str) -> bool {
    is_hexadecimal(revision, 40)
}

fn is_hexadecimal(text: &str, digits: usize) -> bool {
    text.len() == digits && text.bytes().all(|digit| matches!(digit, b'0'..=b'9' | b'a'..=b'f'))
}

#[cfg(test)]
mod tests;
