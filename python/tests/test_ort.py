"""The plugin under the stock ONNX Runtime, whose own results are the reference."""

import os
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import numpy_helper, parser
from onnxruntime import InferenceSession, SessionOptions

import tensmith
import tensmith.ort
from tensmith.ort import PROVIDER, Report, enable, report

CPU = "CPUExecutionProvider"


def normal(*shape: int) -> np.ndarray:
    return np.random.default_rng(shape).standard_normal(shape, dtype=np.float32)


def model(graph: str, **weights: np.ndarray) -> bytes:
    opsets = '"" : 21, "ai.onnx.ml" : 1, "com.microsoft" : 1, "local" : 1'
    parsed = parser.parse_model(f"<ir_version: 10, opset_import: [{opsets}]> {graph}")
    parsed.graph.initializer.extend(numpy_helper.from_array(value, name) for name, value in weights.items())
    return parsed.SerializeToString()


# Large enough to go to the temporary file.
WEIGHTS = normal(512, 1024) / 32
DENSE = model("g (float[n, 512] x) => (float[n, 1024] y) { p = MatMul(x, w) \n y = Relu(p) }", w=WEIGHTS)


@pytest.fixture(autouse=True)
def undone() -> Iterator[None]:
    yield
    tensmith.ort.disable()


def check(contents: bytes | Path, *runs: Mapping[str, Any], **options: Any) -> Report:
    """Holds each run to the stock runtime's results."""
    stock = InferenceSession(contents)
    with enable(**options):
        session = InferenceSession(contents)
    session.disable_fallback()
    for inputs in runs:
        for result, expected in zip(session.run(None, inputs), stock.run(None, inputs), strict=True):
            if isinstance(expected, np.ndarray) and expected.dtype.kind == "f":
                np.testing.assert_allclose(result, expected, rtol=1e-4, atol=1e-5, strict=True)
            else:
                np.testing.assert_equal(result, expected)
    return report(session)


def left(done: Report) -> dict[str, str]:
    return {node.op: node.reason for node in done.left}


def test_a_model_compiles_once_for_all_sizes() -> None:
    done = check(DENSE, *({"x": normal(rows, 512)} for rows in (3, 1, 0, 40)))
    assert (done.partitions, done.left, done.compilations) == ([2], [], 1)


def test_external_data_is_not_needed_afterwards(tmp_path: Path) -> None:
    onnx.save(onnx.load_from_string(DENSE), tmp_path / "m.onnx", save_as_external_data=True, location="data")
    with enable():
        session = InferenceSession(tmp_path / "m.onnx")
    (tmp_path / "data").write_bytes(b"")
    [y] = session.run(None, {"x": (x := normal(2, 512))})
    np.testing.assert_allclose(y, np.maximum(x @ WEIGHTS, 0), atol=1e-5)


def test_weights_that_the_session_replaces_count(tmp_path: Path) -> None:
    onnx.save(onnx.load_from_string(DENSE), tmp_path / "m.onnx", save_as_external_data=True, location="data")
    negated, by_name, by_file = -WEIGHTS, SessionOptions(), SessionOptions()
    by_name.add_external_initializers(["w"], [value := onnxruntime.OrtValue.ortvalue_from_numpy(negated)])
    by_file.add_external_initializers_from_files_in_memory(["data"], [value.numpy()], [negated.nbytes])
    for options in (by_name, by_file):
        with enable():
            [y] = InferenceSession(tmp_path / "m.onnx", options).run(None, {"x": (x := normal(2, 512))})
        np.testing.assert_allclose(y, np.maximum(x @ negated, 0), atol=1e-5)


def test_a_shared_initializer_counts() -> None:
    negated, options = -WEIGHTS, SessionOptions()
    options.add_initializer("w", value := onnxruntime.OrtValue.ortvalue_from_numpy(negated))
    with enable():
        session = InferenceSession(DENSE, options)
    [y] = session.run(None, {"x": (x := normal(2, 512))})
    np.testing.assert_allclose(y, np.maximum(x @ value.numpy(), 0), atol=1e-5)


