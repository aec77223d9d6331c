"""Compares tensmith with ONNX Runtime on the graphs of `random_cases.py`.

`TENSMITH_TEST_SEEDS=1000..3000` chooses other seeds.
"""

import os

import onnx
import pytest
import tensmith

from random_cases import random_case
from run import difference

FIRST, END = map(int, os.environ.get("TENSMITH_TEST_SEEDS", "0..40").split(".."))


@pytest.mark.parametrize("seed", range(FIRST, END))
def test_a_random_graph_agrees_with_onnx_runtime(seed: int) -> None:
    model, runs = random_case(seed)
    print(onnx.printer.to_text(model))
    program = tensmith.compile(model.SerializeToString(), threads=1)
    for run in runs:
        outputs = program.run(run.inputs)
        for name, expected in run.expected.items():
            problem = difference(outputs[name], expected, len(model.graph.node))
            assert problem is None, f"with x of the shape {run.inputs['x'].shape}, `{name}` {problem}"
