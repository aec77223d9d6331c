"""Formulas for what PyTorch runs as one op: transformer layers in inference, and recurrent cells."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

# The `mask_type` of a mask that is `[batch, keys]`. The others broadcast to the scores as they are.
_PADDING_MASK = 1


def _linear(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """`F.linear` may add in place, which a decomposition must not."""
    return torch.addmm(bias, x.reshape(-1, x.shape[-1]), weight.t()).view(*x.shape[:-1], weight.shape[0])


def multi_head_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    width: int,
    heads: int,
    in_weight: Tensor,
    in_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    mask: Tensor | None = None,
    need_weights: bool = True,
    average_attn_weights: bool = True,
    mask_type: int | None = None,
) -> tuple[Tensor, Tensor]:
    if query is key and key is value:
        projected: Sequence[Tensor] = _linear(query, in_weight, in_bias).split(width, -1)
    else:
        projected = list(map(_linear, (query, key, value), in_weight.split(width), in_bias.split(width)))
    q, k, v = (x.unflatten(-1, (heads, width // heads)).transpose(1, 2) for x in projected)
    scores = (q / math.sqrt(width // heads)) @ k.mT
    if mask is not None:
        # The op takes any mask as a `bool` one.
        hidden = mask.bool()[:, None, None] if mask_type == _PADDING_MASK else mask.bool()
        scores = scores.masked_fill(hidden, -math.inf)
    weights = scores.softmax(-1)
    result = _linear((weights @ v).transpose(1, 2).flatten(2), out_weight, out_bias)
    if not need_weights:
        return result, result.new_empty(0)
    return result, weights.mean(1) if average_attn_weights else weights


def encoder_layer(
    x: Tensor,
    width: int,
    heads: int,
    in_weight: Tensor,
    in_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    use_gelu: bool,
    norm_first: bool,
    epsilon: float,
    first_gain: Tensor,
    first_shift: Tensor,
    second_gain: Tensor,
    second_shift: Tensor,
    up_weight: Tensor,
    up_bias: Tensor,
    down_weight: Tensor,
    down_bias: Tensor,
    mask: Tensor | None = None,
    mask_type: int | None = None,
) -> Tensor:
    def attend(x: Tensor) -> Tensor:
        weights = (in_weight, in_bias, out_weight, out_bias)
        return multi_head_attention(x, x, x, width, heads, *weights, mask, False, False, mask_type)[0]

    def feed_forward(x: Tensor) -> Tensor:
        hidden = _linear(x, up_weight, up_bias)
        return _linear(F.gelu(hidden) if use_gelu else hidden.relu(), down_weight, down_bias)

    for block, gain, shift in ((attend, first_gain, first_shift), (feed_forward, second_gain, second_shift)):
        if norm_first:
            x = block(F.layer_norm(x, [width], gain, shift, epsilon)) + x
        else:
            x = F.layer_norm(block(x) + x, [width], gain, shift, epsilon)
    return x


def lstm_cell(
    x: Tensor,
    state: Sequence[Tensor],
    input_weight: Tensor,
    state_weight: Tensor,
    input_bias: Tensor | None = None,
    state_bias: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    hidden, cell = state
    gates = F.linear(x, input_weight, input_bias) + F.linear(hidden, state_weight, state_bias)
    admit, keep, candidate, emit = gates.chunk(4, 1)
    cell = keep.sigmoid() * cell + admit.sigmoid() * candidate.tanh()
    return emit.sigmoid() * cell.tanh(), cell


def gru_cell(
    x: Tensor,
    hidden: Tensor,
    input_weight: Tensor,
    state_weight: Tensor,
    input_bias: Tensor | None = None,
    state_bias: Tensor | None = None,
) -> Tensor:
    of_input = F.linear(x, input_weight, input_bias).chunk(3, 1)
    of_state = F.linear(hidden, state_weight, state_bias).chunk(3, 1)
    reset, keep = ((of_input[gate] + of_state[gate]).sigmoid() for gate in range(2))
    candidate = (of_input[2] + reset * of_state[2]).tanh()
    return candidate + keep * (hidden - candidate)
