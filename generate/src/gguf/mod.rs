//! A GGUF file, as the files of the model that it was converted from.
//!
//! Invariant: as in `config.json`, a tensor or an option of the architecture that is not known is refused.

mod header;
mod vocabulary;

use std::collections::HashMap;
use std::path::Path;

use header::Entry;
use serde_json::{Map, Value, json};
pub(crate) use tensmith::GgmlFormat as Format;
use tensmith::{DType, RawFile};
use vocabulary::Vocabulary;

use crate::checkpoint::Weight;
use crate::config::{Config, Family};
use crate::{Error, Result};

type Parsed<T> = std::result::Result<T, String>;

const ARCHITECTURES: [&str; 3] = ["llama", "qwen2", "qwen3"];
/// What each frequency of the rotation is divided by.
const DIVISORS: &str = "rope_freqs.weight";

/// The keys under the architecture's name, and the options of `config.json` that they are.
const OPTIONS: [(&str, &str); 9] = [
    ("attention.head_count", "num_attention_heads"),
    ("attention.head_count_kv", "num_key_value_heads"),
    ("attention.key_length", "head_dim"),
    ("attention.layer_norm_rms_epsilon", "rms_norm_eps"),
    ("block_count", "num_hidden_layers"),
    ("context_length", "max_position_embeddings"),
    ("embedding_length", "hidden_size"),
    ("feed_forward_length", "intermediate_size"),
    ("rope.freq_base", "rope_theta"),
];
const SCALING_OPTIONS: [(&str, &str); 3] = [
    ("rope.scaling.factor", "factor"),
    ("rope.scaling.original_context_length", "original_max_position_embeddings"),
    ("rope.scaling.type", "rope_type"),
];

/// The tensors of a layer, their names in transformers, and the one architecture that has them if not all do.
const LAYER_TENSORS: [(&str, &str, Option<&str>); 14] = [
    ("attn_norm.weight", "input_layernorm.weight", None),
    ("attn_q.weight", "self_attn.q_proj.weight", None),
    ("attn_k.weight", "self_attn.k_proj.weight", None),
    ("attn_v.weight", "self_attn.v_proj.weight", None),
    ("attn_q.bias", "self_attn.q_proj.bias", Some("qwen2")),
    ("attn_k.bias", "self_attn.k_proj.bias", Some("qwen2")),
    ("attn_v.bias", "self_attn.v_proj.bias", Some("qwen2")),
    ("attn_q_norm.weight", "self_attn.q_norm.weight", Some("qwen3")),
    ("attn_k_norm.weight", "self_attn.k_norm.weight", Some("qwen3")),
    ("attn_output.weight", "self_attn.o_proj.weight", None),
    ("ffn_norm.weight", "post_attention_layernorm.weight", None),
    ("ffn_gate.weight", "mlp.gate_proj.weight", None),
    ("ffn_up.weight", "mlp.up_proj.weight", None),
    ("ffn_down.weight", "mlp.down_proj.weight", None),
];

pub(crate) struct Gguf {
    pub config: Config,
    /// By their names in transformers.
    pub weights: HashMap<String, Weight>,
    tokenizer: String,
    tokenizer_setup: String,
}

impl Gguf {
    pub fn open(path: &Path) -> Result<Gguf> {
        Gguf::read(&RawFile::open(path)?)
            .map_err(|cause| Error::Model(format!("{}: {cause}", path.display())))
    }

    /// What a file of the model would hold.
    pub fn text(&self, file: &str) -> Option<&str> {
        match file {
            "tokenizer.json" => Some(&self.tokenizer),
            "tokenizer_config.json" => Some(&self.tokenizer_setup),
            _ => None,
        }
    }

    fn read(file: &RawFile) -> Parsed<Gguf> {
        let header = header::read(file)?;
        let metadata = &header.metadata;
        if metadata.get("split.count").and_then(Value::as_u64).is_some_and(|count| count > 1) {
            return Err("it is one of several parts\nhelp: join them with `llama-gguf-split --merge`".into());
        }
        let architecture = metadata.get("general.architecture").and_then(Value::as_str).unwrap_or_default();
        if !ARCHITECTURES.contains(&architecture) {
            let known = ARCHITECTURES.join(", ");
            return Err(format!(
                "the architecture `{architecture}` is not supported\nhelp: in GGUF, these are: {known}"
            ));
        }
        let vocabulary = Vocabulary::new(metadata)?;
        let mut config = config(metadata, architecture, &vocabulary)?;
        let named = |entry: &Entry| Ok((own_name(&entry.name, architecture)?, weight(file, entry)?));
        let mut weights: HashMap<String, Weight> = header.tensors.iter().map(named).collect::<Parsed<_>>()?;
        if let Family::Llama(llama) = &mut config.family {
            // The converter reorders the rows of queries and keys, so that neighbours turn together.
            llama.turns_neighbours = architecture == "llama";
            if let Some(divisors) = weights.remove(DIVISORS) {
                let frequencies = &mut llama.rotaries[0].frequencies;
                let divisors =
                    divisors.tensor.to_vec::<f32>().ok().filter(|all| all.len() == frequencies.len());
                let divisors =
                    divisors.ok_or(format!("its `{DIVISORS}` is not an f32 for each pair of features"))?;
                frequencies.iter_mut().zip(divisors).for_each(|(frequency, divisor)| *frequency /= divisor);
            }
        }
        let tokenizer = vocabulary.tokenizer()?.to_string();
        Ok(Gguf { config, weights, tokenizer, tokenizer_setup: vocabulary.setup().to_string() })
    }
}

