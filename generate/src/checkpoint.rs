//! A model's configuration and weights. Each weight stays in its file until it is compiled.

use std::collections::BTreeSet;

use tensmith::{DType, Tensor, Tensors, bf16, f16};

use crate::config::{Config, Family};
use crate::source::Source;
use crate::{Error, Result};

const SINGLE: &str = "model.safetensors";
const INDEX: &str = "model.safetensors.index.json";
const HEAD: &str = "lm_head.weight";

#[derive(Clone)]
pub(crate) struct Checkpoint {
    pub name: String,
    pub config: Config,
    tensors: Tensors,
}

impl Checkpoint {
    /// The configuration alone, so that a model is refused before its weights are downloaded.
    pub fn read_config(source: &Source) -> Result<Config> {
        let json = source.required_json("config.json")?;
        Config::parse(json).map_err(|cause| source.malformed("config.json", cause))
    }

    pub fn open(source: &Source, config: Config) -> Result<Checkpoint> {
        let paths = match source.find(SINGLE)? {
            Some(path) => vec![path],
            None => shards(source)?.iter().map(|shard| source.require(shard)).collect::<Result<_>>()?,
        };
        let files = paths.into_iter().map(Tensors::map).collect::<Result<Vec<_>, _>>()?;
        Ok(Checkpoint { name: source.name.clone(), config, tensors: files.into_iter().flatten().collect() })
    }

    /// The tensor with this name, under any of the prefixes that checkpoints use.
    pub fn tensor(&self, name: &str, shape: &[usize]) -> Result<Tensor> {
        let cause = match self.find(name) {
            None => "is missing".to_owned(),
            Some(tensor) if tensor.shape() != shape => {
                format!("has the shape {:?}, where config.json implies {shape:?}", tensor.shape())
            }
            Some(tensor) if ![DType::F32, DType::F16, DType::BF16].contains(&tensor.dtype()) => {
                format!("holds {}\nhelp: use a checkpoint in f32, f16 or bf16", tensor.dtype())
            }
            Some(tensor) => return Ok(tensor.clone()),
        };
        Err(Error::Model(format!("the weight `{name}` of `{}` {cause}", self.name)))
    }

    fn find(&self, name: &str) -> Option<&Tensor> {
        ["model.", "transformer.", ""].iter().find_map(|prefix| self.tensors.get(&format!("{prefix}{name}")))
    }

    /// A row for each token.
    pub fn embeddings(&self) -> Result<Tensor> {
        self.token_matrix(self.embeddings_name(), HEAD)
    }

    /// The matrix that gives the logits, with a row for each token.
    pub fn head(&self) -> Result<Tensor> {
        self.token_matrix(HEAD, self.embeddings_name())
    }

    /// As in transformers, tying only fills in for a matrix that is not stored.
    fn token_matrix(&self, own: &str, other: &str) -> Result<Tensor> {
        let is_tied = self.config.ties_embeddings && self.find(own).is_none() && self.find(other).is_some();
        self.tensor(if is_tied { other } else { own }, &[self.config.vocabulary, self.config.hidden])
    }

    fn embeddings_name(&self) -> &'static str {
        if let Family::Gpt2 = self.config.family { "wte.weight" } else { "embed_tokens.weight" }
    }
}

fn shards(source: &Source) -> Result<BTreeSet<String>> {
    // With neither file, requiring the usual one says why it is missing.
    let Some(index) = source.json(INDEX)? else { return Ok([SINGLE.to_owned()].into()) };
    let files = index.get("weight_map").and_then(|map| map.as_object());
    let name = |file: &serde_json::Value| match file.as_str() {
        Some(name) if !name.contains(['/', '\\', ':']) => Ok(name.to_owned()),
        _ => Err(source.malformed(INDEX, format!("{file} is not the name of a file beside it"))),
    };
    files.ok_or_else(|| source.malformed(INDEX, "it has no `weight_map`"))?.values().map(name).collect()
}

/// Reads the embedding table from a private file. Only a few of its rows are resident at a time.
pub(crate) struct Embeddings {
    table: Tensor,
    rows_read: usize,
}

impl Embeddings {
    /// The system may map as much as 2 MiB around each.
    const RESIDENT_ROWS: usize = 4;

    pub fn new(table: Tensor) -> Embeddings {
        Embeddings { table, rows_read: 0 }
    }

    pub fn look_up(&mut self, tokens: &[u32], rows: &mut [f32]) -> Result<()> {
        let (table, &[count, width]) = (&self.table, self.table.shape()) else { unreachable!("a matrix") };
        let row_bytes = width * table.dtype().size_bytes();
        for (&token, row) in tokens.iter().zip(rows.chunks_mut(width)) {
            let bytes = table.bytes().chunks(row_bytes).nth(token as usize).ok_or_else(|| {
                Error::Settings(format!("token {token} is outside the model's vocabulary of {count}"))
            })?;
            match table.dtype() {
                DType::F32 => widen(bytes, row, f32::from_le_bytes),
                DType::F16 => widen(bytes, row, |bytes| f16::from_le_bytes(bytes).to_f32()),
                _ => widen(bytes, row, |bytes| bf16::from_le_bytes(bytes).to_f32()),
            }
            self.rows_read += 1;
            if self.rows_read.is_multiple_of(Self::RESIDENT_ROWS) {
                table.release();
            }
        }
        Ok(())
    }
}

fn widen<const BYTES: usize>(from: &[u8], to: &mut [f32], convert: impl Fn([u8; BYTES]) -> f32) {
    to.iter_mut().zip(from.as_chunks().0).for_each(|(to, from)| *to = convert(*from));
}
