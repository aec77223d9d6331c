"""A model as its files, which is how a program travels.

Invariant: a pickled source holds bytes, never a path, so it loads on a machine that shares no disk.
"""

from __future__ import annotations

import copy
import os
import sys
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from . import _native
from .errors import ModelError
from .text import decode

if TYPE_CHECKING:
    from onnx import ModelProto
    from torch.export import ExportedProgram

ModelLike: TypeAlias = (
    "str | os.PathLike[str] | bytes | bytearray | memoryview | ModelProto | ExportedProgram"
)

_HUB_PREFIX = "hf:"
# No message of protobuf's can be longer than 2 GiB. This leaves room for all but the weights.
_MOST_INLINE_BYTES = 1 << 30


@dataclass(frozen=True)
class Source:
    """A loaded model, and the name of its main file."""

    model: _native.Model
    name: str
    #: The main file's contents, unless the model can give them.
    contents: bytes | None = None
    #: The sizes that it was traced at.
    typical_dims: Mapping[str, int] = field(default_factory=dict)

    def hidden_inputs(self) -> list[str]:
        """The inputs that `complete` adds."""
        return []

    def complete(self, inputs: Mapping[str, Any]) -> Mapping[str, Any]:
        """What the model takes, from what a caller gives."""
        return inputs

    def __reduce__(self) -> tuple[Any, ...]:
        if self.contents is not None:
            return _unpack, ({self.name: self.contents},)
        return _unpack, ({location or self.name: contents for location, contents in self.model.files()},)


def load(model: ModelLike, *, map_weights: bool = False) -> Source:
    if isinstance(model, str) and model.startswith(_HUB_PREFIX):
        model = _native.download(model.removeprefix(_HUB_PREFIX))
    if isinstance(model, str | os.PathLike):
        path = Path(model)
        with path.open("rb") as file:
            text = file.read() if _is_text_name(path.name) else None
        return Source(_native.Model.map(path) if map_weights else _native.Model.open(path), path.name, text)
    if isinstance(model, bytes | bytearray | memoryview):
        return _unpack({"": bytes(model)})
    # Whoever has one of these has imported its package, and nobody else should have to.
    if "onnx" in sys.modules and isinstance(model, sys.modules["onnx"].ModelProto):
        return _unpack(_files_of(model))
    if "torch.export" in sys.modules and isinstance(model, sys.modules["torch.export"].ExportedProgram):
        from .pytorch.exported import load_exported

        return load_exported(model)
    kinds = "a path, bytes, an `onnx.ModelProto` or a `torch.export` program"
    raise TypeError(f"a model is {kinds}, not {type(model).__name__}")


def _files_of(model: ModelProto) -> dict[str, bytes]:
    """The contents of each by name. Weights that one file could not hold get a file each."""
    if sum(len(weight.raw_data) for weight in model.graph.initializer) <= _MOST_INLINE_BYTES:
        return {"": model.SerializeToString()}
    outline, weights = copy.deepcopy(model), {}
    for position, weight in enumerate(outline.graph.initializer):
        if weight.HasField("raw_data"):
            location = f"weight{position}"
            weights[location] = weight.raw_data
            weight.ClearField("raw_data")
            weight.data_location = weight.EXTERNAL
            del weight.external_data[:]
            weight.external_data.add(key="location", value=location)
    return {"model.onnx": outline.SerializeToString(), **weights}


def _unpack(files: dict[str, bytes]) -> Source:
    """`files` has the contents of each by name, the main one first."""
    (main, contents), *external = files.items()
    if not external:
        is_text = _is_text_name(main) or (not main and _is_text(contents))
        return Source(_parse(contents) if is_text else _native.Model.from_bytes(contents), main, contents)
    with tempfile.TemporaryDirectory(prefix="tensmith-", ignore_cleanup_errors=True) as folder:
        for name, contents in files.items():
            path = Path(folder, name)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(contents)
        return load(Path(folder, main))


def _parse(contents: bytes) -> _native.Model:
    try:
        return _native.Model.parse(decode(contents))
    except UnicodeDecodeError as error:
        raise ModelError(f"byte {error.start} of the program is not UTF-8\nhelp: save it as UTF-8") from None


def _is_text_name(name: str) -> bool:
    return name.lower().endswith(".tir")


def _is_text(contents: bytes) -> bool:
    """Whether this is the text form, which starts with a function, an op or a comment. No ONNX field does."""
    return decode(contents[:4096], "replace").lstrip().startswith(("fn ", "op ", "#"))
