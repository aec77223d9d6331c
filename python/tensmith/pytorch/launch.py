"""Where tensors may live, and how a compiled region runs on those of the CPU.

Invariant: a region reads and writes PyTorch's own memory, so no tensor is copied on its way in or out.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

import torch
from torch.utils.dlpack import to_dlpack

from tensmith import _native
from tensmith.errors import DeviceError, InputError, UnsupportedError

from .expr import DTYPE_NAMES


def check_tensor(value: torch.Tensor) -> None:
    """Leaves to PyTorch the ops on tensors that a region cannot reach."""
    if reason := _obstacle(value):
        raise UnsupportedError(reason)


def can_reach(value: torch.Tensor) -> bool:
    """Whether the tensor's memory is a strided array, of a dtype and on a device that tensmith has."""
    return _obstacle(value) is None


def _obstacle(value: torch.Tensor) -> str | None:
    if value.dtype not in DTYPE_NAMES:
        return f"tensmith has no {value.dtype}"
    if value.layout != torch.strided or value.is_nested or value.is_neg():
        return "a tensor is sparse, nested or lazily negated"
    return _obstacle_on(value.device)


@functools.cache
def _obstacle_on(device: torch.device) -> str | None:
    if device.type == "cpu":
        return None
    if device.type != "cuda":
        return f"a tensor is on {device.type}"
    # PyTorch calls AMD's GPUs `cuda` too.
    if torch.version.hip:
        return "a tensor is on a ROCm GPU"
    try:
        _native.open_gpu(device.index or 0)
    except DeviceError as error:
        return str(error).splitlines()[0]
    return None


def span(x: torch.Tensor) -> int:
    """The number of elements from the first of `x` in memory to the last."""
    if not x.numel():
        return 0
    return 1 + sum((size - 1) * step for size, step in zip(x.shape, x.stride(), strict=True))


def in_memory(x: torch.Tensor) -> torch.Tensor:
    """`x`, with its values spelled out if they are lazy, as those of a gradient may be."""
    if x._is_zerotensor():
        return torch.zeros(span(x), dtype=x.dtype, device=x.device).as_strided(x.shape, x.stride())
    return x.resolve_neg() if x.is_neg() else x


def _copied(x: torch.Tensor) -> torch.Tensor:
    """A copy with the same strides."""
    return x.as_strided([span(x)], [1]).clone().as_strided(x.shape, x.stride())


class Launcher:
    """Runs one region's program."""

    def __init__(self, program: _native.Program, inputs: list[str], outputs: list[str]) -> None:
        self._program, self._inputs, self._outputs = program, inputs, outputs

    def launch(self, inputs: Sequence[torch.Tensor], outputs: Sequence[torch.Tensor]) -> None:
        try:
            self._run(inputs, outputs)
        except InputError:
            # An input may lie around one that is written in place. Such a run is refused before it starts.
            written = {x.untyped_storage().data_ptr() for x in outputs}
            shared = [x.untyped_storage().data_ptr() in written for x in inputs]
            if not any(shared):
                raise
            self._run(
                [_copied(x) if is_shared else x for x, is_shared in zip(inputs, shared, strict=True)], outputs
            )

    def _run(self, inputs: Sequence[torch.Tensor], outputs: Sequence[torch.Tensor]) -> None:
        self._program.run(
            list(zip(self._inputs, map(to_dlpack, map(in_memory, inputs)), strict=True)),
            list(zip(self._outputs, map(to_dlpack, outputs), strict=True)),
            (),
        )
