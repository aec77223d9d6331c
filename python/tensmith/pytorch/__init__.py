"""The back end of `torch.compile(model, backend="tensmith")`."""

from .backend import Record, backend, record

__all__ = ["Record", "backend", "record"]
