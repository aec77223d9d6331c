"""Embeds each line of some text files with Ray Data, and writes the lines and vectors as Parquet.

    pip install . "ray[data]" tokenizers huggingface_hub
    python examples/ray_embeddings.py sentences.txt embeddings/

The program is made once, here. It reaches the workers as a pickle, and each compiles it for its own
processor, so they need neither the model's files nor the same hardware.
"""

import argparse
from pathlib import Path
from typing import Any

import numpy as np
import ray.data
from tokenizers import Tokenizer

import tensmith

MOST_TOKENS = 256


class Embedder:
    """Turns a batch of texts into unit vectors: the mean over the tokens of an encoder's first output."""

    def __init__(self, program: tensmith.Program, tokenizer: Tokenizer) -> None:
        self.program, self.tokenizer = program, tokenizer
        # Each batch is as long as its longest text. A new length compiles nothing.
        tokenizer.enable_padding()
        tokenizer.enable_truncation(MOST_TOKENS)

    def __call__(self, batch: dict[str, Any]) -> dict[str, Any]:
        encodings = self.tokenizer.encode_batch(list(batch["text"]))
        tokens = {
            "input_ids": np.array([each.ids for each in encodings]),
            "attention_mask": np.array([each.attention_mask for each in encodings]),
            "token_type_ids": np.array([each.type_ids for each in encodings]),
        }
        states, *_ = self.program.run({name: tokens[name] for name, _, _ in self.program.inputs}).values()
        sums = np.sum(states, axis=1, where=tokens["attention_mask"][..., None] == 1)
        return batch | {"embedding": sums / np.linalg.norm(sums, axis=1, keepdims=True)}


def model_file(model: str, name: str) -> Path:
    if Path(model).is_dir():
        return Path(model, name)
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download(model, name))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("texts", help="a file, or a folder of files")
    parser.add_argument("output", help="a folder")
    parser.add_argument("--model", default="Xenova/all-MiniLM-L6-v2", help="a folder, or a name on the Hub")
    parser.add_argument("--workers", type=int, default=1, help="each takes one core; reading needs one more")
    options = parser.parse_args()

    program = tensmith.compile(model_file(options.model, "onnx/model.onnx"), threads=1)
    tokenizer = Tokenizer.from_file(str(model_file(options.model, "tokenizer.json")))
    ray.data.read_text(options.texts).map_batches(
        Embedder,
        fn_constructor_args=(program, tokenizer),
        compute=ray.data.ActorPoolStrategy(size=options.workers),
        num_cpus=1,
        batch_size=32,
    ).write_parquet(options.output)


if __name__ == "__main__":
    main()
