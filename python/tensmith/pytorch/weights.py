"""PyTorch's tensors as the constants of compiled programs, and how a later write to one is noticed.

PyTorch counts a tensor's writes in its version, but not all of them: not those through `.data`, by batch
norm's kernel or by a fused optimiser, and none to a tensor that was made in inference mode. So contents are
compared too: a small tensor's whole, and a sample of a large one's.

Invariant: as long as a tensor is unchanged, every graph gets the same `FrozenWeight` for it, and so the same
packed form.
"""

from __future__ import annotations

import collections
import functools
import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.dlpack import to_dlpack

from tensmith import _native

from .launch import can_reach
from .symbols import Symbols

# Comparing every tensor up to this size reads about 1 MB a call for ResNet-50, and less for BERT.
_LARGEST_SMALL_BYTES = 64 << 10
# A sample is this many lines, spread evenly, and those of the extremes. Each costs a miss in the TLB, and a
# processor fetches two cache lines at once.
_SAMPLED_LINES = 16
_LINE_BYTES = 128
# Extremes are looked for among blocks first, since `amax` is several times faster than `argmax`.
_BLOCK_ELEMENTS = 1024


class Weight:
    """A tensor whose elements are part of a program."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor = tensor.detach()

    @functools.cached_property
    def order(self) -> list[int]:
        """The tensor's axes in the order that `native` has them."""
        return Symbols().memory_order(self.tensor)

    @functools.cached_property
    def native(self) -> _native.Weight:
        return _native.Weight(to_dlpack(self.tensor.cpu().permute(self.order).contiguous()))


class FrozenWeight(Weight):
    """A parameter or a buffer as it was at one time."""

    def __init__(self, source: torch.Tensor) -> None:
        super().__init__(source if is_large(source) else source.detach().clone())
        #: Set once the source is known to have changed.
        self.is_stale = False
        elements = source.detach().permute(self.order).reshape(-1)
        #: The views of the source's memory to compare.
        self.pieces = _sample(elements) if is_large(source) else [_as_bytes(elements)]
        self._stamp = _stamp(source)
        self._watch = Watch(self.pieces)

    @staticmethod
    def of(source: torch.Tensor) -> FrozenWeight:
        """The weight that other graphs have for `source`, or a new one if that is out of date."""
        _watch_optimizers()
        known = _frozen.get(id(source))
        if known is not None:
            # The stamp comes first: memory that has moved must not be read.
            known.is_stale = known.is_stale or known._stamp != _stamp(source) or known._watch.has_changed()
            if not known.is_stale:
                return known
        weight = _frozen[id(source)] = FrozenWeight(source)
        return weight


# By the `id` of the source. An entry keeps its source's memory, so its stamp fits no other tensor's.
_frozen: weakref.WeakValueDictionary[int, FrozenWeight] = weakref.WeakValueDictionary()


def is_large(tensor: torch.Tensor) -> bool:
    """Whether comparing all of `tensor` at each call would cost too much."""
    return tensor.nbytes > _LARGEST_SMALL_BYTES


def can_be_watched(tensor: torch.Tensor) -> bool:
    """A sample is enough only for a tensor that also has a version."""
    if not can_reach(tensor) or tensor.numel() == 0 or not Symbols().is_dense(tensor):
        return False
    return not (is_large(tensor) and tensor.is_inference())


def _stamp(tensor: torch.Tensor) -> object:
    version = tensor._version if is_large(tensor) else None
    return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride(), version


def _as_bytes(elements: torch.Tensor) -> torch.Tensor:
    # A lone element may have any stride, which `view` refuses.
    return elements.as_strided(elements.shape, [1]).view(torch.uint8)


def _sample(elements: torch.Tensor) -> list[torch.Tensor]:
    """Matrices whose rows are lines of `elements`.

    The extremes are what changes when weights are clipped, or when ones that are mostly zeros are scaled.
    """
    memory = _as_bytes(elements)
    last = memory.numel() - _LINE_BYTES
    lines_apart = last // _LINE_BYTES // (_SAMPLED_LINES - 1)
    spread = memory.unfold(0, _LINE_BYTES, lines_apart * _LINE_BYTES)
    starts = [min(position * elements.itemsize, last) for position in _extremes(elements)]
    return [spread, *(memory[start : start + _LINE_BYTES].unsqueeze(0) for start in starts)]


def _extremes(elements: torch.Tensor) -> list[int]:
    """The positions of a greatest and a least element, among those that fill whole blocks."""
    if not elements.is_floating_point():
        # PyTorch cannot order every unsigned dtype, and any order of the bits will do.
        elements = elements.view(getattr(torch, f"int{8 * elements.itemsize}"))
    blocks = elements.unfold(0, _BLOCK_ELEMENTS, _BLOCK_ELEMENTS)
    positions = []
    for extreme, position_of in ((torch.amax, torch.argmax), (torch.amin, torch.argmin)):
        block = int(position_of(extreme(blocks, 1)))
        positions.append(block * _BLOCK_ELEMENTS + int(position_of(blocks[block])))
    return positions


class Watch:
    """Tells whether some vectors and matrices of bytes still hold what they did at first."""

    def __init__(self, pieces: Iterable[torch.Tensor]) -> None:
        on_host = []
        on_gpus = collections.defaultdict(list)
        for piece in pieces:
            if piece.is_cpu:
                on_host.append(to_dlpack(piece))
            else:
                on_gpus[piece.device, piece.ndim].append(piece)
        self._on_host = _native.Watch(on_host)
        # Joined, they take a few launches to compare rather than one each.
        self._on_gpus = [(group, torch.cat(group)) for group in on_gpus.values()]

    def has_changed(self) -> bool:
        if self._on_host.has_changed():
            return True
        # An answer from a GPU has to be waited for, which a capture forbids.
        if not self._on_gpus or torch.cuda.is_current_stream_capturing():
            return False
        return not all(torch.equal(torch.cat(group), first) for group, first in self._on_gpus)


@functools.cache
def _watch_optimizers() -> None:
    register_optimizer_step_post_hook(torch.compiler.disable(_note_step))


def _note_step(optimizer: torch.optim.Optimizer, *_arguments: Any) -> None:
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            weight = _frozen.get(id(parameter))
            if weight is not None and (parameter.requires_grad or parameter.grad is not None):
                weight.is_stale = True
