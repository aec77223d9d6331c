"""How a compiled region runs on CUDA tensors.

Invariant: its work goes on PyTorch's current stream, and a tensor on the region's GPU is never copied.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Generic, TypeVar

import torch

from tensmith import _native
from tensmith.errors import OptionsError

from .expr import DTYPE_NAMES
from .launch import in_memory, span

Instance = TypeVar("Instance")
Sizes = tuple[int, ...]

# Far more than anyone warms up before capturing, and few enough to keep in a process that never captures.
_MOST_WARM_SIZES = 4096


def options_for(device: torch.device, options: Mapping[str, Any]) -> dict[str, Any]:
    """The options of a region whose tensors are on `device`."""
    for name in set(options.get("device", ())) - {str(device), "cuda", "gpu", "auto"}:
        raise OptionsError(f"the tensors are on {device}, not {name}\nhelp: leave out the option `device`")
    return {**options, "device": [str(device)], "tensors_on_device": True}


def tf32_options() -> tuple[str, ...]:
    """The options that stand for PyTorch's present settings."""
    backends: Any = torch.backends
    in_matmuls: bool = backends.cuda.matmul.fp32_precision == "tf32"
    # Without cuDNN, a convolution is a matmul.
    in_convolutions: bool = (
        backends.cudnn.conv.fp32_precision == "tf32" if backends.cudnn.enabled else in_matmuls
    )
    return ("tf32_matmuls",) * in_matmuls + ("tf32_convolutions",) * in_convolutions


class Instances(Generic[Instance]):
    """Chooses the instance of each call.

    Intermediate values are in PyTorch's memory, but an instance has its own for cuBLASLt and for misaligned
    inputs. It allocates only at sizes that it has not run before. A capture forbids that, and its graph
    keeps the addresses. So a capture takes the one that ran its sizes, and plain calls go on in
    a new one.
    """

    def __init__(self, create: Callable[[], Instance]) -> None:
        self._create = create
        self._plain: Instance | None = None
        self._warm: dict[Sizes, Instance] = {}
        self._captured: dict[Sizes, Instance] = {}

    def for_call(self, sizes: Sizes) -> Instance:
        if self._plain is None:
            self._plain = self._create()
        # The sizes that ran last stay at the end.
        self._warm.pop(sizes, None)
        self._warm[sizes] = self._plain
        if len(self._warm) > _MOST_WARM_SIZES:
            del self._warm[next(iter(self._warm))]
        return self._plain

    def for_capture(self, sizes: Sizes) -> Instance:
        if sizes not in self._captured:
            self._captured[sizes] = self._warm[sizes] if sizes in self._warm else self.for_call(sizes)
        if self._captured[sizes] is self._plain:
            self._plain = None
        return self._captured[sizes]


class CudaLauncher:
    """Runs one region's program on one GPU."""

    def __init__(
        self, program: _native.Program, inputs: list[str], outputs: list[str], device: torch.device
    ) -> None:
        self._program, self._inputs, self._outputs, self._device = program, inputs, outputs, device
        self._instances = Instances(lambda: _native.Resident(program))
        self._last_need: tuple[Sizes | None, int] = None, 0
        # One axis for each size that may differ between calls.
        shapes = {name: shape or [] for name, _, shape in program.inputs()}
        axes = {size: (at, axis) for at, name in enumerate(inputs) for axis, size in enumerate(shapes[name])}
        self._axes = [place for size, place in axes.items() if not isinstance(size, int)]

    def launch(self, inputs: Sequence[torch.Tensor], outputs: Sequence[torch.Tensor]) -> None:
        device = self._device
        sizes = tuple(inputs[at].shape[axis] for at, axis in self._axes)
        if torch.cuda.is_current_stream_capturing():
            instance = self._instances.for_capture(sizes)
        else:
            instance = self._instances.for_call(sizes)
        inputs = [in_memory(x) for x in inputs]
        # Scalars on the CPU are the usual strangers.
        inputs = [x if x.device == device or not x.numel() else _with_strides(x, device) for x in inputs]
        places = [x if x.device == device else torch.empty_like(x, device=device) for x in outputs]
        stream = torch._C._cuda_getCurrentRawStream(device.index)
        read = _described(self._inputs, inputs)
        last_sizes, needed = self._last_need
        if sizes != last_sizes:
            needed = instance.workspace_bytes(read)
            self._last_need = sizes, needed
        # PyTorch may hand it out again as soon as this returns, but only to later work on the same stream.
        workspace = torch.empty(needed, dtype=torch.uint8, device=device)
        instance.run(read, _described(self._outputs, places), (workspace.data_ptr(), needed), stream)
        for output, place in zip(outputs, places, strict=True):
            if place is not output:
                output.copy_(place)


def _with_strides(x: torch.Tensor, device: torch.device) -> torch.Tensor:
    """A copy on `device` that keeps the gaps and repeats which the program was compiled for."""
    return x.as_strided([span(x)], [1]).to(device).as_strided(x.shape, x.stride())


def _described(names: list[str], tensors: Sequence[torch.Tensor]) -> list[Any]:
    return [
        (name, x.data_ptr(), DTYPE_NAMES[x.dtype], x.shape, x.stride())
        for name, x in zip(names, tensors, strict=True)
    ]
