"""Brings the options in a pickled program up to date."""

from __future__ import annotations

from typing import Any

from .errors import OptionsError

#: The format of the pickles that this version writes.
FORMAT = 2

#: The rules that each found one spelling of attention, in format 1.
_ATTENTION_RULES = frozenset(
    f"recognize_{spelling}attention"
    for spelling in ("", "masked_", "safe_", "safe_masked_", "baddbmm_", "filled_", "inverted_filled_")
)


def migrated(options: dict[str, Any], stored_format: int) -> dict[str, Any]:
    """The options of today that mean what `options` did in a pickle of that format."""
    if stored_format > FORMAT:
        raise OptionsError(
            f"the program was pickled in format {stored_format}, and this version reads up to {FORMAT}\n"
            "help: upgrade tensmith"
        )
    if stored_format == FORMAT:
        return options
    renamed = {
        key: ["fuse_attention" if name in _ATTENTION_RULES else name for name in options[key]]
        for key in options.keys() & {"disable", "force"}
    }
    return options | renamed
