"""A model as its files, which is how a program travels.

Invariant: a pickled source holds bytes, never a path, so it loads on a machine that shares no disk.
"""

from __future__ import annotations

import mmap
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
    """A loaded model, and the contents of each of its files by name, the main one first."""

    model: _native.Model
    files: dict[str, bytes | mmap.mmap]

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpack, ({name: bytes(contents) for name, contents in self.files.items()},)


def load(model: str | os.PathLike[str] | bytes | bytearray | memoryview) -> Source:
    if isinstance(model, str | os.PathLike):
        path = Path(model)
        # Mapped, the files outlive their names, and take no memory until they are pickled.
        files = {path.name: _map(path)}
        opened = _native.Model.open(path)
        return Source(opened, files | {name: _map(path.parent / name) for name in opened.external_files()})
    if not isinstance(model, bytes | bytearray | memoryview):
        raise TypeError(f"a model is a path or bytes, not {type(model).__name__}")
    return _unpack({"": bytes(model)})


def _map(path: Path) -> bytes | mmap.mmap:
    with path.open("rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if path.stat().st_size else b""


def _unpack(files: dict[str, bytes]) -> Source:
    (main, contents), *external = files.items()
    if not external:
        is_text = main.lower().endswith(".tir") or (not main and _is_text(contents))
        return Source(_parse(contents) if is_text else _native.Model.from_bytes(contents), dict(files))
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


def _is_text(contents: bytes) -> bool:
    """Whether this is the text form, which starts with a function or a comment. No ONNX field does."""
    return decode(contents[:4096], "replace").lstrip().startswith(("fn ", "#"))
