"""The programs that `gpu_suite.py` times: whole models with random weights, and the files of KernelBench."""

from __future__ import annotations

import runpy
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module


class Program(NamedTuple):
    module: Module
    draw_inputs: Callable[[], list[Any]]
    #: Whether the module gives a loss, and a step gives the gradients of its parameters.
    trains: bool = False


class Called(Module):
    """`call(model, *inputs)`, as a module."""

    def __init__(self, model: Module, call: Callable[..., Tensor]) -> None:
        super().__init__()
        self.model, self.call = model, call

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.call(self.model, *inputs)


def _transformer(architecture: str, **settings: Any) -> Any:
    import transformers

    kind = getattr(transformers, architecture)
    return kind(kind.config_class(**settings))


def _token_ids(batch: int, length: int) -> Tensor:
    return torch.randint(1000, 20000, (batch, length))


def _text_encoder(architecture: str, batch: int, length: int) -> Program:
    def padded_batch() -> list[Tensor]:
        lengths = torch.tensor([length] * (batch - 1) + [length - length // 8])
        return [_token_ids(batch, length), (torch.arange(length) < lengths[:, None]).long()]

    encoder = Called(_transformer(architecture), lambda model, ids, mask: model(ids, attention_mask=mask)[0])
    return Program(encoder.eval(), padded_batch)


def _llama_prompt() -> Program:
    """Llama 3.2 1B, up to the logits of the next token."""
    model = _transformer(
        "LlamaForCausalLM",
        vocab_size=128_256,
        hidden_size=2048,
        intermediate_size=8192,
        num_hidden_layers=16,
        num_key_value_heads=8,
        tie_word_embeddings=True,
    )
    reader = Called(model, lambda model, ids: model(ids, use_cache=False, logits_to_keep=1).logits)
    return Program(reader.eval(), lambda: [_token_ids(1, 2048)])


def _whisper_encoder() -> Program:
    """That of Whisper small."""
    heads = {"encoder_attention_heads": 12, "decoder_attention_heads": 12}
    whole = _transformer("WhisperModel", d_model=768, encoder_layers=12, encoder_ffn_dim=3072, **heads)
    encoder = Called(whole.encoder, lambda model, spectra: model(spectra)[0])
    return Program(encoder.eval(), lambda: [torch.randn(8, 80, 3000)])


def _classifier(name: str, batch: int) -> Program:
    import timm

    def images() -> list[Tensor]:
        return [torch.randn(batch, 224, 224, 3).permute(0, 3, 1, 2)]

    model: Any = timm.create_model(name)
    return Program(model.to(memory_format=torch.channels_last).eval(), images)


def _resnet_step() -> Program:
    model, images, _ = _classifier("resnet18", 64)
    loss = Called(model, lambda model, images: model(images).float().logsumexp(1).mean())
    return Program(loss.train(), images, trains=True)


def _gpt2_step() -> Program:
    model = _transformer("GPT2LMHeadModel", attn_pdrop=0.0, embd_pdrop=0.0, resid_pdrop=0.0)
    loss = Called(model, lambda model, ids: model(ids, labels=ids, use_cache=False).loss)
    return Program(loss.train(), lambda: [_token_ids(8, 1024)], trains=True)


MODELS: dict[str, Callable[[], Program]] = {
    "train-gpt2-8x1024": _gpt2_step,
    "train-resnet18-64": _resnet_step,
    "llama-1b-prompt-2048": _llama_prompt,
    "swin-tiny-64": partial(_classifier, "swin_tiny_patch4_window7_224", 64),
    "efficientnet-b0-64": partial(_classifier, "efficientnet_b0", 64),
    "convnext-tiny-64": partial(_classifier, "convnext_tiny", 64),
    "vit-base-64": partial(_classifier, "vit_base_patch16_224", 64),
    "resnet50-1": partial(_classifier, "resnet50", 1),
    "resnet50-64": partial(_classifier, "resnet50", 64),
    "whisper-encoder-8": _whisper_encoder,
    "t5-encoder-16x512": partial(_text_encoder, "T5EncoderModel", 16, 512),
    "bert-1x128": partial(_text_encoder, "BertModel", 1, 128),
    "bert-32x512": partial(_text_encoder, "BertModel", 32, 512),
}


def names_in(group: str) -> list[str]:
    """The programs of `models` or of a folder, in KernelBench's order. Anything else is one program."""
    if group == "models":
        return list(MODELS)
    files = sorted(Path(group).glob("*.py"), key=lambda file: int(file.name.partition("_")[0]))
    return [str(file) for file in files] or [group]


def load(name: str) -> Program:
    if name in MODELS:
        return MODELS[name]()
    defined = runpy.run_path(name)
    return Program(defined["Model"](*defined["get_init_inputs"]()).eval(), defined["get_inputs"])
