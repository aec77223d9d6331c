//! What `tensmith generate` prints besides the text.

use serde_json::{Value, json};
use tensmith_generate::{Completion, MemoryPlan, Stop};

pub(super) fn memory_json(memory: &MemoryPlan) -> Value {
    let devices = memory.devices.iter().map(|device| {
        json!({
            "name": device.name, "layers": device.layers.len(), "weights": device.weights, "cache": device.cache,
            "workspace": device.workspace, "draft": device.draft, "pipeline": device.pipeline,
            "total": device.total, "limit": device.limit,
        })
    });
    json!({
        "context": memory.context,
        "planned_bytes": memory.total_bytes(),
        "devices": devices.collect::<Vec<_>>(),
        "limiting_device": memory.limiting_device.map(|row| &memory.devices[row].name),
        "pipelined": memory.is_pipelined,
    })
}

pub(super) fn add_completion(report: &mut Value, completion: &Completion) {
    report["text"] = completion.text.as_str().into();
    report["tokens"] = completion.tokens.as_slice().into();
    report["stop"] = match completion.stop {
        Stop::End => "eos",
        Stop::MaxTokens => "max_tokens",
        Stop::Context => "context",
        Stop::String => "stop_string",
        Stop::Reader => "reader",
    }
    .into();
    report["prompt_tokens"] = completion.prompt_tokens.into();
    report["cached_tokens"] = completion.cached_tokens.into();
    report["prompt_tokens_per_s"] = completion.prompt_tokens_per_s().into();
    report["decode_tokens_per_s"] = completion.decode_tokens_per_s().into();
    report["draft_proposed"] = completion.proposed.into();
    report["draft_accepted"] = completion.accepted.into();
    report["peak_rss_bytes"] = super::bench::peak_rss_bytes().into();
}

pub(super) fn summary(completion: &Completion) -> String {
    let Completion { proposed, accepted, .. } = completion;
    let prompt_tokens = completion.prompt_tokens - completion.cached_tokens;
    let mut line = format!(
        "{prompt_tokens} prompt tokens at {:.0}/s, {} new tokens at {:.1}/s",
        completion.prompt_tokens_per_s(),
        completion.tokens.len(),
        completion.decode_tokens_per_s()
    );
    if *proposed > 0 {
        line += &format!("; {accepted} of the draft's {proposed} were right");
    }
    line + match completion.stop {
        Stop::MaxTokens => "; stopped by --max-tokens",
        Stop::Context => "; stopped because the context is full",
        Stop::End | Stop::String | Stop::Reader => "",
    }
}
