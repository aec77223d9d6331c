"""Brings the options in a pickled program up to date."""

from __future__ import annotations

from typing import Any

from .errors import OptionsError

#: The format of the pickles that this version writes.
FORMAT = 2

_ATTENTION_SPELLINGS = ("", "masked_", "safe_", "safe_masked_", "baddbmm_", "filled_", "inverted_filled_")

#: The rules of format 1 that a more general one has replaced.
_RENAMED_RULES = {f"recognize_{spelling}attention": "fuse_attention" for spelling in _ATTENTION_SPELLINGS} | {
    "merge_two_projections": "merge_projections",
    "merge_three_projections": "merge_projections",
    "merge_two_biased_projections": "merge_biased_projections",
    "merge_three_biased_projections": "merge_biased_projections",
    "merge_three_addmm_projections": "merge_biased_projections",
}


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
        key: [_RENAMED_RULES.get(name, name) for name in options[key]]
        for key in options.keys() & {"disable", "force"}
    }
    return options | renamed
