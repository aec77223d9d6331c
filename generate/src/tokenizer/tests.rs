//! The expected tokens are those of `AutoTokenizer` in transformers.

use serde_json::{Value, json};

use super::{TextStream, Tokenizer};
use crate::config::Config;
use crate::source::Source;

const TOKENS: [&str; 12] =
    ["<unk>", "<s>", "</s>", "▁", "a", "▁a", "b", "<0xC3>", "<0xA9>", "<0xE2>", "<0x0A>", "<pad>"];

/// A tokenizer as Llama 2's is saved, in a folder with these further files.
fn open(files: &[(&str, Value)]) -> Tokenizer {
    let vocab: serde_json::Map<_, _> =
        TOKENS.iter().zip(0..).map(|(&token, id)| (token.into(), json!(id))).collect();
    let special = |id: usize| {
        json!({
            "id": id, "content": TOKENS[id], "special": true, "normalized": false, "single_word": false,
            "lstrip": false, "rstrip": false,
        })
    };
    let replace =
        |from: &str, to: &str| json!({ "type": "Replace", "pattern": { "String": from }, "content": to });
    let strip = json!({ "type": "Strip", "content": " ", "start": 1, "stop": 0 });
    let tokenizer = json!({
        "added_tokens": ([0, 1, 2].map(special)),
        "normalizer": { "type": "Sequence", "normalizers": [{ "type": "Prepend", "prepend": "▁" }, replace(" ", "▁")] },
        "decoder": { "type": "Sequence", "decoders": [replace("▁", " "), { "type": "ByteFallback" }, { "type": "Fuse" }, strip] },
        "model": { "type": "BPE", "vocab": vocab, "merges": ["▁ a"], "byte_fallback": true },
    });
    let folder = tempfile::tempdir().unwrap();
    for (name, contents) in files.iter().chain([&("tokenizer.json", tokenizer)]) {
        std::fs::write(folder.path().join(name), contents.to_string()).unwrap();
    }
    let config = json!({ "model_type": "llama", "eos_token_id": 2 });
    let config = Config::parse(config.as_object().unwrap().clone()).unwrap();
    Tokenizer::open(&Source::new(folder.path().to_str().unwrap()).unwrap(), &config).unwrap()
}

#[test]
fn special_tokens_come_from_the_file_that_transformers_prefers() {
    let template = "{{ bos_token }}{{ pad_token }}{{ eos_token }}";
    let older = json!({ "bos_token": { "content": "<s>" }, "pad_token": "<pad>" });
    for (mut options, expected) in [
        (json!({}), vec![1, 11]),
        (json!({ "bos_token": "<unk>", "eos_token": "</s>" }), vec![1, 11, 2]),
        (json!({ "bos_token": "<unk>", "added_tokens_decoder": {} }), vec![0]),
        (
            json!({ "tokenizer_class": "LlamaTokenizerFast", "bos_token": null, "added_tokens_decoder": {} }),
            vec![2],
        ),
    ] {
        options["chat_template"] = template.into();
        let tokenizer =
            open(&[("tokenizer_config.json", options), ("special_tokens_map.json", older.clone())]);
        assert_eq!(tokenizer.encode_chat(None, "").unwrap(), expected);
    }
}

#[test]
fn the_configuration_adds_tokens_and_places_spaces() {
    let added = json!({ "12": { "content": "<turn>", "special": true } });
    for (options, text, expected) in [
        (json!({ "added_tokens_decoder": added }), "a<turn>", vec![5, 12]),
        (json!({}), "a</s>a", vec![5, 2, 5]),
        (json!({ "tokenizer_class": "LlamaTokenizer" }), "a</s>a", vec![5, 2, 4]),
        (json!({ "tokenizer_class": "LlamaTokenizer", "legacy": true }), "a</s>a", vec![5, 2, 5]),
        (json!({ "tokenizer_class": "LlamaTokenizer", "add_prefix_space": false }), "a a", vec![4, 5]),
    ] {
        assert_eq!(open(&[("tokenizer_config.json", options)]).encode(text).unwrap(), expected);
    }
}

#[test]
fn the_generation_configuration_alone_names_the_end_tokens() {
    assert_eq!(open(&[]).end_tokens, [2]);
    assert_eq!(open(&[("generation_config.json", json!({ "eos_token_id": [4, 6] }))]).end_tokens, [4, 6]);
    assert!(open(&[("generation_config.json", json!({}))]).end_tokens.is_empty());
}

#[test]
fn a_stream_never_takes_back_its_text() {
    let tokenizer = open(&[]);
    assert_eq!(tokenizer.decode(&[7, 8, 9, 6]).unwrap(), "\u{fffd}\u{fffd}\u{fffd}b");
    let choices = [1, 3, 5, 7, 8, 9, 10, 99];
    for number in 0..choices.len().pow(4) {
        let digit = |place: u32| choices[number / choices.len().pow(place) % choices.len()];
        let tokens = [digit(0), digit(1), digit(2), digit(3), 6];
        let mut stream = TextStream::new(&tokenizer);
        let streamed: String = tokens.iter().filter_map(|&token| stream.push(token).unwrap()).collect();
        assert_eq!(streamed, tokenizer.decode(&tokens).unwrap(), "{tokens:?}");
    }
}
