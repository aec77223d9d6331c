//! Reads `config.json`.
//!
//! Invariant: every option is read, or is known not to change what the model computes. Any other is
//! refused, since ignoring it could give wrong text.

use serde_json::{Map, Value};
use tensmith::Expr;

/// Options about training, tokens and tools.
const IRRELEVANT: &[&str] = &[
    "attention_dropout",
    "attn_pdrop",
    "bos_token_id",
    "do_sample",
    "dtype",
    "embd_pdrop",
    "gradient_checkpointing",
    "id2label",
    "initializer_range",
    "is_llama_config",
    "label2id",
    "max_length",
    "max_sequence_length",
    "max_window_layers",
    "n_ctx",
    "n_special",
    "output_past",
    "pad_token_id",
    "predict_special_tokens",
    "pretraining_tp",
    "reorder_and_upcast_attn",
    "resid_pdrop",
    "summary_activation",
    "summary_first_dropout",
    "summary_proj_to_labels",
    "summary_type",
    "summary_use_proj",
    "task_specific_params",
    "torch_dtype",
    "transformers.js_config",
    "transformers_version",
    "unsloth_fixed",
    "unsloth_version",
    "use_cache",
];
const LLAMA_TYPES: [&str; 4] = ["llama", "mistral", "qwen2", "qwen3"];
const LARGEST_SIZE: u64 = 1 << 24;
const MOST_LAYERS: usize = 1024;

