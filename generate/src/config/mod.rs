//! Reads `config.json`.
//!
//! Invariant: every option is read, or is known not to change what the model computes. Any other is
//! refused, since ignoring it could give wrong text. One that is absent has the default that transformers gives it.

mod irrelevant;
mod options;

use serde_json::{Map, Value};
use tensmith::Expr;

use options::Options;

const LLAMA_TYPES: [&str; 4] = ["llama", "mistral", "qwen2", "qwen3"];
const DEFAULT_WINDOW: usize = 4096;
/// In Qwen's models, so many layers come before the first that has a window.
const DEFAULT_FULL_LAYERS: u64 = 28;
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
    /// The context that the model was trained for, or its sliding window if that is shorter.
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

#[derive(Clone)]
pub(crate) struct Llama {
    /// The angle by which each pair of features turns from one position to the next.
    pub frequencies: Vec<f32>,
    pub qkv_bias: bool,
    pub output_bias: bool,
    pub mlp_bias: bool,
    pub normalizes_heads: bool,
}

type Parsed<T> = Result<T, String>;

impl Config {
    pub fn parse(json: Map<String, Value>) -> Parsed<Config> {
        let mut options = Options { unread: json, prefix: "" };
        let kind = options.text("model_type")?.ok_or("it has no `model_type`")?;
        let (config, class) = match kind.as_str() {
            "gpt2" => (gpt2(&mut options)?, "gpt2lmheadmodel".to_owned()),
            kind if LLAMA_TYPES.contains(&kind) => (llama(&mut options, kind)?, format!("{kind}forcausallm")),
            _ => {
                let known = LLAMA_TYPES.join(", ");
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
        if config.layers > MOST_LAYERS {
            return Err(format!("it has {} layers, and the limit is {MOST_LAYERS}", config.layers));
        }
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
        layers: options.size_or("n_layer", 12)?,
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

/// The defaults that differ among the families that are built like Llama.
struct Defaults {
    vocabulary: usize,
    inner: usize,
    positions: usize,
    /// Without one, each head has keys of its own.
    kv_heads: Option<usize>,
    /// Without one, the heads share out the hidden size.
    head_size: Option<usize>,
}

impl Defaults {
    fn of(kind: &str) -> Defaults {
        let llama =
            Defaults { vocabulary: 32000, inner: 11008, positions: 2048, kv_heads: None, head_size: None };
        let qwen =
            Defaults { vocabulary: 151_936, inner: 22016, positions: 32768, kv_heads: Some(32), ..llama };
        match kind {
            "mistral" => Defaults { inner: 14336, positions: 131_072, kv_heads: Some(8), ..llama },
            "qwen2" => qwen,
            "qwen3" => Defaults { head_size: Some(128), ..qwen },
            _ => llama,
        }
    }
}

fn llama(options: &mut Options, kind: &str) -> Parsed<Config> {
    let defaults = Defaults::of(kind);
    let hidden = options.size_or("hidden_size", 4096)?;
    let heads = options.size_or("num_attention_heads", 32)?;
    let head_size = options.size_or("head_dim", defaults.head_size.unwrap_or(hidden / heads))?;
    if head_size == 0 || !head_size.is_multiple_of(2) {
        return Err(format!("a head has {head_size} features, which cannot be turned in pairs"));
    }
    let usual_kv_heads = defaults.kv_heads.filter(|&count| heads.is_multiple_of(count)).unwrap_or(heads);
    let layers = options.size_or("num_hidden_layers", 32)?;
    let trained = options.size_or("max_position_embeddings", defaults.positions)?;
    // Within a context no longer than the window, a query sees every key.
    let positions = window(options, kind, layers)?.map_or(trained, |window| window.min(trained));
    options.only("rope_interleaved", false)?;
    options.only("use_mrope", false)?;
    let attention_bias = options.flag("attention_bias", false)? && matches!(kind, "llama" | "qwen3");
    let llama = Llama {
        frequencies: frequencies(options, head_size, trained)?,
        qkv_bias: attention_bias || kind == "qwen2",
        output_bias: attention_bias,
        mlp_bias: options.flag("mlp_bias", false)? && kind == "llama",
        normalizes_heads: kind == "qwen3",
    };
    Ok(Config {
        model_type: kind.into(),
        family: Family::Llama(llama),
        layers,
        hidden,
        inner: options.size_or("intermediate_size", defaults.inner)?,
        heads,
        kv_heads: options.nullable_size("num_key_value_heads", usual_kv_heads)?.unwrap_or(heads),
        head_size,
        vocabulary: options.size_or("vocab_size", defaults.vocabulary)?,
        positions,
        epsilon: options.number("rms_norm_eps")?.unwrap_or(1e-6),
        activation: options.activation("hidden_act", "silu")?,
        ties_embeddings: options.flag("tie_word_embeddings", false)?,
        end_tokens: token_ids(options.take("eos_token_id").as_ref()),
    })
}

/// How far back a query sees, if that has a limit in any layer.
fn window(options: &mut Options, kind: &str, layers: usize) -> Parsed<Option<usize>> {
    let layer_types = options.take("layer_types");
    let layer_types = layer_types.as_ref().and_then(Value::as_array);
    let is_known = |kind: &&Value| *kind == "full_attention" || *kind == "sliding_attention";
    if let Some(other) = layer_types.into_iter().flatten().find(|kind| !is_known(kind)) {
        return Err(options.unsupported("layer_types", other));
    }
    let full_layers = options.take("max_window_layers").and_then(|count| count.as_u64());
    let has_sliding_layer = match layer_types {
        Some(kinds) => kinds.iter().any(|kind| kind == "sliding_attention"),
        None => full_layers.unwrap_or(DEFAULT_FULL_LAYERS) < layers as u64,
    };
    let is_switched_on = options.flag("use_sliding_window", false)?;
    let slides = match kind {
        "mistral" => layer_types.is_none() || has_sliding_layer,
        "llama" => layer_types.is_some() && has_sliding_layer,
        _ => is_switched_on && has_sliding_layer,
    };
    let window = options.nullable_size("sliding_window", DEFAULT_WINDOW);
    if slides { window } else { Ok(None) }
}

/// In `f32`, as the models were trained.
fn frequencies(options: &mut Options, head_size: usize, positions: usize) -> Parsed<Vec<f32>> {
    let mut rope = match (options.object("rope_parameters")?, options.object("rope_scaling")?) {
        (Some(new), Some(old)) if new != old => {
            return Err("its `rope_parameters` and `rope_scaling` differ".into());
        }
        (Some(unread), _) => Options { unread, prefix: "rope_parameters." },
        (None, scaling) => Options { unread: scaling.unwrap_or_default(), prefix: "rope_scaling." },
    };
    options.only("partial_rotary_factor", 1.0)?;
    rope.only("partial_rotary_factor", 1.0)?;
    let base = rope.number("rope_theta")?.or(options.number("rope_theta")?).unwrap_or(1e4) as f32;
    let plain = (0..head_size / 2).map(|pair| base.powf((2 * pair) as f32 / head_size as f32).recip());
    let kind = rope.text("rope_type")?.or(rope.text("type")?);
    let original = "original_max_position_embeddings";
    let original = options.number(original)?.or(rope.number(original)?).unwrap_or(positions as f64) as f32;
    let mut required = |name: &str| match rope.number(name)? {
        Some(number) => Ok(number as f32),
        None => Err(format!("it has no `{}{name}`", rope.prefix)),
    };
    let frequencies = match kind.as_deref() {
        // Dynamic scaling starts beyond the trained context, which is never passed.
        None | Some("default" | "dynamic") => {
            rope.take("factor");
            plain.collect()
        }
        Some("linear") => {
            let factor = required("factor")?;
            plain.map(|frequency| frequency / factor).collect()
        }
        // Slow pairs are slowed by the factor, fast ones are kept, and those between are blended.
        Some("llama3") => {
            let (low, high) = (required("low_freq_factor")?, required("high_freq_factor")?);
            let factor = required("factor")?;
            let blend = |frequency: f32| {
                let kept =
                    ((original * frequency / std::f32::consts::TAU - low) / (high - low)).clamp(0.0, 1.0);
                (1.0 - kept) * frequency / factor + kept * frequency
            };
            plain.map(blend).collect()
        }
        Some(other) => return Err(rope.unsupported("rope_type", &other.into())),
    };
    rope.finish().map(|()| frequencies)
}

/// One id, or a list of them.
pub(crate) fn token_ids(value: Option<&Value>) -> Vec<u32> {
    let ids =
        value.map_or(&[][..], |value| value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice));
    ids.iter().filter_map(|id| id.as_u64()?.try_into().ok()).collect()
}

#[cfg(test)]
mod tests;
