"""Cases that the standard's tests lack: `com.microsoft` ops, old opsets, and graphs of several nodes.

They hold no expected values. ONNX Runtime supplies those.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
import onnxruntime  # type: ignore[import-untyped, unused-ignore]
from numpy.typing import NDArray

Array = NDArray[Any]
RANDOM = np.random.default_rng(4)


@dataclass
class Case:
    name: str
    model: onnx.ModelProto
    inputs: dict[str, Array]


def open_session(model: onnx.ModelProto) -> onnxruntime.InferenceSession:
    """ONNX Runtime, with each op as it is written."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    return onnxruntime.InferenceSession(model.SerializeToString(), options)


def normal(*shape: int) -> Array:
    return RANDOM.standard_normal(shape).astype(np.float32)


def codes(dtype: str, *shape: int) -> Array:
    """Bytes within 7 bits, since ONNX Runtime's sums of full ones saturate on some processors."""
    return np.asarray(RANDOM.integers(*((0, 127) if dtype == "u1" else (-63, 63)), shape), dtype)


def scales(*shape: int) -> Array:
    """Powers of two, so that no rounding of a product moves a code."""
    return np.asarray(2.0 ** RANDOM.integers(-6, -3, shape), np.float32)


def ints(values: Any, dtype: str = "i8") -> Array:
    return np.array(values, dtype)


def floats(values: Any) -> Array:
    return np.array(values, np.float32)


