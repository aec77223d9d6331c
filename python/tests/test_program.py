"""`tensmith.compile`, and running what it returns."""

import signal
import subprocess
import sys
import sysconfig
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import ml_dtypes
import models
import numpy as np
import pytest

import tensmith

SHIFT = b"fn main(x: f32[n, m]) { return y = x + 1.0 }"
X = np.arange(24, dtype=np.float32).reshape(4, 6)
# It ends only if it is stopped.
ENDLESS = b"""fn main(x: f32[4], trips: i64[]) {
  y = loop(trips, true, x, carried = 1) (i: i64[], v: f32[4]) { return again = true, next_v = sin(v) }
  return y
}"""


def test_a_model_is_a_path_or_bytes(tmp_path: Path) -> None:
    (tmp_path / "dense.onnx").write_bytes(contents := models.dense().SerializeToString())
    x = np.ones((3, 8), np.float32)
    for source in (tmp_path / "dense.onnx", str(tmp_path / "dense.onnx"), contents, memoryview(contents)):
        program = tensmith.compile(source, threads=2)
        assert program.inputs == [("x", "f32", ("n", 8))]
        np.testing.assert_allclose(program.run({"x": x})["y"], np.maximum(x @ models.WEIGHTS, 0), atol=1e-5)


def _read_only(array: np.ndarray) -> np.ndarray:
    array.flags.writeable = False
    return array


LAYOUTS = {
    "transposed": X.T,
    "sliced": X[1:, ::2],
    "reversed": X[::-1, ::-1],
    "broadcast": np.broadcast_to(X[0], (3, 6)),
    "read-only": _read_only(X.copy()),
    "big-endian": X.astype(">f4"),
    "unaligned": np.frombuffer(b"\0" + X.tobytes(), np.float32, offset=1).reshape(4, 6),
    "field": np.rec.fromarrays([X.astype(np.uint8), X])["f1"],
    "empty": X[:0],
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout_works(layout: str) -> None:
    np.testing.assert_array_equal(
        tensmith.compile(SHIFT).run({"x": LAYOUTS[layout]})["y"], LAYOUTS[layout] + 1
    )


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("bool", bool),
        ("u8", np.uint8),
        ("i64", np.int64),
        ("f16", np.float16),
        ("bf16", ml_dtypes.bfloat16),
        ("f64", float),
    ],
)
def test_dtypes_come_back_as_they_went_in(name: str, dtype: Any) -> None:
    x = np.array([0, 1, 5]).astype(dtype)
    y = tensmith.compile(f"fn main(x: {name}[3]) {{ return y = flip(x, 0) }}".encode()).run({"x": x})["y"]
    assert y.dtype == x.dtype
    assert y.tobytes() == x[::-1].tobytes()


def test_dlpack_goes_in_and_out() -> None:
    torch = pytest.importorskip("torch")
    program, x, place = tensmith.compile(SHIFT), torch.randn(3, 2, requires_grad=True), torch.empty(2, 3)
    y = program.run({"x": x.T})["y"]
    assert torch.from_dlpack(y).data_ptr() == y.ctypes.data
    assert program.run({"x": x.T}, out={"y": place})["y"] is place
    assert torch.equal(place, x.T + 1)
    assert torch.equal(place, torch.from_dlpack(y))


def test_an_output_outlives_its_program_and_later_runs() -> None:
    program = tensmith.compile(SHIFT)
    first = program.run({"x": X})["y"]
    program.run({"x": -X})
    del program
    first += 1
    np.testing.assert_array_equal(first, X + 2)


@pytest.mark.parametrize(
    ("inputs", "out", "message"),
    [
        ({}, None, "`x`"),
        ({"x": X, "z": X}, None, "`z`"),
        ({"x": X.astype(float)}, None, "convert it to f32"),
        ({"x": X[0]}, None, r"f32\[n, m\]"),
        ({"x": X.astype(complex)}, None, "input `x` has a dtype that tensmith lacks"),
        ({"x": "text"}, None, "input `x`"),
        ({"x": X}, {"y": X}, "shares memory with `x`"),
        ({"x": X}, {"y": _read_only(X.copy())}, "read-only"),
        ({"x": X}, {"y": X.T.copy()}, "`y`"),
        ({"x": X}, {"y": []}, "pass an array"),
    ],
)
def test_a_bad_array_is_a_value_error(
    inputs: dict[str, Any], out: dict[str, Any] | None, message: str
) -> None:
    with pytest.raises(ValueError, match=message) as raised:
        tensmith.compile(SHIFT).run(inputs, out=out)
    assert isinstance(raised.value, tensmith.InputError)


@pytest.mark.parametrize(
    ("model", "options", "kind", "message"),
    [
        ("missing.onnx", {}, FileNotFoundError, "missing.onnx"),
        (b"\x08\x09\x3a\x7f", {}, tensmith.ModelError, "truncated"),
        (b"fn main(x: f32[2]) { return rleu(x) }", {}, tensmith.ModelError, "relu"),
        (b"fn main\xff", {}, tensmith.ModelError, "UTF-8"),
        (7, {}, TypeError, "a model is a path"),
        (SHIFT, {"thread": 1}, tensmith.OptionsError, "no option named `thread`"),
        (SHIFT, {"threads": -1}, tensmith.OptionsError, "must be a count"),
        (SHIFT, {"device": "abacus"}, tensmith.OptionsError, "abacus"),
        (SHIFT, {"dims": {"k": 1}}, tensmith.OptionsError, "`k`"),
        (SHIFT, {"rules": "rule broken { match }"}, tensmith.RuleError, "<text>"),
        (SHIFT, {"rules": "missing.rules"}, FileNotFoundError, "missing.rules"),
    ],
)
def test_compiling_raises_a_fitting_error(
    model: Any, options: Any, kind: type[Exception], message: str
) -> None:
    with pytest.raises(kind, match=message):
        tensmith.compile(model, **options)


