//! Writes tiny models with seeded random weights, as `save_pretrained` would.

use serde_json::{Map, Value, json};
use tempfile::TempDir;
use tensmith::{DType, Scalar, Tensor, Tensors};

/// The tokens are the words `w0`, `w1` and so on.
pub const VOCABULARY: usize = 96;

pub struct Tiny {
    pub config: Value,
    pub weights: Tensors,
    folder: TempDir,
}

impl Tiny {
    /// A model of this `model_type`, with `changes` to its configuration. A weight depends on its name
    /// alone, so a model with fewer layers agrees with one that has more about some tokens.
    pub fn new(kind: &str, changes: Value) -> Tiny {
        let mut config = match kind {
            "gpt2" => {
                json!({ "n_layer": 2, "n_embd": 64, "n_head": 2, "n_positions": 64, "tie_word_embeddings": true })
            }
            _ => json!({
                "num_hidden_layers": 2, "hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4,
                "num_key_value_heads": 2, "head_dim": 32, "max_position_embeddings": 4096, "rope_theta": 500.0,
            }),
        };
        (config["model_type"], config["vocab_size"]) = (kind.into(), VOCABULARY.into());
        config.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
        let dtype = if config["dtype"] == "bfloat16" { DType::BF16 } else { DType::F32 };
        let weights =
            shapes(&config).into_iter().map(|(name, shape)| (name.clone(), random(&name, dtype, &shape)));
        let model = Tiny { weights: weights.collect(), config, folder: tempfile::tempdir().unwrap() };

        model.weights.save(model.folder.path().join("model.safetensors")).unwrap();
        model.write("config.json", &model.config);
        let vocab: Map<_, _> = (0..VOCABULARY).map(|id| (format!("w{id}"), id.into())).collect();
        let words = json!({ "type": "WordLevel", "vocab": vocab, "unk_token": "w0" });
        model.write(
            "tokenizer.json",
            &json!({ "model": words, "pre_tokenizer": { "type": "WhitespaceSplit" } }),
        );
        model
    }

    pub fn path(&self) -> &str {
        self.folder.path().to_str().unwrap()
    }

    pub fn write(&self, file: &str, contents: &Value) {
        std::fs::write(self.folder.path().join(file), contents.to_string()).unwrap();
    }
}

fn shapes(config: &Value) -> Vec<(String, Vec<usize>)> {
    let size = |name: &str| config[name].as_u64().unwrap() as usize;
    let mut shapes = Vec::new();
    let mut add = |name: &str, shape: &[usize], bias: Option<usize>| {
        shapes.push((format!("{name}.weight"), shape.to_vec()));
        shapes.extend(bias.map(|length| (format!("{name}.bias"), vec![length])));
    };
    if config["model_type"] == "gpt2" {
        let hidden = size("n_embd");
        add("wte", &[VOCABULARY, hidden], None);
        add("wpe", &[size("n_positions"), hidden], None);
        add("ln_f", &[hidden], Some(hidden));
        for layer in 0..size("n_layer") {
            ["ln_1", "ln_2"]
                .iter()
                .for_each(|norm| add(&format!("h.{layer}.{norm}"), &[hidden], Some(hidden)));
            for (part, from, to) in
                [("attn.c_attn", 1, 3), ("attn.c_proj", 1, 1), ("mlp.c_fc", 1, 4), ("mlp.c_proj", 4, 1)]
            {
                add(&format!("h.{layer}.{part}"), &[from * hidden, to * hidden], Some(to * hidden));
            }
        }
        return shapes;
    }
    let (hidden, inner, head) = (size("hidden_size"), size("intermediate_size"), size("head_dim"));
    let (queries, keys) = (head * size("num_attention_heads"), head * size("num_key_value_heads"));
    add("model.embed_tokens", &[VOCABULARY, hidden], None);
    add("model.norm", &[hidden], None);
    if config["tie_word_embeddings"] != true {
        add("lm_head", &[VOCABULARY, hidden], None);
    }
    for layer in 0..size("num_hidden_layers") {
        let mut add =
            |part: &str, shape: &[usize], bias| add(&format!("model.layers.{layer}.{part}"), shape, bias);
        let (is_phi, is_gemma) = (config["model_type"] == "phi3", config["model_type"] == "gemma3_text");
        let apart = [("q", queries), ("k", keys), ("v", keys)];
        let joined = [("qkv", queries + 2 * keys)];
        for &(role, rows) in if is_phi { &joined[..] } else { &apart } {
            add(
                &format!("self_attn.{role}_proj"),
                &[rows, hidden],
                (config["model_type"] == "qwen2").then_some(rows),
            );
            if (config["model_type"] == "qwen3" || is_gemma) && role != "v" {
                add(&format!("self_attn.{role}_norm"), &[head], None);
            }
        }
        add("input_layernorm", &[hidden], None);
        add("post_attention_layernorm", &[hidden], None);
        add("self_attn.o_proj", &[hidden, queries], None);
        if is_gemma {
            add("pre_feedforward_layernorm", &[hidden], None);
            add("post_feedforward_layernorm", &[hidden], None);
        }
        if is_phi {
            add("mlp.gate_up_proj", &[2 * inner, hidden], None);
        } else {
            add("mlp.gate_proj", &[inner, hidden], None);
            add("mlp.up_proj", &[inner, hidden], None);
        }
        add("mlp.down_proj", &[hidden, inner], None);
    }
    shapes
}

/// Gains are near 1. Other weights are large enough for the text to depend on all of them.
fn random(name: &str, dtype: DType, shape: &[usize]) -> Tensor {
    let mut state = name.bytes().fold(1u64, |state, byte| state.wrapping_mul(131).wrapping_add(byte.into()));
    let centre = if shape.len() == 1 && name.ends_with("weight") { 1.0 } else { 0.0 };
    let element = |_| {
        state = state.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        Scalar::from_f64(dtype, centre + ((state >> 40) as f64 / f64::from(1 << 24) - 0.5) * 0.5)
    };
    Tensor::from_fn(dtype, shape, element).unwrap()
}
