"""What eager mode promises beyond values: dtypes, strides, aliases, mutation, sizes and errors."""

import itertools
import math
from collections.abc import Callable
from typing import Any

import pytest
import torch
from harness import assert_same, check, compiled
from torch import Tensor
from torch.nn import functional

import tensmith
from tensmith.pytorch import record


def test_dtypes_promote_as_in_eager_mode() -> None:
    dtypes = [torch.bool, torch.uint8, torch.int32, torch.bfloat16, torch.float16, torch.float64]
    vectors = [(torch.rand(5) * 100 + 1).to(dtype) for dtype in dtypes]

    def mix(vectors: list[Tensor]) -> list[Tensor]:
        results = [y for a, b in itertools.combinations(vectors, 2) for y in (a * b, a + b[0], a < b, a / b)]
        return results + [y for a in vectors for y in (a * 0.1, a + 300, a > 50.5, a.sum(), a.sqrt())]

    check(mix, vectors)


def test_strides_go_in_and_come_out() -> None:
    image = torch.randn(2, 3, 4, 5).contiguous(memory_format=torch.channels_last)
    sliced, repeated = torch.randn(9, 12)[1::2, 2::3].T, torch.randn(4, 1).expand(4, 4)
    check(lambda x, y, z: (x.relu(), x.contiguous(), y + 1, y * z, (z + 1)[1:, ::2]), image, sliced, repeated)


def test_results_alias_as_in_eager_mode() -> None:
    def views(x: Tensor) -> tuple[Tensor, ...]:
        y = x * 2
        return x[1], y, y.T, x * 2, x.clone()

    x = torch.ones(3, 4)
    row, y, transposed, twin, clone = compiled(views)(x)
    row += 1
    y += 1
    assert x[1, 0] == 2
    assert (transposed == 3).all()
    assert (twin == 2).all()
    assert (clone == 1).all()


@pytest.mark.filterwarnings("ignore::tensmith.FallbackWarning")
def test_inputs_are_mutated_even_where_they_overlap() -> None:
    def mutate(a: Tensor, b: Tensor) -> Tensor:
        before = b + 0
        a[1:].mul_(2)
        b.add_(1)
        return before + a

    ours, theirs = torch.arange(6.0), torch.arange(6.0)
    assert_same(compiled(mutate)(ours[:4], ours[2:]), mutate(theirs[:4], theirs[2:]))
    assert_same(ours, theirs)


def test_an_input_is_mutated_through_a_view() -> None:
    def mutate(x: Tensor) -> Tensor:
        x.T[1].add_(x[:, 0])
        return x.sum(0)

    ours, theirs = torch.arange(6.0).view(2, 3), torch.arange(6.0).view(2, 3)
    assert_same(compiled(mutate)(ours), mutate(theirs))
    assert_same(ours, theirs)


def _attend(x: Tensor) -> Tensor:
    heads = x.unflatten(-1, (2, 4)).transpose(1, 2)
    return functional.scaled_dot_product_attention(heads, heads, heads, is_causal=True)


