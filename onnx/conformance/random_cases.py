"""Seeded random graphs, with ONNX Runtime's answers at two sizes of their input.

A graph grows one node at a time. ONNX Runtime runs each node by itself, and a node that it refuses is dropped.
The recipes leave out what the standard leaves open, so any difference is a fault: a cast beyond a dtype's range,
a NaN in a maximum, and a decision on a value that two engines may round differently.
"""

from __future__ import annotations

import math
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
import onnxruntime  # type: ignore[import-untyped, unused-ignore]

from peer_cases import Array, floats, ints, open_session

OPSET = 21
NODES = 7
ATTEMPTS = 10 * NODES
MOST_ELEMENTS = 5000
#: Larger values would magnify the rounding of an op that is not exact.
MODERATE = 100

DTYPES = ["f4"] * 8 + ["f2", "f2", "f8", "i1", "u1", "i2", "u2", "i4", "i4", "u4", "i8", "i8", "u8", "?"]
SCALES = [0.2, 0.3, 1 / 3, 0.5, 0.6, 0.7, 0.75, 1, 1.1, 1.2, 1.5, 5 / 3, 2, 2.5, 3, 10 / 3]
COORDINATES = [
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
]


class Unfit(Exception):
    """A recipe does not apply to the value that it was given."""


def need(holds: object) -> None:
    if not holds:
        raise Unfit


@dataclass
class Run:
    inputs: dict[str, Array]
    expected: dict[str, Array]


@dataclass
class Value:
    name: str
    #: Its elements in each of the two runs.
    arrays: list[Array]
    #: Whether every correct engine gives these very numbers.
    is_exact: bool = True

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.arrays[0].dtype

    @property
    def rank(self) -> int:
        return self.arrays[0].ndim

    @property
    def is_float(self) -> bool:
        return self.dtype.kind == "f"

    @property
    def is_finite(self) -> bool:
        return all(np.isfinite(array).all() for array in self.arrays)

    @property
    def has_nan(self) -> bool:
        return any(np.isnan(array).any() for array in self.arrays)

    def lies_within(self, low: float, high: float) -> bool:
        """Whether its finite elements do."""
        finite = [array[np.isfinite(array)].astype("f8") for array in self.arrays]
        return all(((low <= array) & (array <= high)).all() for array in finite)

    @property
    def is_moderate(self) -> bool:
        return self.lies_within(-MODERATE, MODERATE)


def model_of(
    nodes: Sequence[onnx.NodeProto],
    inputs: Sequence[onnx.ValueInfoProto],
    outputs: Sequence[str],
    stored: Sequence[onnx.TensorProto],
) -> onnx.ModelProto:
    body = onnx.helper.make_graph(nodes, "g", inputs, [onnx.ValueInfoProto(name=y) for y in outputs], stored)
    return onnx.helper.make_model(body, opset_imports=[onnx.helper.make_opsetid("", OPSET)], ir_version=10)


def port(value: Value, shape: Sequence[int | str] | None = None) -> onnx.ValueInfoProto:
    return onnx.helper.make_tensor_value_info(
        value.name, onnx.helper.np_dtype_to_tensor_dtype(value.dtype), shape
    )


