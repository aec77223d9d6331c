"""The options of a compilation."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, TypeAlias, TypedDict

from .errors import OptionsError, RuleError
from .text import decode

RuleSource: TypeAlias = str | os.PathLike[str]


class Options(TypedDict, total=False):
    """The keywords of `tensmith.compile`. `None` asks for the default."""

    #: `cpu`, `cuda`, `cuda:N`, `soft`, `soft:xpu`, `soft:hopper`, `gpu` or `auto`, or several in order.
    device: str | Sequence[str] | None
    #: Makes it an error for an op to leave the device.
    strict_device: bool | None
    #: By default all programs share a pool with a thread for each core.
    threads: int | None
    #: The most bytes that a run may need on each device.
    memory: int | None
    #: Makes the sequence that the model's random ops draw repeat. Each run still draws anew.
    seed: int | None
    #: Named sizes that become constants.
    dims: Mapping[str, int] | None
    max_dims: Mapping[str, int] | None
    #: The sizes at which costs are compared. Others still run.
    typical_dims: Mapping[str, int] | None
    #: For each output that is the next run's input, that input. A `*` stands for the same text in both.
    carry: Mapping[str, str] | None
    #: The most positions that a carried value can grow to.
    capacity: int | None
    numerics: Literal["exact", "reassociate", "finite", "approximate"] | None
    #: Let a GPU round `f32` operands to TF32. Under `torch.compile` the defaults are PyTorch's.
    tf32_matmuls: bool | None
    tf32_convolutions: bool | None
    #: On a GPU, times the methods for each product, and keeps the choices and the kernels on disk.
    tune: bool | None
    unfuse_half: bool | None
    #: Gives 0 in the outputs' rows for padded tokens, so that the work on them can be left out.
    zero_padding: bool | None
    #: Rules to add to the built-in ones: paths of files, or the text itself.
    rules: RuleSource | Sequence[RuleSource] | None
    #: Names of rules.
    disable: str | Sequence[str] | None
    force: str | Sequence[str] | None
    rewrite: bool | None
    fuse: bool | None


def check_names(options: Mapping[str, Any], known: Sequence[str]) -> None:
    for name in options:
        if name not in known:
            raise OptionsError(f"there is no option named `{name}`\nhelp: use {', '.join(known)}")


def portable(options: Mapping[str, Any]) -> dict[str, Any]:
    """The options as plain data that names no file, so that it means the same on another machine."""
    check_names(options, list(Options.__annotations__))
    plain = {
        name: dict(value) if isinstance(value, Mapping) else value
        for name, value in options.items()
        if value is not None
    }
    for name in plain.keys() & {"device", "rules", "disable", "force"}:
        plain[name] = list(plain[name]) if isinstance(plain[name], list | tuple) else [plain[name]]
    if "device" in plain:
        plain["device"] = [str(device) for device in plain["device"]]
    if "rules" in plain:
        plain["rules"] = [_rule_text(source) for source in plain["rules"]]
    return plain


def _rule_text(source: RuleSource) -> tuple[str, str]:
    """The name that errors use, and the text. Every rule has a body in braces."""
    if isinstance(source, str) and "{" in source and not os.path.exists(source):
        return "<text>", source
    name = os.fspath(source)
    text = decode(Path(source).read_bytes())
    if all(line.lstrip()[:1] in ("", "#") for line in text.splitlines()):
        raise RuleError(f"{name} holds no rule\nhelp: a rule starts with `rule NAME: CLASS {{`")
    return name, text
