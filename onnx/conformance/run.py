#!/usr/bin/env python3
"""Runs the node tests of the ONNX standard, as the `onnx` package generates them, through `tensmith run`.

A case is in scope if a `.npz` file can hold its inputs and outputs, and its answer does not depend on a
random generator. It is passed, refused with an error, or wrong: a bad value, a crash or a hang.
"""

import argparse
import copy
import enum
import functools
import os
import re
import shutil
import subprocess
import sys
import tempfile
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

TIME_LIMIT_SECONDS = 120
DRAWS_NUMBERS = re.compile("bernoulli|random|training_dropout")
DTYPES = {np.dtype(code) for code in "?bhilqBHILQefd"}  # bool, the integers, and floats of 16 to 64 bits

# A name, a model, its inputs and each set of outputs that is right.
Example = tuple[str, onnx.ModelProto, Sequence[Any], Sequence[Sequence[Any]]]
# A change to a model that must not change its answers.
Edit = Callable[[onnx.ModelProto], None]


class Outcome(enum.Enum):
    PASSED = "passed"
    REFUSED = "refused"
    WRONG = "wrong"


def standard_cases() -> Iterator[Example]:
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        cases = collect_testcases(None)  # type: ignore[arg-type, unused-ignore]
    for case in cases:
        assert case.model is not None and case.data_sets is not None
        inputs, outputs = case.data_sets[0]
        fits = all(getattr(value, "dtype", None) in DTYPES for value in [*inputs, *outputs])
        if fits and not DRAWS_NUMBERS.search(case.name):
            yield case.name.removeprefix("test_"), case.model, inputs, [outputs]


def readings(model: onnx.ModelProto) -> list[onnx.ModelProto]:
    """An `accuracy_level` allows activations to be rounded, and a device may also leave them as they are."""
    unrounded = copy.deepcopy(model)
    for node in unrounded.graph.node:
        for attribute in node.attribute:
            if attribute.name == "accuracy_level":
                attribute.i = 0
    return [model] if unrounded == model else [model, unrounded]


def onnxruntime_cases() -> Iterator[Example]:
    from peer_cases import all_cases, open_session

    for case in all_cases():
        answers = [open_session(model).run(None, case.inputs) for model in readings(case.model)]
        yield case.name, case.model, list(case.inputs.values()), answers


