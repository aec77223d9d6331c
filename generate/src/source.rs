//! Finds a model's files, in a folder or on the Hugging Face Hub.

use std::path::{Path, PathBuf};

use serde_json::{Map, Value};

use crate::{Error, Result};

/// A folder if one has this name, and otherwise a repository.
pub(crate) struct Source {
    pub name: String,
    folder: Option<PathBuf>,
}

impl Source {
    pub fn new(name: &str) -> Result<Source> {
        let path = Path::new(name);
        if path.is_dir() {
            return Ok(Source { name: name.into(), folder: Some(path.into()) });
        }
        if path.exists()
            || path.is_absolute()
            || name.starts_with(['.', '~'])
            || name.matches('/').count() > 1
        {
            return Err(Error::Model(format!(
                "`{name}` is not a folder\nhelp: name the folder that holds config.json, or a model's OWNER/NAME"
            )));
        }
        Ok(Source { name: name.strip_prefix("hf:").unwrap_or(name).into(), folder: None })
    }

    pub fn find(&self, file: &str) -> Result<Option<PathBuf>> {
        match &self.folder {
            Some(folder) => Ok(Some(folder.join(file)).filter(|path| path.is_file())),
            None => Ok(tensmith::hub::download(&self.name, file)?),
        }
    }

    pub fn require(&self, file: &str) -> Result<PathBuf> {
        self.find(file)?.ok_or_else(|| self.lacks(file))
    }

    pub fn lacks(&self, file: &str) -> Error {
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
        let read = |path| std::fs::read_to_string(path).map_err(|cause| self.malformed(file, cause));
        self.find(file)?.map(read).transpose()
    }

    pub fn json(&self, file: &str) -> Result<Option<Map<String, Value>>> {
        let parse = |text: String| serde_json::from_str(&text).map_err(|cause| self.malformed(file, cause));
        self.text(file)?.map(parse).transpose()
    }
}