DYNAMIC: dict[str, Callable[[Tensor], object]] = {
    "rows": lambda x: (x.softmax(1) @ x.mT).flatten(0, 1).mean(0),
    "size as a number": lambda x: (x / x.shape[1] ** 0.5 + torch.arange(x.shape[1])[:, None], x.shape[0] * 2),
    "slices": lambda x: torch.cat([x[:, 1:], x[:, : x.shape[1] // 2], x[:, -1:]], 1).cumsum(1),
    "attention": _attend,
    "sizes through floats": lambda x: (
        functional.interpolate(x.mT, scale_factor=0.7, mode="linear"),
        x[:, : int(x.shape[1] * (1 / 3))] * 2,
        x.new_ones(math.ceil(x.shape[1] / 4), round(x.shape[1] * 1.5), int(math.sqrt(x.shape[1]) + 1)),
    ),
    "windows": lambda x: functional.max_pool2d(functional.conv1d(x.mT, torch.ones(3, 8, 2), padding=1), 2),
}


@pytest.mark.parametrize("name", DYNAMIC)
def test_a_new_size_compiles_nothing(name: str) -> None:
    function = compiled(DYNAMIC[name], dynamic=True)
    with record() as compiles:
        for batch, length in [(3, 10), (5, 7), (2, 33)]:
            x = torch.randn(batch, length, 8)
            assert_same(function(x), DYNAMIC[name](x), 1e-4)
    assert len(compiles.regions) == 1


def test_an_integer_argument_may_change_sign() -> None:
    function, x = compiled(lambda x, n: x * n + (n - 3), dynamic=True), torch.arange(4)
    with record() as compiles:
        for n in (5, 2, -7, 1 << 40, (1 << 63) - 1, 4 - (1 << 63)):
            assert_same(function(x, n), x * n + (n - 3))
    assert len(compiles.regions) == 1


def test_a_float_argument_may_change() -> None:
    function, x = compiled(lambda x, scale: x * scale), torch.randn(4)
    for scale in (0.5, 1.25, -3.0):
        assert_same(function(x, scale), x * scale)


def test_unsupported_ops_run_between_regions_with_one_warning() -> None:
    def function(x: Tensor) -> Tensor:
        return (torch.linalg.qr(x * 2).R + torch.lgamma(x.abs())).tanh()

    with pytest.warns(tensmith.FallbackWarning) as warnings:
        compiles = check(function, torch.randn(4, 4))
    [warning] = [warning for warning in warnings if warning.category is tensmith.FallbackWarning]
    assert "aten.linalg_qr.default" in str(warning.message)
    assert "aten.lgamma.default" in str(warning.message)
    assert len(compiles.fallbacks) == 2


def test_fallbacks_can_be_refused() -> None:
    with pytest.raises(tensmith.UnsupportedError, match="lgamma"):
        compiled(lambda x: x.lgamma() + 1, fallback=False)(torch.rand(3))


@pytest.mark.filterwarnings("ignore::tensmith.FallbackWarning")
def test_a_size_may_depend_on_the_data() -> None:
    function = compiled(lambda x: (x[x > 0] * 2).cumsum(0))
    for x in (torch.randn(9), torch.randn(9), -torch.ones(9)):
        assert_same(function(x), (x[x > 0] * 2).cumsum(0))


@pytest.mark.filterwarnings("ignore::tensmith.FallbackWarning")
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_random_numbers_are_those_of_eager_mode(layout: torch.memory_format) -> None:
    def noisy(x: Tensor) -> Tensor:
        dropped = functional.dropout(x.sin(), 0.3) + functional.alpha_dropout(x, 0.4, training=True)
        return dropped + torch.randn_like(x) * torch.rand(()) + torch.bernoulli(x, 0.5)

    x, results = torch.randn(2, 3, 4, 5).contiguous(memory_format=layout), []
    for function in (compiled(noisy), noisy):
        torch.manual_seed(1)
        results.append(function(x))
    assert_same(*results)


@pytest.mark.parametrize("index", [5, -1])
def test_an_index_out_of_range_raises(index: int) -> None:
    lookup = compiled(lambda table, indices: functional.embedding(indices, table))
    with pytest.raises(IndexError):
        lookup(torch.randn(5, 3), torch.tensor([0, index]))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_fully_masked_row_of_attention_is_zero(dtype: torch.dtype) -> None:
    q, mask = torch.randn(1, 2, 3, 4, dtype=dtype), torch.tensor([[1, 1, 0], [0, 0, 0], [1, 0, 1]]).bool()
    attend = functional.scaled_dot_product_attention
    check(lambda q, mask: attend(q, q, q, mask), q, mask, tolerance=1e-5 if dtype == torch.float32 else 2e-2)


@pytest.mark.parametrize(
    ("keys", "groups", "causal", "mask_shape"),
    [(7, 4, True, None), (3, 2, True, None), (7, 1, False, (2, 1, 1, 7)), (5, 4, False, (5, 5))],
)
def test_attention_and_its_gradients(keys: int, groups: int, causal: bool, mask_shape: Any) -> None:
    operands = [torch.randn(2, *axes, 8, requires_grad=True) for axes in [(4, 5), *2 * [(groups, keys)]]]
    settings = {"attn_mask": mask_shape and torch.randn(mask_shape), "is_causal": causal, "enable_gqa": True}

    def attend(*operands: Tensor) -> Tensor:
        return functional.scaled_dot_product_attention(*operands, scale=0.3, **settings)

    results = [function(*operands) for function in (compiled(attend), attend)]
    ours, theirs = ([y, *torch.autograd.grad(y.square().sum(), operands)] for y in results)
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-5)


def test_composites_stay_whole() -> None:
    def block(x: Tensor, w: Tensor) -> Tensor:
        x = functional.linear(functional.layer_norm(x, [8]), w, w[0])
        return _attend(functional.rms_norm(x, [8], eps=1e-6))

    [region] = check(block, torch.randn(2, 5, 8), torch.randn(8, 8)).regions
    for name in ("layer_norm", "addmm", "rms_norm", "attention"):
        assert f"= {name}(" in region.listing("optimized")


def test_options_reach_the_compiler() -> None:
    rule = "rule relu_of_exp: exact { match relu(exp(x)) \n rewrite exp(x) }"
    [region] = check(
        lambda x: x.exp().relu(), torch.randn(7), rules=rule, numerics="exact", device="soft"
    ).regions
    assert region.data["kept"] == {"relu_of_exp": 1}
    assert any(launch["device"].startswith("soft") for launch in region.data["kernels"])
    with pytest.raises(Exception, match="no option named `frozen`\nhelp: use freeze, fallback, device"):
        compiled(lambda x: x + 1, frozen=True)(torch.ones(1))


def test_the_modes_of_inductor_are_accepted() -> None:
    x = torch.randn(3)
    for mode in torch._inductor.list_mode_options():
        torch.compiler.reset()
        assert_same(torch.compile(lambda x: x + 1, backend="tensmith", mode=mode)(x), x + 1)
    with pytest.raises(Exception, match="no mode named `fastest`"):
        torch.compile(lambda x: x + 2, backend="tensmith", mode="fastest")(x)


def test_a_gradient_of_zeros_may_have_no_memory() -> None:
    w = torch.randn(3, 4, requires_grad=True)
    [outside] = torch.autograd.grad(compiled(lambda w: w.sin() * 2)(w).sgn().sum(), w)
    [inside] = torch.autograd.grad(compiled(lambda w: w.sin().sgn() + w)(w).sum(), w)
    assert_same([outside, inside], [torch.zeros(3, 4), torch.ones(3, 4)])
