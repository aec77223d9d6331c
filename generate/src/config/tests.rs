//! The expected values are those of the configuration classes of transformers.

use serde_json::{Value, json};

use super::{Config, Family, Llama};

fn parse(kind: &str, mut json: Value) -> Config {
    json["model_type"] = kind.into();
    Config::parse(json.as_object().unwrap().clone()).unwrap()
}

fn llama(kind: &str, json: Value) -> Llama {
    let Family::Llama(llama) = parse(kind, json).family else { panic!("{kind} is of another family") };
    llama
}

#[test]
fn each_family_has_its_own_defaults() {
    let sizes = json!({ "hidden_size": 1024, "num_attention_heads": 64 });
    for (kind, expected) in [
        ("llama", [16, 64, 2048, 11008]),
        ("mistral", [16, 8, 4096, 14336]),
        ("qwen2", [16, 32, 32768, 22016]),
        ("qwen3", [128, 32, 32768, 22016]),
        ("gpt2", [16, 64, 1024, 4096]),
    ] {
        let config = parse(kind, sizes.clone());
        assert_eq!([config.head_size, config.kv_heads, config.positions, config.inner], expected, "{kind}");
    }
    assert_eq!(
        parse("qwen2", json!({ "num_attention_heads": 64, "num_key_value_heads": null })).kv_heads,
        64
    );
}

#[test]
fn the_context_stays_within_any_window() {
    let layer_types = ["full_attention", "sliding_attention"];
    for (kind, json, positions) in [
        ("mistral", json!({ "max_position_embeddings": 32768 }), 4096),
        ("mistral", json!({ "sliding_window": null }), 131_072),
        ("mistral", json!({ "sliding_window": 9 }), 9),
        ("qwen2", json!({ "sliding_window": 9 }), 32768),
        ("qwen2", json!({ "sliding_window": 9, "use_sliding_window": true }), 9),
        ("qwen2", json!({ "use_sliding_window": true, "max_window_layers": 32 }), 32768),
        (
            "qwen3",
            json!({ "use_sliding_window": true, "num_hidden_layers": 2, "layer_types": layer_types }),
            4096,
        ),
    ] {
        assert_eq!(parse(kind, json.clone()).positions, positions, "{kind} {json}");
    }
}

#[test]
fn a_family_has_only_the_biases_that_its_class_has() {
    for (kind, expected) in [
        ("llama", [true; 3]),
        ("mistral", [false; 3]),
        ("qwen2", [true, false, false]),
        ("qwen3", [true, true, false]),
    ] {
        let llama = llama(kind, json!({ "attention_bias": true, "mlp_bias": true }));
        assert_eq!([llama.qkv_bias, llama.output_bias, llama.mlp_bias], expected, "{kind}");
    }
}

#[test]
fn spellings_of_one_rotation_agree() {
    let frequencies = |json: Value| llama("llama", json).rotaries.remove(0).frequencies;
    let plain = frequencies(json!({ "rope_theta": 500 }));
    for json in [
        json!({ "rope_parameters": { "rope_theta": 500, "rope_type": "default" }, "rope_scaling": {} }),
        json!({ "rope_theta": 500, "rope_scaling": { "type": "dynamic", "factor": 4 } }),
    ] {
        assert_eq!(frequencies(json), plain);
    }
    let mut scaling =
        json!({ "rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4 });
    let implied = frequencies(json!({ "rope_scaling": scaling, "max_position_embeddings": 512 }));
    scaling["original_max_position_embeddings"] = 512.into();
    assert_eq!(implied, frequencies(json!({ "rope_scaling": scaling })));
}

#[test]
fn options_that_change_no_logit_are_let_through() {
    let harmless = json!({
        "return_dict": true, "attn_implementation": "sdpa", "temperature": 0.6, "torchscript": false,
        "pruned_heads": {}, "is_encoder_decoder": false, "add_cross_attention": false, "is_decoder": false,
        "chunk_size_feed_forward": 0, "output_attentions": false, "num_beams": 1, "is_causal": true,
    });
    for (kind, layers) in [("llama", 32), ("gpt2", 12)] {
        assert_eq!(parse(kind, harmless.clone()).layers, layers);
    }
}
