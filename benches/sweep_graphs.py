"""The small ONNX graphs that `sweep.py` times, and the tensors that go into them."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

OPSET = 23
RANDOM = np.random.default_rng(0)


@dataclass
class Fixed:
    """An operand that is part of the model. A bare array is an input."""

    array: np.ndarray


Operand = np.ndarray | Fixed | None


@dataclass
class Graph:
    nodes: list[onnx.NodeProto]
    operands: dict[str, Operand]
    outputs: list[str]
    opset: int = OPSET
    #: The axes of each input that `--symbolic` leaves open.
    open_axes: dict[str, Sequence[int]] = field(default_factory=dict)

    def inputs(self) -> dict[str, np.ndarray]:
        return {name: value for name, value in self.operands.items() if isinstance(value, np.ndarray)}

    def model(self, symbolic: bool) -> bytes:
        declared = []
        for name, array in self.inputs().items():
            open_axes = self.open_axes.get(name, ()) if symbolic else ()
            shape = [f"{name}_{axis}" if axis in open_axes else size for axis, size in enumerate(array.shape)]
            declared.append(
                helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), shape)
            )
        fixed = [(name, value) for name, value in self.operands.items() if isinstance(value, Fixed)]
        weights = [numpy_helper.from_array(value.array, name) for name, value in fixed]
        outputs = [helper.make_empty_tensor_value_info(name) for name in self.outputs]
        graph = helper.make_graph(self.nodes, "sweep", declared, outputs, weights)
        domains = sorted({node.domain for node in self.nodes} - {""})
        opsets = [helper.make_opsetid("", self.opset), *(helper.make_opsetid(name, 1) for name in domains)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=10).SerializeToString()


def node(name: str, inputs: str, outputs: str, **attributes: Any) -> onnx.NodeProto:
    return helper.make_node(name, inputs.split(), outputs.split(), **attributes)


def op(name: str, *operands: Operand, outputs: int = 1, opset: int = OPSET, **attributes: Any) -> Graph:
    """One node. If its first operand is its only input and an image, the height and width may be open."""
    domain, _, name = name.rpartition(".")
    names = ["" if operand is None else f"x{position}" for position, operand in enumerate(operands)]
    results = [f"y{position}" for position in range(outputs)]
    only = helper.make_node(name, names, results, domain=domain, **attributes)
    graph = Graph([only], dict(zip(names, operands, strict=True)), results, opset)
    if list(graph.inputs()) == ["x0"] and (rank := graph.inputs()["x0"].ndim) >= 4:
        graph.open_axes["x0"] = range(2, rank)
    return graph


def body(nodes: list[onnx.NodeProto], inputs: dict[str, int], outputs: dict[str, int]) -> onnx.GraphProto:
    """A subgraph. Each of its inputs and outputs is given with its element type."""
    declared = [
        [
            # Only floats are more than a loop's counter or condition.
            helper.make_tensor_value_info(name, dtype, None if dtype == onnx.TensorProto.FLOAT else [])
            for name, dtype in side.items()
        ]
        for side in (inputs, outputs)
    ]
    return helper.make_graph(nodes, "body", declared[0], declared[1])


def normal(*shape: int, dtype: Any = np.float32) -> np.ndarray:
    return RANDOM.standard_normal(shape, np.float32).astype(dtype)


def uniform(*shape: int, low: float = 0.1, high: float = 0.9) -> np.ndarray:
    return RANDOM.random(shape, np.float32) * np.float32(high - low) + np.float32(low)


def below(end: int, *shape: int, dtype: Any = np.int64) -> np.ndarray:
    return RANDOM.integers(0, end, shape).astype(dtype)


def flags(*shape: int) -> np.ndarray:
    return RANDOM.random(shape) < 0.5


def weight(*shape: int, dtype: Any = np.float32) -> Fixed:
    return Fixed((normal(*shape) * 0.1).astype(dtype))


def codes(*shape: int, dtype: Any = np.int8) -> Fixed:
    return Fixed(below(60, *shape, dtype=dtype))


def ints(*values: int) -> Fixed:
    return Fixed(np.array(values, np.int64))


def reals(*values: float) -> Fixed:
    return Fixed(np.array(values, np.float32))


def scalar(value: float, dtype: Any = np.float32) -> Fixed:
    return Fixed(np.array(value, dtype))


def boxes(count: int, side: float, largest: float) -> np.ndarray:
    corners = uniform(count, 2, low=0, high=side - largest)
    return np.concatenate([corners, corners + uniform(count, 2, low=largest / 8, high=largest)], -1)
