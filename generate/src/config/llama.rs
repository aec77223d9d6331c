//! Reads the options of the families that are built like Llama.

use super::options::Options;
use super::rotary::{self, Rotary};
use super::{Config, Family, Parsed, layer_count, token_ids};

pub(super) const TYPES: [&str; 7] = ["gemma3_text", "llama", "mistral", "phi3", "qwen2", "qwen3", "smollm3"];
const GEMMA: &str = "gemma3_text";
const DEFAULT_WINDOW: usize = 4096;
/// In Qwen's models, so many layers come before the first that has a window.
const DEFAULT_FULL_LAYERS: u64 = 28;

#[derive(Clone)]
pub(crate) struct Llama {
    pub rotaries: Vec<Rotary>,
    pub layers: Vec<Layer>,
    pub score_scale: f64,
    pub qkv_bias: bool,
    pub output_bias: bool,
    pub mlp_bias: bool,
    pub normalizes_heads: bool,
    /// Whether neighbouring features turn together, and not one from each half of a head.
    pub turns_neighbours: bool,
    /// Whether one matrix gives queries, keys and values, and one both halves of the feed-forward block.
    pub has_joined_matrices: bool,
    /// Whether embeddings are scaled up, gains are stored less 1, and each block's result is normalized too.
    pub is_gemma: bool,
    /// The logits are squashed into this range.
    pub logit_cap: Option<f64>,
}

/// What differs from layer to layer.
#[derive(Clone, Copy)]
pub(crate) struct Layer {
    /// The position in [`Llama::rotaries`], if the layer turns its queries and keys.
    pub rotary: Option<usize>,
    /// How many keys a query sees, its own included.
    pub window: Option<usize>,
}

/// The defaults that differ among the families.
struct Defaults {
    vocabulary: usize,
    hidden: usize,
    inner: usize,
    layers: usize,
    heads: usize,
    positions: usize,
    /// Without one, each head has keys of its own.
    kv_heads: Option<usize>,
    /// Without one, the heads share out the hidden size.
    head_size: Option<usize>,
    epsilon: f64,
    theta: f64,
    ties_embeddings: bool,
}

impl Defaults {
    fn of(kind: &str) -> Defaults {
        let llama = Defaults {
            vocabulary: 32000,
            hidden: 4096,
            inner: 11008,
            layers: 32,
            heads: 32,
            positions: 2048,
            kv_heads: None,
            head_size: None,
            epsilon: 1e-6,
            theta: 1e4,
            ties_embeddings: false,
        };
        let qwen =
            Defaults { vocabulary: 151_936, inner: 22016, positions: 32768, kv_heads: Some(32), ..llama };
        match kind {
            "mistral" => Defaults { inner: 14336, positions: 131_072, kv_heads: Some(8), ..llama },
            "qwen2" => qwen,
            "qwen3" => Defaults { head_size: Some(128), ..qwen },
            "phi3" => Defaults {
                vocabulary: 32064,
                hidden: 3072,
                inner: 8192,
                positions: 4096,
                epsilon: 1e-5,
                ..llama
            },
            "smollm3" => Defaults {
                vocabulary: 128_256,
                hidden: 2048,
                layers: 36,
                heads: 16,
                positions: 32768,
                kv_heads: Some(4),
                theta: 2e6,
                ties_embeddings: true,
                ..llama
            },
            GEMMA => Defaults {
                vocabulary: 262_208,
                hidden: 2304,
                inner: 9216,
                layers: 26,
                heads: 8,
                positions: 131_072,
                kv_heads: Some(4),
                head_size: Some(256),
                theta: 1e6,
                ties_embeddings: true,
                ..llama
            },
            _ => llama,
        }
    }
}

