"""Ops that make a tensor from no other's elements. Its shape, dtype and strides are PyTorch's to infer."""

from __future__ import annotations

import torch

from tensmith.pytorch.expr import Expr, Operand

from .table import Site, aten, lowers, prims


@lowers(aten.zeros.default, aten.zeros_like, aten.new_zeros, aten._efficientzerotensor.default)
@lowers(aten.empty.memory_format, aten.empty_strided, aten.empty_permuted, aten.new_empty_strided)
def zeros(site: Site, *_shape: object, **_placement: object) -> Expr:
    return site.full(0)


@lowers(aten.ones.default, aten.ones_like, aten.new_ones)
def ones(site: Site, *_shape: object, **_placement: object) -> Expr:
    return site.full(1)


@lowers(aten.full.default, aten.full_like, aten.fill)
def full(site: Site, _shape: object, value: Operand, **_placement: object) -> Expr:
    return site.full(value)


@lowers(aten.scalar_tensor)
def scalar_tensor(site: Site, value: Operand, **_placement: object) -> Expr:
    return site.full(value)


@lowers(aten.arange.default)
def arange_to(site: Site, _end: Operand, **_placement: object) -> Expr:
    return site.graph.iota(site.shape[0])


@lowers(aten.arange.start, aten.arange.start_step)
def arange(site: Site, start: Operand, _end: Operand, step: Operand = 1, **_placement: object) -> Expr:
    dtype = torch.float64 if site.dtype.is_floating_point else torch.int64
    values = site.graph.iota(site.shape[0]).cast(dtype)
    values = values if step == 1 else values * site.graph.operand(step, dtype)
    return values if start == 0 else values + site.graph.operand(start, dtype)


@lowers(prims.iota)
def iota(site: Site, length: Operand, start: Operand, step: Operand, **_placement: object) -> Expr:
    return arange(site, start, length, step)
