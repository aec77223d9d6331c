"""`tensmith.onnx_backend`, driven by the standard's own runner and by hand."""

import unittest

import models
import numpy as np
import onnx
import onnx.backend.test
import pytest

import tensmith
from tensmith import onnx_backend


# The runner works out the expected values of all of its cases, some of which overflow on purpose.
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_the_standard_runner_drives_it() -> None:
    runner = onnx.backend.test.BackendTest(onnx_backend, __name__)
    cases = runner.test_cases["OnnxBackendNodeModelTest"]
    families = ("test_gemm_", "test_reshape_", "test_top_k", "test_maxpool_2d_", "test_loop11")
    names = [name for name in dir(cases) if name.startswith(families) and name.endswith("_cpu")]
    result = unittest.TestSuite(map(cases, names)).run(unittest.TestResult())
    assert result.errors + result.failures + result.skipped == []
    assert result.testsRun > 30


def test_inputs_go_by_position_or_by_name() -> None:
    prepared, x = onnx_backend.prepare(models.dense()), np.ones((2, 8), np.float32)
    for inputs in (x, [x], {"x": x}):
        np.testing.assert_allclose(prepared.run(inputs)["y"], np.maximum(x @ models.WEIGHTS, 0), atol=1e-5)
    with pytest.raises(tensmith.InputError, match="2 inputs were given"):
        prepared.run([x, x])


def test_a_node_runs_alone() -> None:
    node = onnx.helper.make_node("Sub", ["a", "b"], ["y"])
    [y] = onnx_backend.run_node(node, [np.array([5, 7]), np.array(2)])
    np.testing.assert_array_equal(y, [3, 5])


def test_it_says_what_it_lacks() -> None:
    assert onnx_backend.supports_device("CPU")
    assert not onnx_backend.supports_device("ABACUS")
    assert onnx_backend.is_compatible(models.dense())
    text = models.with_weights("text (string[2] x) => (string[2] y) { y = StringNormalizer(x) }")
    assert not onnx_backend.is_compatible(text)