pub(super) fn parse(options: &mut Options, kind: &str) -> Parsed<Config> {
    let defaults = Defaults::of(kind);
    let hidden = options.size_or("hidden_size", defaults.hidden)?;
    let heads = options.size_or("num_attention_heads", defaults.heads)?;
    let head_size = options.size_or("head_dim", defaults.head_size.unwrap_or(hidden / heads))?;
    if head_size == 0 || !head_size.is_multiple_of(2) {
        return Err(format!("a head has {head_size} features, which cannot be turned in pairs"));
    }
    let usual_kv_heads = defaults.kv_heads.filter(|&count| heads.is_multiple_of(count)).unwrap_or(heads);
    let count = layer_count(options, "num_hidden_layers", defaults.layers)?;
    let trained = options.size_or("max_position_embeddings", defaults.positions)?;
    options.only("rope_interleaved", false)?;
    options.only("use_mrope", false)?;

    let head = rotary::Head { size: head_size, positions: trained, theta: defaults.theta };
    let rotaries = match kind {
        GEMMA => rotary::for_full_and_sliding_layers(options, head)?.into(),
        "phi3" => vec![rotary::of_phi3(options, head)?],
        _ => vec![rotary::parse(options, head)?],
    };
    let mut positions = rotaries.iter().map(|rotary| rotary.reach).fold(trained, usize::min);
    let layers = match kind {
        GEMMA => gemma_layers(options, count)?,
        "phi3" => phi3_layers(options, count)?,
        "smollm3" => smollm3_layers(options, count)?,
        _ => {
            // Within a context no longer than the window, a query sees every key.
            positions = positions.min(shortest_window(options, kind, count)?.unwrap_or(trained));
            vec![Layer { rotary: Some(0), window: None }; count]
        }
    };

    let is_gemma = kind == GEMMA;
    let may_have_biases = matches!(kind, "llama" | "qwen3" | "smollm3" | GEMMA);
    let attention_bias = options.flag("attention_bias", false)? && may_have_biases;
    let scalar = if is_gemma { options.size_or("query_pre_attn_scalar", 256)? } else { head_size };
    let llama = Llama {
        rotaries,
        layers,
        score_scale: (scalar as f64).sqrt().recip(),
        qkv_bias: attention_bias || kind == "qwen2",
        output_bias: attention_bias,
        mlp_bias: options.flag("mlp_bias", false)? && matches!(kind, "llama" | "smollm3"),
        normalizes_heads: kind == "qwen3" || is_gemma,
        turns_neighbours: false,
        has_joined_matrices: kind == "phi3",
        is_gemma,
        logit_cap: if is_gemma { options.number("final_logit_softcapping")? } else { None },
    };
    Ok(Config {
        model_type: kind.into(),
        family: Family::Llama(llama),
        layers: count,
        hidden,
        inner: options.size_or("intermediate_size", defaults.inner)?,
        heads,
        kv_heads: options.nullable_size("num_key_value_heads", usual_kv_heads)?.unwrap_or(heads),
        head_size,
        vocabulary: options.size_or("vocab_size", defaults.vocabulary)?,
        positions,
        epsilon: options.number("rms_norm_eps")?.unwrap_or(defaults.epsilon),
        activation: match is_gemma {
            true => options.activation("hidden_activation", "gelu_pytorch_tanh")?,
            false => options.activation("hidden_act", "silu")?,
        },
        ties_embeddings: options.flag("tie_word_embeddings", defaults.ties_embeddings)?,
        end_tokens: token_ids(options.take("eos_token_id").as_ref()),
    })
}

/// Whether each layer has a sliding window, if the layers are listed.
fn layer_types(options: &mut Options) -> Parsed<Option<Vec<bool>>> {
    options.list("layer_types", |kind| match kind.as_str()? {
        "full_attention" => Some(false),
        "sliding_attention" => Some(true),
        _ => None,
    })
}

/// What is listed for each of `count` layers, or else what `usual` gives.
fn for_each_layer(
    name: &str,
    listed: Option<Vec<bool>>,
    count: usize,
    usual: impl Fn(usize) -> bool,
) -> Parsed<Vec<bool>> {
    match listed {
        Some(listed) if listed.len() < count => {
            Err(format!("`{name}` lists {} of {count} layers", listed.len()))
        }
        Some(listed) => Ok(listed[..count].to_vec()),
        None => Ok((0..count).map(usual).collect()),
    }
}

fn gemma_layers(options: &mut Options, count: usize) -> Parsed<Vec<Layer>> {
    options.only("use_bidirectional_attention", false)?;
    let period = options.size_or("sliding_window_pattern", 6)?;
    let slides =
        for_each_layer("layer_types", layer_types(options)?, count, |layer| (layer + 1) % period != 0)?;
    let window = options.nullable_size("sliding_window", DEFAULT_WINDOW)?;
    let layer = |slides: bool| Layer { rotary: Some(usize::from(slides)), window: window.filter(|_| slides) };
    Ok(slides.into_iter().map(layer).collect())
}

fn phi3_layers(options: &mut Options, count: usize) -> Parsed<Vec<Layer>> {
    // It names the authors' own code for the model, which transformers has no need of.
    options.take("auto_map");
    options.only("lm_head_bias", false)?;
    options.only("full_attn_mod", 1)?;
    options.only("interpolate_factor", 1)?;
    Ok(vec![Layer { rotary: Some(0), window: options.size("sliding_window")? }; count])
}

fn smollm3_layers(options: &mut Options, count: usize) -> Parsed<Vec<Layer>> {
    // Older files have it, and transformers does not read it.
    options.take("max_window_layers");
    let period = options.size_or("no_rope_layer_interval", 4)?;
    let listed = options.list("no_rope_layers", |turns| Some(turns.as_u64()? != 0))?;
    let turns = for_each_layer("no_rope_layers", listed, count, |layer| (layer + 1) % period != 0)?;
    let (is_switched_on, window) =
        (options.flag("use_sliding_window", false)?, options.size("sliding_window")?);
    let slides =
        for_each_layer("layer_types", layer_types(options)?, count, |layer| is_switched_on && !turns[layer])?;
    let layer = |(turns, slides): (bool, bool)| Layer {
        rotary: turns.then_some(0),
        window: window.filter(|_| slides),
    };
    Ok(turns.into_iter().zip(slides).map(layer).collect())
}

/// How far back a query sees, if that has a limit in any layer.
fn shortest_window(options: &mut Options, kind: &str, layers: usize) -> Parsed<Option<usize>> {
    let layer_types = layer_types(options)?;
    let full_layers = options.take("max_window_layers").and_then(|count| count.as_u64());
    let has_sliding_layer = match &layer_types {
        Some(kinds) => kinds.contains(&true),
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
