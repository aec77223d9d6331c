//! Decides, file by file, whether the hub or the cache answers.
//!
//! Invariant: the first answer fixes the commit, and every later file is of that commit.

use std::fmt::{self, Display};
use std::path::PathBuf;

use super::cache::Cached;
use super::remote::{Answer, Failure, Retries};
use super::{File, Hub, is_commit, transfer};
use crate::{Error, ErrorKind, Result};

/// A model's repository. All files that it gives are of one commit, even if the branch moves meanwhile,
/// and lie in one folder as they do in the repository.
///
/// The hub is asked which commit a branch or a tag names. If it does not say, as when it is down or wants
/// a token, the commit in the cache is used.
///
/// ```no_run
/// let mut repository = tensmith::hub::Repository::open("openai-community/gpt2")?;
/// let config = repository.download("config.json")?;
/// let template = repository.download_optional("chat_template.jinja")?;
/// # Ok::<(), tensmith::Error>(())
/// ```
pub struct Repository {
    hub: Hub,
    name: String,
    /// As it was given, and then the commit.
    revision: String,
    /// The branch that the hub has resolved, until the cache has that on record.
    unrecorded_branch: Option<String>,
    contact: Contact,
    assumed_absent: Vec<String>,
}

#[derive(Clone, Copy, PartialEq)]
enum Contact {
    Unproven,
    /// The hub has answered about this repository.
    Answered,
    /// It is not worth waiting for again.
    Down,
}

#[derive(Clone, Copy, PartialEq)]
enum Need {
    Certainty,
    Optional,
}

impl Repository {
    /// The repository `OWNER/NAME` or `OWNER/NAME@REVISION`. Nothing is asked of the hub yet.
    pub fn open(name: &str) -> Result<Repository> {
        Repository::on(Hub::from_environment()?, name)
    }

    pub(super) fn on(hub: Hub, name: &str) -> Result<Repository> {
        let (name, revision) = name.split_once('@').unwrap_or((name, "main"));
        // In the cache `--` stands for the slash, so a name with it would share another's folder.
        if name.split('/').count() > 2 || name.contains("--") || !is_relative(name) {
            return Err(misnamed(name, "the OWNER/NAME of a repository"));
        }
        if !is_relative(revision) {
            return Err(misnamed(revision, "the name of a revision"));
        }
        Ok(Repository {
            hub,
            name: name.to_owned(),
            revision: revision.to_owned(),
            unrecorded_branch: None,
            contact: Contact::Unproven,
            assumed_absent: Vec::new(),
        })
    }

    /// The path of `file` in the cache, or `None` if the repository has no such file. It is an error if
    /// neither the hub nor the cache can tell.
    pub fn download(&mut self, file: &str) -> Result<Option<PathBuf>> {
        self.fetch(file, Need::Certainty)
    }

    /// As [`Repository::download`], for a file that many repositories lack. If the cache has other files of
    /// the commit but knows nothing of this one, and the hub cannot be asked, it is taken to be absent.
    pub fn download_optional(&mut self, file: &str) -> Result<Option<PathBuf>> {
        self.fetch(file, Need::Optional)
    }

    /// The optional files that were taken to be absent with no word from the hub.
    pub fn assumed_absent(&self) -> &[String] {
        &self.assumed_absent
    }

    pub(super) fn require(&mut self, file: &str) -> Result<PathBuf> {
        self.download(file)?.ok_or_else(|| {
            let help = "help: check the names against the repository's list of files";
            Error::new(ErrorKind::Io, format!("`{}` has no file `{file}`\n{help}", self.name))
        })
    }

    fn fetch(&mut self, path: &str, need: Need) -> Result<Option<PathBuf>> {
        if !is_relative(path) {
            return Err(misnamed(path, "the name of a file"));
        }
        let found = self.look_up(path, need)?;
        let cache = &self.hub.cache;
        self.unrecorded_branch.take_if(|branch| cache.record_branch(&self.name, branch, &self.revision));
        Ok(found)
    }