def test_a_pipeline_is_split_where_the_runtime_knows_no_shapes() -> None:
    pipeline = model(
        """g (float[n, 512] x) => (string[n] label, float[n, 1024] odds) {
            doubled = Add(x, x)
            scaled = ai.onnx.ml.Scaler<offset = [1.0], scale = [0.5]>(doubled)
            scores = MatMul(scaled, w)
            odds = Softmax(scores)
            best = ArgMax<axis = 1, keepdims = 0>(odds)
            label = Cast<to = 8>(best)
        }""",
        w=WEIGHTS,
    )
    done = check(pipeline, *({"x": normal(rows, 512)} for rows in (3, 4, 1, 9, 3)))
    assert done.partitions == [1, 3]
    assert left(done) == {
        "ai.onnx.ml.Scaler": "the op is not supported",
        "Cast": "its output `label` is not a tensor of bools or of numbers of 8 to 64 bits",
    }
    # The second partition may be compiled for the first run's rows, and then for any.
    assert done.compilations <= 3
    assert "ai.onnx.ml.Scaler `scaled`: the op is not supported" in str(done)


def test_an_input_of_any_rank() -> None:
    runs = ({"x": normal(*shape)} for shape in [(2, 3), (), (4,), (5, 3), (6, 3), (2, 3)])
    done = check(model("g (float[] x) => (float[] y) { y = Tanh(x) }"), *runs)
    assert (done.partitions, done.compilations) == ([1], 4)


def test_axes_of_one_name_may_differ() -> None:
    graph = "g (float[n] a, float[n] b) => (float[m] y) { y = Concat<axis = 0>(a, b) }"
    done = check(
        model(graph), *({"a": normal(a), "b": normal(b)} for a, b in [(2, 2), (2, 3), (4, 1), (5, 5)])
    )
    assert (done.compilations, done.notes) == (2, [])


def test_a_node_that_would_compile_for_each_input_is_left() -> None:
    graph = """g (float[n] x, int64[2] shape) => (float[a, b] y) {
        e = Exp(x) \n r = Reshape(e, shape) \n y = Softmax(r)
    }"""
    runs = ({"x": normal(12), "shape": np.array([rows, -1])} for rows in (1, 2, 3, 4, 6, 12))
    done = check(model(graph), *runs)
    assert "compiled again for each change in the value of `shape`" in left(done)["Reshape"]
    assert done.compilations <= 3


def test_a_refused_attribute_leaves_only_its_node() -> None:
    graph = """g (float[1, 1, 8, 8] x) => (float[1, 1, h, w] y) {
        a = AveragePool<kernel_shape = [2, 2]>(x)
        b = AveragePool<kernel_shape = [2, 2], dilations = [2, 2], ceil_mode = 1, count_include_pad = 1>(a)
        y = AveragePool<kernel_shape = [2, 2]>(b)
    }"""
    done = check(model(graph), {"x": normal(1, 1, 8, 8)})
    assert (done.partitions, [node.name for node in done.left]) == ([1, 1], ["b"])


def test_sequences_stay_inside_a_partition_or_outside_all() -> None:
    graph = """g (float[4] x) => (float[8] y, seq(float[4]) z) {
        a = Neg(x) \n inner = SequenceConstruct(a, x) \n y = ConcatFromSequence<axis = 0>(inner)
        z = SequenceConstruct(a, a)
    }"""
    done = check(model(graph), {"x": normal(4)})
    assert (done.partitions, [node.name for node in done.left]) == ([3], ["z"])


