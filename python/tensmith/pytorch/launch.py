"""Where tensors may live, and how a compiled region runs on those of the CPU.

Invariant: a region reads and writes PyTorch's own memory, so no tensor is copied on its way in or out.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch.utils.dlpack import to_dlpack

from tensmith import _native
from tensmith.errors import UnsupportedError


def check_device(device: torch.device) -> None:
    """Leaves to PyTorch the ops on tensors that a region cannot reach."""
    if device.type not in ("cpu", "cuda"):
        raise UnsupportedError(f"a tensor is on {device.type}")


class Launcher:
    """Runs one region's program."""

    def __init__(self, program: _native.Program, inputs: list[str], outputs: list[str]) -> None:
        self._program, self._inputs, self._outputs = program, inputs, outputs

    def launch(self, inputs: Sequence[torch.Tensor], outputs: Sequence[torch.Tensor]) -> None:
        self._program.run(
            list(zip(self._inputs, map(to_dlpack, inputs), strict=True)),
            list(zip(self._outputs, map(to_dlpack, outputs), strict=True)),
            (),
        )
