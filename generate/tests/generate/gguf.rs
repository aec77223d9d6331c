//! A GGUF file gives what the model that it was converted from does.

use serde_json::{Value, json};
use tensmith::{BlockFormat, DType, Model, Options, Tensor};
use tensmith_generate::{Plan, Settings, WeightFormat};

use crate::{Tiny, VOCABULARY, prompt, settings};

/// The parts of transformers' names, and what they become.
const NAMES: [(&str, &str); 15] = [
    ("model.layers", "blk"),
    ("model.embed_tokens", "token_embd"),
    ("model.norm", "output_norm"),
    ("lm_head", "output"),
    ("input_layernorm", "attn_norm"),
    ("post_attention_layernorm", "ffn_norm"),
    ("self_attn.q_norm", "attn_q_norm"),
    ("self_attn.k_norm", "attn_k_norm"),
    ("self_attn.o_proj", "attn_output"),
    ("self_attn.q_proj", "attn_q"),
    ("self_attn.k_proj", "attn_k"),
    ("self_attn.v_proj", "attn_v"),
    ("mlp.gate_proj", "ffn_gate"),
    ("mlp.up_proj", "ffn_up"),
    ("mlp.down_proj", "ffn_down"),
];

fn string(text: &str) -> Vec<u8> {
    [&(text.len() as u64).to_le_bytes(), text.as_bytes()].concat()
}

/// The number of a value's type, and its bytes.
fn typed(value: &Value) -> (u32, Vec<u8>) {
    match value {
        Value::String(text) => (8, string(text)),
        Value::Array(list) => {
            let elements = list.iter().flat_map(|element| typed(element).1).collect();
            (
                9,
                [
                    typed(&list[0]).0.to_le_bytes().to_vec(),
                    (list.len() as u64).to_le_bytes().to_vec(),
                    elements,
                ]
                .concat(),
            )
        }
        _ if value.is_f64() => (6, (value.as_f64().unwrap() as f32).to_le_bytes().into()),
        _ => (4, (value.as_u64().unwrap() as u32).to_le_bytes().into()),
    }
}

/// `model` as llama.cpp's converter writes it, with `changes` to the metadata.
fn converted(model: &Tiny, changes: Value, is_quantized: bool) -> Vec<u8> {
    let kind = model.config["model_type"].as_str().unwrap();
    let mut tokens = Vec::from(["<s>", "a", "b", "▁", "ab", "▁a", "Ġ", "Ġa"].map(String::from));
    tokens.extend((tokens.len()..VOCABULARY).map(|id| format!("w{id}")));
    let mut metadata = json!({
        "general.architecture": kind,
        format!("{kind}.block_count"): 2, format!("{kind}.embedding_length"): 64,
        format!("{kind}.feed_forward_length"): 96, format!("{kind}.context_length"): 256,
        format!("{kind}.attention.head_count"): 4, format!("{kind}.attention.head_count_kv"): 2,
        format!("{kind}.attention.key_length"): 32, format!("{kind}.rope.freq_base"): 500.0,
        "tokenizer.ggml.model": "gpt2", "tokenizer.ggml.pre": "qwen2", "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.merges": ["Ġ a", "a b"], "tokenizer.ggml.bos_token_id": 0,
        "tokenizer.ggml.token_type": Vec::from_iter((0..VOCABULARY).map(|id| if id == 0 { 3 } else { 1 })),
    });
    let metadata = metadata.as_object_mut().unwrap();
    metadata.extend(changes.as_object().unwrap().clone());

    let mut file = [&b"GGUF"[..], &3u32.to_le_bytes()].concat();
    file.extend([model.weights.len(), metadata.len()].iter().flat_map(|&count| (count as u64).to_le_bytes()));
    for (key, value) in metadata {
        let (kind, bytes) = typed(value);
        file.extend([string(key), kind.to_le_bytes().into(), bytes].concat());
    }
    let mut data = Vec::new();
    for (name, weight) in model.weights.iter() {
        let is_turned = kind == "llama" && (name.contains("q_proj") || name.contains("k_proj"));
        let is_quantized = is_quantized && weight.shape().len() == 2;
        file.extend(string(&NAMES.iter().fold(name.to_owned(), |name, (from, to)| name.replace(from, to))));
        file.extend((weight.shape().len() as u32).to_le_bytes());
        file.extend(weight.shape().iter().rev().flat_map(|&size| (size as u64).to_le_bytes()));
        file.extend(if is_quantized { 8u32 } else { 0 }.to_le_bytes());
        file.extend((data.len() as u64).to_le_bytes());
        data.extend(stored(weight, is_turned, is_quantized).bytes());
        data.resize(data.len().next_multiple_of(32), 0);
    }
    file.resize(file.len().next_multiple_of(32), 0);
    [file, data].concat()
}