def test_attributes_of_every_type_arrive() -> None:
    graph = """g (float[5, 1, 3] x) => (float[5, 1, 1, 2] y, float[5, 1, 3] c, float[5, 3, 3] p) {
        y = RNN<hidden_size = 2, activations = ["LeakyRelu"], activation_alpha = [0.3], clip = 0.9>(x, w, r)
        s = Shape(x) \n k = ConstantOfShape<value = float[1] {2.5}>(s) \n c = Mul(k, x)
        t = Transpose<perm = [0, 2, 1]>(x) \n p = Einsum<equation = "bij,bjk->bik">(t, x)
    }"""
    assert check(model(graph, w=normal(1, 2, 3), r=normal(1, 2, 2)), {"x": normal(5, 1, 3)}).left == []


def test_an_initializer_can_be_overridden() -> None:
    contents = model("g (float[3] x, float[3] b) => (float[3] y) { y = Mul(x, b) }", b=normal(3))
    done = check(contents, {"x": normal(3)}, {"x": normal(3), "b": np.ones(3, np.float32)})
    assert (done.partitions, done.compilations) == ([1], 1)


def test_functions_are_taken_once_they_are_inlined() -> None:
    graph = """g (float[n] x) => (float[n] y) { a = local.Twice(x) \n y = Sin(a) }
        <domain: "local", opset_import: ["" : 21]> Twice (v) => (t) { t = Add(v, v) }"""
    done = check(model(graph), {"x": normal(5)})
    assert (done.partitions, done.left) == ([2], [])


LOOP = """g (float[n] x, int64 trips) => (float[n] y) {
    step = Cos(x)
    y = Loop<body = body (int64 i, bool again, float[n] v) => (bool still, float[n] next) {
        still = Identity(again) \n moved = Add(v, step) \n next = Sin(moved)
    }>(trips, , x)
}"""


def test_a_small_loop_is_taken_whole() -> None:
    done = check(model(LOOP), *({"x": normal(5), "trips": np.array(trips)} for trips in (0, 3, 4)))
    assert (done.partitions, done.left, done.compilations) == ([2], [], 1)


def test_branches_with_weights_are_partitions_of_their_own() -> None:
    graph = """g (float[n, 512] x, bool which) => (float[n, 1024] y) {
        y = If<
            then_branch = a () => (float[n, 1024] u) { p = MatMul(x, w) \n u = Relu(p) },
            else_branch = b () => (float[n, 1024] v) { q = MatMul(x, w) \n v = Tanh(q) }
        >(which)
    }"""
    runs = ({"x": normal(3, 512), "which": np.array(which)} for which in (True, False))
    done = check(model(graph, w=WEIGHTS), *runs)
    assert (done.partitions, left(done)) == ([2, 2], {"If": "its subgraphs are partitioned by themselves"})


def test_sizes_that_data_decides_and_sizes_that_broadcast() -> None:
    graph = "g (float[n] x, float[m] z) => (float[k] y) { y = Add(x, z) }"
    check(model(graph), {"x": normal(4), "z": normal(4)}, {"x": normal(1), "z": normal(4)})
    graph = "g (float[n] x) => (int64[1, k] y) { r = Relu(x) \n y = NonZero(r) }"
    assert check(model(graph), {"x": normal(9)}, {"x": np.zeros(2, np.float32)}).left == []


def test_an_output_may_be_bound_to_the_memory_of_an_input() -> None:
    with enable():
        session = InferenceSession(model("g (float[n, n] x) => (float[n, n] y) { y = MatMul(x, x) }"))
    x = normal(70, 70)
    expected, value, binding = x @ x, onnxruntime.OrtValue.ortvalue_from_numpy(x), session.io_binding()
    binding.bind_ortvalue_input("x", value)
    binding.bind_ortvalue_output("y", value)
    session.run_with_iobinding(binding)
    np.testing.assert_allclose(value.numpy(), expected, atol=1e-4)


def test_a_bad_input_is_an_error_and_the_session_goes_on() -> None:
    with enable():
        session = InferenceSession(model("g (float[n] x, int64[m] i) => (float[m] y) { y = Gather(x, i) }"))
    with pytest.raises(Exception, match=r"INVALID_ARGUMENT.*tensmith: .*`y`"):
        session.run(None, {"x": normal(3), "i": np.array([3])})
    assert session.run(None, {"x": normal(3), "i": np.array([2])}) == normal(3)[2]
    assert session.get_providers()[0] == PROVIDER


