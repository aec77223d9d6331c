"""What the tests of the PyTorch back end share."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.utils import _pytree as pytree

from tensmith.pytorch import Record, record


def compiled(function: Callable[..., Any], dynamic: bool | None = None, **options: Any) -> Any:
    """`function` through the back end, from an empty cache."""
    torch.compiler.reset()
    return torch.compile(function, backend="tensmith", fullgraph=True, dynamic=dynamic, options=options)


def check(
    function: Callable[..., Any], *arguments: Any, tolerance: float | None = None, **options: Any
) -> Record:
    """Holds the results' values, dtypes and strides to eager mode's."""
    with record() as compiles:
        actual = compiled(function, **options)(*arguments)
    assert compiles.regions, "nothing was compiled"
    assert_same(actual, function(*arguments), tolerance)
    return compiles


def assert_same(actual: Any, expected: Any, tolerance: float | None = None) -> None:
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance, equal_nan=True)
    assert _strides(actual) == _strides(expected)


def _strides(results: Any) -> list[list[int]]:
    tensors = [x for x in pytree.tree_leaves(results) if isinstance(x, torch.Tensor) and x.numel()]
    return [[stride for size, stride in zip(x.shape, x.stride(), strict=True) if size > 1] for x in tensors]