pub(crate) type Activation = fn(Expr<'_>) -> Expr<'_>;

#[derive(Clone)]
pub(crate) struct Config {
    pub family: Family,
    pub layers: usize,
    pub hidden: usize,
    /// The width inside a feed-forward block.
    pub inner: usize,
    pub heads: usize,
    pub kv_heads: usize,
    pub head_size: usize,
    pub vocabulary: usize,
    /// The context that the model was trained for.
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
    let (hidden, heads) = (options.size_or("n_embd", 768)?, options.size_or("n_head", 12)?);
    if !hidden.is_multiple_of(heads) {
        return Err(format!("`n_embd` of {hidden} does not divide into {heads} heads"));
    }
    options.only("scale_attn_weights", true)?;
    options.only("scale_attn_by_inverse_layer_idx", false)?;
    options.only("add_cross_attention", false)?;
    Ok(Config {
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

fn llama(options: &mut Options, kind: &str) -> Parsed<Config> {
    let (hidden, heads) = (options.size("hidden_size")?, options.size("num_attention_heads")?);
    let head_size = options.size_or("head_dim", hidden / heads)?;
    if head_size == 0 || !head_size.is_multiple_of(2) {
        return Err(format!("a head has {head_size} features, which cannot be turned in pairs"));
    }
    let mut positions = options.size_or("max_position_embeddings", 2048)?;
    options.only("use_sliding_window", false)?;
    // Within a context no longer than the window, a query sees every key.
    let window = options.size_or("sliding_window", positions)?;
    if kind == "mistral" {
        positions = positions.min(window);
    }
    let layer_types = options.take("layer_types").unwrap_or_default();
    if let Some(other) = layer_types.as_array().into_iter().flatten().find(|kind| *kind != "full_attention") {
        return Err(options.unsupported("layer_types", other));
    }
    options.only("rope_interleaved", false)?;
    options.only("use_mrope", false)?;
    let bias = options.flag("attention_bias", false)?;
    let llama = Llama {
        frequencies: frequencies(options, head_size)?,
        qkv_bias: bias || kind == "qwen2",
        output_bias: bias && kind != "qwen2",
        mlp_bias: options.flag("mlp_bias", false)?,
        normalizes_heads: kind == "qwen3",
    };
    Ok(Config {
        family: Family::Llama(llama),
        layers: options.size("num_hidden_layers")?,
        hidden,
        inner: options.size("intermediate_size")?,
        heads,
        kv_heads: options.size_or("num_key_value_heads", heads)?,
        head_size,
        vocabulary: options.size("vocab_size")?,
        positions,
        epsilon: options.number("rms_norm_eps")?.unwrap_or(1e-6),
        activation: options.activation("hidden_act", "silu")?,
        ties_embeddings: options.flag("tie_word_embeddings", false)?,
        end_tokens: token_ids(options.take("eos_token_id").as_ref()),
    })
}

/// In `f32`, as the models were trained.
fn frequencies(options: &mut Options, head_size: usize) -> Parsed<Vec<f32>> {
    let mut rope = match (options.object("rope_parameters")?, options.object("rope_scaling")?) {
        (Some(_), Some(_)) => return Err("it has both `rope_parameters` and `rope_scaling`".into()),
        (Some(unread), None) => Options { unread, prefix: "rope_parameters." },
        (None, scaling) => Options { unread: scaling.unwrap_or_default(), prefix: "rope_scaling." },
    };
    options.only("partial_rotary_factor", 1.0)?;
    rope.only("partial_rotary_factor", 1.0)?;
    let base = rope.number("rope_theta")?.or(options.number("rope_theta")?).unwrap_or(1e4) as f32;
    let plain = (0..head_size / 2).map(|pair| base.powf((2 * pair) as f32 / head_size as f32).recip());
    let kind = rope.text("rope_type")?.or(rope.text("type")?);
    let mut required = |name: &str| match rope.number(name)? {
        Some(number) => Ok(number as f32),
        None => Err(format!("it has no `{}{name}`", rope.prefix)),
    };
    let frequencies = match kind.as_deref() {
        None | Some("default") => plain.collect(),
        Some("linear") => {
            let factor = required("factor")?;
            plain.map(|frequency| frequency / factor).collect()
        }
        // Slow pairs are slowed by the factor, fast ones are kept, and those between are blended.
        Some("llama3") => {
            let (low, high) = (required("low_freq_factor")?, required("high_freq_factor")?);
            let (factor, original) = (required("factor")?, required("original_max_position_embeddings")?);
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

/// The options of one object that have not been read yet. A `null` counts as absent.
struct Options {
    unread: Map<String, Value>,
    prefix: &'static str,
}

impl Options {
    fn take(&mut self, name: &str) -> Option<Value> {
        self.unread.shift_remove(name).filter(|value| !value.is_null())
    }

    fn read<T>(&mut self, name: &str, wanted: &str, convert: fn(&Value) -> Option<T>) -> Parsed<Option<T>> {
        let Some(value) = self.take(name) else { return Ok(None) };
        convert(&value).map(Some).ok_or_else(|| format!("`{}{name}` is {value}, not {wanted}", self.prefix))
    }

    fn size_or(&mut self, name: &str, default: usize) -> Parsed<usize> {
        let convert = |value: &Value| value.as_u64().filter(|size| (1..=LARGEST_SIZE).contains(size));
        let size = self.read(name, &format!("a whole number from 1 to {LARGEST_SIZE}"), convert)?;
        Ok(size.map_or(default, |size| size as usize))
    }

    fn size(&mut self, name: &str) -> Parsed<usize> {
        Some(self.size_or(name, 0)?).filter(|&size| size > 0).ok_or_else(|| format!("it has no `{name}`"))
    }

    fn number(&mut self, name: &str) -> Parsed<Option<f64>> {
        self.read(name, "a positive number", |value| value.as_f64().filter(|&number| number > 0.0))
    }

    fn flag(&mut self, name: &str, default: bool) -> Parsed<bool> {
        Ok(self.read(name, "true or false", Value::as_bool)?.unwrap_or(default))
    }

    fn text(&mut self, name: &str) -> Parsed<Option<String>> {
        self.read(name, "a name", |value| value.as_str().map(str::to_owned))
    }

    fn object(&mut self, name: &str) -> Parsed<Option<Map<String, Value>>> {
        self.read(name, "an object", |value| value.as_object().cloned())
    }

    fn activation(&mut self, name: &str, default: &str) -> Parsed<Activation> {
        Ok(match self.text(name)?.as_deref().unwrap_or(default) {
            "silu" | "swish" => |x| x.silu(),
            "gelu" => |x| x.gelu(),
            "gelu_new" | "gelu_pytorch_tanh" => |x| x.gelu_tanh(),
            "relu" => |x| x.relu(),
            other => return Err(self.unsupported(name, &other.into())),
        })
    }

    /// An option of which one value is supported.
    fn only<T>(&mut self, name: &str, supported: T) -> Parsed<()>
    where
        Value: PartialEq<T>,
    {
        self.take(name)
            .filter(|value| *value != supported)
            .map_or(Ok(()), |value| Err(self.unsupported(name, &value)))
    }

    fn unsupported(&self, name: &str, value: &Value) -> String {
        format!("the option `{}{name}` = {value} is not supported", self.prefix)
    }

    fn finish(self) -> Parsed<()> {
        let matters = |(name, value): &(&String, &Value)| {
            !value.is_null() && !name.starts_with('_') && !IRRELEVANT.contains(&name.as_str())
        };
        let Some((name, _)) = self.unread.iter().find(matters) else { return Ok(()) };
        Err(format!(
            "the option `{}{name}` is not known\nhelp: if it does not change what the model computes, remove it \
             from a copy of the folder",
            self.prefix
        ))
    }
}
