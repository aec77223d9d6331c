//! Reads the variables that say where the cache and the hub are, as `huggingface_hub` reads them.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::time::Duration;

use super::{Cache, Hub, Remote, remote};
use crate::{Error, ErrorKind, Result, read_text};

const DEFAULT_ENDPOINT: &str = "https://huggingface.co";
const DEFAULT_TIMEOUT_SECONDS: u32 = 30;

pub(super) struct Environment<'a> {
    pub variable: &'a dyn Fn(&str) -> Option<OsString>,
    /// What `~` stands for.
    pub user_home: Option<PathBuf>,
    pub proxy: Option<ureq::Proxy>,
}

impl Hub {
    pub(super) fn from_environment() -> Result<Hub> {
        let environment = Environment {
            variable: &|name| std::env::var_os(name),
            user_home: std::env::home_dir(),
            proxy: ureq::Proxy::try_from_env(),
        };
        environment.hub()
    }
}

impl Environment<'_> {
    pub(super) fn hub(&self) -> Result<Hub> {
        let root = match self.path(&["HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"])? {
            Some(root) => root,
            None => self.hub_home()?.ok_or_else(no_home)?.join("hub"),
        };
        let cache = Cache { root, uses_links: !self.is_on(&["HF_HUB_DISABLE_SYMLINKS"]) };
        if self.is_on(&["HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"]) {
            return Ok(Hub { cache, remote: None });
        }
        let seconds = self.text(&["HF_HUB_DOWNLOAD_TIMEOUT"]).and_then(|text| text.parse().ok());
        let seconds = seconds.filter(|&seconds| seconds > 0).unwrap_or(DEFAULT_TIMEOUT_SECONDS);
        let endpoint = self.text(&["HF_ENDPOINT"]).unwrap_or_else(|| DEFAULT_ENDPOINT.into());
        let remote = Remote {
            agent: remote::agent(Duration::from_secs(seconds.into()), self.proxy.clone()),
            endpoint: endpoint.trim_end_matches('/').to_owned(),
            token: self.token()?,
            shows_progress: !self.is_on(&["HF_HUB_DISABLE_PROGRESS_BARS"]),
            sleep: std::thread::sleep,
        };
        Ok(Hub { cache, remote: Some(remote) })
    }

    fn hub_home(&self) -> Result<Option<PathBuf>> {
        if let Some(home) = self.path(&["HF_HOME"])? {
            return Ok(Some(home));
        }
        let usual = self.user_home.as_ref().map(|home| home.join(".cache"));
        Ok(self.path(&["XDG_CACHE_HOME"])?.or(usual).map(|caches| caches.join("huggingface")))
    }

    fn token(&self) -> Result<Option<String>> {
        if self.is_on(&["HF_HUB_DISABLE_IMPLICIT_TOKEN"]) {
            return Ok(None);
        }
        let trimmed = |token: String| Some(token.trim().to_owned()).filter(|token| !token.is_empty());
        if let Some(token) = self.text(&["HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"]).and_then(trimmed) {
            return Ok(Some(token));
        }
        let file = match self.path(&["HF_TOKEN_PATH"])? {
            Some(file) => Some(file),
            None => self.hub_home()?.map(|home| home.join("token")),
        };
        // In a shared home the file may be another user's, and public models need no token.
        Ok(file.and_then(|file| read_text(file).ok()).and_then(trimmed))
    }

    /// The first of `names` that has a value. The later ones are older spellings.
    fn value(&self, names: &[&str]) -> Option<OsString> {
        names.iter().filter_map(|name| (self.variable)(name)).find(|value| !value.is_empty())
    }

    fn text(&self, names: &[&str]) -> Option<String> {
        Some(self.value(names)?.to_string_lossy().into_owned())
    }

    fn is_on(&self, names: &[&str]) -> bool {
        self.text(names).is_some_and(|value| ["1", "on", "yes", "true"].contains(&&*value.to_lowercase()))
    }

    /// No shell expands the values in a Dockerfile, a service's unit or a `.env` file.
    fn path(&self, names: &[&str]) -> Result<Option<PathBuf>> {
        let Some(value) = self.value(names) else { return Ok(None) };
        let path = PathBuf::from(value.to_str().map_or(value.clone(), |text| self.with_variables(text)));
        if !value.as_encoded_bytes().starts_with(b"~") {
            return Ok(Some(path));
        }
        match (path.strip_prefix(Path::new("~")), &self.user_home) {
            (Ok(rest), Some(home)) => Ok(Some(home.join(rest))),
            _ => Err(Error::new(
                ErrorKind::Options,
                format!(
                    "the `~` of {}={} cannot be expanded\nhelp: give the full path",
                    names[0],
                    path.display()
                ),
            )),
        }
    }

    /// Replaces each `$NAME` and `${NAME}` that is set.
    fn with_variables(&self, text: &str) -> OsString {
        let mut pieces = text.split('$');
        let mut expanded = OsString::from(pieces.next().unwrap_or_default());
        for piece in pieces {
            let name_end =
                piece.find(|c: char| !c.is_ascii_alphanumeric() && c != '_').unwrap_or(piece.len());
            let braced = piece.strip_prefix('{').and_then(|inside| inside.split_once('}'));
            let (name, rest) = braced.unwrap_or(piece.split_at(name_end));
            match (self.variable)(name) {
                Some(value) => expanded.extend([value.as_os_str(), rest.as_ref()]),
                None => expanded.push(format!("${piece}")),
            }
        }
        expanded
    }
}

fn no_home() -> Error {
    Error::new(ErrorKind::Io, "there is no home folder to download into\nhelp: set HF_HOME")
}
