"""How a compiled region runs on CUDA tensors.

Invariant: its work goes on PyTorch's current stream, and a tensor on the region's GPU is never copied.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from tensmith import _native
from tensmith.errors import OptionsError

from .expr import DTYPE_NAMES


def options_for(device: torch.device, options: Mapping[str, Any]) -> dict[str, Any]:
    """The options of a region whose tensors are on `device`."""
    for name in set(options.get("device", ())) - {str(device), "cuda", "gpu", "auto"}:
        raise OptionsError(f"the tensors are on {device}, not {name}\nhelp: leave out the option `device`")
    return {**options, "device": [str(device)], "tensors_on_device": True}


class CudaLauncher:
    """Runs one region's program on one GPU."""

    def __init__(
        self, program: _native.Program, inputs: list[str], outputs: list[str], device: torch.device
    ) -> None:
        self._program, self._inputs, self._outputs, self._device = program, inputs, outputs, device
        self._workspace = _native.Resident(program)
        # A CUDA graph keeps a workspace's addresses, so that one serves only the sizes that it had.
        self._captured: dict[object, _native.Resident] = {}

    def launch(self, inputs: Sequence[torch.Tensor], outputs: Sequence[torch.Tensor]) -> None:
        device, workspace = self._device, self._workspace
        if torch.cuda.is_current_stream_capturing():
            sizes = tuple((x.shape, x.stride()) for x in inputs)
            if sizes not in self._captured:
                self._captured[sizes], self._workspace = workspace, _native.Resident(self._program)
            workspace = self._captured[sizes]
        # Scalars on the CPU are the usual strangers.
        inputs = [x if x.device == device or not x.numel() else _with_strides(x, device) for x in inputs]
        places = [x if x.device == device else torch.empty_like(x, device=device) for x in outputs]
        stream = torch._C._cuda_getCurrentRawStream(device.index)
        workspace.run(_described(self._inputs, inputs), _described(self._outputs, places), stream)
        for output, place in zip(outputs, places, strict=True):
            if place is not output:
                output.copy_(place)


def _with_strides(x: torch.Tensor, device: torch.device) -> torch.Tensor:
    """A copy on `device` that keeps the gaps and repeats which the program was compiled for."""
    span = 1 + sum((size - 1) * step for size, step in zip(x.shape, x.stride(), strict=True))
    return x.as_strided([span], [1]).to(device).as_strided(x.shape, x.stride())


def _described(names: list[str], tensors: Sequence[torch.Tensor]) -> list[Any]:
    return [
        (name, x.data_ptr(), DTYPE_NAMES[x.dtype], x.shape, x.stride())
        for name, x in zip(names, tensors, strict=True)
    ]
