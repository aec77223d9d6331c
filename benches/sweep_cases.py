"""Each ONNX op at a size that models use. A case takes `n`, and its job grows in proportion to that."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from onnx import TensorProto
from sweep_graphs import (
    Fixed,
    Graph,
    below,
    body,
    boxes,
    codes,
    flags,
    ints,
    node,
    normal,
    op,
    reals,
    scalar,
    uniform,
    weight,
)

Case = Callable[[int], Graph]
FLOAT, BOOL, INT64 = TensorProto.FLOAT, TensorProto.BOOL, TensorProto.INT64
SCALE, ZERO, SIGNED_ZERO = scalar(0.05), scalar(30, np.uint8), scalar(0, np.int8)
CODE = (SCALE, ZERO)

#: These compute nothing, or only at import.
WITHOUT_WORK = "Constant Optional OptionalGetElement OptionalHasElement SequenceLength Shape Size"


def rows(n: int, dtype: Any = np.float32) -> np.ndarray:
    return normal(256 * n, 768, dtype=dtype)


def whole(n: int, dtype: Any = np.int32) -> np.ndarray:
    return below(100, 256 * n, 768, dtype=dtype) + dtype(1)


def image(n: int, channels: int = 64, side: int = 56) -> np.ndarray:
    return normal(1, channels, side * n, side)


def byte_image(n: int) -> np.ndarray:
    return below(200, 1, 64, 56 * n, 56, dtype=np.uint8)


def tokens(n: int, width: int = 384) -> np.ndarray:
    return normal(n, 128, width)


def each(names: str, make: Callable[[str, int], Graph], variant: str = "") -> dict[str, Case]:
    return {f"{name} {variant}".strip(): partial(make, name) for name in names.split()}


def conv(x: np.ndarray, filters: int, taps: int, group: int = 1, **attributes: Any) -> Graph:
    rank = x.ndim - 2
    kernel = weight(filters, x.shape[1] // group, *[taps] * rank)
    return op("Conv", x, kernel, weight(filters), group=group, pads=[taps // 2] * 2 * rank, **attributes)


def transposed(x: np.ndarray, filters: int, taps: int, stride: int, group: int = 1) -> Graph:
    rank = x.ndim - 2
    kernel = weight(x.shape[1], filters // group, *[taps] * rank)
    pads = [(taps - stride + 1) // 2] * 2 * rank
    return op("ConvTranspose", x, kernel, weight(filters), strides=[stride] * rank, pads=pads, group=group)


def resize(x: np.ndarray, scale: float, **attributes: Any) -> Graph:
    return op("Resize", x, None, reals(1, 1, scale, scale), **attributes)


def recurrent(name: str, n: int) -> Graph:
    gates = {"RNN": 1, "GRU": 3, "LSTM": 4}[name] * 128
    return op(name, normal(100 * n, 1, 128), weight(1, gates, 128), weight(1, gates, 128), hidden_size=128)


def suppression(count: int, classes: int, passing: float, most: int) -> Graph:
    scores = uniform(1, classes, count, low=0, high=1)
    return op(
        "NonMaxSuppression", boxes(count, 640, 90)[None], scores, ints(most), reals(0.5), reals(1 - passing)
    )


def wide_concat(n: int) -> Graph:
    operands: dict[str, Any] = {f"x{at}": normal(32, 1 + at % 7) for at in range(300 * n)}
    nodes = [node("Relu", name, f"{name}r") for name in operands]
    joined = node("Concat", " ".join(f"{name}r" for name in operands), "y", axis=1)
    return Graph([*nodes, joined], operands, ["y"])


def branch(n: int) -> Graph:
    then, otherwise = (body([node(name, "x", name)], {}, {name: FLOAT}) for name in ("Relu", "Neg"))
    test = [node("ReduceMax", "x", "most", keepdims=0), node("Greater", "most zero", "test")]
    chosen = node("If", "test", "y", then_branch=then, else_branch=otherwise)
    return Graph([*test, chosen], {"x": rows(n), "zero": scalar(0)}, ["y"])


def loop(n: int) -> Graph:
    steps = [node("Identity", "go", "again"), node("Add", "total x", "next"), node("Relu", "next", "kept")]
    step = body(
        steps, {"step": INT64, "go": BOOL, "total": FLOAT}, {"again": BOOL, "next": FLOAT, "kept": FLOAT}
    )
    operands: dict[str, Any] = {"x": normal(256), "count": scalar(200 * n, np.int64), "on": scalar(1, bool)}
    return Graph([node("Loop", "count on x", "last y", body=step)], operands, ["y"])


def loop_over_sequence(n: int) -> Graph:
    steps = [
        node("Identity", "go", "again"),
        node("Gather", "x step", "row"),
        node("Tanh", "row", "item"),
        node("SequenceInsert", "items item", "more"),
    ]
    step = body(steps, {"step": INT64, "go": BOOL}, {"again": BOOL})
    for side, name in ((step.input, "items"), (step.output, "more")):
        side.add(name=name).type.sequence_type.elem_type.tensor_type.elem_type = FLOAT
    nodes = [
        node("SequenceEmpty", "", "empty"),
        node("Loop", "count on empty", "all", body=step),
        node("ConcatFromSequence", "all", "y", axis=0, new_axis=1),
    ]
    count = 100 * n
    return Graph(
        nodes, {"x": normal(count, 256), "count": scalar(count, np.int64), "on": scalar(1, bool)}, ["y"]
    )


def scan(n: int) -> Graph:
    steps = [node("Add", "total row", "next"), node("Relu", "next", "kept")]
    step = body(steps, {"total": FLOAT, "row": FLOAT}, {"next": FLOAT, "kept": FLOAT})
    scanned = node("Scan", "start x", "last y", body=step, num_scan_inputs=1)
    return Graph([scanned], {"start": normal(256), "x": normal(200 * n, 256)}, ["y"])


def sequences(n: int) -> Graph:
    mapped = body([node("Relu", "item", "made")], {"item": FLOAT}, {"made": FLOAT})
    nodes = [
        node("SplitToSequence", "x part", "parts"),
        node("SequenceMap", "parts", "mapped", body=mapped),
        node("SequenceAt", "mapped first", "item0"),
        node("SequenceErase", "mapped first", "rest"),
        node("ConcatFromSequence", "rest", "joined", axis=0),
        node("SequenceConstruct", "joined item0", "pair"),
        node("ConcatFromSequence", "pair", "y", axis=0),
    ]
    return Graph(nodes, {"x": rows(n), "part": scalar(32, np.int64), "first": scalar(0, np.int64)}, ["y"])


def unpool(n: int) -> Graph:
    window: dict[str, Any] = {"kernel_shape": [2, 2], "strides": [2, 2]}
    nodes = [node("MaxPool", "x", "most at", **window), node("MaxUnpool", "most at", "y", **window)]
    return Graph(nodes, {"x": image(n)}, ["y"])


def shuffled(count: int) -> np.ndarray:
    return np.argsort(uniform(count))


UNARY = """Abs Acos Asin Asinh Atan Atanh Ceil Celu Clip Cos Cosh Dropout Elu Erf Exp Floor Gelu HardSigmoid
    HardSwish Identity IsInf IsNaN LeakyRelu Log Mish Neg Reciprocal Relu Round Selu Shrink Sigmoid Sign Sin
    Sinh Softplus Softsign Sqrt Tan Tanh ThresholdedRelu Flatten com.microsoft.Gelu com.microsoft.FastGelu
    com.microsoft.QuickGelu"""
BINARY = "Add Div Equal Greater GreaterOrEqual Less LessOrEqual Max Mean Min Mul PRelu Sub Sum"
REDUCTIONS = """ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd
    ReduceSum ReduceSumSquare"""

POINTWISE: dict[str, Case] = {
    **each(UNARY, lambda name, n: op(name, uniform(256 * n, 768))),
    **each(BINARY, lambda name, n: op(name, rows(n), rows(n))),
    **each("Add Mul Less", lambda name, n: op(name, rows(n, np.float64), rows(n, np.float64)), "f64"),
    **each(
        "Exp Log Sigmoid Sqrt Tanh", lambda name, n: op(name, uniform(256 * n, 768).astype(np.float64)), "f64"
    ),
    **each("Add Mul Div Equal", lambda name, n: op(name, whole(n, np.int64), whole(n, np.int64)), "i64"),
    **each("BitwiseAnd BitwiseOr BitwiseXor Mod", lambda name, n: op(name, whole(n), whole(n))),
    **each("And Or Xor", lambda name, n: op(name, flags(256 * n, 768), flags(256 * n, 768))),
    **each(
        "Swish Expm1 Log1p", lambda name, n: op(name, uniform(256 * n, 768), opset=24 + 5 * (name != "Swish"))
    ),
    **each("SwiGLU GeGLU", lambda name, n: op(name, rows(n), rows(n), opset=29)),
    "Acosh": lambda n: op("Acosh", uniform(256 * n, 768, low=1, high=9)),
    "Add f16": lambda n: op("Add", rows(n, np.float16), rows(n, np.float16)),
    "Add to colours": lambda n: op("Add", normal(1, 224 * n, 224, 3), weight(3)),
    "BitCast": lambda n: op("BitCast", rows(n), to=TensorProto.INT32, opset=26),
    "BitShift": lambda n: op("BitShift", whole(n, np.uint32), whole(n, np.uint32) % 8, direction="LEFT"),
    "BitwiseNot": lambda n: op("BitwiseNot", whole(n)),
    "Cast to f16": lambda n: op("Cast", rows(n), to=TensorProto.FLOAT16),
    "Cast to i32": lambda n: op("Cast", rows(n), to=TensorProto.INT32),
    "Cast to i64": lambda n: op("Cast", rows(n), to=INT64),
    "Cast to u8": lambda n: op("Cast", uniform(256 * n, 768, high=250), to=TensorProto.UINT8),
    "Cast from i64": lambda n: op("Cast", whole(n, np.int64), to=FLOAT),
    "CastLike": lambda n: op("CastLike", whole(n, np.uint8), scalar(0)),
    "Mod f32": lambda n: op("Mod", rows(n), uniform(256 * n, 768), fmod=1),
    "Not": lambda n: op("Not", flags(256 * n, 768)),
    "Pow": lambda n: op("Pow", uniform(256 * n, 768), rows(n)),
    "Pow by 3": lambda n: op("Pow", rows(n), scalar(3)),
    "Where": lambda n: op("Where", flags(256 * n, 768), rows(n), rows(n)),
    "com.microsoft.BiasGelu": lambda n: op("com.microsoft.BiasGelu", rows(n), weight(768)),
}

ROWS: dict[str, Case] = {
    **each(REDUCTIONS, lambda name, n: op(name, uniform(256 * n, 768, low=0.99, high=1.01), ints(1))),
    **each("ReduceMax ReduceSum", lambda name, n: op(name, rows(n), ints(0)), "first axis"),
    **each("ReduceMax ReduceSum", lambda name, n: op(name, rows(n)), "all"),
    **each("ReduceMax ReduceSum", lambda name, n: op(name, normal(50000 * n, 4), ints(1)), "short rows"),
    **each(
        "ArgMax ArgMin Hardmax LogSoftmax LpNormalization Softmax", lambda name, n: op(name, rows(n), axis=1)
    ),
    **each("ArgMax Softmax", lambda name, n: op(name, image(n, 21, 128), axis=1), "channels"),
    **each("ArgMax Softmax", lambda name, n: op(name, normal(50000 * n, 2), axis=1), "short rows"),
    "ReduceSum f64": lambda n: op("ReduceSum", rows(n, np.float64), ints(1)),
    "ReduceSum i64": lambda n: op("ReduceSum", whole(n, np.int64), ints(1)),
    "CumSum": lambda n: op("CumSum", rows(n), scalar(1, np.int64)),
    "CumSum first axis": lambda n: op("CumSum", rows(n), scalar(0, np.int64)),
    "CumProd": lambda n: op(
        "CumProd", uniform(256 * n, 768, low=0.99, high=1.01), scalar(1, np.int64), opset=26
    ),
    "LogCumSumExp": lambda n: op("LogCumSumExp", rows(n), axis=1, opset=29),
    "TopK": lambda n: op("TopK", normal(1, 151936 * n), ints(50), outputs=2),
    "TopK of each row": lambda n: op("TopK", normal(1024 * n, 64), ints(4), outputs=2),
    "TopK of all": lambda n: op("TopK", rows(n), ints(768), outputs=2),
    "Unique": lambda n: op("Unique", below(1000, 20000 * n), outputs=4),
    **each(
        "NegativeLogLikelihoodLoss SoftmaxCrossEntropyLoss",
        lambda name, n: op(name, rows(n), below(768, 256 * n)),
    ),
    **each("LayerNormalization RMSNormalization", lambda name, n: op(name, rows(n), weight(768))),
    "SimplifiedLayerNormalization": lambda n: op("SimplifiedLayerNormalization", rows(n), weight(768)),
    **each(
        "com.microsoft.SkipLayerNormalization com.microsoft.SkipSimplifiedLayerNormalization",
        lambda name, n: op(name, tokens(n), tokens(n), weight(384)),
    ),
    "BatchNormalization": lambda n: op(
        "BatchNormalization", image(n), weight(64), weight(64), weight(64), Fixed(uniform(64))
    ),
    "GroupNormalization": lambda n: op("GroupNormalization", image(n), weight(64), weight(64), num_groups=8),
    "InstanceNormalization": lambda n: op("InstanceNormalization", image(n), weight(64), weight(64)),
    "LRN": lambda n: op("LRN", image(n), size=5),
    "MeanVarianceNormalization": lambda n: op("MeanVarianceNormalization", image(n)),
}

MOVEMENT: dict[str, Case] = {
    **{
        f"Pad {mode}": partial(
            lambda mode, n: op("Pad", image(n), ints(0, 0, 3, 3, 0, 0, 3, 3), mode=mode), mode
        )
        for mode in ("constant", "reflect", "edge", "wrap")
    },
    "CenterCropPad": lambda n: op("CenterCropPad", image(n), ints(48 * n, 64), axes=[2, 3]),
    "Compress": lambda n: op("Compress", rows(n), flags(256 * n), axis=0),
    "Compress flat": lambda n: op("Compress", normal(200000 * n), flags(200000 * n)),
    "Concat": lambda n: op("Concat", image(n), image(n), axis=1),
    "Concat columns": lambda n: op("Concat", *(normal(50000 * n, 1) for _ in range(4)), axis=1),
    "Concat wide": wide_concat,
    "ConstantOfShape": lambda n: op("ConstantOfShape", np.array([256 * n, 768])),
    "DepthToSpace": lambda n: op("DepthToSpace", image(n), blocksize=2),
    "DepthToSpace CRD": lambda n: op("DepthToSpace", image(n, 48), blocksize=4, mode="CRD"),
    "Expand": lambda n: op("Expand", normal(256 * n, 1), ints(256 * n, 768)),
    "EyeLike": lambda n: op("EyeLike", rows(n)),
    "Gather": lambda n: op("Gather", weight(5000, 768), below(5000, 256 * n)),
    "Gather columns": lambda n: op("Gather", rows(n), below(768, 512), axis=1),
    "GatherElements": lambda n: op("GatherElements", rows(n), below(768, 256 * n, 768), axis=1),
    "GatherND": lambda n: op("GatherND", normal(100, 100, 64), below(100, 3000 * n, 2)),
    "NonZero": lambda n: op("NonZero", flags(256 * n, 768)),
    "NonZero sparse": lambda n: op("NonZero", uniform(256 * n, 768) > 0.899),
    "OneHot": lambda n: op("OneHot", below(768, 256 * n), ints(768), reals(0, 1)),
    "Range": lambda n: op("Range", np.array(0), np.array(200000 * n), np.array(1)),
    "Reshape": lambda n: op("Reshape", rows(n), ints(-1, 12, 64)),
    "ReverseSequence": lambda n: op("ReverseSequence", normal(100, 8 * n, 256), below(100, 8 * n) + 1),
    "Scatter": lambda n: op("Scatter", rows(n), below(768, 256 * n, 1), normal(256 * n, 1), axis=1, opset=10),
    "ScatterElements": lambda n: op(
        "ScatterElements", rows(n), below(768, 256 * n, 768), rows(n), axis=1, reduction="add"
    ),
    "ScatterND": lambda n: op(
        "ScatterND", rows(n), shuffled(256 * n)[::2, None].copy(), normal(128 * n, 768)
    ),
    "ScatterND add": lambda n: op("ScatterND", rows(n), below(256, 256 * n, 1), rows(n), reduction="add"),
    "Slice": lambda n: op("Slice", rows(n), ints(100), ints(700), ints(1)),
    "Slice every other": lambda n: op(
        "Slice", image(n), ints(0, 0), ints(9999, 9999), ints(2, 3), ints(2, 2)
    ),
    "Slice backwards": lambda n: op("Slice", rows(n), ints(-1), ints(-9999), ints(1), ints(-1)),
    "SpaceToDepth": lambda n: op("SpaceToDepth", image(n), blocksize=2),
    "Split": lambda n: op("Split", rows(n), axis=1, num_outputs=3, outputs=3),
    "Squeeze": lambda n: op("Squeeze", image(n), ints(0)),
    "TensorScatter": lambda n: op(
        "TensorScatter", normal(1, 8, 512 * n, 64), normal(1, 8, 4, 64), below(9, 1), opset=24
    ),
    "Tile": lambda n: op("Tile", normal(128 * n, 192), ints(2, 4)),
    "Transpose": lambda n: op("Transpose", rows(n)),
    "Transpose heads": lambda n: op("Transpose", normal(n, 256, 12, 64), perm=[0, 2, 1, 3]),
    "Transpose to planes": lambda n: op("Transpose", normal(224 * n, 224, 3), perm=[2, 0, 1]),
    "Transpose to pixels": lambda n: op("Transpose", normal(3, 224 * n, 224), perm=[1, 2, 0]),
    "Trilu": lambda n: op("Trilu", normal(n, 512, 512)),
    "Unsqueeze": lambda n: op("Unsqueeze", rows(n), ints(0)),
}

IMAGES: dict[str, Case] = {
    "Conv": lambda n: conv(image(n), 64, 3),
    "Conv 1x1": lambda n: conv(image(n), 64, 1),
    "Conv stem": lambda n: conv(image(n, 3, 224), 32, 3, strides=[2, 2]),
    "Conv one channel": lambda n: conv(image(n, 1, 256), 1, 5),
    "Conv to colours": lambda n: conv(image(n, 32, 128), 3, 3),
    "Conv few channels": lambda n: conv(image(n, 8, 128), 8, 3),
    "Conv grouped": lambda n: conv(image(n, 128, 28), 128, 3, group=32),
    "Conv depthwise": lambda n: conv(image(n), 64, 3, group=64),
    "Conv depthwise colours": lambda n: conv(image(n, 3, 300), 3, 5, group=3),
    "Conv depthwise doubled": lambda n: conv(image(n, 32), 64, 3, group=32),
    "Conv 1-D": lambda n: conv(normal(1, 64, 2000 * n), 64, 7),
    "Conv 1-D to one": lambda n: conv(normal(1, 32, 20000 * n), 1, 7),
    "Conv 3-D": lambda n: conv(normal(1, 3, 8 * n, 32, 32), 16, 3),
    "ConvTranspose": lambda n: transposed(image(n, 64, 28), 32, 4, 2),
    "ConvTranspose 2x2": lambda n: transposed(image(n), 32, 2, 2),
    "ConvTranspose to one": lambda n: transposed(image(n, 24, 128), 1, 2, 2),
    "ConvTranspose to colours": lambda n: transposed(image(n), 3, 4, 2),
    "ConvTranspose depthwise": lambda n: transposed(image(n, 32), 32, 4, 2, group=32),
    "ConvTranspose 1-D": lambda n: transposed(normal(1, 128, 200 * n), 64, 16, 8),
    "ConvTranspose 3-D": lambda n: transposed(normal(1, 3, 8 * n, 16, 16), 16, 3, 2),
    "CausalConvWithState": lambda n: op(
        "CausalConvWithState", normal(1, 512, 256 * n), weight(512, 1, 4), outputs=2, opset=27
    ),
    "DeformConv": lambda n: op(
        "DeformConv", image(n, 32, 28), weight(32, 32, 3, 3), image(n, 18, 28), pads=[1] * 4
    ),
    "com.microsoft.FusedConv": lambda n: op(
        "com.microsoft.FusedConv", image(n), weight(64, 64, 3, 3), activation="Relu"
    ),
    **each(
        "AveragePool LpPool MaxPool", lambda name, n: op(name, image(n), kernel_shape=[2, 2], strides=[2, 2])
    ),
    **each(
        "AveragePool MaxPool",
        lambda name, n: op(name, image(n), kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4),
        "padded",
    ),
    "MaxPool 9x9": lambda n: op("MaxPool", image(n, 128, 20), kernel_shape=[9, 9], pads=[4] * 4),
    "MaxPool 3-D": lambda n: op(
        "MaxPool", normal(1, 16, 16 * n, 32, 32), kernel_shape=[2] * 3, strides=[2] * 3
    ),
    **each("GlobalAveragePool GlobalMaxPool", lambda name, n: op(name, image(n))),
    "GlobalAveragePool 7x7": lambda n: op("GlobalAveragePool", normal(n, 2048, 7, 7)),
    "GlobalLpPool": lambda n: op("GlobalLpPool", image(n), opset=21),
    "MaxUnpool": unpool,
    "Col2Im": lambda n: op(
        "Col2Im", normal(1, 16 * 9, 56 * n * 56), ints(56 * n, 56), ints(3, 3), pads=[1] * 4
    ),
    "Col2Im with a stride": lambda n: op(
        "Col2Im", normal(1, 16 * 16, 28 * n * 28), ints(56 * n, 56), ints(4, 4), pads=[1] * 4, strides=[2, 2]
    ),
    "Resize nearest": lambda n: resize(
        image(n), 2, coordinate_transformation_mode="asymmetric", nearest_mode="floor"
    ),
    "Resize nearest by 8": lambda n: resize(image(n, 24, 20), 8),
    "Resize nearest by 1.5": lambda n: resize(image(n), 1.5),
    "Resize linear": lambda n: resize(image(n), 2, mode="linear"),
    "Resize cubic": lambda n: resize(image(n, 3, 224), 1.5, mode="cubic"),
    "Resize antialias": lambda n: resize(image(n, 3, 512), 0.25, mode="linear", antialias=1),
    "Upsample": lambda n: op("Upsample", image(n), reals(1, 1, 2, 2), opset=9),
    "AffineGrid": lambda n: op("AffineGrid", normal(n, 2, 3), ints(n, 3, 224, 224)),
    "GridSample": lambda n: op("GridSample", image(1, 32), uniform(1, 56 * n, 56, 2, low=-1, high=1)),
    "RoiAlign": lambda n: op(
        "RoiAlign",
        image(1, 256, 50),
        boxes(50 * n, 50, 20),
        below(1, 50 * n),
        output_height=7,
        output_width=7,
        sampling_ratio=2,
        opset=16,
    ),
    "RoiAlign adaptive": lambda n: op(
        "RoiAlign",
        image(1, 256, 50),
        boxes(50 * n, 50, 30),
        below(1, 50 * n),
        output_height=7,
        output_width=7,
        opset=16,
    ),
    "NonMaxSuppression": lambda n: suppression(8400 * n, 80, 0.0003, 100 * n),
    "NonMaxSuppression of proposals": lambda n: suppression(1000 * n, 1, 1, 300),
}

PRODUCTS: dict[str, Case] = {
    "MatMul": lambda n: op("MatMul", rows(n), weight(768, 768)),
    "MatMul by a vector": lambda n: op("MatMul", rows(n), normal(768)),
    "MatMul of one row": lambda n: op("MatMul", normal(1, 768), weight(768, 768 * n)),
    "MatMul small batches": lambda n: op("MatMul", normal(5000 * n, 4, 4), normal(5000 * n, 4, 4)),
    "MatMul f64": lambda n: op(
        "MatMul", normal(256 * n, 256, dtype=np.float64), weight(256, 256, dtype=np.float64)
    ),
    "MatMul i32": lambda n: op(
        "MatMul", below(9, 128 * n, 256, dtype=np.int32), codes(256, 256, dtype=np.int32)
    ),
    "Gemm": lambda n: op("Gemm", rows(n), weight(768, 768), weight(768), transB=1),
    "Einsum": lambda n: op(
        "Einsum", normal(n, 128, 12, 64), normal(n, 128, 12, 64), equation="bqhd,bkhd->bhqk"
    ),
    "GroupedMatMul": lambda n: op(
        "GroupedMatMul", normal(16 * n, 256), weight(8, 256, 256), below(8, 16 * n, 2), opset=29
    ),
    "Det": lambda n: op("Det", normal(1000 * n, 4, 4)),
    "Det of large matrices": lambda n: op("Det", normal(4 * n, 64, 64) / np.float32(5)),
    "MatMul by columns that vary": lambda n: op("Gemm", normal(2, 768), normal(768 * n, 768), transB=1),
    "com.microsoft.FusedGemm": lambda n: op(
        "com.microsoft.FusedGemm", rows(n), weight(768, 768), weight(768), activation="Relu"
    ),
    "com.microsoft.FusedMatMul": lambda n: op(
        "com.microsoft.FusedMatMul", rows(n), weight(768, 768), alpha=0.5
    ),
    **each("GRU LSTM RNN", recurrent),
    "Attention": lambda n: op("Attention", tokens(n), tokens(n), tokens(n), q_num_heads=6, kv_num_heads=6),
    "ai.onnx.preview.FlexAttention": lambda n: op(
        "ai.onnx.preview.FlexAttention", *(normal(n, 6, 128, 64) for _ in range(3))
    ),
    "LinearAttention": lambda n: op(
        "LinearAttention",
        *(normal(1, 64 * n, 256) / np.float32(8) for _ in range(3)),
        *(None, -uniform(1, 64 * n, 4), uniform(1, 64 * n, 4)),
        q_num_heads=4,
        kv_num_heads=4,
        outputs=2,
        opset=27,
    ),
    "com.microsoft.Attention": lambda n: op(
        "com.microsoft.Attention", tokens(n), weight(384, 1152), weight(1152), num_heads=6
    ),
    "com.microsoft.MultiHeadAttention": lambda n: op(
        "com.microsoft.MultiHeadAttention", tokens(n), tokens(n), tokens(n), num_heads=6
    ),
    "com.microsoft.GroupQueryAttention": lambda n: op(
        "com.microsoft.GroupQueryAttention",
        *(tokens(n), tokens(n, 128), tokens(n, 128), None, None),
        *(np.full(n, 127, np.int32), scalar(128, np.int32)),
        num_heads=6,
        kv_num_heads=2,
        outputs=3,
    ),
    "RotaryEmbedding": lambda n: op(
        "RotaryEmbedding", normal(n, 12, 256, 64), weight(256, 32), weight(256, 32), below(256, n, 256)
    ),
    "com.microsoft.RotaryEmbedding": lambda n: op(
        "com.microsoft.RotaryEmbedding",
        *(normal(n, 12, 256, 64), below(256, n, 256), weight(256, 32), weight(256, 32)),
        interleaved=1,
    ),
    "com.microsoft.EmbedLayerNormalization": lambda n: op(
        "com.microsoft.EmbedLayerNormalization",
        *(below(5000, n, 256, dtype=np.int32), None, weight(5000, 384), weight(256, 384), None),
        *(weight(384), weight(384)),
    ),
}

QUANTIZED: dict[str, Case] = {
    **each("QuantizeLinear com.microsoft.QuantizeLinear", lambda name, n: op(name, rows(n), *CODE)),
    **each(
        "DequantizeLinear com.microsoft.DequantizeLinear", lambda name, n: op(name, whole(n, np.uint8), *CODE)
    ),
    **each(
        "com.microsoft.QLinearAdd com.microsoft.QLinearMul",
        lambda name, n: op(name, byte_image(n), *CODE, byte_image(n), *CODE, *CODE),
    ),
    **each(
        """com.microsoft.QLinearLeakyRelu com.microsoft.QLinearSigmoid
        com.microsoft.QLinearGlobalAveragePool""",
        lambda name, n: op(name, byte_image(n), *CODE, *CODE),
    ),
    "DynamicQuantizeLinear": lambda n: op("DynamicQuantizeLinear", rows(n), outputs=3),
    "MatMulInteger": lambda n: op("MatMulInteger", whole(n, np.uint8), codes(768, 768), ZERO),
    "QLinearMatMul": lambda n: op(
        "QLinearMatMul", whole(n, np.uint8), *CODE, codes(768, 768), SCALE, SIGNED_ZERO, scalar(20), ZERO
    ),
    "ConvInteger": lambda n: op("ConvInteger", byte_image(n), codes(64, 64, 3, 3, dtype=np.uint8), ZERO),
    "QLinearConv": lambda n: op(
        "QLinearConv", byte_image(n), *CODE, codes(64, 64, 3, 3), SCALE, SIGNED_ZERO, scalar(20), ZERO
    ),
    "com.microsoft.DynamicQuantizeMatMul": lambda n: op(
        "com.microsoft.DynamicQuantizeMatMul", rows(n), codes(768, 768), SCALE
    ),
    "com.microsoft.MatMulIntegerToFloat": lambda n: op(
        "com.microsoft.MatMulIntegerToFloat", whole(n, np.uint8), codes(768, 768), SCALE, SCALE, ZERO
    ),
    "com.microsoft.QGemm": lambda n: op(
        "com.microsoft.QGemm", whole(n, np.uint8), *CODE, codes(768, 768), SCALE, SIGNED_ZERO
    ),
    "com.microsoft.MatMulNBits": lambda n: op(
        "com.microsoft.MatMulNBits",
        *(normal(1, 2048), codes(1024 * n, 64, 16, dtype=np.uint8), weight(1024 * n, 64)),
        K=2048,
        N=1024 * n,
        block_size=32,
    ),
    "com.microsoft.MatMulBnb4": lambda n: op(
        "com.microsoft.MatMulBnb4",
        *(normal(1, 2048), codes(256 * n * 1024, dtype=np.uint8), weight(256 * n * 32)),
        K=2048,
        N=256 * n,
        block_size=64,
        quant_type=1,
    ),
    "com.microsoft.DynamicQuantizeLSTM": lambda n: op(
        "com.microsoft.DynamicQuantizeLSTM",
        *(uniform(100 * n, 1, 128, low=-1), codes(1, 128, 512), codes(1, 128, 512), *[None] * 5),
        *(reals(1e-3), Fixed(np.array([30], np.int8))) * 2,
        hidden_size=128,
    ),
    "com.microsoft.QEmbedLayerNormalization": lambda n: op(
        "com.microsoft.QEmbedLayerNormalization",
        *(below(5000, n, 256, dtype=np.int32), below(2, n, 256, dtype=np.int32)),
        *(codes(*shape, dtype=np.uint8) for shape in ((5000, 384), (256, 384), (2, 384), (384,), (384,))),
        *(None, *[SCALE] * 5, *[ZERO] * 5),
        outputs=2,
    ),
    "Pack": lambda n: op("Pack", below(16, 256 * n, 768, dtype=np.uint8), bits=4, opset=29),
    "Unpack": lambda n: op(
        "Unpack", below(256, 256 * n, 384, dtype=np.uint8), scalar(768, np.int64), bits=4, opset=29
    ),
    "com.microsoft.GatherBlockQuantized": lambda n: op(
        "com.microsoft.GatherBlockQuantized",
        *(codes(5000, 384, dtype=np.uint8), below(5000, 256 * n), weight(5000, 24)),
        block_size=32,
    ),
    "com.microsoft.QAttention": lambda n: op(
        "com.microsoft.QAttention",
        *(below(60, n, 128, 384, dtype=np.uint8), codes(384, 1152), weight(1152), scalar(1e-3), scalar(1e-3)),
        num_heads=6,
    ),
    "com.microsoft.QLinearAveragePool": lambda n: op(
        "com.microsoft.QLinearAveragePool", byte_image(n), *CODE, *CODE, kernel_shape=[2, 2], strides=[2, 2]
    ),
    "com.microsoft.QLinearConcat": lambda n: op(
        "com.microsoft.QLinearConcat", scalar(0.1), ZERO, byte_image(n), *CODE, byte_image(n), *CODE, axis=1
    ),
    "com.microsoft.QLinearSoftmax": lambda n: softmax_of_codes(whole(n, np.uint8)),
    "com.microsoft.QLinearWhere": lambda n: op(
        "com.microsoft.QLinearWhere",
        *(flags(256 * n, 768), whole(n, np.uint8), *CODE, whole(n, np.uint8), *CODE, scalar(0.1), ZERO),
    ),
}


def softmax_of_codes(x: np.ndarray) -> Graph:
    graph = op("com.microsoft.QLinearSoftmax", x, *CODE, scalar(1 / 256), scalar(0, np.uint8), axis=-1)
    # This op has an attribute of the same name as the model's own opset.
    graph.nodes[0].attribute.extend(node("", "", "", opset=13).attribute)
    return graph


OTHERS: dict[str, Case] = {
    "DFT": lambda n: op("DFT", normal(32 * n, 1024, 1)),
    "DFT long": lambda n: op("DFT", normal(1, 4000 * n, 2)),
    "DFT prime": lambda n: op("DFT", normal(1, {1: 4001, 10: 40009}[n], 2)),
    "STFT": lambda n: op("STFT", normal(1, 16000 * n, 1), scalar(160, np.int64), Fixed(uniform(400))),
    "STFT of 2048": lambda n: op(
        "STFT", normal(1, 44100 * n, 1), scalar(512, np.int64), Fixed(uniform(2048))
    ),
    **each("BlackmanWindow HammingWindow HannWindow", lambda name, n: op(name, np.array(2048 * n))),
    "MelWeightMatrix": lambda n: op(
        "MelWeightMatrix", np.array(80), np.array(400 * n), np.array(16000), scalar(0), scalar(7000)
    ),
    **each(
        "Bernoulli RandomNormalLike RandomUniformLike",
        lambda name, n: op(name, uniform(256 * n, 768), opset=21),
    ),
    **each("RandomNormal RandomUniform", lambda name, n: op(name, shape=[256 * n, 768], opset=21)),
    "Multinomial": lambda n: op("Multinomial", rows(n), sample_size=4, opset=21),
    "If": branch,
    "Loop": loop,
    "Loop over a sequence": loop_over_sequence,
    "Scan": scan,
    "SplitToSequence and back": sequences,
}

CASES = POINTWISE | ROWS | MOVEMENT | IMAGES | PRODUCTS | QUANTIZED | OTHERS
