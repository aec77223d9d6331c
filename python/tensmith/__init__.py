"""An optimizing compiler for tensor programs.

    program = tensmith.compile("model.onnx")
    outputs = program.run({"x": array})

For PyTorch, `torch.compile(model, backend="tensmith")` needs no import.
"""

import importlib
from types import ModuleType

from ._native import __version__
from .errors import (
    DeviceError,
    DivisionByZeroError,
    Error,
    FallbackWarning,
    FileError,
    InputError,
    ModelError,
    OptionsError,
    OutOfMemoryError,
    OutOfRangeError,
    RuleError,
    UnsupportedError,
)
from .explanation import Explanation
from .options import Options
from .program import Instance, Program, ValueInfo, compile

__all__ = [
    "DeviceError",
    "DivisionByZeroError",
    "Error",
    "Explanation",
    "FallbackWarning",
    "FileError",
    "InputError",
    "Instance",
    "ModelError",
    "Options",
    "OptionsError",
    "OutOfMemoryError",
    "OutOfRangeError",
    "Program",
    "RuleError",
    "UnsupportedError",
    "ValueInfo",
    "__version__",
    "compile",
]


def __getattr__(name: str) -> ModuleType:
    """Imports the parts that need `onnx`, `onnxruntime` or `torch` when they are first used."""
    if name in ("onnx_backend", "ort", "pytorch"):
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
