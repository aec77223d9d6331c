"""Ops on single elements, with PyTorch's type promotion.

Invariant: as in eager mode, operands are converted to the result's dtype, and an op on half floats computes
in `f32` and rounds once. Only a number that scales, or on a GPU shifts, a half float is used unrounded.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Mapping

import torch
from torch._prims_common import ELEMENTWISE_TYPE_PROMOTION_KIND, elementwise_dtypes

from tensmith._native import Dim
from tensmith.pytorch.expr import DTYPE_NAMES, Expr, Operand, widened

from .table import Site, aten, lowers, prims, require


def promote(site: Site, *operands: Operand) -> list[Expr]:
    """The operands of one IR op."""
    return [site.graph.operand(x, site.dtype) for x in operands]


def wide(site: Site, *operands: Operand) -> list[Expr]:
    """The operands of a formula of several IR ops."""
    return [x.widen() for x in promote(site, *operands)]


def unrounded(site: Site, number: Operand) -> Expr:
    """A setting of a formula."""
    return site.graph.operand(number, widened(site.dtype))


def _with_unrounded_number(site: Site, a: Operand, b: Operand) -> list[Expr]:
    """The operands of an op that keeps the precision of a second one that is a number or has rank 0."""
    if isinstance(b, Expr) and (b.rank > 0 or b.dtype == site.dtype):
        return promote(site, a, b)
    return [*wide(site, a), unrounded(site, b)]


def _primitive(name: str, site: Site, *operands: Operand) -> Expr:
    return site.graph.call(name, promote(site, *operands))


def _rounding(name: str, site: Site, x: Expr) -> Expr:
    return x.call(name) if x.dtype.is_floating_point else x


def _comparison(compare: Callable[[Expr, Expr], Expr], site: Site, a: Operand, b: Operand) -> Expr:
    kind = ELEMENTWISE_TYPE_PROMOTION_KIND.NO_OPMATH
    _, dtype = elementwise_dtypes(site.argument(0), site.argument(1), type_promotion_kind=kind)
    return compare(site.graph.operand(a, dtype), site.graph.operand(b, dtype))


def _formula(formula: Callable[..., Expr], site: Site, *operands: Operand) -> Expr:
    return formula(*wide(site, *operands))


def _predicate(predicate: Callable[[Expr], Expr], site: Site, x: Expr) -> Expr:
    return predicate(x if x.dtype.is_floating_point else x.cast(torch.float32))


def sign_bit(x: Expr) -> Expr:
    return x.call("bitcast", f"i{8 * x.dtype.itemsize}") < 0


def _floor_divide(a: Expr, b: Expr) -> Expr:
    remainder = a % b
    borrow = (remainder.ne(0) & (remainder < 0).ne(b < 0)).cast(a.dtype)
    if not a.dtype.is_floating_point:
        return a / b - borrow
    # `floor(a / b)` is one too many where the quotient rounds up to an integer.
    return b.eq(0).select(a / b, ((a - remainder) / b - borrow).call("round"))


def _hypot(a: Expr, b: Expr) -> Expr:
    require(a.dtype != torch.float64, "the squares could overflow in f64")
    a, b = a.cast(torch.float64), b.cast(torch.float64)
    is_infinite = a.call("abs").eq(math.inf) | b.call("abs").eq(math.inf)
    return is_infinite.select(math.inf, (a * a + b * b).call("sqrt"))


def _logarithm(base: float, x: Expr) -> Expr:
    # In `f64`, so that a power of the base gives a whole number.
    require(x.dtype != torch.float64, "it would not be exact at powers of the base in f64")
    return x.cast(torch.float64).call("log") / math.log(base)


_SAME_NAMES = """abs neg sqrt rsqrt exp expm1 log log1p sin cos tan asin acos atan sinh cosh tanh asinh acosh
atanh erf relu sigmoid silu mish atan2 maximum minimum"""

_PRIMITIVES = {name: name for name in _SAME_NAMES.split()} | {
    "fmod": "rem",
    "bitwise_not": "not",
    "bitwise_and": "and",
    "bitwise_or": "or",
    "bitwise_xor": "xor",
    "logical_not": "not",
    "logical_and": "and",
    "logical_or": "or",
    "logical_xor": "xor",
    "bitwise_left_shift": "shl",
    "bitwise_right_shift": "shr",
    "__lshift__": "shl",
    "__rshift__": "shr",
}

_COMPARISONS: dict[str, Callable[[Expr, Expr], Expr]] = {
    "eq": Expr.eq,
    "ne": Expr.ne,
    "lt": Expr.__lt__,
    "le": Expr.__le__,
    "gt": Expr.__gt__,
    "ge": Expr.__ge__,
}

_FORMULAS: dict[str, Callable[..., Expr]] = {
    "reciprocal": lambda x: 1 / x,
    "exp2": lambda x: x.like(2).combine("pow", x),
    "log2": functools.partial(_logarithm, 2),
    "log10": functools.partial(_logarithm, 10),
    "sign": lambda x: x if x.dtype == torch.bool else (x > 0).cast(x.dtype) - (x < 0).cast(x.dtype),
    "copysign": lambda a, b: sign_bit(b).select(-a.call("abs"), a.call("abs")),
    "fmax": lambda a, b: (b.is_nan() | (a > b)).select(a, b),
    "fmin": lambda a, b: (b.is_nan() | (a < b)).select(a, b),
    "hypot": _hypot,
    "remainder": lambda a, b: a.combine("floor_mod", b),
}

_PREDICATES: dict[str, Callable[[Expr], Expr]] = {
    "isnan": Expr.is_nan,
    "isinf": lambda x: x.call("abs").eq(math.inf),
    "signbit": sign_bit,
}

_FAMILIES: list[tuple[Callable[..., Expr], Mapping[str, object]]] = [
    (_primitive, _PRIMITIVES),
    (_rounding, {name: name for name in ("floor", "ceil", "trunc")}),
    (_comparison, _COMPARISONS),
    (_formula, _FORMULAS),
    (_predicate, _PREDICATES),
]
for _lowering, _table in _FAMILIES:
    for _name, _entry in _table.items():
        lowers(getattr(aten, _name))(functools.partial(_lowering, _entry))


def _scaled_sum(name: str, site: Site, a: Operand, b: Operand, alpha: Operand) -> Expr:
    if site.dtype == torch.bool:
        a, b, alpha = promote(site, a, b, alpha)
        return a | (b & alpha)
    a, b = _with_unrounded_number(site, a, b) if site.result().is_cuda else promote(site, a, b)
    if alpha == 1:
        return a.combine(name, b)
    return a.widen().combine(name, b.widen() * unrounded(site, alpha))


@lowers(aten.add)
def add(site: Site, a: Operand, b: Operand, alpha: Operand = 1) -> Expr:
    return _scaled_sum("add", site, a, b, alpha)


@lowers(aten.sub)
def sub(site: Site, a: Operand, b: Operand, alpha: Operand = 1) -> Expr:
    return _scaled_sum("sub", site, a, b, alpha)


@lowers(aten.rsub)
def rsub(site: Site, a: Operand, b: Operand, alpha: Operand = 1) -> Expr:
    return _scaled_sum("sub", site, b, a, alpha)


@lowers(aten.mul)
def mul(site: Site, a: Operand, b: Operand) -> Expr:
    return site.graph.call("and" if site.dtype == torch.bool else "mul", _with_unrounded_number(site, a, b))


@lowers(aten.div, prims.div)
def div(site: Site, a: Operand, b: Operand, rounding_mode: str | None = None) -> Expr:
    a, b = _with_unrounded_number(site, a, b)
    if rounding_mode == "floor":
        return _floor_divide(a.widen(), b.widen())
    return _rounding("trunc", site, a / b) if rounding_mode else a / b


@lowers(aten.floor_divide)
def floor_divide(site: Site, a: Operand, b: Operand) -> Expr:
    return div(site, a, b, "floor")


@lowers(aten.round)
def round_(site: Site, x: Expr, decimals: int = 0) -> Expr:
    if decimals == 0:
        return _rounding("round", site, x)
    x = x.widen()
    scale = unrounded(site, 10.0 ** abs(decimals))
    return (x * scale).call("round") / scale if decimals > 0 else (x / scale).call("round") * scale


@lowers(aten.pow)
def pow_(site: Site, base: Operand, exponent: Operand) -> Expr:
    """Eager mode has these special cases, which differ from a general power at infinities and zeros."""
    special = (-2, -1, -0.5, 0, 0.5, 1, 2, 3) if site.dtype.is_floating_point else ()
    if not isinstance(exponent, int | float) or exponent not in special:
        return _primitive("pow", site, base, exponent)
    [x] = wide(site, base)
    if exponent in (0.5, -0.5):
        return x.call("sqrt" if exponent > 0 else "rsqrt")
    if exponent == 0:
        return site.full(1)
    power = functools.reduce(operator.mul, [x] * abs(int(exponent)))
    return 1 / power if exponent < 0 else power


@lowers(aten.clamp)
def clamp(site: Site, x: Expr, low: Operand | None = None, high: Operand | None = None) -> Expr:
    x = x.cast(site.dtype)
    x = x if low is None else x.maximum(_bound(site, low))
    return x if high is None else x.minimum(_bound(site, high))


def _bound(site: Site, bound: Operand) -> Expr:
    """An integer beyond the dtype's range bounds as the end of the range does, and must not wrap."""
    if not site.dtype.is_floating_point and site.dtype != torch.bool:
        limits = torch.iinfo(site.dtype)
        if isinstance(bound, int):
            bound = min(max(bound, limits.min), limits.max)
        elif isinstance(bound, Dim):
            most = min(limits.max, torch.iinfo(torch.int64).max)
            bound = site.graph.operand(bound, torch.int64).maximum(limits.min).minimum(most)
    return site.graph.operand(bound, site.dtype)


