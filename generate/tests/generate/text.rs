//! The text is right, however it is computed.

use std::collections::BTreeSet;
use std::ops::ControlFlow;

use serde_json::json;
use tensmith::{Device, Tensors};
use tensmith_generate::{CacheFormat, Generator, Request, Sampling, Settings, Stop, WeightFormat};

use crate::{Tiny, greedy, load, prompt, reference, settings};

fn reference_perplexity(model: &Tiny, tokens: &[u32]) -> f64 {
    let surprise = |(logits, &next): (&Vec<f64>, &u32)| {
        logits.iter().map(|x| x.exp()).sum::<f64>().ln() - logits[next as usize]
    };
    let total: f64 = reference::logits(model, tokens).iter().zip(&tokens[1..]).map(surprise).sum();
    (total / (tokens.len() - 1) as f64).exp()
}

#[test]
fn each_family_gives_the_tokens_and_the_perplexity_of_the_reference() {
    let two = || vec![Device::soft(), Device::cpu()];
    for (kind, changes, devices) in [
        ("llama", json!({ "dtype": "bfloat16", "tie_word_embeddings": true }), vec![Device::cpu()]),
        ("qwen2", json!({ "num_hidden_layers": 1, "head_dim": 12 }), vec![Device::cpu()]),
        ("qwen3", json!({}), two()),
        ("gpt2", json!({}), two()),
    ] {
        let (model, mut tokens) = (Tiny::new(kind, changes), prompt(23));
        let split = (devices.len() == 2).then(|| vec![1, 1]);
        let mut generator =
            load(&model, &Settings { chunk: Some(10), context: Some(40), devices, split, ..settings() });
        let new = greedy(&mut generator, &tokens, 12).tokens;
        assert!(BTreeSet::from_iter(&new).len() > 3, "{kind} is stuck at {new:?}");
        tokens.extend(&new);
        let likeliest =
            |row: &Vec<f64>| (0..row.len()).max_by(|&a, &b| row[a].total_cmp(&row[b])).unwrap() as u32;
        assert_eq!(
            new,
            Vec::from_iter(reference::logits(&model, &tokens)[22..34].iter().map(likeliest)),
            "{kind}"
        );
        let ratio = generator.perplexity(&tokens).unwrap() / reference_perplexity(&model, &tokens);
        assert!((ratio - 1.0).abs() < 1e-5, "{kind}: {ratio}");
    }
}

