"""Small ONNX models for the tests."""

from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper, parser

WEIGHTS = np.random.default_rng(0).standard_normal((8, 64), dtype=np.float32)


def with_weights(graph: str) -> onnx.ModelProto:
    model = parser.parse_model(f'<ir_version: 9, opset_import: ["" : 18]> {graph}')
    model.graph.initializer.append(numpy_helper.from_array(WEIGHTS, "w"))
    return model


def dense() -> onnx.ModelProto:
    return with_weights("dense (float[n, 8] x) => (float[n, 64] y) { p = MatMul(x, w) \n y = Relu(p) }")


def save_with_external_data(model: onnx.ModelProto, folder: Path) -> Path:
    onnx.save(model, folder / "model.onnx", save_as_external_data=True, location="weights", size_threshold=0)
    return folder / "model.onnx"
