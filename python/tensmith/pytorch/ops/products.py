"""Matrix products. `addmm` and `baddbmm` stay whole, so that the rules decide what becomes of the bias."""

from __future__ import annotations

from tensmith.pytorch.expr import Expr

from .table import Site, aten, lowers


@lowers(aten.mm.default, aten.bmm.default, aten.mv, aten.dot)
def matmul(site: Site, a: Expr, b: Expr) -> Expr:
    return a.matmul(b)


@lowers(aten._int_mm)
def integer_matmul(site: Site, a: Expr, b: Expr) -> Expr:
    return site.graph.call("matmul", [a, b], "i32")


@lowers(aten.addmm.default, aten.baddbmm.default)
def biased_matmul(site: Site, bias: Expr, a: Expr, b: Expr, beta: float = 1, alpha: float = 1) -> Expr:
    if site.dtype.is_floating_point:
        return site.graph.call("addmm" if b.rank == 2 else "baddbmm", [bias, a, b], alpha, beta)
    return a.matmul(b) * alpha + bias * beta


@lowers(aten.addbmm)
def addbmm(site: Site, bias: Expr, a: Expr, b: Expr, beta: float = 1, alpha: float = 1) -> Expr:
    batch, rows, depth = a.shape
    a, b = a.transpose(0, 1).reshape([rows, batch * depth]), b.reshape([batch * depth, b.shape[2]])
    return biased_matmul(site, bias, a, b, beta, alpha)
