//! `tensmith generate` as scripts see it.

#[path = "../../generate/tests/generate/tiny.rs"]
mod tiny;

use std::fs;
use std::path::Path;

use serde_json::{Value, json};
use tiny::Tiny;

#[test]
fn it_streams_text_prints_json_and_explains_failures() {
    let model = Tiny::new("llama", json!({}));
    let generate = |flags: &str, status: i32| {
        let mut command = std::process::Command::new(env!("CARGO_BIN_EXE_tensmith"));
        command.args([
            "generate",
            model.path(),
            "--prompt",
            "w1 w2 w3",
            "--max-tokens",
            "5",
            "--threads",
            "1",
        ]);
        let done = command.args(flags.split_whitespace()).output().unwrap();
        let [out, err] = [done.stdout, done.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        assert_eq!(done.status.code(), Some(status), "{flags}\n{out}{err}");
        (out, err)
    };
    let (text, table) = generate("", 0);
    assert!(text.split_whitespace().count() == 5 && table.contains("context 4096"), "{text}{table}");

    let (line, _) = generate("--json --device soft,soft --memory 8M,1M --split 1,1 --chunk 2", 0);
    let report: Value = serde_json::from_str(&line).unwrap();
    assert_eq!((&report["text"], &report["limiting_device"]), (&json!(text.trim_end()), &json!("soft#2")));
    for figure in ["prompt_tokens_per_s", "decode_tokens_per_s", "context", "planned_bytes"] {
        assert!(report[figure].as_f64().unwrap() > 0.0, "{report}");
    }

    for (flags, status, expected) in [
        ("--context 2", 1, "the prompt has 3 tokens, but the context holds 2"),
        ("--memory 1M,2M", 1, "--memory has 2 sizes, but --device names 1"),
        ("--weights q2", 2, "use f32, f16, q8 or q4"),
    ] {
        let (_, message) = generate(flags, status);
        assert!(message.contains(expected), "{message}");
    }
}

/// The JSON of a run on `model`, and its notes. The hub is never asked.
fn report(model: &str, cache: &Path, prompt: [&str; 2]) -> (Value, String) {
    let mut command = std::process::Command::new(env!("CARGO_BIN_EXE_tensmith"));
    command.args(["generate", model, "--max-tokens", "3", "--threads", "1", "--json"]).args(prompt);
    let done = command
        .env("HF_HUB_OFFLINE", "1")
        .env("HF_ENDPOINT", "/nowhere")
        .env("HF_HUB_CACHE", cache)
        .output()
        .unwrap();
    let notes = String::from_utf8(done.stderr).unwrap();
    (serde_json::from_slice(&done.stdout).expect(&notes), notes)
}

#[test]
fn files_with_byte_order_marks_in_a_bare_cache_give_the_same_text() {
    let model = Tiny::new("llama", json!({ "num_hidden_layers": 1 }));
    let template = "{{ 'w5' if messages[0].content == 'w1\\nw2' else 'w6 w7' }}";
    model.write("tokenizer_config.json", &json!({ "chat_template": template }));
    let cache = tempfile::tempdir().unwrap();
    let (expected, _) = report(model.path(), cache.path(), ["--prompt", "w1\nw2"]);

    let commit = "1".repeat(40);
    let repository = cache.path().join("models--o--r");
    let snapshot = repository.join("snapshots").join(&commit);
    fs::create_dir_all(&snapshot).unwrap();
    fs::create_dir_all(repository.join("refs/refs/pr")).unwrap();
    fs::write(repository.join("refs/refs/pr/1"), commit).unwrap();
    for entry in fs::read_dir(model.path()).unwrap().map(Result::unwrap) {
        let is_text = entry.path().extension().unwrap() == "json";
        let mark = if is_text { "\u{feff}" } else { "" };
        let contents = [mark.into(), fs::read(entry.path()).unwrap()].concat();
        fs::write(snapshot.join(entry.file_name()), contents).unwrap();
    }
    let prompt = cache.path().join("prompt.txt");
    fs::write(&prompt, "\u{feff}w1\r\nw2").unwrap();
    let (got, notes) = report("o/r@refs/pr/1", cache.path(), ["--prompt-file", prompt.to_str().unwrap()]);
    assert_eq!((&got["tokens"], &got["prompt_tokens"]), (&expected["tokens"], &json!(1)));
    assert!(notes.contains("chat_template.jinja"), "{notes}");
}

#[test]
fn standard_input_is_the_prompt_or_a_conversation() {
    let model = Tiny::new("llama", json!({ "num_hidden_layers": 1 }));
    let template =
        "{% for m in messages %}{{ 'w1' if m.role == 'user' else 'w2' }} {{ m.content }} {% endfor %}w2";
    model.write("tokenizer_config.json", &json!({ "chat_template": template }));
    let reports = |flags: &[&str], input: &str| -> Vec<Value> {
        let path = Path::new(model.path()).join("input.txt");
        fs::write(&path, input).unwrap();
        let mut command = std::process::Command::new(env!("CARGO_BIN_EXE_tensmith"));
        command.args(["generate", model.path(), "--max-tokens", "4", "--threads", "1", "--json"]).args(flags);
        let done = command.stdin(fs::File::open(path).unwrap()).output().unwrap();
        assert!(done.status.success(), "{}", String::from_utf8_lossy(&done.stderr));
        String::from_utf8(done.stdout)
            .unwrap()
            .lines()
            .map(|line| serde_json::from_str(line).unwrap())
            .collect()
    };
    let turns = reports(&["--chat"], "w10 w11\n\nw12\n");
    let [first, second] = &turns[..] else { panic!("{turns:?}") };
    assert_eq!([&second["prompt_tokens"], &second["cached_tokens"]], [11, 7]);

    let answer = first["text"].as_str().unwrap();
    let spelled_out = reports(&["--raw"], &format!("w1 w10 w11\nw2 {answer}\nw1 w12 w2"));
    assert_eq!(spelled_out[0]["tokens"], second["tokens"]);

    let stopped = reports(&["--stop", "never", "--stop", " "], "w10 w11");
    assert_eq!(
        [&stopped[0]["text"], &stopped[0]["stop"]],
        [answer.split(' ').next().unwrap(), "stop_string"]
    );
}
