"""What the compiler did, for a terminal, a notebook or a script."""

from __future__ import annotations

import functools
import html
import json
from typing import Any, Literal

from . import _native


class Explanation:
    """The rules that fired and those that did not, the kernels, and the memory plan.

    It prints as a report, and a notebook shows it as a page.
    """

    def __init__(self, native: _native.Explanation) -> None:
        self._native = native

    @functools.cached_property
    def data(self) -> dict[str, Any]:
        """What `tensmith explain --json` prints: `fired`, `kept`, `refused`, `kernels` and more."""
        data: dict[str, Any] = json.loads(self._native.to_json())
        return data

    def listing(self, stage: Literal["ir", "optimized", "schedule", "kernels", "clif", "asm", "cuda"]) -> str:
        """What a stage made of the model, as `tensmith explain --emit` prints it."""
        return self._native.listing(stage)

    def to_html(self) -> str:
        """A page that stands alone."""
        return self._native.to_html()

    def __repr__(self) -> str:
        return self._native.report()

    def _repr_html_(self) -> str:
        # In a frame, the page's styles and script cannot touch the notebook's.
        style = "width: 100%; height: 40em; border: 0"
        page = html.escape(self.to_html())
        return f'<iframe sandbox="allow-scripts" style="{style}" srcdoc="{page}"></iframe>'