@lowers(aten.clamp_min)
def clamp_min(site: Site, x: Expr, low: Operand) -> Expr:
    return clamp(site, x, low, None)


@lowers(aten.clamp_max)
def clamp_max(site: Site, x: Expr, high: Operand) -> Expr:
    return clamp(site, x, None, high)


@lowers(aten.hardtanh)
def hardtanh(site: Site, x: Expr, low: Operand = -1, high: Operand = 1) -> Expr:
    return clamp(site, x, low, high)


@lowers(aten.gelu)
def gelu(site: Site, x: Expr, approximate: str = "none") -> Expr:
    return x.call("gelu_tanh" if approximate == "tanh" else "gelu")


@lowers(aten.leaky_relu)
def leaky_relu(site: Site, x: Expr, slope: Operand = 0.01) -> Expr:
    return x.widen().combine("leaky_relu", unrounded(site, slope))


@lowers(aten.elu)
def elu(site: Site, x: Expr, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Expr:
    return x.call("elu", alpha, scale, input_scale)


@lowers(aten.where.self)
def where(site: Site, mask: Expr, a: Expr, b: Expr) -> Expr:
    return mask.cast(torch.bool).select(a.cast(site.dtype), b.cast(site.dtype))


@lowers(aten.masked_fill)
def masked_fill(site: Site, x: Expr, mask: Expr, value: Operand) -> Expr:
    return mask.select(site.graph.operand(value, site.dtype), x)


@lowers(aten._to_copy, prims.convert_element_type)
def convert(site: Site, x: Expr, *_dtype: object, **_placement: object) -> Expr:
    require(site.result().device == site.argument(0).device, "it moves a tensor between devices")
    # tensmith's cast saturates; PyTorch's goes through a wider integer and wraps.
    if x.dtype.is_floating_point and site.dtype in (torch.uint8, torch.int8, torch.int16):
        x = x.cast(torch.int64)
    return x.cast(site.dtype)


@lowers(aten.copy.default)
def copy(site: Site, _destination: Expr, source: Expr, _non_blocking: bool = False) -> Expr:
    return convert(site, source).broadcast(site.shape)


@lowers(aten.view.dtype)
def view_as_dtype(site: Site, x: Expr, dtype: torch.dtype) -> Expr:
    return x.call("bitcast", DTYPE_NAMES[dtype])
