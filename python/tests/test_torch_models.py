"""Whole models, called as people call them. The weights are random, so nothing is downloaded."""

import copy

import pytest
import torch
import transformers
from harness import assert_same, check, compiled
from torch import Tensor, nn
from torch.nn import functional

from tensmith.pytorch import record

SIZES = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4}


def test_an_encoder_with_padding_needs_no_no_grad() -> None:
    model = transformers.BertModel(transformers.BertConfig(num_hidden_layers=1, **SIZES)).eval()
    ids, mask = torch.randint(64, (2, 7)), torch.ones(2, 7, dtype=torch.int64)
    mask[1, 4:] = 0
    check(lambda ids, mask: model(ids, mask).to_tuple(), ids, mask, tolerance=1e-5)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generate_with_a_cache(cache: str) -> None:
    config = transformers.LlamaConfig(
        num_hidden_layers=1, num_key_value_heads=2, initializer_range=0.3, **SIZES
    )
    model = transformers.LlamaForCausalLM(config).eval()
    ids, mask = torch.randint(3, 64, (2, 5)), torch.tensor([[1, 1, 1, 1, 1], [0, 0, 1, 1, 1]])
    settings = transformers.GenerationConfig(
        min_new_tokens=12,
        max_new_tokens=12,
        pad_token_id=0,
        cache_implementation=cache,
        output_logits=True,
        return_dict_in_generate=True,
    )
    expected = model.generate(ids, settings, attention_mask=mask)

    torch.compiler.reset()
    model.forward = torch.compile(model.forward, backend="tensmith")
    with record() as compiles:
        actual = model.generate(ids, settings, attention_mask=mask)
    assert_same(actual.sequences, expected.sequences)
    torch.testing.assert_close(actual.logits, expected.logits, rtol=1e-4, atol=1e-4)
    # The prompt, the first step, and every later step.
    assert 1 <= len(compiles.regions) <= 3


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm, self.project, self.merge = (
            nn.LayerNorm(width),
            nn.Linear(width, 3 * width),
            nn.Linear(width, width),
        )
        self.feed = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.project(self.norm(x)).unflatten(-1, (3, 4, -1)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.merge(attended.transpose(1, 2).flatten(2))
        return x + self.feed(x)


class Transformer(nn.Module):
    """Predicts each next token, and returns its loss."""

    def __init__(self, tokens: int = 16, width: int = 32) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            nn.Embedding(tokens, width), Block(width), Block(width), nn.Linear(width, tokens)
        )

    def forward(self, text: Tensor) -> Tensor:
        return functional.cross_entropy(self.layers(text[:, :-1]).flatten(0, 1), text[:, 1:].flatten())


def train(model: nn.Module, batches: Tensor) -> Tensor:
    # A fused optimiser writes to the parameters without PyTorch's noticing.
    optimizer, losses = torch.optim.AdamW(model.parameters(), lr=3e-3, fused=True), []
    for batch in batches:
        optimizer.zero_grad()
        losses.append(model(batch))
        losses[-1].backward()
        optimizer.step()
    return torch.stack(losses).detach()


def test_training_follows_the_loss_curve_of_eager_mode() -> None:
    batches = (torch.randint(16, (50, 8, 1)) + torch.randint(1, 4, (50, 8, 1)) * torch.arange(13)) % 16
    model = Transformer()
    expected = train(copy.deepcopy(model), batches)
    with record() as compiles:
        actual = train(compiled(model), batches)
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=0)
    assert actual[-1] < actual[0] / 2
    assert len(compiles.regions) == 2


def test_autocast_gives_the_same_dtypes_and_gradients() -> None:
    model, x, results = Block(32), torch.randn(2, 9, 32), []
    for function in (compiled(lambda x: model.feed(model(x))), lambda x: model.feed(model(x))):
        with torch.autocast("cpu", torch.bfloat16):
            y = function(x)
        results.append((y, torch.autograd.grad(y.float().square().mean(), list(model.parameters()))))
    assert results[0][0].dtype == torch.bfloat16
    torch.testing.assert_close(results[0][0], results[1][0], rtol=2e-2, atol=1e-2)
    torch.testing.assert_close(results[0][1], results[1][1], rtol=5e-2, atol=1e-3)


def convolutional() -> nn.Module:
    layers = [nn.Conv2d(3, 8, 3, 2, 1), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(3, 2, 1)]
    layers += [nn.Conv2d(8, 8, 3, padding=2, dilation=2, groups=4), nn.GroupNorm(2, 8), nn.SiLU()]
    layers += [nn.ConvTranspose2d(8, 4, 3, 2), nn.AvgPool2d(2), nn.AdaptiveAvgPool2d(1), nn.Flatten()]
    return nn.Sequential(*layers)


def test_a_convolutional_network_has_the_same_gradients_and_statistics() -> None:
    ours, x, results = convolutional(), torch.randn(2, 3, 17, 16, requires_grad=True), []
    theirs = copy.deepcopy(ours)
    for function, model in ((compiled(ours), ours), (theirs, theirs)):
        y = function(x)
        results.append(
            (y, torch.autograd.grad(y.square().sum(), [x, *model.parameters()]), model.state_dict())
        )
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-5)


@torch.inference_mode()
def test_a_frozen_convolutional_network() -> None:
    model, x = convolutional(), torch.randn(2, 3, 17, 16)
    model(x)
    check(model.eval(), x, freeze=True, tolerance=1e-5)
