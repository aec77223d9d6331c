//! A model's configuration and weights. Each weight stays in its file until it is compiled.

use std::collections::{BTreeSet, HashMap};

use tensmith::{DType, Instance, Model, Options, Tensor, TensorMut, TensorRef, Tensors, bf16, f16};

use crate::config::{Config, Family};
use crate::gguf::Format;
use crate::source::Source;
use crate::{Error, Result};

const SINGLE: &str = "model.safetensors";
const INDEX: &str = "model.safetensors.index.json";
const HEAD: &str = "lm_head.weight";

#[derive(Clone)]
pub(crate) struct Checkpoint {
    pub name: String,
    pub config: Config,
    weights: HashMap<String, Weight>,
}

/// A weight as it is stored.
#[derive(Clone)]
pub(crate) struct Weight {
    pub tensor: Tensor,
    /// If the tensor is a matrix of bytes, the blocks that those are.
    pub format: Option<Format>,
}

impl Weight {
    /// That of its values.
    fn shape(&self) -> Vec<usize> {
        match (self.format, self.tensor.shape()) {
            (Some(format), &[rows, bytes]) => {
                vec![rows, bytes / format.block_bytes() * format.block_values()]
            }
            (_, shape) => shape.to_vec(),
        }
    }
}

impl Checkpoint {
    /// The configuration alone, so that a model is refused before its weights are downloaded.
    pub fn read_config(source: &Source) -> Result<Config> {
        if let Some(gguf) = source.gguf() {
            return Ok(gguf.config.clone());
        }
        let json = source.required_json("config.json")?;
        Config::parse(json).map_err(|cause| source.malformed("config.json", cause))
    }

    pub fn open(source: &Source, config: Config) -> Result<Checkpoint> {
        let name = source.name.clone();
        if let Some(gguf) = source.gguf() {
            return Ok(Checkpoint { name, config, weights: gguf.weights.clone() });
        }
        let paths = match source.find(SINGLE)? {
            Some(path) => vec![path],
            None => shards(source)?.iter().map(|shard| source.require(shard)).collect::<Result<_>>()?,
        };
        let files = paths.into_iter().map(Tensors::map).collect::<Result<Vec<_>, _>>()?;
        let weights =
            files.into_iter().flatten().map(|(name, tensor)| (name, Weight { tensor, format: None }));
        Ok(Checkpoint { name, config, weights: weights.collect() })
    }

    pub fn is_quantized(&self) -> bool {
        self.weights.values().any(|weight| weight.format.is_some())
    }

    /// The weight with this name, under any of the prefixes that checkpoints use.
    pub fn weight(&self, name: &str, shape: &[usize]) -> Result<Weight> {
        let cause = match self.find(name) {
            None => "is missing".to_owned(),
            Some(weight) if weight.shape() != shape => {
                format!("has the shape {:?}, where config.json implies {shape:?}", weight.shape())
            }
            Some(Weight { tensor, format: None })
                if ![DType::F32, DType::F16, DType::BF16].contains(&tensor.dtype()) =>
            {
                format!("holds {}\nhelp: use a checkpoint in f32, f16 or bf16", tensor.dtype())
            }
            Some(weight) => return Ok(weight.clone()),
        };
        Err(Error::Model(format!("the weight `{name}` of `{}` {cause}", self.name)))
    }

    fn find(&self, name: &str) -> Option<&Weight> {
        ["model.", "transformer.", ""].iter().find_map(|prefix| self.weights.get(&format!("{prefix}{name}")))
    }

    /// A row for each token.
    pub fn embeddings(&self) -> Result<Weight> {
        self.token_matrix(self.embeddings_name(), HEAD)
    }

    /// The matrix that gives the logits, with a row for each token.
    pub fn head(&self) -> Result<Weight> {
        self.token_matrix(HEAD, self.embeddings_name())
    }

    /// As in transformers, tying only fills in for a matrix that is not stored.
    fn token_matrix(&self, own: &str, other: &str) -> Result<Weight> {
        let is_tied = self.config.ties_embeddings && self.find(own).is_none() && self.find(other).is_some();
        self.weight(if is_tied { other } else { own }, &[self.config.vocabulary, self.config.hidden])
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
    /// The values in a row.
    width: usize,
    /// Expands one row of blocks.
    expander: Option<Instance>,
    /// Those that were read since the table was last released.
    mapped_regions: Vec<usize>,
}

impl Embeddings {
    /// The system may map this much around a row.
    const REGION_BYTES: usize = 2 << 20;
    const RESIDENT_REGIONS: usize = 4;

    pub fn new(table: Weight) -> Result<Embeddings> {
        let expander = |format: Format| {
            let row = |g: &tensmith::Builder| {
                g.output("values", format.expand(g.input("blocks", DType::U8, [1, table.tensor.shape()[1]])))
            };
            tensmith::compile(Model::build(row)?, &Options::new().threads(1))?.instance()
        };
        let expander = table.format.map(expander).transpose()?;
        Ok(Embeddings { width: table.shape()[1], table: table.tensor, expander, mapped_regions: Vec::new() })
    }

    pub fn look_up(&mut self, tokens: &[u32], rows: &mut [f32]) -> Result<()> {
        let (table, &[count, stored]) = (&self.table, self.table.shape()) else { unreachable!("a matrix") };
        let row_bytes = stored * table.dtype().size_bytes();
        // In the table's order, each region is mapped once.
        let mut wanted: Vec<(&u32, &mut [f32])> = tokens.iter().zip(rows.chunks_mut(self.width)).collect();
        wanted.sort_unstable_by_key(|(token, _)| **token);
        for (&token, row) in wanted {
            let region = token as usize * row_bytes / Self::REGION_BYTES;
            if !self.mapped_regions.contains(&region) {
                if self.mapped_regions.len() == Self::RESIDENT_REGIONS {
                    table.release();
                    self.mapped_regions.clear();
                }
                self.mapped_regions.push(region);
            }
            let bytes = table.bytes().chunks(row_bytes).nth(token as usize).ok_or_else(|| {
                Error::Settings(format!("token {token} is outside the model's vocabulary of {count}"))
            })?;
            match (&mut self.expander, table.dtype()) {
                (Some(expander), _) => expander.run_into(
                    &[("blocks", TensorRef::new(&[1, stored], bytes)?)],
                    &mut [("values", TensorMut::new(&[1, self.width], row)?)],
                )?,
                (_, DType::F32) => widen(bytes, row, f32::from_le_bytes),
                (_, DType::F16) => widen(bytes, row, |bytes| f16::from_le_bytes(bytes).to_f32()),
                _ => widen(bytes, row, |bytes| bf16::from_le_bytes(bytes).to_f32()),
            }
        }
        Ok(())
    }
}

fn widen<const BYTES: usize>(from: &[u8], to: &mut [f32], convert: impl Fn([u8; BYTES]) -> f32) {
    to.iter_mut().zip(from.as_chunks().0).for_each(|(to, from)| *to = convert(*from));
}
