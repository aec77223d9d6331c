"""ONNX ops whose method depends on their sizes, against NumPy."""

import itertools
from typing import Any

import numpy as np
import pytest
from onnx import helper, numpy_helper

import tensmith


def run(op: str, x: np.ndarray, *sizes: np.ndarray, outputs: str = "y", **attributes: Any) -> np.ndarray:
    stored = [numpy_helper.from_array(array, f"size{at}") for at, array in enumerate(sizes)]
    node = helper.make_node(op, ["x", *(tensor.name for tensor in stored)], outputs.split(), **attributes)
    port = helper.make_tensor_value_info("x", helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
    graph = helper.make_graph([node], "g", [port], [helper.make_empty_tensor_value_info("y")], stored)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)])
    return tensmith.compile(model, threads=1).run({"x": x})["y"]


@pytest.mark.parametrize("seed", range(40))
def test_col2im_adds_each_block_in_its_place(seed: int) -> None:
    random = np.random.default_rng(seed)
    rank = 1 + seed % 3
    taps, strides, before, after, spare = random.integers(
        [[1], [1], [0], [0], [0]], [[5], [4], [3], [3], [9]], (5, rank)
    )
    dilations = random.choice([1, 1, 1, 2], rank)
    span = (taps - 1) * dilations + 1
    image = np.maximum(span + spare - before - after, 1)
    counts = (image + before + after - span) // strides + 1
    blocks = random.integers(-9, 9, (2, 3, *taps, *counts)).astype(np.float32)
    blocks.flat[random.integers(blocks.size)] = np.nan

    padded = np.zeros((2, 3, *(image + before + after)), np.float32)
    for tap in itertools.product(*map(range, taps)):
        reached = map(slice, tap * dilations, tap * dilations + (counts - 1) * strides + 1, strides)
        padded[(..., *reached)] += blocks[(slice(None), slice(None), *tap)]
    slides = {
        "strides": strides.tolist(),
        "dilations": dilations.tolist(),
        "pads": [*before.tolist(), *after.tolist()],
    }
    got = run("Col2Im", blocks.reshape(2, -1, counts.prod()), image, taps, **slides)
    np.testing.assert_array_equal(got, padded[(..., *map(slice, before, before + image))])


@pytest.mark.parametrize(
    "shape", [(1, 1), (5, 5), (2, 3, 3), (3, 7, 4, 4), (2, 35, 35), (0, 2, 2), (2, 0, 0)]
)
def test_a_determinant_has_its_sign(shape: tuple[int, ...]) -> None:
    x = np.random.default_rng(shape).standard_normal(shape)
    np.testing.assert_allclose(run("Det", x), np.linalg.det(x), rtol=1e-9)


def test_determinants_with_zeros_for_pivots_are_exact() -> None:
    permutations = np.eye(4, dtype=np.float32)[list(itertools.permutations(range(4)))]
    singular = permutations * np.float32([1, 0, 1, 1])
    x = np.concatenate([permutations, singular, np.ones((1, 4, 4), np.float32)])
    np.testing.assert_array_equal(run("Det", x), np.linalg.det(x).round())
    assert np.isnan(run("Det", np.float32([[0, 1], [np.nan, 2]])))


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int8, np.int64])
@pytest.mark.parametrize("count", [1, 5, 70])
@pytest.mark.parametrize("largest", [0, 1])
def test_the_top_of_a_long_row_is_that_of_a_stable_sort(dtype: type, count: int, largest: int) -> None:
    x: np.ndarray = (np.random.default_rng(count).standard_normal((2, 5003)) * 20).round().astype(dtype)
    x[0, -1], x[1, -1] = 120, -120
    order = np.argsort(-x if largest else x, kind="stable")
    np.testing.assert_array_equal(
        run("TopK", x, np.array([count]), outputs="top y", largest=largest), order[:, :count]
    )
