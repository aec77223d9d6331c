"""A model as its files, which is how a program travels.

Invariant: a pickled source holds bytes, never a path, so it loads on a machine that shares no disk.
"""

from __future__ import annotations

import os
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from . import _native
from .errors import ModelError
from .text import decode


@dataclass(frozen=True)
class Source:
    """A loaded model, and the name of its main file."""

    model: _native.Model
    name: str
    #: The main file's contents, unless the model can give them.
    contents: bytes | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        if self.contents is not None:
            return _unpack, ({self.name: self.contents},)
        return _unpack, ({location or self.name: contents for location, contents in self.model.files()},)


def load(
    model: str | os.PathLike[str] | bytes | bytearray | memoryview, *, map_weights: bool = False
) -> Source:
    if isinstance(model, str | os.PathLike):
        path = Path(model)
        with path.open("rb") as file:
            text = file.read() if _is_text_name(path.name) else None
        return Source(_native.Model.map(path) if map_weights else _native.Model.open(path), path.name, text)
    if not isinstance(model, bytes | bytearray | memoryview):
        raise TypeError(f"a model is a path or bytes, not {type(model).__name__}")
    return _unpack({"": bytes(model)})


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
    """Whether this is the text form, which starts with a function or a comment. No ONNX field does."""
    return decode(contents[:4096], "replace").lstrip().startswith(("fn ", "#"))