def test_many_threads_run_one_session() -> None:
    with enable():
        session = InferenceSession(model("g (float[] x) => (float[] y) { y = Neg(x) }"))
    with ThreadPoolExecutor(4) as pool:
        results = pool.map(lambda size: session.run(None, {"x": normal(size)})[0], range(100))
        assert all(np.array_equal(y, -normal(size)) for size, y in enumerate(results))


def test_a_run_can_be_terminated() -> None:
    with enable():
        session = InferenceSession(model(LOOP))
    options = onnxruntime.RunOptions()
    threading.Timer(0.2, lambda: setattr(options, "terminate", True)).start()
    with pytest.raises(Exception, match=f"{PROVIDER}.*terminate flag"):
        session.run(None, {"x": normal(5), "trips": np.array(1 << 60)}, options)
    options.terminate = False
    assert session.run(None, {"x": normal(5), "trips": np.array(1)}, options)[0].shape == (5,)


def test_a_feature_pyramid_compiles_once_however_long_its_sizes_grow() -> None:
    halving = "Conv <strides = [2, 2], pads = [1, 1, 1, 1]>"
    lines = [
        f"a = {halving} (x, w)",
        'b = Conv <auto_pad = "SAME_UPPER"> (a, u)',
        'c = MaxPool <kernel_shape = [2, 2], auto_pad = "SAME_UPPER"> (a)',
        "d = Concat <axis = 1> (b, c)",
        f"down2 = {halving} (d, v)",
        *(f"down{level + 1} = {halving} (down{level}, w)" for level in (2, 3, 4)),
        "up5 = Relu(down5)",
    ]
    for level in (4, 3, 2):
        lines += [f'r{level} = Resize(up{level + 1}, "", twice)', f"up{level} = Add(down{level}, r{level})"]
    graph = f"g (float[n, 24, h, k] x) => (float[?, ?, ?, ?] up2) {{ {' '.join(lines)} }}"
    filters = {"w": (24, 24, 3, 3), "u": (24, 24, 2, 2), "v": (24, 48, 3, 3)}
    weights = {name: normal(*shape) / 20 for name, shape in filters.items()}
    pyramid = model(graph, twice=np.float32([1, 1, 2, 2]), **weights)
    done = check(pyramid, {"x": normal(1, 24, 32, 64)}, {"x": normal(2, 24, 61, 32)})
    assert (done.compilations, done.notes) == (1, [])


def test_onnx_runtimes_threads_spin_only_if_they_are_told_to() -> None:
    key, told = "session.intra_op.allow_spinning", SessionOptions()
    told.add_session_config_entry(key, "1")
    with enable():
        for options, spins in [(None, "0"), (SessionOptions(), "0"), (told, "1")]:
            session = InferenceSession(DENSE, options)
            assert session.get_session_options().get_session_config_entry(key) == spins


def test_the_count_of_threads_is_heeded(monkeypatch: pytest.MonkeyPatch) -> None:
    def check_started(expected: int, count: int, **options: Any) -> None:
        session_options = SessionOptions()
        session_options.intra_op_num_threads = count
        with enable(**options):
            before = set(os.listdir("/proc/self/task"))
            session = InferenceSession(DENSE, session_options)
            session.run(None, {"x": normal(64, 512)})
        # The pools have started, but the system may still list the threads that compiled, which are done.
        deadline = time.monotonic() + 60
        while (started := len(set(os.listdir("/proc/self/task")) - before)) > expected:
            assert time.monotonic() < deadline, f"{started} threads stay"
            time.sleep(0.01)
        assert started == expected

    # ONNX Runtime starts a pool too, and the caller is one of the threads of each.
    check_started(0, count=1)
    check_started(4 + 4, count=5)
    check_started(2, count=1, threads=3)
    monkeypatch.setenv("ORT_INTRA_OP_NUM_THREADS", "4")
    check_started(3 + 3, count=0)


