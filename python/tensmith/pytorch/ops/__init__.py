"""How each ATen op is built from tensmith's. A new op is one function here."""

from . import (
    attention,
    convolution,
    creation,
    flex_attention,
    indexing,
    movement,
    norms,
    pointwise,
    pooling,
    products,
    reductions,
    resizing,
    sampling,
    strided,
)
from .table import LOWERINGS, Site

__all__ = [
    "LOWERINGS",
    "Site",
    "attention",
    "convolution",
    "creation",
    "flex_attention",
    "indexing",
    "movement",
    "norms",
    "pointwise",
    "pooling",
    "products",
    "reductions",
    "resizing",
    "sampling",
    "strided",
]
