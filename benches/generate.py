"""Checks `tensmith generate` on real models, and prints the figures of docs/generate.md.

Everything after `--` is a `llama-bench` command with a Q8_0 file of the smaller SmolLM2, for `speed`.
"""

import argparse
import json
import statistics
import sys
import tempfile
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

from compare import last_json, output_of, table

SMALL, LARGE = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"
GPT2 = "openai-community/gpt2"
PROMPTS = [
    "Why is the sky blue?",
    "Write a Python function that reverses a linked list.",
    "The three largest cities in France are",
    "Tell me a story about a lighthouse keeper and her café.",
    "List the planets of the solar system in order, with one fact about each.",
]
NEW_TOKENS = 64
# Prose that comes with Python: the start of its reference manual's chapter on the execution model.
PROSE = " ".join(topics["execmodel"].split()[:800])


def generate(options: argparse.Namespace, model: str, prompt: str, *flags: object) -> Any:
    command = [options.tensmith, "generate", model, "--prompt", prompt, "--threads", options.threads]
    return last_json(*command, "--device", options.device, "--ignore-eos", "--json", *flags)


def text(options: argparse.Namespace) -> None:
    import torch
    import transformers

    torch.set_num_threads(options.threads)
    for name in [SMALL, GPT2]:
        tokenizer: Any = transformers.AutoTokenizer.from_pretrained(name)
        model: Any = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        model.generation_config.eos_token_id = None
        for prompt in PROMPTS:
            if tokenizer.chat_template:
                chat = [{"role": "user", "content": prompt}]
                written = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
            else:
                written = prompt
            inputs = tokenizer(written, return_tensors="pt")
            expected = model.generate(**inputs, do_sample=False, max_new_tokens=NEW_TOKENS)[0, -NEW_TOKENS:]
            got = generate(options, name, prompt, "--max-tokens", NEW_TOKENS, "--context", 256)
            expected_text = tokenizer.decode(expected, skip_special_tokens=True)
            if (got["tokens"], got["text"]) != (expected.tolist(), expected_text):
                sys.exit(f"{name} differs on {prompt!r}:\n{got['text']!r}\n{expected_text!r}")
        print(f"{name}: {NEW_TOKENS} tokens equal those of transformers on {len(PROMPTS)} prompts")


def families(options: argparse.Namespace) -> None:
    """Small random models, as transformers saves them, for the options that the real ones lack."""
    import tokenizers
    import torch
    import transformers

    sizes = {"vocab_size": 100, "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
    sizes |= {"num_key_value_heads": 2, "intermediate_size": 96, "max_position_embeddings": 256}
    sizes |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    blended = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
    longrope = {"type": "longrope", "short_factor": [1.0, 1.1, 1.3, 1.6, 2.0, 3.0], "long_factor": [9.0] * 6}
    gemma = {"head_dim": 24, "query_pre_attn_scalar": 30, "sliding_window": 19, "sliding_window_pattern": 2}
    cases: list[tuple[str, dict[str, Any]]] = [
        (
            "llama",
            {"rope_scaling": {"rope_type": "llama3", "original_max_position_embeddings": 64} | blended},
        ),
        ("llama", {"rope_scaling": {"rope_type": "linear", "factor": 2.0}}),
        ("llama", {"attention_bias": True, "mlp_bias": True, "hidden_act": "gelu"}),
        ("mistral", {}),
        ("qwen2", {}),
        ("qwen3", {"head_dim": 24}),
        ("qwen2", {"rope_scaling": yarn}),
        (
            "llama",
            {
                "rope_scaling": yarn
                | {"beta_fast": 4, "mscale": 2.0, "mscale_all_dim": 1.0, "truncate": False}
            },
        ),
        ("gemma3_text", gemma),
        (
            "gemma3_text",
            gemma | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}, "final_logit_softcapping": 3.0},
        ),
        ("phi3", {"sliding_window": 37}),
        (
            "phi3",
            {
                "rope_scaling": longrope,
                "original_max_position_embeddings": 224,
                "partial_rotary_factor": 0.75,
            },
        ),
        ("smollm3", {"no_rope_layer_interval": 2, "use_sliding_window": True, "sliding_window": 50}),
    ]
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(id): id for id in range(100)}, "0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    torch.manual_seed(0)
    tokens = torch.randint(100, (1, 200))
    for kind, changes in cases:
        config = transformers.AutoConfig.for_model(kind, **sizes, **changes)
        model: Any = transformers.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
        for weight in model.parameters():
            weight += 0.2 * torch.randn_like(weight)
        with tempfile.TemporaryDirectory() as folder:
            model.save_pretrained(folder)
            words.save(f"{folder}/tokenizer.json")
            got = generate(options, folder, " ".join(map(str, tokens[0].tolist())), "--perplexity")
        error = got["perplexity"] / model(tokens, labels=tokens).loss.exp().item() - 1
        if not abs(error) < 1e-5:
            sys.exit(f"the perplexity of {kind} with {changes} is off by {error:.1e}")
    print(f"{len(cases)} random models have the perplexity that transformers gives them")