class Graph:
    """A graph under construction, with one input `x` of the shape `[n, 2, h, w]`."""

    def __init__(self, seed: int) -> None:
        self.random = random.Random(seed)
        self.nodes: list[onnx.NodeProto] = []
        self.stored: list[onnx.TensorProto] = []
        dtype = np.dtype(self.pick(DTYPES))
        shapes = [(self.pick([1, 2]), 2, self.between(1, 7), self.between(1, 15)) for _ in range(2)]
        arrays = [self.numbers(dtype, shape) for shape in shapes]
        if self.random.random() < 0.3:
            unusual = [math.nan, math.inf, -math.inf] if dtype.kind == "f" else limits(dtype)
            arrays[1].flat[self.random.randrange(arrays[1].size)] = self.pick(unusual)
        self.values = [Value("x", arrays)]

    def pick(self, choices: Sequence[Any]) -> Any:
        return self.random.choice(choices)

    def between(self, least: int, most: int) -> int:
        return self.random.randint(least, most)

    def axis(self, x: Value) -> int:
        need(x.rank > 0)
        return self.random.randrange(-x.rank, x.rank)

    def numbers(self, dtype: np.dtype[Any], shape: Sequence[int]) -> Array:
        """Small numbers, which for floats are eighths, so that there are ties."""
        least = 0 if dtype.kind in "ub" else -20
        most = 1 if dtype.kind == "b" else 20
        whole = np.array([self.between(least, most) for _ in range(math.prod(shape))]).reshape(shape)
        return np.asarray(whole / 8 if dtype.kind == "f" else whole).astype(dtype)

    def scalar(self, dtype: np.dtype[Any]) -> Array:
        """An ordinary number, or one at the limits of the dtype."""
        if self.random.random() < 0.6:
            return self.numbers(dtype, [])
        return np.array(self.pick(limits(dtype)), dtype)

    def partner(self, x: Value) -> Value | Array:
        """A second operand: a scalar, a list, or an earlier value, which may have to broadcast."""
        alike = [value for value in self.values if value.dtype == x.dtype and value.is_exact]
        kind = self.random.random()
        if kind < 0.4 and alike:
            return self.random.choice(alike)
        return self.numbers(x.dtype, [2, 1, 1]) if kind < 0.55 else self.scalar(x.dtype)

    def apply(self, op: str, *operands: Value | Array | None, exact: bool = True, **attributes: Any) -> Value:
        """Adds a node. `exact` is whether the op itself leaves no freedom in its rounding."""
        name = f"{op}{len(self.nodes)}"
        names, stored = [], []
        for position, operand in enumerate(operands):
            if operand is None or isinstance(operand, Value):
                names.append(operand.name if operand else "")
            else:
                names.append(f"{name}_{position}")
                stored.append(onnx.numpy_helper.from_array(operand, names[-1]))
        read = {operand.name: operand for operand in operands if isinstance(operand, Value)}
        node = onnx.helper.make_node(op, names, [name], **attributes)
        try:
            session = open_session(model_of([node], [port(x) for x in read.values()], [name], stored))
            feeds = [{x.name: x.arrays[run] for x in read.values()} for run in range(2)]
            arrays = [session.run(None, feed)[0] for feed in feeds]
        except Exception as refusal:  # ONNX Runtime's errors have no narrower base.
            raise Unfit from refusal
        need(all(0 < array.size <= MOST_ELEMENTS for array in arrays) and arrays[0].ndim == arrays[1].ndim)
        self.nodes.append(node)
        self.stored += stored
        is_exact = all(x.is_exact for x in read.values()) and (exact or arrays[0].dtype.kind != "f")
        return Value(name, arrays, is_exact)

    def grow(self) -> None:
        for _ in range(ATTEMPTS):
            if len(self.values) > NODES:
                return
            x = self.values[-1] if self.random.random() < 0.5 else self.pick(self.values)
            nodes, stored = len(self.nodes), len(self.stored)
            try:
                self.values.append(self.pick(RECIPES)(self, x))
            except Unfit:
                del self.nodes[nodes:], self.stored[stored:]


