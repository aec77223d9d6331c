"""The programs that the benchmarks run: each is a PyTorch module with inputs, saved as ONNX."""

from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn import Linear, functional

MINILM_FILES = "Xenova/all-MiniLM-L6-v2"


class Case(NamedTuple):
    """`forward` takes the values of `inputs`, in order, and returns one tensor."""

    forward: torch.nn.Module
    inputs: dict[str, torch.Tensor]
    published_onnx: str | None = None
    #: The type of the activations, if the export is then quantized statically.
    activations: str | None = None


class Function(torch.nn.Module):
    def __init__(self, function: Callable[..., torch.Tensor], owner: torch.nn.Module | None = None) -> None:
        super().__init__()
        self.function, self.owner = function, owner

    def forward(self, *tensors: torch.Tensor) -> torch.Tensor:
        return self.function(*tensors)


def hub_model(name: str, head: str = "") -> Any:
    import transformers

    return getattr(transformers, f"AutoModel{head}").from_pretrained(name, dtype=torch.float32)


def by_name(model: torch.nn.Module, inputs: dict[str, torch.Tensor], **settings: bool) -> Case:
    def first_output(*tensors: torch.Tensor) -> torch.Tensor:
        output: torch.Tensor = model(**dict(zip(inputs, tensors, strict=True)), **settings)[0]
        return output

    return Case(Function(first_output, model).eval(), inputs)


