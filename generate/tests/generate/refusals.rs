//! What cannot be run is refused by name.

use serde_json::{Value, json};
use tensmith::Tensors;
use tensmith_generate::{Plan, Settings};

use crate::{Tiny, settings};

#[track_caller]
fn check(model: &str, settings: &Settings, expected: &str) {
    let message = Plan::new(model, settings).err().expect(expected).to_string();
    assert!(message.contains(expected), "{message}");
}

#[test]
fn a_configuration_that_is_not_understood() {
    let model = Tiny::new("llama", json!({ "num_hidden_layers": 1 }));
    let cases: [(&str, Value, &str); 12] = [
        ("model_type", json!("mamba"), "the architecture `mamba` is not supported"),
        (
            "architectures",
            json!(["LlamaForQuestionAnswering"]),
            "`LlamaForQuestionAnswering` is not supported",
        ),
        ("logit_scale", json!(2), "the option `logit_scale` is not known"),
        (
            "rope_scaling",
            json!({ "rope_type": "spiral" }),
            "`rope_scaling.rope_type` = \"spiral\" is not supported",
        ),
        ("is_causal", json!(false), "`is_causal` = false is not supported"),
        ("pruned_heads", json!({ "0": [1] }), "`pruned_heads` = {\"0\":[1]} is not supported"),
        ("hidden_act", json!("mish"), "`hidden_act` = \"mish\" is not supported"),
        ("hidden_size", json!(-1), "`hidden_size` is -1, not a whole number"),
        ("num_key_value_heads", json!(3), "4 heads cannot share 3"),
        ("num_hidden_layers", json!(100_000), "the limit is 1024"),
        ("num_hidden_layers", json!(2), "`layers.1.input_layernorm.weight`"),
        ("intermediate_size", json!(64), "has the shape [96, 64], where config.json implies [64, 64]"),
    ];
    for (option, value, expected) in cases {
        let mut config = model.config.clone();
        config[option] = value;
        model.write("config.json", &config);
        check(model.path(), &settings(), expected);
    }
}

#[test]
fn settings_that_do_not_suit_the_model() {
    let (model, other) = (Tiny::new("gpt2", json!({})), Tiny::new("gpt2", json!({})));
    let words = json!({ "type": "WordLevel", "vocab": { "w0": 0, "other": 1 }, "unk_token": "w0" });
    other.write("tokenizer.json", &json!({ "model": words }));
    let draft = Some(other.path().to_owned());
    for (settings, expected) in [
        (Settings { split: Some(vec![3]), ..settings() }, "does not add up to the model's 2 layers"),
        (Settings { split: Some(vec![1, 1]), ..settings() }, "2 parts for 1 devices"),
        (Settings { draft: draft.clone(), chunk: Some(2), ..settings() }, "a draft cannot propose"),
        (Settings { draft, ..settings() }, "another vocabulary, from token 1 on"),
    ] {
        check(model.path(), &settings, expected);
    }
}

#[test]
fn shards_are_found_only_beside_their_index() {
    let model = Tiny::new("gpt2", json!({ "n_layer": 1 }));
    let file = |name: &str| format!("{}/{name}", model.path());
    check(&file("config.json"), &settings(), "is not a folder");
    std::fs::write(file("model.safetensors"), b"\xff\0\0\0\0\0\0\0{").unwrap();
    check(model.path(), &settings(), "cut short or damaged");
    std::fs::remove_file(file("model.safetensors")).unwrap();
    check(model.path(), &settings(), "has no model.safetensors");

    let (a, b): (Vec<_>, Vec<_>) =
        model.weights.clone().into_iter().partition(|(name, _)| name.ends_with("bias"));
    Tensors::from_iter(a).save(file("a.safetensors")).unwrap();
    Tensors::from_iter(b).save(file("b.safetensors")).unwrap();
    let index =
        |second: &str| json!({ "weight_map": { "ln_f.bias": "a.safetensors", "ln_f.weight": second } });
    model.write("model.safetensors.index.json", &index("../b.safetensors"));
    check(model.path(), &settings(), "is not the name of a file beside it");
    model.write("model.safetensors.index.json", &index("b.safetensors"));
    assert_eq!(Plan::new(model.path(), &settings()).unwrap().memory().context, 64);
}