def limits(dtype: np.dtype[Any]) -> list[Any]:
    if dtype.kind == "f":
        real = np.finfo(dtype)
        return [0.0, -0.0, 1.0, -1.0, 0.1, real.max, real.min, real.tiny, math.inf, -math.inf]
    if dtype.kind == "b":
        return [False, True]
    whole = np.iinfo(dtype)
    return [0, 1, whole.max, whole.max - 1, whole.min, whole.min + 1, whole.max // 2 + 1]


def elements(operand: Value | Array) -> Array:
    arrays = operand.arrays if isinstance(operand, Value) else [operand]
    return np.concatenate([array.ravel() for array in arrays])


def arithmetic(g: Graph, x: Value) -> Value:
    other = g.partner(x)
    operands = [x, other] if g.random.random() < 0.7 else [other, x]
    op = g.pick(["Add", "Sub", "Mul", "Div", "Mod", "Max", "Min"])
    need(x.is_exact)
    if op in ("Div", "Mod") and not x.is_float:
        # The least integer over -1 stops ONNX Runtime's process.
        need(x.dtype.kind == "u" or -1 not in elements(operands[1]))
    if op == "Mod":
        # Its `fmod` of integers goes through doubles.
        is_exact_in_doubles = x.is_float or x.dtype.itemsize < 8
        return g.apply(op, *operands, fmod=int(x.is_float or (is_exact_in_doubles and g.pick([False, True]))))
    if x.dtype == np.float16:
        # Neither engine rounds to a half float between ops.
        result = g.apply(op, *operands, exact=op in ("Max", "Min"))
        need(result.is_exact or (result.is_finite and result.is_moderate))
        return result
    return g.apply(op, *operands)


def power(g: Graph, x: Value) -> Value:
    need(x.is_exact and x.dtype.kind != "b" and (x.is_moderate or not x.is_float))
    exponent = g.pick([2, 3, 0, 1, 4, 7, -1, -2] + ([0.5, -0.5, 1.5] if x.is_float else []))
    if not x.is_float:
        # Its powers of integers may go through doubles, whose cast is open beyond the dtype's range.
        most = min(np.iinfo(x.dtype).max, 2**53) ** (1 / max(exponent, 1))
        need(x.lies_within(1 - most, most - 1))
        need(exponent >= 0 or (x.dtype.kind == "i" and 0 not in elements(x)))
    dtype = g.pick([x.dtype, "f4", "i8"] if exponent == int(exponent) else [x.dtype, "f4"])
    result = g.apply("Pow", x, ints(exponent, dtype), exact=False)
    need(x.dtype != np.float16 or result.is_moderate)
    return result


def bits(g: Graph, x: Value) -> Value:
    if x.dtype.kind == "u" and g.pick([False, True]):
        count = g.between(0, 8 * x.dtype.itemsize - 1)
        return g.apply("BitShift", x, np.array(count, x.dtype), direction=g.pick(["LEFT", "RIGHT"]))
    prefix = "" if x.dtype.kind == "b" else "Bitwise"
    op = g.pick(["And", "Or", "Xor", "Not"])
    return g.apply(prefix + op, x) if op == "Not" else g.apply(prefix + op, x, g.partner(x))


def exact_function(g: Graph, x: Value) -> Value:
    op = g.pick(["Neg", "Abs", "Relu", "Floor", "Ceil", "Round", "Sign", "IsNaN", "IsInf"])
    need(x.is_exact and not (op == "Sign" and x.has_nan))
    return g.apply(op, x)


def smooth_function(g: Graph, x: Value) -> Value:
    need(x.is_float and x.lies_within(-10, 10))
    bounded = ["Sigmoid", "Tanh", "Erf", "Atan", "Softplus", "Elu", "Selu", "HardSigmoid", "LeakyRelu"]
    steep = ["Exp", "Log", "Sqrt", "Reciprocal", "Sin", "Cos", "Softsign"]
    return g.apply(g.pick(bounded + steep if x.is_exact else bounded), x, exact=False)


def cast(g: Graph, x: Value) -> Value:
    to = np.dtype(g.pick(DTYPES))
    need(x.is_exact)
    if x.is_float and to.kind in "iu":
        need(x.is_finite and x.lies_within(np.iinfo(to).min / 2, np.iinfo(to).max / 2))
    return g.apply("Cast", x, to=onnx.helper.np_dtype_to_tensor_dtype(to))


def clip(g: Graph, x: Value) -> Value:
    low, high = g.scalar(x.dtype), g.scalar(x.dtype)
    # A missing bound is the greatest finite number to ONNX Runtime, and none to the standard.
    is_finite = x.is_finite and np.isfinite(low)
    return g.apply("Clip", x, *(g.pick([bound, None]) if is_finite else bound for bound in (low, high)))


def choose(g: Graph, x: Value) -> Value:
    need(x.is_exact)
    comparison = g.pick(["Less", "LessOrEqual", "Greater", "GreaterOrEqual", "Equal"])
    return g.apply("Where", g.apply(comparison, x, g.partner(x)), x, g.partner(x))


def reduction(g: Graph, x: Value) -> Value:
    axis, keepdims = g.axis(x), g.pick([0, 1])
    op = g.pick(
        ["ReduceSum", "ReduceMean", "ReduceL1", "CumSum", "Softmax", "ReduceMax", "ReduceMin", "ArgMax"]
    )
    if op == "ArgMax":
        need(x.is_exact and not x.has_nan)
        last = g.pick([0, 1])
        return g.apply(g.pick([op, "ArgMin"]), x, axis=axis, keepdims=keepdims, select_last_index=last)
    if op in ("ReduceMax", "ReduceMin"):
        need(not x.has_nan)
        return g.apply(op, x, ints([axis]), keepdims=keepdims)
    need(x.is_exact and x.is_moderate)
    if op == "CumSum":
        return g.apply(op, x, ints(axis), exclusive=g.pick([0, 1]), reverse=g.pick([0, 1]), exact=False)
    if op == "Softmax":
        need(x.is_finite)
        return g.apply(g.pick([op, "LogSoftmax"]), x, axis=axis, exact=False)
    return g.apply(op, x, ints([axis]), keepdims=keepdims, exact=False)


def window(g: Graph, x: Value) -> Value:
    bounds = [0, 1, 2, 3, -1, -2, -3, 9, -9, -(2**63)]
    step = g.pick([1, 1, 2, 3, -1, -2])
    # Going backward, ONNX Runtime takes the greatest integer for the front.
    end = g.pick([*bounds, 2**63 - 1] if step > 0 else bounds)
    return g.apply("Slice", x, ints([g.pick(bounds)]), ints([end]), ints([g.axis(x)]), ints([step]))


def pad(g: Graph, x: Value) -> Value:
    mode = g.pick(["constant", "reflect", "edge", "wrap"])
    widths = [g.between(-1 if mode == "constant" else 0, 2) for _ in range(2)]
    return g.apply("Pad", x, ints(widths), g.scalar(x.dtype), ints([g.axis(x)]), mode=mode)


def movement(g: Graph, x: Value) -> Value:
    axis = g.axis(x)
    recipes = [
        lambda: g.apply("Transpose", x, perm=g.random.sample(range(x.rank), x.rank)),
        lambda: g.apply("Concat", x, g.pick(g.values), axis=axis),
        lambda: g.apply("Gather", x, ints(g.pick([0, -1, 1, [0, -1], [[1], [0]]])), axis=axis),
        lambda: g.apply("Reshape", x, ints(g.pick([[0, -1], [-1, 2], [0, 0, -1], [-1], [0, 1, -1, 2]]))),
        lambda: g.apply("Flatten", x, axis=axis),
        lambda: g.apply("Tile", x, ints([g.pick([1, 1, 2]) for _ in range(x.rank)])),
        lambda: g.apply("Expand", x, g.apply("Shape", g.pick(g.values))),
        lambda: g.apply("Trilu", x, ints(g.between(-2, 2)), upper=g.pick([0, 1])),
        lambda: g.apply("Squeeze", x),
    ]
    return g.random.choice(recipes)()


def selection(g: Graph, x: Value) -> Value:
    """Uses a size that data decides, which is often 1."""
    need(x.is_exact and not x.has_nan)
    flat = g.apply("Reshape", x, ints([-1]))
    chosen = g.apply("Equal", flat, g.apply(g.pick(["ReduceMax", "ReduceMin"]), flat))
    if g.pick([False, True]):
        places = g.apply("Squeeze", g.apply("NonZero", chosen))
        return g.apply("Gather", flat, places)
    return g.apply("Max", x, g.apply("Compress", flat, chosen))


def resize(g: Graph, x: Value) -> Value:
    need(x.rank == 4)
    mode = g.pick(["nearest", "nearest", "linear", "cubic"])
    attributes: dict[str, Any] = {"mode": mode, "coordinate_transformation_mode": g.pick(COORDINATES)}
    if mode == "nearest":
        attributes["nearest_mode"] = g.pick(["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"])
    else:
        # Whether a pixel of weight 0 spreads a NaN is open, and so is the rounding to an integer.
        need(x.dtype == np.float32 and x.is_finite and x.is_moderate)
        attributes["antialias"] = g.pick([0, 0, 1])
        attributes["exclude_outside"] = g.pick([0, 1]) if mode == "cubic" else 0
    attributes["exact"] = mode == "nearest"
    if g.pick([False, True]):
        return g.apply("Resize", x, None, floats([1, 1, g.pick(SCALES), g.pick(SCALES)]), **attributes)
    attributes["keep_aspect_ratio_policy"] = g.pick(["stretch", "stretch", "not_larger", "not_smaller"])
    sizes = ints([g.between(1, 9), g.between(1, 23)])
    return g.apply("Resize", x, None, None, sizes, axes=[2, 3], **attributes)


def slides(g: Graph, taps: Sequence[int]) -> dict[str, Any]:
    attributes: dict[str, Any] = {"strides": [g.between(1, 4) for _ in taps]}
    auto_pad = g.pick(["NOTSET", "NOTSET", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"])
    if auto_pad == "NOTSET":
        attributes["pads"] = [g.between(0, size - 1) for size in [*taps, *taps]]
    # ONNX Runtime leaves the dilations out of its automatic padding, against the standard.
    if not auto_pad.startswith("SAME"):
        attributes["dilations"] = [g.pick([1, 1, 2]) for _ in taps]
    return attributes | {"auto_pad": auto_pad}


def pool(g: Graph, x: Value) -> Value:
    need(x.rank == 4)
    taps = [g.between(1, 3), g.between(1, 4)]
    attributes = slides(g, taps)
    attributes["kernel_shape"] = taps
    attributes["ceil_mode"] = g.pick([0, 1])
    op = g.pick(["MaxPool", "AveragePool", "LpPool"])
    if op == "MaxPool":
        need(x.is_finite)
        return g.apply(op, x, **attributes)
    # Regrouped with the op before it, a sum that is not finite may be NaN or infinite.
    need(x.is_moderate and (x.is_exact or x.is_finite))
    is_disputed = attributes["ceil_mode"] and 2 in attributes.get("dilations", [])
    if op == "AveragePool" and not is_disputed:
        attributes["count_include_pad"] = g.pick([0, 1])
    return g.apply(op, x, exact=False, **attributes)


def product(g: Graph, x: Value) -> Value:
    need(x.rank == 4 and x.is_exact and x.is_moderate and x.is_float)
    op = g.pick(["Conv", "ConvTranspose", "MatMul"])
    if op == "MatMul":
        return g.apply(op, x, g.apply("Transpose", x, perm=[0, 1, 3, 2]), exact=False)
    taps = [g.between(1, 3), g.between(1, 3)]
    attributes = slides(g, taps)
    if attributes["auto_pad"].startswith("SAME"):
        # With longer strides ONNX Runtime's padding is negative, which the standard rules out.
        attributes["strides"] = [min(pair) for pair in zip(attributes["strides"], taps, strict=True)]
    return g.apply(op, x, g.numbers(x.dtype, [2, 2, *taps]), exact=False, **attributes)


def quantization(g: Graph, x: Value) -> Value:
    need(x.is_exact and x.dtype == np.float32 and not x.has_nan)
    scale, zero = floats(g.pick(SCALES) / 16), g.scalar(np.dtype(g.pick(["u1", "i1"])))
    return g.apply("DequantizeLinear", g.apply("QuantizeLinear", x, scale, zero), scale, zero)


RECIPES: list[Callable[[Graph, Value], Value]] = [
    *[arithmetic] * 3,
    *[resize, pool, reduction, movement] * 2,
    *[power, bits, exact_function, smooth_function, cast, clip, choose],
    *[window, pad, selection, product, quantization],
]


def random_case(seed: int) -> tuple[onnx.ModelProto, list[Run]]:
    """A model, and the runs to make on it. Most have named sizes, and a second run at other ones."""
    onnxruntime.set_default_logger_severity(4)
    g = Graph(seed)
    g.grow()
    x = g.values[0]
    read = {name for node in g.nodes for name in node.input}
    outputs = [value for value in g.values if value.name not in read or g.random.random() < 0.3]
    runs = [Run({"x": x.arrays[run]}, {y.name: y.arrays[run] for y in outputs}) for run in range(2)]
    has_fixed_sizes = g.random.random() < 0.3
    shape = x.arrays[1].shape if has_fixed_sizes else ("n", 2, "h", "w")
    model = model_of(g.nodes, [port(x, shape)], [y.name for y in outputs], g.stored)
    return model, runs[1:] if has_fixed_sizes else runs
