"""Matrix products. `addmm` and `baddbmm` stay whole, so that the rules decide what becomes of the bias."""

from __future__ import annotations

import torch

from tensmith.pytorch.expr import Expr, product
from tensmith.pytorch.symbols import expression

from .table import Site, aten, lowers

_RESHAPES = (aten.view.default, aten._unsafe_view.default, aten.reshape.default)


def _unflattened(site: Site, a: Expr, b: Expr) -> tuple[Expr, Expr]:
    """The factors with the leading axes that PyTorch flattened to call the op, and restores in its result.

    A layer then has the form that it has in ONNX, and one rule matches both.
    """
    users = [user for user in site.node.users if not isinstance(user.meta.get("val"), torch.SymInt)]
    if len(users) != 1 or users[0].target not in _RESHAPES or not a.rank == b.rank >= 2:
        return a, b
    restored = users[0].meta["val"].shape
    # A size that is not known yet would become an input of the region.
    if not all(site.symbols.are_known(expression(size)) for size in restored):
        return a, b
    shape = [site.dims.of(size) for size in restored]
    kept = a.rank - 1
    if len(shape) <= a.rank or shape[-kept:] != site.shape[1:] or product(shape[:-kept]) != a.shape[0]:
        return a, b
    batch = shape[:-2] if b.rank > 2 else []
    return a.reshape([*shape[:-1], a.shape[-1]]), b.reshape([*batch, *b.shape[-2:]])


@lowers(aten.mm.default, aten.bmm.default, aten.mv, aten.dot)
def matmul(site: Site, a: Expr, b: Expr) -> Expr:
    a, b = _unflattened(site, a, b)
    return a.matmul(b).reshape(site.shape)


@lowers(aten._int_mm)
def integer_matmul(site: Site, a: Expr, b: Expr) -> Expr:
    return site.graph.call("matmul", [a, b], "i32")


@lowers(aten.addmm.default)
def addmm(site: Site, bias: Expr, a: Expr, b: Expr, beta: float = 1, alpha: float = 1) -> Expr:
    # A bias that differs from row to row is for the flattened rows.
    if bias.rank < 2:
        a, b = _unflattened(site, a, b)
    return biased_matmul(site, bias, a, b, beta, alpha).reshape(site.shape)


@lowers(aten.baddbmm.default)
def biased_matmul(site: Site, bias: Expr, a: Expr, b: Expr, beta: float = 1, alpha: float = 1) -> Expr:
    if site.dtype.is_floating_point:
        return site.graph.call("addmm" if b.rank == 2 else "baddbmm", [bias, a, b], alpha, beta)
    return a.matmul(b) * alpha + bias * beta


@lowers(aten.addbmm)
def addbmm(site: Site, bias: Expr, a: Expr, b: Expr, beta: float = 1, alpha: float = 1) -> Expr:
    batch, rows, depth = a.shape
    a, b = a.transpose(0, 1).reshape([rows, batch * depth]), b.reshape([batch * depth, b.shape[2]])
    return biased_matmul(site, bias, a, b, beta, alpha)