def write_cases(cases: Iterator[Example], folder: Path) -> None:
    """Gives each case a folder. `folder` appears only when it is complete, so that it can be kept."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    staging = Path(tempfile.mkdtemp(dir=folder.parent))
    for name, model, inputs, answers in cases:
        home, graph = staging / name, model.graph
        home.mkdir()
        onnx.save(model, home / "model.onnx")
        expected = [(f"expected{at}", graph.output, outputs) for at, outputs in enumerate(answers)]
        for file, ports, values in [("inputs", graph.input, inputs), *expected]:
            named: dict[str, Any] = {port.name: value for port, value in zip(ports, values, strict=False)}
            np.savez(home / file, **named)
    shutil.rmtree(folder, ignore_errors=True)
    staging.rename(folder)


def name_sizes(model: onnx.ModelProto) -> None:
    """Puts a name in place of each size above 1 of the float inputs. Equal sizes share a name."""
    floats = {onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16, onnx.TensorProto.DOUBLE}
    for tensor in (port.type.tensor_type for port in model.graph.input):
        for axis in tensor.shape.dim:
            if axis.dim_value > 1 and tensor.elem_type in floats:
                axis.dim_param = f"size_{axis.dim_value}"


@functools.cache
def schemas() -> dict[tuple[str, str], list[Any]]:
    """The versions of each op of the standard and of ONNX Runtime, newest first."""
    from onnxruntime.capi import onnxruntime_pybind11_state as state  # type: ignore[import-untyped, unused-ignore]

    standard = onnx.defs.get_all_schemas_with_history()
    own = [schema for schema in state.get_all_operator_schema() if schema.domain == "com.microsoft"]
    found = defaultdict(list)
    for schema in sorted([*standard, *own], key=lambda schema: -schema.since_version):
        found[schema.domain, schema.name].append(schema)
    return dict(found)


def state_defaults(model: onnx.ModelProto) -> None:
    """Writes out each attribute that has a default and is left out, as some tools do."""
    opsets = {opset.domain: opset.version for opset in model.opset_import}
    for node in model.graph.node:
        versions = schemas().get((node.domain, node.op_type), [])
        schema = next((x for x in versions if x.since_version <= opsets.get(node.domain, 0)), None)
        stated = {attribute.name for attribute in node.attribute}
        for name, attribute in schema.attributes.items() if schema else ():
            default = onnx.AttributeProto.FromString(attribute._default_value)
            if default.type and name not in stated:
                node.attribute.append(default)


def difference(actual: NDArray[Any], expected: NDArray[Any], ops: int = 1) -> str | None:
    """How two tensors differ. Floats may be off by a thousandth, or by a few roundings of the largest one.

    The roundings of wide floats add up over `ops`.
    """
    if (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
        return f"is {actual.dtype}{list(actual.shape)}, not {expected.dtype}{list(expected.shape)}"
    if expected.dtype.kind == "f":
        rounding = 2.0**-8 if expected.dtype == np.float16 else ops * 2.0**-21
        actual, expected = actual.astype(np.float64), expected.astype(np.float64)
        scale = np.abs(expected).max(initial=0, where=np.isfinite(expected))
        # A tiny result may come from numbers near 1, as a logarithm of a probability does.
        slack = max(rounding * min(scale, 1000), 2.0**-22)
        agrees = np.isclose(actual, expected, rtol=max(rounding, 1e-3), atol=slack, equal_nan=True)
    else:
        agrees = actual == expected
    if agrees.all():
        return None
    first = tuple(int(index) for index in np.argwhere(~agrees)[0])
    return f"at {first} is {actual[first]}, not {expected[first]}; {np.sum(~agrees)} of {agrees.size} differ"


def first_problem(result: Path, answer: Path) -> str:
    """How the first output that is wrong differs, or nothing."""
    with np.load(result) as actual, np.load(answer) as expected:
        for name in expected:
            if problem := difference(actual[name], expected[name]) if name in actual else "is missing":
                return f"`{name}` {problem}"
    return ""


def judge(case: Path, command: list[str], edits: Sequence[Edit]) -> tuple[Outcome, str]:
    with tempfile.TemporaryDirectory() as scratch:
        model, result = case / "model.onnx", Path(scratch, "outputs.npz")
        if edits:
            edited = onnx.load(model)
            for edit in edits:
                edit(edited)
            model = Path(scratch, model.name)
            onnx.save(edited, model)
        line: list[str | Path] = [*command, model, "--inputs", case / "inputs.npz", "--outputs", result]
        try:
            run = subprocess.run(line, capture_output=True, timeout=TIME_LIMIT_SECONDS, check=False)
        except subprocess.TimeoutExpired:
            return Outcome.WRONG, f"no answer in {TIME_LIMIT_SECONDS} s"
        message = " ".join(run.stderr.decode(errors="replace").split())
        if run.returncode == 1:
            return Outcome.REFUSED, message
        if run.returncode != 0:
            return Outcome.WRONG, f"exit status {run.returncode}: {message}"
        problems = [first_problem(result, answer) for answer in sorted(case.glob("expected*.npz"))]
    return (Outcome.PASSED, "") if "" in problems else (Outcome.WRONG, problems[0])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tensmith", default="target/debug/tensmith", help="the program to test")
    parser.add_argument("--cache", type=Path, default=Path("target"), help="where generated cases are kept")
    parser.add_argument("--match", default="", metavar="REGEX", help="run only the cases with such a name")
    parser.add_argument("--must-pass", type=int, default=0, metavar="N", help="fail if fewer cases pass")
    parser.add_argument("--symbolic", action="store_true", help="declare the inputs with named sizes")
    parser.add_argument("--defaults", action="store_true", help="write out the attributes' defaults")
    parser.add_argument("--peer", action="store_true", help="run peer_cases.py against ONNX Runtime instead")
    parser.add_argument("flags", nargs="*", help="for `tensmith run`, after `--`")
    options = parser.parse_args()

    folder = options.cache / ("onnxruntime-cases" if options.peer else f"onnx-{onnx.__version__}-cases")
    if options.peer or not folder.exists():
        write_cases(onnxruntime_cases() if options.peer else standard_cases(), folder)
    cases = sorted(case for case in folder.iterdir() if re.search(options.match, case.name))
    if not cases:
        parser.error(f"no case matches `{options.match}`")

    command = [options.tensmith, "run", *options.flags]
    edits = [name_sizes] * options.symbolic + [state_defaults] * options.defaults
    tally: Counter[Outcome] = Counter()
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        verdicts = pool.map(lambda case: judge(case, command, edits), cases)
        for case, (outcome, detail) in zip(cases, verdicts, strict=True):
            tally[outcome] += 1
            if outcome != Outcome.PASSED:
                print(f"{outcome.value} {case.name}: {detail}", flush=True)
    print(f"{len(cases)} cases:", ", ".join(f"{tally[outcome]} {outcome.value}" for outcome in Outcome))
    if tally[Outcome.PASSED] < options.must_pass:
        print(f"at least {options.must_pass} must pass")
        return 1
    return 1 if tally[Outcome.WRONG] else 0


if __name__ == "__main__":
    sys.exit(main())