def draft(options: argparse.Namespace) -> None:
    flags = ["--max-tokens", NEW_TOKENS, "--context", 256]
    alone, drafted = [], []
    for prompt in PROMPTS:
        alone.append(generate(options, LARGE, prompt, *flags))
        drafted.append(generate(options, LARGE, prompt, *flags, "--draft", SMALL))
        if alone[-1]["tokens"] != drafted[-1]["tokens"]:
            sys.exit(f"the draft changes the answer to {prompt!r}")
    accepted, proposed = (sum(run[key] for run in drafted) for key in ["draft_accepted", "draft_proposed"])
    speeds = [
        statistics.harmonic_mean([run["decode_tokens_per_s"] for run in runs]) for runs in [alone, drafted]
    ]
    print(f"the text is unchanged; {accepted} of {proposed} proposals were right")
    print(f"{speeds[0]:.1f} tokens/s alone, {speeds[1]:.1f} with the draft: {speeds[1] / speeds[0]:.2f}×")


def perplexity(options: argparse.Namespace) -> None:
    formats = [["f32", "f32"], ["f16", "f16"], ["q8", "q8"], ["q4", "q8"]]
    runs = [
        generate(options, SMALL, PROSE, "--perplexity", "--context", 2048, "--weights", weights, "--kv", kv)
        for weights, kv in formats
    ]
    changes = [run["perplexity"] / runs[0]["perplexity"] - 1 for run in runs]
    lines = [
        [*pair, f"{run['perplexity']:.3f}", f"{change:+.2%}"]
        for pair, run, change in zip(formats, runs, changes, strict=True)
    ]
    print(table(["weights", "cache", f"perplexity of {runs[0]['prompt_tokens']} tokens", "change"], lines))
    if abs(changes[2]) > 0.01:
        sys.exit("q8 changes the perplexity by more than 1%")


def memory(options: argparse.Namespace) -> None:
    lines = []
    for model, flags in [
        (SMALL, "--memory 400M"),
        (SMALL, "--weights q8 --kv q8 --memory 170M"),
        (GPT2, "--weights q4"),
        (LARGE, f"--weights q8 --kv f16 --memory 600M --draft {SMALL}"),
    ]:
        run = generate(options, model, PROSE[:800], "--max-tokens", 8, *flags.split())
        planned, peak = run["planned_bytes"] / 2**20, run["peak_rss_bytes"] / 2**20
        lines.append([f"`{model} {flags}`", str(run["context"]), f"{planned:.0f}", f"{peak:.0f}"])
        if abs(peak - planned) > 0.1 * planned + 64:
            sys.exit(f"the peak is too far from the plan: {lines[-1]}")
    print(table(["", "context", "planned, MiB", "peak resident, MiB"], lines))


def speed(options: argparse.Namespace) -> None:
    ours, theirs = [], []
    for _ in range(options.rounds):
        # The first new token comes with the prompt.
        run = generate(options, SMALL, " the" * 128, "--raw", "--weights", "q8", "--max-tokens", 33)
        assert run["prompt_tokens"] == 128
        ours.append([run["prompt_tokens_per_s"], run["decode_tokens_per_s"]])
        # Its first repetition can be slow, so the best one counts.
        tests = json.loads(
            output_of(*options.peer, "-t", options.threads, "-p", 128, "-n", 32, "-r", 3, "-o", "json")
        )
        theirs.append(
            [max(max(test["samples_ts"]) for test in tests if test[key]) for key in ["n_prompt", "n_gen"]]
        )
    lines = []
    for column, phase in enumerate(["prompt", "decode"]):
        own, peer = (statistics.median(run[column] for run in runs) for runs in [ours, theirs])
        lines.append([phase, f"{own:.0f}", f"{peer:.0f}", f"{own / peer:.2f}×"])
    print(table(["tokens/s", "tensmith", "llama.cpp", "ratio"], lines))


def main() -> None:
    checks = {check.__name__: check for check in [text, families, draft, perplexity, memory, speed]}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checks", nargs="+", choices=checks)
    parser.add_argument("--tensmith", type=Path, default=Path("target/release/tensmith"))
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    split = [*sys.argv, "--"].index("--")
    options = parser.parse_args(sys.argv[1:split], argparse.Namespace(peer=sys.argv[split + 1 :]))
    if "speed" in options.checks and not options.peer:
        parser.error("`speed` needs a llama-bench command after `--`")
    for name in options.checks:
        checks[name](options)


if __name__ == "__main__":
    main()