fn stored(weight: &Tensor, is_turned: bool, is_quantized: bool) -> Tensor {
    if !is_turned && !is_quantized {
        return weight.clone();
    }
    let model = Model::build(|g| {
        let mut x = g.input("x", DType::F32, weight.shape().to_vec());
        if is_turned {
            x = x.reshape([-1, 2, 16, 64]).transpose(1, 2).reshape(x.shape());
        }
        g.output("y", if is_quantized { x.quantize(BlockFormat::Q8_0) } else { x });
    });
    let program = tensmith::compile(model.unwrap(), &Options::new().threads(1)).unwrap();
    program.run(&[("x", weight.as_ref())]).unwrap().remove("y").unwrap()
}

fn plan(model: &Tiny, file: &[u8], settings: &Settings) -> tensmith_generate::Result<Plan> {
    let path = format!("{}/model.gguf", model.path());
    std::fs::write(&path, file).unwrap();
    Plan::new(&path, settings)
}

#[test]
fn each_architecture_keeps_its_perplexity() {
    for (kind, is_quantized, weights, tolerance) in [
        ("llama", false, WeightFormat::F32, 1e-5),
        ("qwen2", false, WeightFormat::F32, 1e-5),
        ("qwen3", true, WeightFormat::F32, 0.02),
        ("llama", true, WeightFormat::F16, 0.02),
    ] {
        let model = Tiny::new(kind, json!({ "tie_word_embeddings": kind == "qwen3" }));
        let perplexity = |plan: Plan| plan.load().unwrap().perplexity(&prompt(30)).unwrap();
        let original = Plan::new(model.path(), &settings()).unwrap();
        let plan =
            plan(&model, &converted(&model, json!({}), is_quantized), &Settings { weights, ..settings() })
                .unwrap();
        let [own_bytes, bytes] = [&plan, &original].map(|plan| plan.memory().devices[0].weights);
        assert_eq!(own_bytes < bytes * 2 / 3, is_quantized, "{kind}");
        let ratio = perplexity(plan) / perplexity(original);
        assert!((ratio - 1.0).abs() < tolerance, "{kind}: {ratio}");
    }
}

#[test]
fn the_vocabulary_splits_text_by_its_merges_or_its_scores() {
    let model = Tiny::new("llama", json!({}));
    let by_scores = |first: f64| {
        let scores = (0..VOCABULARY).map(|id| if id == 4 { first } else { -2.0 });
        json!({ "tokenizer.ggml.model": "llama", "tokenizer.ggml.scores": Vec::from_iter(scores) })
    };
    for (changes, text, tokens) in [
        (json!({}), "ab ab<s>", &[4, 7, 2, 0][..]),
        (by_scores(-1.0), "ab a", &[0, 3, 4, 5]),
        (by_scores(-3.0), "ab a", &[0, 5, 2, 5]),
    ] {
        let plan = plan(&model, &converted(&model, changes, false), &settings()).unwrap();
        assert_eq!(plan.tokenizer().encode(text).unwrap(), tokens);
        assert_eq!(plan.tokenizer().decode(tokens).unwrap(), text.trim_end_matches("<s>"));
    }
}

#[test]
fn a_file_that_is_damaged_or_not_understood_is_refused() {
    let model = Tiny::new("qwen2", json!({}));
    let with = |changes: Value| converted(&model, changes, false);
    let whole = with(json!({}));
    let endless = [&whole[..16], &[0xff; 8], &whole[24..]].concat();
    for (file, cause) in [
        (b"{}".to_vec(), "not a GGUF file"),
        (whole[..500].to_vec(), "ends within its header"),
        (whole[..whole.len() - 100].to_vec(), "ends after the file does"),
        (endless, "model.gguf"),
        (with(json!({ "general.alignment": 0 })), "general.alignment"),
        (with(json!({ "general.architecture": "mamba" })), "`mamba` is not supported"),
        (with(json!({ "qwen2.expert_count": 8 })), "`qwen2.expert_count` = 8 is not supported"),
        (with(json!({ "qwen2.rope.dimension_count": 16 })), "a head has 32 features"),
        (with(json!({ "tokenizer.ggml.pre": "other" })), "tokenizer.ggml.pre"),
    ] {
        let error = plan(&model, &file, &settings()).err().expect(cause).to_string();
        assert!(error.contains(cause), "{error}");
    }
}