#[test]
fn other_families_and_rotations_have_the_perplexity_that_transformers_gives() {
    let gemma = json!({
        "sliding_window": 7, "sliding_window_pattern": 2, "query_pre_attn_scalar": 20,
        "final_logit_softcapping": 9.0, "tie_word_embeddings": true,
    });
    let phi = json!({
        "sliding_window": 11, "head_dim": 16, "partial_rotary_factor": 0.5, "original_max_position_embeddings": 64,
        "rope_scaling": { "type": "longrope", "short_factor": [1, 1.5, 2, 3], "long_factor": [9, 9, 9, 9] },
    });
    let yarn = json!({ "rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024 });
    for (kind, changes, context, expected) in [
        ("gemma3_text", gemma, 4096, 696.91647),
        ("phi3", phi, 64, 146.4155),
        ("smollm3", json!({ "no_rope_layer_interval": 2, "tie_word_embeddings": true }), 4096, 182.59397),
        ("llama", json!({ "rope_scaling": yarn }), 4096, 168.88264),
    ] {
        let mut generator = load(&Tiny::new(kind, changes), &Settings { chunk: Some(11), ..settings() });
        let ratio = generator.perplexity(&prompt(35)).unwrap() / expected;
        assert!((ratio - 1.0).abs() < 1e-5, "{kind}: {ratio}");
        assert_eq!(generator.memory().context, context, "{kind}");
    }
}

#[test]
fn what_the_cache_holds_is_not_read_again() {
    let (model, smaller) =
        (Tiny::new("llama", json!({})), Tiny::new("llama", json!({ "num_hidden_layers": 1 })));
    for draft in [None, Some(smaller.path().to_owned())] {
        let settings = Settings { draft, chunk: Some(8), context: Some(64), ..settings() };
        let (mut going_on, mut afresh) = (load(&model, &settings), load(&model, &settings));
        let first = greedy(&mut going_on, &prompt(9), 6);
        let longer = [prompt(9), first.tokens, prompt(11)].concat();
        let branching = [&longer[..4], &[95, 94]].concat();
        // The last token of a text has not been fed, and the last of a prompt is fed anyway.
        for (prompt, cached) in [(&longer, 14), (&longer, 25), (&branching, 4)] {
            greedy(&mut afresh, &[0], 1);
            let (got, expected) = (greedy(&mut going_on, prompt, 5), greedy(&mut afresh, prompt, 5));
            assert_eq!((got.tokens, got.cached_tokens, expected.cached_tokens), (expected.tokens, cached, 0));
        }
    }
}

#[test]
fn the_text_ends_before_a_stop_string() {
    let mut generator = load(&Tiny::new("llama", json!({ "num_hidden_layers": 1 })), &settings());
    let whole = greedy(&mut generator, &prompt(9), 8).text;
    let words: Vec<&str> = whole.split(' ').collect();
    let across_tokens = format!("{} {} w", words[3], words[4]);
    for (string, expected, stop) in [
        (across_tokens.clone(), &whole[..whole.find(&across_tokens).unwrap()], Stop::String),
        (format!("{} never", words[7]), &whole, Stop::MaxTokens),
    ] {
        let request = Request { max_tokens: 8, stop_strings: vec![string], ..Request::default() };
        let mut streamed = String::new();
        let reader = |text: &str| {
            streamed.push_str(text);
            ControlFlow::Continue(())
        };
        let completion = generator.generate(&prompt(9), &request, reader).unwrap();
        assert_eq!((&*completion.text, &*streamed, completion.stop), (expected, expected, stop));
    }
}

#[test]
fn tying_only_fills_in_for_a_matrix_that_is_not_stored() {
    let tokens = prompt(12);
    let check = |model: &Tiny| {
        let ratio =
            load(model, &settings()).perplexity(&tokens).unwrap() / reference_perplexity(model, &tokens);
        assert!((ratio - 1.0).abs() < 1e-5, "{ratio}");
    };
    let with_both = Tiny::new("llama", json!({ "num_hidden_layers": 1 }));
    let mut config = with_both.config.clone();
    config["tie_word_embeddings"] = true.into();
    with_both.write("config.json", &config);
    check(&with_both);

    let with_head = Tiny::new("llama", config);
    let renamed = with_head
        .weights
        .iter()
        .map(|(name, tensor)| (name.replace("model.embed_tokens", "lm_head"), tensor.clone()));
    Tensors::from_iter(renamed).save(format!("{}/model.safetensors", with_head.path())).unwrap();
    check(&with_head);
}

#[test]
fn narrow_formats_keep_the_perplexity() {
    let (whole, ragged) = (
        json!({ "num_hidden_layers": 1 }),
        json!({ "num_hidden_layers": 1, "head_dim": 20, "hidden_size": 72 }),
    );
    for (changes, weights, cache, tolerance) in [
        (&whole, WeightFormat::F16, CacheFormat::F16, 0.001),
        (&whole, WeightFormat::Q8, CacheFormat::Q8, 0.01),
        (&ragged, WeightFormat::Q8, CacheFormat::Q8, 0.01),
        (&whole, WeightFormat::Q4, CacheFormat::F32, 0.1),
    ] {
        let (model, tokens) = (Tiny::new("llama", changes.clone()), prompt(42));
        let mut generator = load(&model, &Settings { weights, cache, chunk: Some(20), ..settings() });
        let error =
            (generator.perplexity(&tokens).unwrap() / reference_perplexity(&model, &tokens) - 1.0).abs();
        assert!(error < tolerance && error > tolerance / 1000.0, "{weights:?} and {cache:?}: {error}");
    }
}

#[test]
fn a_draft_changes_no_token() {
    let (model, smaller) =
        (Tiny::new("llama", json!({})), Tiny::new("llama", json!({ "num_hidden_layers": 1 })));
    let mut alone = load(&model, &settings());
    let mut drafted = load(&model, &Settings { draft: Some(smaller.path().into()), ..settings() });
    let mut texts = BTreeSet::new();
    for (temperature, seed) in [(0.0, 0), (0.2, 1), (0.2, 2)] {
        let sampling = Sampling { temperature, seed, ..Sampling::default() };
        let request = Request { max_tokens: 60, sampling, ..Request::default() };
        let run = |generator: &mut Generator| {
            generator.generate(&prompt(9), &request, |_| ControlFlow::Continue(())).unwrap()
        };
        let (expected, got) = (run(&mut alone), run(&mut drafted));
        assert_eq!((&got.tokens, got.stop), (&expected.tokens, Stop::MaxTokens));
        assert!(0 < got.accepted && got.accepted < got.proposed, "{got:?}");
        assert!(texts.insert(got.text), "the seed or the temperature has no effect");
    }
}

#[test]
fn text_is_streamed_from_a_chat_until_it_ends() {
    let model = Tiny::new("llama", json!({ "num_hidden_layers": 1 }));
    let template = "{{ bos_token }} {% for m in messages %}{{ 'w2' if m.role == 'system' else 'w3' }} \
        {{ m['content'].strip() }} {% endfor %}{% if add_generation_prompt %}w4{% endif %}";
    model.write(
        "tokenizer_config.json",
        &json!({ "chat_template": template, "bos_token": { "content": "w95" } }),
    );
    let mut generator = load(&model, &settings());
    let chat = generator.tokenizer().encode_chat(Some("w10"), "w11 {{w12}}").unwrap();
    assert_eq!(chat, [95, 2, 10, 3, 11, 0, 4]);
    let endless = greedy(&mut generator, &chat, 8).tokens;
    let stopped = generator.generate(&chat, &Request::default(), |_| ControlFlow::Break(())).unwrap();
    assert_eq!((&stopped.tokens[..], stopped.stop), (&endless[..1], Stop::Reader));

    let end = (2..8).find(|&at| !endless[..at].contains(&endless[at])).unwrap();
    model.write("generation_config.json", &json!({ "eos_token_id": [1000, endless[end]] }));
    let mut pieces = Vec::new();
    let reader = |text: &str| {
        pieces.push(text.to_owned());
        ControlFlow::Continue(())
    };
    let completion = load(&model, &settings()).generate(&chat, &Request::default(), reader).unwrap();
    assert_eq!((&completion.tokens[..], completion.stop), (&endless[..=end], Stop::End));
    assert_eq!((pieces.len(), pieces.concat()), (end + 1, completion.text));
}

#[test]
fn a_gpu_samples_the_text_that_the_host_does() {
    let model = Tiny::new("llama", json!({ "num_hidden_layers": 1 }));
    let drafted = Settings { draft: Some(model.path().into()), ..settings() };
    let on_gpu = Settings { devices: vec![tensmith::Device::soft_hopper()], ..drafted };
    let mut sides = [settings(), on_gpu].map(|settings| load(&model, &settings));
    for (temperature, top_k, top_p) in [(0.0, None, 1.0), (0.2, None, 1.0), (1.0, Some(9), 0.7)] {
        let sampling = Sampling { temperature, top_k, top_p, seed: 3 };
        let request = Request { max_tokens: 12, sampling, ..Request::default() };
        let [expected, got] = sides
            .each_mut()
            .map(|side| side.generate(&prompt(5), &request, |_| ControlFlow::Continue(())).unwrap().tokens);
        assert_eq!(got, expected, "{sampling:?}");
    }
}
