"""Convolution and its gradients."""

from __future__ import annotations

from typing import Any

from tensmith.pytorch.expr import Expr

from .slides import Slides
from .table import Site, aten, lowers


@lowers(aten.convolution.default)
def convolution(
    site: Site,
    x: Expr,
    w: Expr,
    bias: Expr | None,
    strides: list[int],
    padding: list[int],
    dilations: list[int],
    transposed: bool,
    _output_padding: list[int],
    groups: int,
) -> Expr:
    slides, operands = (
        Slides(w.shape[2:], strides, padding, dilations, groups),
        [x, w] if bias is None else [x, w, bias],
    )
    if not transposed:
        return slides.forward(*operands)
    # On the CPU PyTorch adds the bias to unrounded sums. On a GPU it rounds them first,
    # which halves what is stored.
    if bias is not None and not site.argument(0).is_cuda:
        operands[2] = bias.widen()
    return slides.transposed(site.shape, *operands)


@lowers(aten.convolution_backward.default)
def convolution_backward(site: Site, gradient: Expr, x: Expr, w: Expr, *attributes: Any) -> list[Expr]:
    _bias_shape, strides, padding, dilations, transposed, _output_padding, groups, _wanted = attributes
    slides = Slides(w.shape[2:], strides, padding, dilations, groups)
    on_gpu = site.argument(0).is_cuda
    of_bias = gradient.reduce("sum", 0, *range(2, x.rank)).reshape([gradient.shape[1]])
    if not transposed:
        return [slides.transposed(x.shape, gradient, w), slides.weight_gradient(x, gradient, on_gpu), of_bias]
    of_input = slides.forward(gradient, w)
    for axis in range(2, x.rank):
        of_input = of_input.slice(axis, 0, x.shape[axis])
    return [of_input, slides.weight_gradient(gradient, x, on_gpu), of_bias]