    fn look_up(&mut self, path: &str, need: Need) -> Result<Option<PathBuf>> {
        let commit = self.hub.cache.commit(&self.name, &self.revision);
        let cached = match &commit {
            Some(commit) => self.hub.cache.find(&File { revision: commit, ..self.file(path) }),
            None => Cached::Unavailable,
        };
        let has_answered = self.contact == Contact::Answered;
        match &cached {
            Cached::Present(found) if is_commit(&self.revision) => return Ok(Some(found.clone())),
            // Any client may have written the mark, so a hub that is at hand has the last word.
            Cached::Absent if is_commit(&self.revision) && !has_answered => return Ok(None),
            _ => {}
        }

        let is_known = matches!(cached, Cached::Present(_) | Cached::Absent);
        let may_assume = matches!(cached, Cached::Unrecorded) && need == Need::Optional && !has_answered;
        let failure = match &self.hub.remote {
            None => Failure::Unreachable("it is not cached, and HF_HUB_OFFLINE is set".into()),
            Some(_) if may_assume && self.contact == Contact::Down => Failure::Unreachable(String::new()),
            Some(remote) => {
                let retries = if is_known { Retries::Never } else { Retries::Some };
                match remote.describe(&self.file(path), retries) {
                    Ok(answer) => return self.accept(path, answer),
                    // Some mirrors give no reason. That is believed for this run, and not recorded.
                    Err(Failure::UnexplainedNotFound(_)) if has_answered => return Ok(None),
                    Err(failure) => failure,
                }
            }
        };

        if matches!(failure, Failure::NoSuchRevision(_)) || !(is_known || may_assume) {
            return Err(self.failed(path, failure));
        }
        let has_waited = may_assume && matches!(failure, Failure::Busy { .. });
        if !has_answered && (has_waited || matches!(failure, Failure::Unreachable(_))) {
            self.contact = Contact::Down;
        }
        if may_assume {
            self.assumed_absent.push(path.to_owned());
        }
        if let Some(commit) = commit {
            self.revision = commit;
        }
        Ok(if let Cached::Present(found) = cached { Some(found) } else { None })
    }

    fn accept(&mut self, path: &str, answer: Answer) -> Result<Option<PathBuf>> {
        self.contact = Contact::Answered;
        let Answer { commit, contents } = answer;
        let Some(commit) = commit else { return Ok(None) };
        if commit != self.revision {
            self.unrecorded_branch = Some(std::mem::replace(&mut self.revision, commit));
        }
        let file = self.file(path);
        let (Some(contents), Some(remote)) = (contents, &self.hub.remote) else {
            self.hub.cache.record_absence(&file);
            return Ok(None);
        };
        let download = |partial: &_| transfer::download(remote, &file, &contents, partial);
        let stored = self.hub.cache.store(&file, &contents.etag, download);
        stored.map(Some).map_err(|cause| self.failed(path, cause))
    }

    fn file<'a>(&'a self, path: &'a str) -> File<'a> {
        File { repo: &self.name, revision: &self.revision, path }
    }

    fn failed(&self, path: &str, cause: impl Display) -> Error {
        Error::new(ErrorKind::Io, format!("cannot download `{path}` of `{}`: {cause}", self.name))
    }
}

/// Leaves out the token.
impl fmt::Debug for Repository {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Repository({}@{})", self.name, self.revision)
    }
}

/// Whether `name`, as a path, stays under the folder that it is joined to.
fn is_relative(name: &str) -> bool {
    name.split('/').all(|part| !matches!(part, "" | "." | "..") && !part.contains(['\\', ':', '\0']))
}

fn misnamed(name: &str, form: &str) -> Error {
    Error::new(ErrorKind::Options, format!("`{name}` is not {form} on the Hugging Face Hub"))
}