def test_running_raises_a_fitting_error_and_goes_on() -> None:
    program = tensmith.compile(b"fn main(x: f32[n], i: i64[]) { return y = take(exp(x), i) }", memory=1 << 20)
    with pytest.raises(IndexError):
        program.run({"x": X[0], "i": 6})
    assert program.run({"x": X[0], "i": 0})["y"] == 1
    with pytest.raises(MemoryError):
        tensmith.compile(SHIFT, memory=1 << 10).run({"x": np.zeros((100, 100), np.float32)})


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_text_may_have_a_byte_order_mark(tmp_path: Path, encoding: str) -> None:
    model = "fn main(x: f32[n]) {\r\n return relu(exp(x))\r\n}".encode(encoding)
    rules = tmp_path / "my.rules"
    rules.write_text("rule mine: exact {\r\n match relu(exp(x))\r\n rewrite exp(x)\r\n}", encoding)
    assert tensmith.compile(model, rules=rules).explain().data["kept"] == {"mine": 1}
    rules.write_text("# Nothing yet.\r\n", encoding)
    with pytest.raises(tensmith.RuleError, match="holds no rule"):
        tensmith.compile(model, rules=rules)


def test_rules_come_from_a_file_and_are_explained(tmp_path: Path) -> None:
    (tmp_path / "my.rules").write_text("rule relu_of_exp: exact {\n match relu(exp(x))\n rewrite exp(x)\n}")
    program = tensmith.compile(b"fn main(x: f32[n]) { return relu(exp(x)) }", rules=tmp_path / "my.rules")
    explanation = program.explain()
    assert explanation.data["kept"] == {"relu_of_exp": 1}
    assert "relu_of_exp" in str(explanation)
    assert "relu" not in explanation.listing("optimized")
    page = explanation._repr_html_()
    assert page.startswith("<iframe")
    assert "relu_of_exp" in page
    assert "<script" not in page


def test_a_seed_repeats_the_sequence_of_draws() -> None:
    noise = models.with_weights(
        "noise () => (float[8, 64] y) { y = RandomNormalLike(w) }"
    ).SerializeToString()
    program, twin = (tensmith.compile(noise, seed=3) for _ in range(2))
    first, second = (program.run({})["y"] for _ in range(2))
    assert not np.array_equal(first, second)
    assert np.array_equal(twin.run({})["y"], first)


def test_threads_share_a_program() -> None:
    program = tensmith.compile(SHIFT)
    with ThreadPoolExecutor(4) as pool:
        results = pool.map(
            lambda n: program.run({"x": np.full((n, 99), n, np.float32)})["y"].sum(), range(64)
        )
    assert list(results) == [n * 99 * (n + 1) for n in range(64)]


def test_ctrl_c_stops_a_run_that_has_released_the_gil() -> None:
    program, x = tensmith.compile(ENDLESS), np.zeros(4, np.float32)
    # A process that was started in the background ignores the signal.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    # The timer's thread can send the signal only if the run lets it have the GIL.
    threading.Timer(0.2, signal.raise_signal, [signal.SIGINT]).start()
    with pytest.raises(KeyboardInterrupt):
        program.run({"x": x, "trips": 1 << 62})
    np.testing.assert_array_equal(program.run({"x": x, "trips": 3})["y"], x)


def test_no_other_package_is_imported_until_it_is_needed() -> None:
    script = f"""
import sys, numpy
before = set(sys.modules)
import tensmith
tensmith.compile({SHIFT!r}).run({{"x": numpy.zeros({X.shape}, "float32")}})
imported = {{name.partition(".")[0] for name in sys.modules.keys() - before}}
print(*imported - sys.stdlib_module_names - {{"numpy"}})
print(tensmith.compile(b"fn main() {{ return bf16(2) }}").run({{}})["output"].dtype)
"""
    printed = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert printed.stdout.split() == ["tensmith", "bfloat16"]


def test_the_command_is_installed(tmp_path: Path) -> None:
    (tmp_path / "shift.tir").write_bytes(SHIFT)
    np.savez(tmp_path / "in.npz", x=X)
    command = Path(sysconfig.get_path("scripts"), "tensmith")
    subprocess.run(
        [command, "run", "shift.tir", "--inputs", "in.npz", "--outputs", "out.npz"], cwd=tmp_path, check=True
    )
    np.testing.assert_array_equal(np.load(tmp_path / "out.npz")["y"], X + 1)
    assert (
        subprocess.run([sys.executable, "-m", "tensmith", "--no-such-flag"], capture_output=True).returncode
        == 2
    )


def test_an_instance_carries_an_output_to_the_next_run() -> None:
    source = b"""fn main(x: f32[n], past_x: f32[p]) {
      present_x = concat(past_x, x, axis = 0)
      return total = sum(present_x), present_x
    }"""
    program = tensmith.compile(source, carry={"present_*": "past_*"}, capacity=5)
    assert [info.name for info in program.inputs + program.outputs] == ["x", "total"]
    first, second, feed = program.instance(), program.instance(), {"x": X[0, 1:3]}
    assert [instance.run(feed)["total"].item() for instance in (first, first, second)] == [3, 6, 3]
    with pytest.raises(tensmith.InputError, match="capacity of past_x"):
        first.run(feed)
    first.reset()
    assert first.run(feed)["total"].item() == 3
