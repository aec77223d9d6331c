//! Finds a model's files, in a folder, in a GGUF file or on the Hugging Face Hub.

use std::cell::RefCell;
use std::path::{Path, PathBuf};

use serde_json::{Map, Value};
use tensmith::hub::Repository;

use crate::gguf::Gguf;
use crate::{Error, Result};

/// A folder or a file if one has this name, and otherwise a repository.
pub(crate) struct Source {
    pub name: String,
    place: Place,
}

enum Place {
    Folder(PathBuf),
    Hub(Box<RefCell<Repository>>),
    Gguf(Box<Gguf>),
}

impl Source {
    pub fn new(name: &str) -> Result<Source> {
        let path = Path::new(name);
        if path.is_dir() {
            return Ok(Source { name: name.into(), place: Place::Folder(path.into()) });
        }
        let gguf =
            |path: &Path| Ok(Source { name: name.into(), place: Place::Gguf(Box::new(Gguf::open(path)?)) });
        if path.is_file() && !name.ends_with(".json") && !name.ends_with(".safetensors") {
            return gguf(path);
        }
        if let Some(address) = name.strip_prefix("hf:").filter(|_| name.ends_with(".gguf")) {
            let border = address.match_indices('/').nth(1).map(|(border, _)| border);
            let missing =
                || Error::Model(format!("there is no file `{name}`\nhelp: write hf:OWNER/NAME/FILE.gguf"));
            let (repository, file) = address.split_at(border.ok_or_else(missing)?);
            return gguf(&tensmith::hub::download(repository, &file[1..])?.ok_or_else(missing)?);
        }
        let without_revision = name.split('@').next().unwrap_or(name);
        if path.exists()
            || path.is_absolute()
            || name.starts_with(['.', '~'])
            || without_revision.matches('/').count() > 1
        {
            return Err(Error::Model(format!(
                "`{name}` is not a folder\nhelp: name the folder that holds config.json, a GGUF file, or a model's OWNER/NAME"
            )));
        }
        let name = name.strip_prefix("hf:").unwrap_or(name);
        Ok(Source { name: name.into(), place: Place::Hub(Box::new(Repository::open(name)?.into())) })
    }

    pub fn gguf(&self) -> Option<&Gguf> {
        if let Place::Gguf(gguf) = &self.place { Some(gguf) } else { None }
    }

    /// A file that a model can do without.
    pub fn find(&self, file: &str) -> Result<Option<PathBuf>> {
        match &self.place {
            Place::Folder(folder) => Ok(Some(folder.join(file)).filter(|path| path.is_file())),
            Place::Hub(repository) => Ok(repository.borrow_mut().download_optional(file)?),
            Place::Gguf(_) => Ok(None),
        }
    }

    pub fn require(&self, file: &str) -> Result<PathBuf> {
        let found = match &self.place {
            Place::Folder(_) | Place::Gguf(_) => self.find(file)?,
            Place::Hub(repository) => repository.borrow_mut().download(file)?,
        };
        found.ok_or_else(|| self.lacks(file))
    }

    /// Names the files that have so far been done without although the model may have them.
    pub fn note_on_missing_files(&self) -> Option<String> {
        let Place::Hub(repository) = &self.place else { return None };
        let files = repository.borrow().assumed_absent().join(", ");
        let note = format!("the hub cannot be asked, so `{}` is taken to have no {files}", self.name);
        (!files.is_empty()).then_some(note)
    }

    fn lacks(&self, file: &str) -> Error {
        Error::Model(format!(
            "`{}` has no {file}\nhelp: a model needs config.json, tokenizer.json and weights in safetensors, \
             as `save_pretrained` of transformers writes them",
            self.name
        ))
    }

    /// An error about one of the files.
    pub fn malformed(&self, file: &str, cause: impl std::fmt::Display) -> Error {
        Error::Model(format!("{file} of `{}`: {cause}", self.name))
    }

    pub fn text(&self, file: &str) -> Result<Option<String>> {
        if let Some(gguf) = self.gguf() {
            return Ok(gguf.text(file).map(str::to_owned));
        }
        Ok(self.find(file)?.map(tensmith::read_text).transpose()?)
    }

    pub fn required_text(&self, file: &str) -> Result<String> {
        match self.gguf().and_then(|gguf| gguf.text(file)) {
            Some(text) => Ok(text.to_owned()),
            None => Ok(tensmith::read_text(self.require(file)?)?),
        }
    }

    pub fn json(&self, file: &str) -> Result<Option<Map<String, Value>>> {
        self.text(file)?.map(|text| self.parse(file, &text)).transpose()
    }

    pub fn required_json(&self, file: &str) -> Result<Map<String, Value>> {
        self.parse(file, &self.required_text(file)?)
    }

    fn parse(&self, file: &str, text: &str) -> Result<Map<String, Value>> {
        serde_json::from_str(text).map_err(|cause| self.malformed(file, cause))
    }
}