fn config(metadata: &Map<String, Value>, architecture: &str, vocabulary: &Vocabulary<'_>) -> Parsed<Config> {
    let mut json = json!({
        "model_type": architecture,
        "vocab_size": vocabulary.len(),
        "eos_token_id": vocabulary.end_tokens(),
        "tie_word_embeddings": true,
        "num_key_value_heads": null,
    });
    let prefix = format!("{architecture}.");
    let mut head_sizes = Vec::new();
    for (key, value) in metadata.iter().filter_map(|(key, value)| Some((key.strip_prefix(&prefix)?, value))) {
        let among = |options: &[(&str, &'static str)]| {
            options.iter().find(|(own, _)| *own == key).map(|&(_, name)| name)
        };
        match (among(&OPTIONS), among(&SCALING_OPTIONS), key) {
            (Some(name), ..) => json[name] = value.clone(),
            (_, Some(name), _) if value == "none" => json["rope_scaling"][name] = "default".into(),
            (_, Some(name), _) => json["rope_scaling"][name] = value.clone(),
            (.., "attention.value_length" | "rope.dimension_count") => head_sizes.push((key, value)),
            (.., "vocab_size" | "rope.scaling.finetuned") => {}
            (.., "expert_count" | "expert_used_count") if value == 0 => {}
            _ => return Err(format!("the option `{prefix}{key}` = {value} is not supported")),
        }
    }
    // As in llama.cpp, a factor by itself is a linear one.
    if json["rope_scaling"].is_object() && json["rope_scaling"]["rope_type"].is_null() {
        json["rope_scaling"]["rope_type"] = "linear".into();
    }
    let Value::Object(json) = json else { unreachable!("it was made an object") };
    let config = Config::parse(json)?;
    match head_sizes.iter().find(|(_, size)| **size != config.head_size) {
        Some((key, size)) => {
            Err(format!("`{prefix}{key}` is {size}, but a head has {} features", config.head_size))
        }
        None => Ok(config),
    }
}

fn own_name(name: &str, architecture: &str) -> Parsed<String> {
    let of_layer = || {
        let (layer, part) = name.strip_prefix("blk.")?.split_once('.')?;
        let is_it = |&&(own, _, only): &&(&str, &str, Option<&str>)| {
            own == part && only.is_none_or(|only| only == architecture)
        };
        Some(format!("layers.{layer}.{}", LAYER_TENSORS.iter().find(is_it)?.1))
    };
    match name {
        "token_embd.weight" => Ok("embed_tokens.weight".into()),
        "output_norm.weight" => Ok("norm.weight".into()),
        "output.weight" => Ok("lm_head.weight".into()),
        DIVISORS => Ok(DIVISORS.into()),
        _ => of_layer().ok_or(format!("the tensor `{name}` is not supported")),
    }
}

fn weight(file: &RawFile, Entry { name, shape, kind, offset }: &Entry) -> Parsed<Weight> {
    let stored =
        |dtype: DType, shape: &[usize], format: Option<Format>| match file.tensor(dtype, shape, *offset) {
            Ok(tensor) => Ok(Weight { tensor, format }),
            Err(cause) => Err(format!("`{name}`: {cause}")),
        };
    match (kind, Format::from_number(*kind), &shape[..]) {
        (0, ..) => stored(DType::F32, shape, None),
        (1, ..) => stored(DType::F16, shape, None),
        (30, ..) => stored(DType::BF16, shape, None),
        (_, Some(format), &[rows, cols]) if cols.is_multiple_of(format.block_values()) => stored(
            DType::U8,
            &[rows, (cols / format.block_values()).saturating_mul(format.block_bytes())],
            Some(format),
        ),
        (_, Some(_), _) => {
            Err(format!("`{name}` has the shape {shape:?}, which is no matrix of whole blocks"))
        }
        (_, None, _) => Err(format!(
            "`{name}` is of ggml's type {kind}, which is not supported\nhelp: use a file in Q8_0, Q4_0 or a K-quant"
        )),
    }
}
