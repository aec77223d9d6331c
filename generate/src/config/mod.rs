//! Reads `config.json`.
//!
//! Invariant: every option is read, or is known not to change what the model computes. Any other is
//! refused, since ignoring it could give wrong text. One that is absent has the default that transformers gives it.

mod irrelevant;
mod llama;
mod options;
mod rotary;

use serde_json::{Map, Value};
use tensmith::Expr;

pub(crate) use llama::Llama;
use options::Options;
pub(crate) use rotary::Rotary;

const MOST_LAYERS: usize = 1024;

pub(crate) type Activation = fn(Expr<'_>) -> Expr<'_>;

#[derive(Clone)]
pub(crate) struct Config {
    pub model_type: String,
    pub family: Family,
    pub layers: usize,
    pub hidden: usize,
    /// The width inside a feed-forward block.
    pub inner: usize,
    pub heads: usize,
    pub kv_heads: usize,
    pub head_size: usize,
    pub vocabulary: usize,
    /// The context that the model was trained for, or as much of it as can be computed.
    pub positions: usize,
    pub epsilon: f64,
    pub activation: Activation,
    pub ties_embeddings: bool,
    pub end_tokens: Vec<u32>,
}

#[derive(Clone)]
pub(crate) enum Family {
    Llama(Llama),
    Gpt2,
}

type Parsed<T> = Result<T, String>;

impl Config {
    pub fn parse(json: Map<String, Value>) -> Parsed<Config> {
        let mut options = Options { unread: json, prefix: "" };
        let kind = options.text("model_type")?.ok_or("it has no `model_type`")?;
        let (config, class) = match kind.as_str() {
            "gpt2" => (gpt2(&mut options)?, "gpt2lmheadmodel".to_owned()),
            kind if llama::TYPES.contains(&kind) => {
                (llama::parse(&mut options, kind)?, format!("{}forcausallm", kind.trim_end_matches("_text")))
            }
            _ => {
                let known = llama::TYPES.join(", ");
                return Err(format!(
                    "the architecture `{kind}` is not supported\nhelp: these are: {known}, gpt2"
                ));
            }
        };
        let classes = options.take("architectures").unwrap_or_default();
        let mut classes = classes.as_array().into_iter().flatten().filter_map(Value::as_str);
        if let Some(other) = classes.find(|name| name.to_lowercase() != class) {
            return Err(format!(
                "the architecture `{other}` is not supported\nhelp: use a causal language model"
            ));
        }
        options.only("is_causal", true)?;
        options.only("is_encoder_decoder", false)?;
        options.only("add_cross_attention", false)?;
        options.only("pruned_heads", Value::Object(Map::new()))?;
        options.finish()?;
        if !config.heads.is_multiple_of(config.kv_heads) {
            return Err(format!("{} heads cannot share {} heads of keys", config.heads, config.kv_heads));
        }
        Ok(config)
    }

    /// About how many weights one layer has.
    pub fn layer_weights(&self) -> f64 {
        let feed_forward = if let Family::Gpt2 = self.family { 2 } else { 3 } * self.inner;
        self.hidden as f64 * (2 * (self.heads + self.kv_heads) * self.head_size + feed_forward) as f64
    }
}

fn layer_count(options: &mut Options, name: &str, default: usize) -> Parsed<usize> {
    match options.size_or(name, default)? {
        layers if layers > MOST_LAYERS => {
            Err(format!("it has {layers} layers, and the limit is {MOST_LAYERS}"))
        }
        layers => Ok(layers),
    }
}

fn gpt2(options: &mut Options) -> Parsed<Config> {
    // The names that other families use are accepted too, and win.
    for (usual, own) in [
        ("hidden_size", "n_embd"),
        ("max_position_embeddings", "n_positions"),
        ("num_attention_heads", "n_head"),
        ("num_hidden_layers", "n_layer"),
    ] {
        if let Some(value) = options.take(usual) {
            options.unread.insert(own.into(), value);
        }
    }
    let hidden = options.size_or("n_embd", 768)?;
    let heads = options.size_or("n_head", 12)?;
    if !hidden.is_multiple_of(heads) {
        return Err(format!("`n_embd` of {hidden} does not divide into {heads} heads"));
    }
    options.only("scale_attn_weights", true)?;
    options.only("scale_attn_by_inverse_layer_idx", false)?;
    Ok(Config {
        model_type: "gpt2".into(),
        family: Family::Gpt2,
        layers: layer_count(options, "n_layer", 12)?,
        hidden,
        inner: options.size_or("n_inner", 4 * hidden)?,
        heads,
        kv_heads: heads,
        head_size: hidden / heads,
        vocabulary: options.size_or("vocab_size", 50257)?,
        positions: options.size_or("n_positions", 1024)?,
        epsilon: options.number("layer_norm_epsilon")?.unwrap_or(1e-5),
        activation: options.activation("activation_function", "gelu_new")?,
        ties_embeddings: options.flag("tie_word_embeddings", true)?,
        end_tokens: token_ids(options.take("eos_token_id").as_ref()),
    })
}

/// One id, or a list of them.
pub(crate) fn token_ids(value: Option<&Value>) -> Vec<u32> {
    let ids =
        value.map_or(&[][..], |value| value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice));
    ids.iter().filter_map(|id| id.as_u64()?.try_into().ok()).collect()
}

#[cfg(test)]
mod tests;