def graph(name: str, nodes: list[onnx.NodeProto], outputs: list[str], opset: int, **values: Array) -> Case:
    """Values whose names start with `x` are inputs, and the others are initializers."""
    inputs = {key: value for key, value in values.items() if key.startswith("x")}
    ports = [
        onnx.helper.make_tensor_value_info(key, onnx.helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        for key, x in inputs.items()
    ]
    stored = [onnx.numpy_helper.from_array(value, key) for key, value in values.items() if key not in inputs]
    body = onnx.helper.make_graph(nodes, name, ports, [onnx.ValueInfoProto(name=y) for y in outputs], stored)
    opsets = [onnx.helper.make_opsetid("", opset), onnx.helper.make_opsetid("com.microsoft", 1)]
    return Case(name, onnx.helper.make_model(body, opset_imports=opsets, ir_version=10), inputs)


def op(name: str, *operands: Array | None, outputs: str = "y", version: int = 21, **attributes: Any) -> Case:
    """One node, named `[ms.]Op[_variant]`. Its first operand is an input. An output `-` is left out."""
    names = ["" if value is None else f"{'w' if at else 'x'}{at}" for at, value in enumerate(operands)]
    results = [y.strip("-") for y in outputs.split()]
    kind, domain = name.removeprefix("ms.").split("_")[0], "com.microsoft" if name.startswith("ms.") else ""
    node = onnx.helper.make_node(kind, names, results, domain=domain, **attributes)
    values = {key: value for key, value in zip(names, operands, strict=True) if value is not None}
    return graph(name, [node], [y for y in results if y], version, **values)


def text(name: str, source: str, opset: int = 21, **values: Array) -> Case:
    """Nodes in the syntax of `onnx.parser`. Those of their results that start with `y` are outputs."""
    nodes = list(onnx.parser.parse_graph(f"g () => () {{ {source} }}").node)
    outputs = [y for node in nodes for y in node.output if y.startswith("y")]
    return graph(name, nodes, outputs, opset, **values)


def fused_ops() -> Iterator[Case]:
    x, row, matrix = normal(2, 5, 16), normal(16), normal(16, 8)
    yield op("ms.BiasGelu", x, row)
    yield op("ms.FastGelu", x, row)
    yield op("ms.Gelu", x)
    yield op("ms.QuickGelu", x, alpha=1.3)
    yield op("ms.FusedMatMul", x, normal(2, 7, 16), alpha=0.5, transB=1)
    yield op("ms.FusedMatMul_batch", normal(5, 2, 3, 4), normal(2, 3, 5, 6), transA=1, transBatchA=1)
    yield op("ms.FusedGemm", x[0], matrix, normal(8), activation="LeakyRelu", activation_alpha=0.2)
    clip: dict[str, Any] = {"activation": "Clip", "activation_params": [0.0, 2.0]}
    yield op("ms.FusedConv", normal(1, 3, 6, 6), normal(4, 3, 3, 3), normal(4), **clip)
    yield op("SimplifiedLayerNormalization", x, row, epsilon=1e-3)
    skip, bias = normal(2, 5, 16), normal(16)
    yield op("ms.SkipLayerNormalization", x, skip, row, normal(16), bias, outputs="y - - sum")
    yield op("ms.SkipLayerNormalization_shared", x, skip[0], row, epsilon=0.1)
    yield op("ms.SkipSimplifiedLayerNormalization", x, skip, row, bias, outputs="y - - sum")
    ids, mask = ints([[1, 5, 2], [8, 0, 3]], "i4"), ints([[1, 1, 1], [1, 1, 0]], "i4")
    tables = normal(9, 16), normal(4, 16), normal(2, 16)
    yield op("ms.EmbedLayerNormalization", ids, ids % 2, *tables, row, bias, mask, outputs="y lengths sum")


def attention_ops() -> Iterator[Case]:
    x, k, v, projection = normal(2, 3, 32), normal(2, 5, 32), normal(2, 5, 32), normal(32, 96) / 6
    masks = {
        "none": None,
        "lengths": ints([3, 2], "i4"),
        "ends_and_starts": ints([3, 3, 0, 1], "i4"),
        "keys": ints([[1, 1, 1], [1, 0, 1]], "i4"),
        "pairs": ints([[[1, 0, 1], [1, 1, 0], [0, 1, 1]]] * 2, "i4"),
    }
    for name, mask in masks.items():
        yield op(f"ms.Attention_{name}", x, projection, normal(96), mask, num_heads=2)
    inputs: list[Array | None] = [x, projection, normal(96), None, normal(2, 2, 2, 4, 16)]
    yield op("ms.Attention_past", *inputs, outputs="y present", num_heads=2, unidirectional=1)
    inputs = [x, projection[:, :48], normal(48), None, None, normal(1, 2, 3, 3)]
    yield op("ms.Attention_sizes", *inputs, num_heads=2, qkv_hidden_sizes=[8, 8, 32], scale=0.2)

    inputs = [x, k, v, normal(96), ints([[1, 1, 0, 1, 1], [1, 1, 1, 0, 0]], "i4"), normal(2, 1, 3, 5)]
    yield op("ms.MultiHeadAttention", *inputs, num_heads=2)
    yield op("ms.MultiHeadAttention_heads", x, normal(2, 2, 5, 16), normal(2, 2, 5, 16), num_heads=2)
    inputs = [x, k[:, :3], v[:, :3], None, None, None, normal(2, 2, 4, 16), normal(2, 2, 4, 16)]
    yield op("ms.MultiHeadAttention_past", *inputs, outputs="y k v", num_heads=2, unidirectional=1)

    angles = normal(12, 8)
    cos, sin = np.cos(angles), np.sin(angles)
    yield op("ms.RotaryEmbedding", x, ints([[0, 1, 2], [7, 5, 6]]), cos, sin)
    yield op("ms.RotaryEmbedding_offset", normal(2, 2, 3, 16), ints([4]), cos, sin, interleaved=1)
    inputs = [x, ints([4]), cos[:, :4], sin[:, :4]]
    yield op("ms.RotaryEmbedding_part", *inputs, num_heads=2, rotary_embedding_dim=8)

    variants: dict[str, dict[str, Any]] = {
        "plain": {},
        "rotary": {"do_rotary": 1},
        "window": {"local_window_size": 2, "do_rotary": 1, "rotary_interleaved": 1},
        "softcap": {"softcap": 1.5, "scale": 0.4},
    }
    for name, attributes in variants.items():
        for new, old in (3, 0), (1, 4), (2, 3):
            qkv: list[Array | None] = [normal(1, new, 64), normal(1, new, 32), normal(1, new, 32)]
            qkv = [normal(1, new, 128), None, None] if name == "rotary" else qkv
            past = [normal(1, 2, old, 16), normal(1, 2, old, 16)]
            inputs = [*qkv, *past, ints([old + new - 1], "i4"), ints(old + new, "i4")]
            inputs += [cos, sin] if "do_rotary" in attributes else []
            attributes |= {"outputs": "y k v", "num_heads": 4, "kv_num_heads": 2}
            yield op(f"ms.GroupQueryAttention_{name}_{old}", *inputs, **attributes)


def quantized_ops() -> Iterator[Case]:
    a, b, step = codes("u1", 2, 5, 40), codes("i1", 40, 19), floats(0.125)
    zero, columns = ints(60, "u1"), (scales(19), codes("i1", 19))
    yield op("MatMulInteger_columns", a, b, zero, columns[1])
    yield op("ms.MatMulIntegerToFloat", a, b, step, columns[0], zero, columns[1], normal(19))
    yield op("ms.DynamicQuantizeMatMul", normal(2, 5, 40), b, *columns, normal(19))
    yield op("ms.QGemm", a[0], step, zero, b.T, *columns, ints(range(19), "i4"), transB=1)
    yield op("ms.QLinearAdd", a, step, zero, codes("u1", 40), step, zero, step, zero)
    yield op("ms.QLinearMul", a, step, zero, codes("u1", 40), step, zero, floats(0.37), zero)
    yield op("ms.QLinearSigmoid", a, step, zero, floats(1 / 256), ints(0, "u1"))
    yield op("ms.QLinearGlobalAveragePool", codes("u1", 2, 3, 5, 5), step, zero, step, zero)
    yield op("ms.QLinearLeakyRelu", a, step, zero, step, zero, alpha=0.3)
    yield op("ms.QLinearSoftmax", a, step, zero, floats(1 / 256), ints(0, "u1"), axis=1, opset=13)
    yield op("ms.QLinearWhere", a > 50, a, step, zero, codes("u1", 40), floats(0.1), zero, floats(0.37), zero)
    yield op("ms.QLinearConcat", step, zero, a, floats(0.11), zero, a[:, :2], step, zero, axis=1)
    pool: dict[str, Any] = {"kernel_shape": [3, 3], "strides": [2, 2], "channels_last": 1}
    yield op("ms.QLinearAveragePool", codes("u1", 2, 7, 5, 3), step, zero, step, zero, **pool)
    inputs = [a, codes("i1", 40, 96), normal(96), floats(1 / 512), scales(96), ints([5, 3], "i4"), zero]
    yield op("ms.QAttention", *inputs, ints([0] * 96, "i1"), num_heads=2)

    ids, tables = ints([[1, 5, 2]], "i4"), [codes("u1", *shape, 8) for shape in [(9,), (4,), (2,), (), ()]]
    inputs = [ids, ids % 2, *tables, ids % 2, *(scales() for _ in tables), *(codes("u1") for _ in tables)]
    yield op("ms.QEmbedLayerNormalization", *inputs, outputs="y lengths")

    # One step, from values that ONNX Runtime quantizes without loss.
    exact = floats([[[-128, 127, 5, 40], [7, -3, 90, -60]]]) / 128
    inputs = [exact, codes("i1", 1, 4, 16), codes("i1", 1, 4, 16), normal(1, 32), ints([1, 1], "i4"), exact]
    inputs += [
        normal(1, 2, 4),
        normal(1, 12),
        scales(1, 16),
        ints([[0] * 16], "i1"),
        scales(1),
        ints([0], "i1"),
    ]
    yield op("ms.DynamicQuantizeLSTM", *inputs, outputs="y h c", hidden_size=4)

    table, picks = RANDOM.integers(0, 256, (6, 24), np.uint8), ints([[5, 0], [-2, 3]])
    for name, points in ("symmetric", None), ("offset", table[:, :2]):
        yield op(f"ms.GatherBlockQuantized_{name}", table, picks, scales(6, 3), points, block_size=16)
    nibbles = onnx.helper.tensor_dtype_to_np_dtype(onnx.TensorProto.INT4)
    for axis, shape in (0, (2, 20)), (1, (20, 2)):
        source = f"y = com.microsoft.GatherBlockQuantized<block_size=16, quantize_axis={axis}>(w, x, s, z)"
        small = {
            name: (codes("i1", *sizes) // 8).astype(nibbles)
            for name, sizes in [("w", (20, 20)), ("z", shape)]
        }
        yield text(f"ms.GatherBlockQuantized_int4_{axis}", source, 21, x=picks, s=scales(*shape), **small)

    for groups, channels in (1, 64), (2, 64), (64, 64), (1, 3):
        image, window = codes("u1", 2, channels, 7, 6), codes("u1", 64, channels // groups, 3, 3)
        slides: dict[str, Any] = {"group": groups, "pads": [1, 0, 2, 1], "strides": [2, 1]}
        yield op(f"ConvInteger_{groups}_{channels}", image, window, zero, ints(70, "u1"), **slides)
    for bits, block, zeros in (4, 32, None), (4, 16, codes("u1", 19, 2)), (8, 32, codes("u1", 19, 2)):
        count = -(-40 // block)
        packed = RANDOM.integers(0, 256, (19, count, block * bits // 8), np.uint8)
        sizes: dict[str, Any] = {"K": 40, "N": 19, "bits": bits, "block_size": block}
        yield op(
            f"ms.MatMulNBits_{bits}_{block}", normal(2, 5, 40), packed, scales(19, count), zeros, **sizes
        )
    for bits, block, level in (2, 32, 0), (4, 64, 0), (4, 32, 4), (8, 32, 4):
        packed = RANDOM.integers(0, 256, (19, 128 // block, block * bits // 8), np.uint8)
        zeros = codes("u1", 19, -(-128 // block * bits // 8))
        sizes = {"K": 128, "N": 19, "bits": bits, "block_size": block, "accuracy_level": level}
        operands = normal(2, 5, 128), packed, scales(19, 128 // block), zeros
        yield op(f"ms.MatMulNBits_narrow_{bits}_{block}", *operands, **sizes)
    for kind, depth in (0, 128), (1, 128), (1, 40):
        packed = RANDOM.integers(0, 256, 19 * depth // 2, np.uint8)
        sizes = {"K": depth, "N": 19, "block_size": 64, "quant_type": kind}
        factors = normal(2, 5, depth), packed, scales(-(-19 * depth // 64))
        yield op(f"ms.MatMulBnb4_{kind}_{depth}", *factors, **sizes)

    around = "q = QuantizeLinear(x, step, zero) a = DequantizeLinear(q, step, zero) "
    shared: dict[str, Any] = {"step": step, "zero": zero, "s": columns[0], "z": columns[1]}
    source = around + "b = DequantizeLinear(w, s, z) y = MatMul(a, b)"
    yield text("qdq_matmul", source, x=normal(2, 5, 40), w=b, **shared)
    source = around + "b = DequantizeLinear<axis=0>(w, s, z) y = Gemm<transB=1, alpha=0.5>(a, b, c)"
    yield text("qdq_gemm", source, x=normal(5, 40), w=b.T, c=normal(19), **shared)
    source = around + "b = DequantizeLinear<axis=0>(w, s, z) y = MatMul(a, b)"
    yield text("qdq_scales_along_the_sum", source, x=normal(5, 19), w=b.T, **shared)
    source = around + "b = DequantizeLinear<axis=0>(w, s, z) y = Conv<pads=[1,1]>(a, b)"
    yield text("qdq_conv", source, x=normal(1, 4, 9), w=codes("i1", 19, 4, 3), **shared)


def old_opsets() -> Iterator[Case]:
    x, channels = normal(2, 3, 4, 5), [normal(3), normal(3), normal(3), scales(3)]
    for name in "Softmax", "LogSoftmax", "Hardmax":
        yield op(f"{name}_7", x, version=7, axis=2)
    yield op("BatchNormalization_7", x, *channels, version=7, spatial=1)
    yield op("Clip_7", x, version=7, min=-0.5)
    yield op("Dropout_7", x, version=7, ratio=0.3)
    yield op("Pad_7", x, version=7, pads=[0, 0, 1, -1, 0, 0, 2, 1], value=3.0)
    yield op("ReduceSum_7", x, version=7, axes=[1, 3], keepdims=0)
    yield op("Slice_7", x, version=7, starts=[1, -3], ends=[9, -1], axes=[1, 3])
    yield op("Split_7", x, version=7, outputs="a b", axis=3, split=[2, 3])
    yield op("Squeeze_7", x[:1], version=7, axes=[0])
    yield op("TopK_7", x, version=7, outputs="values indices", k=2, axis=2)
    yield op("Unsqueeze_7", x, version=7, axes=[0, 3])
    for mode in "nearest", "linear":
        yield op(f"Upsample_7_{mode}", x, version=7, mode=mode, scales=[1.0, 1.0, 2.0, 1.5])
        yield op(f"Resize_10_{mode}", x, floats([1, 1, 0.75, 2.5]), version=10, mode=mode)
    half: dict[str, Any] = {"coordinate_transformation_mode": "tf_half_pixel_for_nn", "nearest_mode": "floor"}
    yield op("Resize_11_tf", x, floats([]), floats([]), ints([2, 3, 3, 8]), version=11, **half)
    boxes = floats([[0.5, 0.5, 3.5, 2.5], [-1, 1, 6, 3]])
    for opset in 10, 16:
        yield op(f"RoiAlign_{opset}", x, boxes, ints([1, 0]), version=opset, output_height=2, output_width=3)
    yield op("GridSample_16", x, normal(2, 3, 3, 2), version=16, mode="bicubic", padding_mode="border")


def layers() -> Iterator[Case]:
    for name, gates in ("RNN", 1), ("GRU", 3), ("LSTM", 4):
        weights = normal(2, gates * 6, 4), normal(2, gates * 6, 6) / 2, normal(2, gates * 12)
        both: dict[str, Any] = {"hidden_size": 6, "direction": "bidirectional", "outputs": "y h"}
        yield op(f"{name}_lengths", normal(5, 3, 4), *weights, ints([5, 2, 3], "i4"), normal(2, 3, 6), **both)
    slides: dict[str, Any] = {"group": 2, "strides": [2, 1, 2], "dilations": [1, 2, 1], "pads": [1] * 6}
    yield op("Conv_3d", normal(2, 4, 5, 6, 5), normal(6, 2, 3, 2, 3), normal(6), **slides)
    yield op("ConvTranspose_3d", normal(2, 4, 3, 4, 3), normal(4, 3, 3, 2, 3), normal(6), **slides)
    yield op("Einsum_three", normal(2, 3, 4), normal(2, 4, 5), normal(5, 3), equation="bij,bjk,ki->bk")


def late_shapes() -> Iterator[Case]:
    x, zero, one = normal(6, 20), ints([0]), ints([1])
    rows = "top = ReduceMax<keepdims=0>(x, one) big = Greater(top, limit) kept = Compress<axis=0>(x, big) "
    shared: dict[str, Any] = {"x": x, "zero": zero, "one": one}
    for name, limit in ("some", 1.8), ("none", 99):
        source = rows + "p = MatMul(kept, w) y = Softmax(p) ysum = ReduceSum(kept, zero) yshape = Shape(p)"
        yield text(f"product_of_{name}_rows", source, w=normal(20, 3), limit=floats(limit), **shared)
    source = """best = ArgMax<axis=1>(x)  size = ReduceMax<keepdims=0>(best, one)  n = Slice(size, zero, one)
        free = Neg(one)  target = Concat<axis=0>(one, free)  flat = Reshape(x, target)
        part = Slice(flat, zero, n, one)  y = Tile(part, twice)  yzeros = ConstantOfShape(n)"""
    yield text("sizes_from_data", source, twice=ints([2, 2]), **shared)
    source = """sum = ReduceSum<keepdims=0>(x)  wide = Greater(sum, limit)
        y = If(wide) <then_branch = a () => (float[] r) { r = Concat<axis=0>(x, x) },
                      else_branch = b () => (float[] s) { s = Slice(x, zero, one) }>""".replace(
        "[] ", "[?,?] "
    )
    for name, limit in ("then", -99), ("else", 99):
        yield text(f"branches_of_two_sizes_{name}", source, limit=floats(limit), **shared)
    source = """y, ysums = Loop(most, yes, x) <body = grow (int64 i, bool go, float[?,?] rows)
            => (bool more, float[?,?] longer, float total) {
        squares = Mul(x, x)  longer = Concat<axis=0>(rows, squares)
        total = ReduceSum<keepdims=0>(longer)  more = Less(total, limit) }>"""
    yield text("loop_that_grows", source, x=x, most=ints(9), yes=ints(1, "?"), limit=floats(400))
    source = """empty = SequenceEmpty()
        all = Loop(xcount, yes, empty) <body = collect (int64 i, bool go, seq(float[?]) so_far)
            => (bool on, seq(float[?]) next) {
            on = Identity(go)  row = Gather(x, i)  next = SequenceInsert(so_far, row) }>
        y = ConcatFromSequence<axis=0, new_axis=1>(all)"""
    yield text("loop_over_a_sequence", source, x=x, xcount=ints(4), yes=ints(1, "?"))
    source = """best = ArgMax<axis=1, keepdims=0>(x)  least = ReduceMin(best)  nought = Mul(least, zero)
        free = Sub(nought, one)  target = Concat<axis=0>(nought, free, two)  y = Reshape(x, target)"""
    yield text("reshape_by_0_and_minus_1_from_data", source, two=ints([2]), **shared)


def edges() -> Iterator[Case]:
    x, k, v = normal(2, 3, 16), normal(2, 5, 16), normal(2, 5, 16)
    yield op("ms.MultiHeadAttention_more_keys", x, k, v, num_heads=2, unidirectional=1)
    yield op("ms.MultiHeadAttention_fewer_keys", k, x, x, num_heads=2, unidirectional=1)

    heads: dict[str, Any] = {"outputs": "y k v", "num_heads": 2, "kv_num_heads": 2}
    ragged = normal(2, 2, 6, 8)
    ragged[0, :, 4:] = ragged[1, :, 1:] = np.nan
    step = [x[:, :1], k[:, :1], v[:, :1], ragged, ragged, ints([4, 1], "i4"), ints(5, "i4")]
    prompt = [x, k[:, :3], v[:, :3], ragged, ragged, ints([2, 1], "i4"), ints(3, "i4")]
    for name, inputs in ("step", step), ("prompt", prompt):
        yield op(f"ms.GroupQueryAttention_ragged_{name}", *inputs, **heads)
        yield op(f"ms.GroupQueryAttention_no_window_{name}", *inputs, local_window_size=0, **heads)
        yield op(f"ms.GroupQueryAttention_both_ways_{name}", *inputs, causal=0, **heads)

    activations: dict[str, dict[str, Any]] = {
        "Selu": {"activation_gamma": 1.5},
        "Celu": {},
        "ParametricSoftplus": {"activation_beta": 0.5},
    }
    for name, attributes in activations.items():
        attributes |= {"activation": name, "activation_alpha": 2.0}
        yield op(f"ms.FusedGemm_{name}", x[0], normal(16, 4), **attributes)
    yield op("ms.FusedConv_HardSwish", x, normal(4, 3, 2), activation="HardSwish")

    for name, gates in ("GRU", 3), ("LSTM", 4):
        inputs = [normal(3, 2, 4), normal(1, gates * 5, 4), normal(1, gates * 5, 5), normal(1, gates * 10)]
        yield op(f"{name}_empty", *inputs, ints([0, 2], "i4"), normal(1, 2, 5), hidden_size=5, outputs="y h")


def all_cases() -> Iterator[Case]:
    for family in fused_ops, attention_ops, quantized_ops, old_opsets, layers, late_shapes, edges:
        yield from family()