def test_the_compile_options_apply() -> None:
    graph = "g (float[n] x) => (float[n] y) { r = RandomNormalLike(x) \n y = Add(r, x) }"
    with enable(seed=3, max_dims={"n": 8, "of_another_model": 1}, device="soft"):
        first, second = InferenceSession(model(graph)), InferenceSession(model(graph))
    assert np.array_equal(first.run(None, {"x": normal(8)}), second.run(None, {"x": normal(8)}))
    with pytest.raises(Exception, match="`n`"):
        first.run(None, {"x": normal(9)})


def test_a_wrong_option_shows_at_once() -> None:
    for options in ({"thread": 2}, {"threads": 0}, {"dims": {"n": "many"}}, {"disable": "no_such_rule"}):
        with pytest.raises(tensmith.Error):
            enable(**options)
    assert InferenceSession(DENSE).get_providers() == [CPU]


def test_a_model_that_does_not_compile_is_left_with_a_warning() -> None:
    with enable(dims={"n": 9}, max_dims={"n": 8}), pytest.warns(tensmith.FallbackWarning, match="`n` is 9"):
        assert InferenceSession(DENSE).get_providers() == [CPU]


@pytest.mark.filterwarnings("ignore:Specified provider")
def test_which_sessions_are_taken(tmp_path: Path) -> None:
    enable()
    shared, saving = SessionOptions(), SessionOptions()
    for providers in (None, [CPU], [(CPU, {})], ["CUDAExecutionProvider", CPU], [PROVIDER]):
        assert InferenceSession(DENSE, shared, providers).get_providers() == [PROVIDER, CPU]
    session = InferenceSession(DENSE, providers=[CPU], provider_options=[{}])
    session.set_providers([CPU])
    assert report(session).partitions == [2]
    saving.optimized_model_filepath = str(tmp_path / "optimized.onnx")
    assert InferenceSession(DENSE, saving).get_providers() == [CPU]
    with pytest.raises(ValueError, match="same length"):
        InferenceSession(DENSE, providers=[CPU], provider_options=[], enable_fallback=0)

    tensmith.ort.disable()
    stock = InferenceSession(DENSE, shared)
    assert stock.get_providers() == [CPU]
    assert session.run(None, {"x": normal(1, 512)})[0].shape == (1, 1024)
    with pytest.raises(tensmith.OptionsError, match="enable"):
        report(stock)


def test_the_provider_takes_options_as_text(capfd: pytest.CaptureFixture[str]) -> None:
    def session(**options: str) -> InferenceSession:
        chosen = SessionOptions()
        chosen.add_provider_for_devices(
            [x for x in onnxruntime.get_ep_devices() if x.ep_name == PROVIDER], options
        )
        return InferenceSession(DENSE, chosen, enable_fallback=0)

    tensmith.ort.register()
    fixed = session(report="1", numerics="exact", device="soft, cpu", fuse="0", **{"dims.n": "2"})
    assert "tensmith runs 2 nodes in 1 partition, and ONNX Runtime 0" in capfd.readouterr().err
    with pytest.raises(Exception, match=r"f32\[2, 512\]"):
        fixed.run(None, {"x": normal(3, 512)})
    for name, value, message in (("speed", "9", "no option named `speed`"), ("seed", "x", "a whole number")):
        with pytest.raises(Exception, match=message):
            session(**{name: value})


def test_a_process_ends_cleanly_with_a_live_session(tmp_path: Path) -> None:
    (tmp_path / "m.onnx").write_bytes(DENSE)
    script = """
from onnxruntime import InferenceSession
import tensmith.ort; tensmith.ort.enable()
print((session := InferenceSession("m.onnx")).get_providers()[0])"""
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, f"{PROVIDER}\n", "")
