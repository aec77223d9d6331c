"""Numbers past a dtype's limits, bad indices and divisors, awkward scales and NaNs, as in eager mode."""

import math
from collections.abc import Callable
from typing import Any

import pytest
import torch
import torch.nn.functional as F
from harness import assert_same, check, compiled
from torch import Tensor

BYTES = torch.tensor([0, 1, 130, 255], dtype=torch.uint8)


def test_a_bound_beyond_the_dtype_bounds_nothing() -> None:
    def bounded(x: Tensor, low: int, high: int) -> list[Tensor]:
        return [x.clamp(low, high), x.clamp_min(low), x.clamp_max(high), x.char().clamp(-high, high)]

    function = compiled(bounded)
    for low, high in [(-1, 256), (-300, 1000), (2, 100), (-2, 300)]:
        assert_same(function(BYTES, low, high), bounded(BYTES, low, high))


@pytest.mark.filterwarnings("ignore::tensmith.FallbackWarning")
@pytest.mark.parametrize(
    "function",
    [
        lambda x, number: x.masked_fill(x > 1, number),
        lambda x, number: x.half().masked_fill(x > 1, number * -300.0),
        lambda x, number: F.threshold(x, number, 0),
    ],
)
def test_a_number_that_cannot_be_stored_is_an_error(function: Callable[[Tensor, int], Tensor]) -> None:
    with pytest.raises(RuntimeError, match="without overflow"):
        compiled(function)(BYTES, 256)


def test_a_symbolic_number_is_checked_at_each_call() -> None:
    fill = compiled(lambda x, number: x.masked_fill(x > 1, number), dynamic=True)
    assert fill(BYTES, 7).tolist() == [0, 1, 7, 7]
    with pytest.raises(RuntimeError, match="is 256, which cannot be converted"):
        fill(BYTES, 256)


def test_powers_of_integers_are_exact_and_wrap() -> None:
    x, exponents = torch.tensor([-1, 3, 94906267, 1]), torch.tensor([-3, 41, 2, -2])
    check(lambda x, n: (x**n, x**5, 3 ** n.abs(), x.char() ** n.char()), x, exponents)


@pytest.mark.parametrize("divide", [torch.floor_divide, torch.remainder, torch.fmod])
def test_an_integer_divisor_of_zero_is_an_error(divide: Callable[[Tensor, Any], Tensor]) -> None:
    ours = compiled(lambda x, divisor: divide(x, divisor))
    assert_same(ours(BYTES, BYTES | 1), divide(BYTES, BYTES | 1))
    # As a byte, 256 is 0.
    for divisor in (BYTES, 256):
        with pytest.raises(RuntimeError, match="zero"):
            ours(BYTES, divisor)


def test_operands_are_rounded_to_half_where_eager_mode_does() -> None:
    x = torch.tensor([-60000, -0.1, 7, 900]).half()
    check(lambda x: (x + 70000, x + 0.1, x % 0.1, x * 1e-9, x / 1e5), x, tolerance=0)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, i: x.index_add(1, i, x[:, :2], alpha=2),
        lambda x, i: x.index_copy(1, i, x[:, :2]),
        lambda x, i: F.max_unpool1d(x[:, :2], i.expand(2, 2), 2),
    ],
)
def test_a_negative_index_is_an_error(function: Callable[[Tensor, Tensor], Tensor]) -> None:
    x, ours = torch.randn(2, 3), compiled(function)
    assert_same(ours(x, torch.tensor([2, 0])), function(x, torch.tensor([2, 0])))
    with pytest.raises(IndexError):
        ours(x, torch.tensor([0, -1]))


def test_index_fill_counts_from_the_end() -> None:
    check(lambda x, i: x.index_fill(0, i, 9), torch.randn(4, 2), torch.tensor([-1, 0]))


def _with_gradient(function: Callable[[Tensor], list[Tensor]], x: Tensor) -> list[Tensor]:
    x = x.clone().requires_grad_()
    results = function(x)
    [gradient] = torch.autograd.grad(results, x, [y.detach().nan_to_num(0, 0, 0).cos() for y in results])
    return [*results, gradient]


def _resized(x: Tensor) -> list[Tensor]:
    settings: list[dict[str, Any]] = [
        {"scale_factor": (1.1, 2.1)},
        {"scale_factor": (1.1, 19.0)},
        {"scale_factor": (2, 1 / 3), "mode": "nearest-exact"},
        {"scale_factor": (1.1, 0.6), "mode": "bilinear"},
        {"size": (4, 11), "mode": "bicubic", "align_corners": True},
    ]
    return [F.interpolate(x, **each) for each in settings]


@pytest.mark.parametrize("dynamic", [False, True])
def test_resizing_and_its_gradient_pick_the_pixels_of_eager_mode(dynamic: bool) -> None:
    ours = compiled(_resized, dynamic)
    for height, width in [(9, 7), (13, 12)] if dynamic else [(9, 7)]:
        x = torch.randn(2, 3, height, width)
        x[0, 0, 2, 3] = math.inf
        assert_same(_with_gradient(ours, x), _with_gradient(_resized, x), 1e-4)


def test_tracing_leaves_the_tables_of_pytorch_as_they_were() -> None:
    op = torch.ops.aten.upsample_nearest2d.default
    before = dict(op.py_kernels)
    check(lambda x: F.interpolate(x, scale_factor=2), torch.randn(1, 2, 3, 3))
    assert op.py_kernels == before


def test_a_nan_reaches_only_the_samples_around_it() -> None:
    def sampled(image: Tensor, grid: Tensor) -> list[Tensor]:
        settings = [
            ("bilinear", "zeros"),
            ("nearest", "zeros"),
            ("bicubic", "reflection"),
            ("bicubic", "zeros"),
        ]
        return [F.grid_sample(image, grid, mode, padding, False) for mode, padding in settings]

    image = torch.randn(2, 2, 6, 7)
    image[:, 0, 0, 0] = math.nan
    check(sampled, image, torch.randn(2, 5, 8, 2), tolerance=1e-5)


def test_an_infinite_gradient_of_a_loss_reaches_only_its_class() -> None:
    def loss(x: Tensor) -> Tensor:
        return F.nll_loss(x, torch.tensor([2, 0, 1]), torch.tensor([1.0, 2, 3]), ignore_index=1)

    x = torch.randn(3, 3, requires_grad=True)
    for incoming in torch.tensor([0.5, math.inf]):
        assert_same(*(torch.autograd.grad(f(x), x, incoming) for f in (compiled(loss), loss)))


def test_a_nan_in_a_loss_shows_in_its_gradient() -> None:
    def loss(x: Tensor) -> list[Tensor]:
        return [F.smooth_l1_loss(x, torch.ones(3))]

    x = torch.tensor([math.nan, 1.5, -4])
    assert_same(_with_gradient(compiled(loss), x), _with_gradient(loss, x))


def test_pooling_points_to_the_last_nan() -> None:
    x = torch.randn(1, 2, 4, 4)
    x[0, 0, :2, 1] = math.nan
    check(lambda x: F.max_pool2d(x, 2, return_indices=True), x)


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_threshold_beside_integers_is_truncated(dynamic: bool) -> None:
    def cut(x: Tensor, at: float) -> list[Tensor]:
        return [F.threshold(x, at, 9), torch.ops.aten.threshold_backward(x, x, at)]

    check(cut, torch.arange(-3, 4), -1.5, dynamic=dynamic)
    check(cut, torch.arange(-3.0, 4), -1.5, dynamic=dynamic)
