//! `tensmith generate` as scripts see it.

#[path = "../../generate/tests/generate/tiny.rs"]
mod tiny;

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