def tokens(batch: int, length: int) -> dict[str, torch.Tensor]:
    """Random tokens. The last sentence is shorter than the others, so the mask matters."""
    lengths = torch.tensor([length] * (batch - 1) + [length - length // 8])
    mask = (torch.arange(length) < lengths[:, None]).long()
    return {"input_ids": torch.randint(1000, 20000, mask.shape), "attention_mask": mask}


def minilm(batch: int, length: int, file: str = "onnx/model.onnx") -> Case:
    inputs = tokens(batch, length) | {"token_type_ids": torch.zeros(batch, length, dtype=torch.long)}
    return by_name(hub_model("sentence-transformers/all-MiniLM-L6-v2"), inputs)._replace(published_onnx=file)


def language_model(name: str) -> Case:
    return by_name(hub_model(name, "ForCausalLM"), tokens(1, 64), use_cache=False)


def classifier(name: str, *, pretrained: bool) -> Case:
    import timm

    return Case(timm.create_model(name, pretrained=pretrained).eval(), {"x": torch.randn(1, 3, 224, 224)})


def quantized_classifier(name: str, activations: str) -> Case:
    return classifier(name, pretrained=True)._replace(activations=activations)


def formula(function: Callable[..., torch.Tensor], *shapes: list[int]) -> Case:
    return Case(Function(function).eval(), {f"x{n}": torch.randn(shape) for n, shape in enumerate(shapes)})


def lstm_gates(*gates_and_cell: torch.Tensor) -> torch.Tensor:
    write, keep, candidate, read, cell = gates_and_cell
    return read.sigmoid() * torch.tanh(keep.sigmoid() * cell + write.sigmoid() * candidate.tanh())


def adam_step(*state: torch.Tensor) -> torch.Tensor:
    weights, gradient, mean, square = state
    spread = torch.sqrt(0.999 * square.abs() + 0.001 * gradient * gradient) + 1e-8
    return weights - 1e-3 * (0.9 * mean + 0.1 * gradient) / spread


def sentences(batch: int, longest: int) -> dict[str, torch.Tensor]:
    """Random sentences, padded to the longest. About 45% of the tokens are real."""
    lengths = (longest * torch.linspace(0.25, 1, batch) ** 2).round().long()
    mask = (torch.arange(longest) < lengths[torch.randperm(batch), None]).long()
    return {"input_ids": torch.randint(1000, 20000, mask.shape) * mask, "attention_mask": mask}


def sentence_vectors(name: str, batch: int, longest: int) -> Case:
    model = hub_model(name)

    def mean_of_real_tokens(ids: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        vectors = model(ids, mask).last_hidden_state * mask.unsqueeze(2)
        return functional.normalize(vectors.sum(1) / mask.sum(1, keepdim=True))

    return Case(Function(mean_of_real_tokens, model).eval(), sentences(batch, longest))


def sentence_classifier(name: str, batch: int, longest: int) -> Case:
    return by_name(hub_model(name, "ForSequenceClassification"), sentences(batch, longest))


def layers(function: Callable[..., torch.Tensor], parts: list[torch.nn.Module], *shapes: list[int]) -> Case:
    """`function` takes the parts, and then the inputs."""
    case = formula(lambda *inputs: function(*parts, *inputs), *shapes)
    return case._replace(forward=Function(case.forward.forward, torch.nn.ModuleList(parts)).eval())


def conv(inputs: int, outputs: int, taps: int) -> torch.nn.Module:
    return torch.nn.Conv2d(inputs, outputs, taps, padding="same")


def many_heads(*heads_and_input: Any) -> torch.Tensor:
    *heads, x = heads_and_input
    return torch.cat([head(x).tanh() for head in heads], 1)


GROUPS: dict[str, dict[str, Callable[[], Case]]] = {
    "models": {
        "minilm-1x16": lambda: minilm(1, 16),
        "minilm-8x128": lambda: minilm(8, 128),
        "bert-base": lambda: by_name(hub_model("google-bert/bert-base-uncased"), tokens(1, 128)),
        "distilgpt2": lambda: language_model("distilbert/distilgpt2"),
        "smollm2": lambda: language_model("HuggingFaceTB/SmolLM2-135M-Instruct"),
        "resnet50": lambda: classifier("resnet50.a1_in1k", pretrained=True),
        "vit-base": lambda: by_name(
            hub_model("google/vit-base-patch16-224"), {"pixel_values": torch.randn(1, 3, 224, 224)}
        ),
        "whisper-encoder": lambda: by_name(
            hub_model("openai/whisper-tiny").encoder, {"input_features": torch.randn(1, 80, 3000)}
        ),
    },
    "kernels": {
        "k-baddbmm-gelu": lambda: formula(
            lambda *operands: functional.gelu(torch.baddbmm(*operands)),
            [16, 1, 512],
            [16, 160, 64],
            [16, 64, 512],
        ),
        "k-bias-gelu": lambda: formula(lambda x, bias: functional.gelu(x + bias), [256, 3072], [3072]),
        "k-swiglu": lambda: formula(lambda gate, x: functional.silu(gate) * x, *2 * [[512, 1536]]),
        "k-masked-softmax": lambda: formula(
            lambda scores, mask: torch.softmax(scores * 0.125 + mask, -1), [12, 256, 256], [1, 1, 256]
        ),
        "k-add-layernorm": lambda: formula(
            lambda x, residual, *affine: functional.layer_norm(x + residual, [768], *affine),
            *2 * [[1024, 768]],
            *2 * [[768]],
        ),
        "k-lstm-gates": lambda: formula(lstm_gates, *5 * [[256, 1024]]),
        "k-adam-step": lambda: formula(adam_step, *4 * [[4096, 4096]]),
        "k-transpose-add": lambda: formula(lambda x, y: torch.relu(x.T + y), *2 * [[1000, 1000]]),
    },
    "others": {
        "mobilenet-v3": lambda: classifier("mobilenetv3_large_100", pretrained=False),
        "swin-tiny": lambda: classifier("swin_tiny_patch4_window7_224", pretrained=False),
        "minilm-1x47": lambda: minilm(1, 47),
    },
    "tasks": {
        "embed-32x64": lambda: sentence_vectors("sentence-transformers/all-MiniLM-L6-v2", 32, 64),
        "rerank-8x192": lambda: sentence_classifier("cross-encoder/ms-marco-MiniLM-L6-v2", 8, 192),
        "sentiment-8x48": lambda: sentence_classifier(
            "distilbert/distilbert-base-uncased-finetuned-sst-2-english", 8, 48
        ),
    },
    "idioms": {
        "sum-of-linear": lambda: layers(lambda fc, x: fc(x).sum(-1), [Linear(768, 768)], [512, 768]),
        "last-token": lambda: layers(
            lambda up, down, x: (x + down(up(x).relu()))[:, -1],
            [Linear(256, 1024), Linear(1024, 256)],
            [4, 128, 256],
        ),
        "pool-of-conv": lambda: layers(
            lambda layer, x: functional.avg_pool2d(layer(x), 4), [conv(32, 96, 3)], [4, 32, 64, 64]
        ),
        "three-branches": lambda: layers(
            lambda wide, narrow, point, x: wide(x) + narrow(x) + point(x),
            [conv(48, 48, 5), conv(48, 48, 3), conv(48, 48, 1)],
            [1, 48, 64, 64],
        ),
        "upsample-conv": lambda: layers(
            lambda layer, x: layer(functional.interpolate(x, scale_factor=2)).relu(),
            [conv(128, 64, 3)],
            [1, 128, 32, 32],
        ),
        "adapter": lambda: layers(
            lambda fc, down, up, x: fc(x) + up(down(x)) / 4,
            [Linear(768, 768), Linear(768, 64, bias=False), Linear(64, 768, bias=False)],
            [256, 768],
        ),
        "twenty-heads": lambda: layers(many_heads, [Linear(384, 3) for _ in range(20)], [1024, 384]),
        "shared-features": lambda: layers(
            lambda fc, query, items: fc(torch.cat([query.expand(len(items), -1), items], 1)).sigmoid(),
            [Linear(640, 128)],
            [1, 512],
            [2048, 128],
        ),
        "scaled-columns": lambda: formula(lambda x, scales: x @ scales.diag(), [384, 768], [768]),
    },
    "int8": {
        "minilm-int8": lambda: minilm(8, 128, "onnx/model_quantized.onnx"),
        "resnet18-s8": lambda: quantized_classifier("resnet18.a1_in1k", "QInt8"),
        "resnet18-u8": lambda: quantized_classifier("resnet18.a1_in1k", "QUInt8"),
    },
}


def make(name: str) -> Case:
    torch.manual_seed(0)
    return next(group[name] for group in GROUPS.values() if name in group)()


def quantize(path: Path, activations: str, inputs: dict[str, Any]) -> None:
    """Replaces a model by ONNX Runtime's static quantization of it, calibrated on `inputs`."""
    from onnxruntime.quantization import QuantType, quantize_static

    samples = iter([inputs])
    reader = SimpleNamespace(get_next=lambda: next(samples, None))
    quantize_static(path, path, reader, per_channel=True, activation_type=QuantType[activations])


def save(name: str, folder: Path) -> None:
    """Writes `model.onnx`, `inputs.npz` and, last, PyTorch's result as `expected.npz`."""
    import huggingface_hub

    forward, inputs, published_onnx, activations = make(name)
    tensors, path = tuple(inputs.values()), folder / "model.onnx"
    folder.mkdir(parents=True, exist_ok=True)
    path.unlink(missing_ok=True)
    if published_onnx:
        path.symlink_to(huggingface_hub.hf_hub_download(MINILM_FILES, published_onnx))
    else:
        shapes = [{1: "length"} for _ in inputs] if "input_ids" in inputs else None
        dynamic = shapes and (tuple(shapes),)
        torch.onnx.export(
            forward, tensors, path, input_names=[*inputs], dynamic_shapes=dynamic, verbose=False
        )
    arrays: dict[str, Any] = {key: tensor.numpy() for key, tensor in inputs.items()}
    if activations:
        quantize(path, activations, arrays)
    np.savez(folder / "inputs.npz", **arrays)
    with torch.no_grad():
        np.savez(folder / "expected.npz", forward(*tensors).numpy())
