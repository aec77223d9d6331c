"""What `tensmith.compile` takes besides files, and what it tells of a model."""

import pickle
from pathlib import Path
from typing import Any

import models
import numpy as np
import pytest
import torch
from torch.export import Dim, export

import tensmith
import tensmith.source

X = np.ones((3, 8), np.float32)


@pytest.mark.parametrize("most_inline_bytes", [1 << 30, 0])
def test_a_model_proto_of_any_size(most_inline_bytes: int, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr(tensmith.source, "_MOST_INLINE_BYTES", most_inline_bytes)
    model = models.dense()
    model.metadata_props.add(key="labels", value="cat, dog")
    program = pickle.loads(pickle.dumps(tensmith.compile(model)))
    np.testing.assert_allclose(program.run({"x": X})["y"], np.maximum(X @ models.WEIGHTS, 0), atol=1e-5)
    assert program.metadata == {"ir_version": "9", "opset": "18", "labels": "cat, dog"}
    assert model.graph.initializer[0].raw_data == models.WEIGHTS.tobytes()


def test_outputs_can_be_selected() -> None:
    interior = pickle.loads(pickle.dumps(tensmith.compile(models.dense(), outputs="p")))
    assert interior.outputs == [("p", "f32", ("n", 64))]
    np.testing.assert_allclose(interior.run({"x": X})["p"], X @ models.WEIGHTS, atol=1e-5)
    text = b"fn main(x: f32[3, 8]) { return a = -x, b = x + x, c = x }"
    assert list(tensmith.compile(text, outputs=["c", "a"]).run({"x": X})) == ["c", "a"]
    for model in (text, models.dense()):
        with pytest.raises(tensmith.Error, match="no output named `z`"):
            tensmith.compile(model, outputs=["z"])


def test_a_model_on_the_hub(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    repository, commit = tmp_path / "models--owner--dense", "0" * 40
    (repository / "refs").mkdir(parents=True)
    (repository / "refs" / "main").write_text(commit)
    (repository / "snapshots" / commit).mkdir(parents=True)
    models.save_with_external_data(models.dense(), repository / "snapshots" / commit)
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert tensmith.compile("hf:owner/dense/model.onnx").run({"x": X})["y"].shape == (3, 64)
    with pytest.raises(tensmith.FileError, match=r"other\.onnx"):
        tensmith.compile("hf:owner/dense/other.onnx")


class Network(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.convolution = torch.nn.Conv2d(3, 8, 3)
        self.norm = torch.nn.BatchNorm2d(8)
        self.register_buffer("shift", torch.randn(8), persistent=False)

    def forward(self, image: torch.Tensor, scale: int, *, extra: dict[str, torch.Tensor]) -> dict[str, Any]:
        maps = self.norm(self.convolution(image)).relu().permute(0, 2, 3, 1) + self.shift
        return {"maps": maps * scale, "more": (extra["pairs"].view(-1, 2).sum(1), None, image.shape[0])}


def test_an_exported_program() -> None:
    network = Network().eval()
    sizes = {"image": {0: Dim("batch", max=6)}, "scale": None, "extra": {"pairs": {0: 2 * Dim("half")}}}
    example = (torch.randn(2, 3, 9, 9), 3), {"extra": {"pairs": torch.randn(6)}}
    program = tensmith.compile(export(network, *example, dynamic_shapes=sizes))
    assert [info.name for info in program.inputs] == ["image", "extra_pairs"]
    assert program.inputs[0].shape == ("image_0", 3, 9, 9)

    image, pairs = torch.randn(1, 3, 9, 9), torch.randn(10)
    with torch.no_grad():
        expected = network(image, 3, extra={"pairs": pairs})
        network.shift.zero_()
    for each in (program, pickle.loads(pickle.dumps(program))):
        results = each.run({"image": image, "extra_pairs": pairs})
        assert list(results) == ["maps", "more_0", "more_2"]
        np.testing.assert_allclose(results["maps"], expected["maps"], atol=1e-5)
        np.testing.assert_allclose(results["more_0"], expected["more"][0], atol=1e-6)
        assert results["more_2"] == 1
    for inputs in ({"image": torch.randn(7, 3, 9, 9)}, {"extra_pairs": torch.randn(7)}):
        with pytest.raises(tensmith.InputError):
            program.run({"image": image, "extra_pairs": pairs} | inputs)


class Function(torch.nn.Module):
    def __init__(self, function: Any) -> None:
        super().__init__()
        self.function = function

    def forward(self, x: torch.Tensor) -> Any:
        return self.function(x)


def test_the_guards_of_an_export_hold() -> None:
    module = Function(lambda x: x + 1 if x.shape[0] % 2 == 0 else x - 1)
    program = tensmith.compile(export(module, (torch.ones(4),), dynamic_shapes=({0: Dim.AUTO},)))
    assert program.run({"x": np.ones(6, np.float32)})["output"].tolist() == [2] * 6
    with pytest.raises(tensmith.InputError, match="not exported for these shapes"):
        program.run({"x": np.ones(5, np.float32)})


@pytest.mark.parametrize(
    ("module", "message"),
    [
        (Function(torch.linalg.eigvalsh), "eigh"),
        (Function(torch.rand_like), "rand"),
        (Function(lambda x: x.add_(1)), "writes to `x`"),
        (torch.nn.BatchNorm1d(4).train(), "eval"),
    ],
)
def test_an_export_compiles_whole_or_not_at_all(module: torch.nn.Module, message: str) -> None:
    with pytest.raises(tensmith.UnsupportedError, match=message):
        tensmith.compile(export(module, (torch.ones(4, 4),)))
