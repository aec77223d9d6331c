"""Arrays on their way into and out of a run.

Invariant: an array is copied only if DLPack, or a run, cannot describe its memory.
"""

from __future__ import annotations

import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

from . import _native
from .errors import InputError


def lend_input(name: str, value: Any) -> object:
    """A DLPack capsule with the elements of `value`."""
    if isinstance(value, np.ndarray) or not hasattr(value, "__dlpack__"):
        array = np.asarray(value)
        if not array.dtype.isnative or any(
            step < 0 or step % max(array.itemsize, 1) for step in array.strides
        ):
            array = array.astype(array.dtype.newbyteorder("="), order="C")
        return _lend_array(f"input `{name}`", array)
    # PyTorch refuses to export a tensor that requires a gradient, and exports a negated view as it lies.
    if hasattr(value, "resolve_neg"):
        value = value.detach().resolve_neg()
    return value.__dlpack__()


def lend_output(name: str, value: Any) -> object:
    """A DLPack capsule through which a run writes to `value` itself."""
    if isinstance(value, np.ndarray):
        return _lend_array(f"output `{name}`", value)
    if not hasattr(value, "__dlpack__"):
        raise InputError(f"output `{name}` is a {type(value).__name__}\nhelp: pass an array to write to")
    return value.__dlpack__()


def _lend_array(label: str, array: NDArray[Any]) -> object:
    # Whoever has such an array has imported the package, which is slow to import.
    if array.dtype.type is getattr(sys.modules.get("ml_dtypes"), "bfloat16", None):
        return _native.as_bfloat16(_lend_array(label, array.view(np.uint16)))
    try:
        # Only this version of the protocol carries an array that is read-only.
        return array.__dlpack__(max_version=(1, 0))
    except BufferError as error:
        raise InputError(f"{label}, an array of {array.dtype}, cannot be used: {error}") from error


def to_numpy(tensor: _native.Tensor) -> NDArray[Any]:
    """An array that takes over the tensor's memory."""
    array = np.asarray(tensor)
    if tensor.dtype != "bf16":
        return array
    import ml_dtypes

    viewed: NDArray[Any] = array.view(ml_dtypes.bfloat16)
    return viewed
