"""The Ray Data example, on a local instance and with a tiny encoder."""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import models
import numpy as np
import onnx
import pytest
import tokenizers

EXAMPLE = Path(__file__).parents[2] / "examples" / "ray_embeddings.py"
ENCODER = "encoder (int64[n, length] input_ids) => (float[n, length, 64] y) { y = Gather(w, input_ids) }"


def offline_environment(home: Path) -> dict[str, str]:
    """Keeps Ray on this machine: a new instance, on the loopback address, that reports nothing."""
    # Without this file Ray asks the clouds' metadata addresses where it is, even if it will not report.
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    settings = {
        "RAY_ADDRESS": "local",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_USAGE_STATS_ENABLED": "0",
    }
    return os.environ | settings | {"HOME": str(home), "RAY_OVERRIDE_RESOURCES": '{"CPU": 3}'}


@pytest.mark.skipif(importlib.util.find_spec("ray") is None, reason="Ray is not installed")
def test_the_example_embeds_every_line(tmp_path: Path) -> None:
    from pyarrow import parquet

    (tmp_path / "onnx").mkdir()
    onnx.save(models.with_weights(ENCODER), tmp_path / "onnx" / "model.onnx")
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(n): n for n in range(8)}, "0"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    lines = [" ".join(f"{n**3:o}") for n in range(1, 101)]
    (tmp_path / "lines.txt").write_text("\n".join(lines))

    command = [sys.executable, EXAMPLE, tmp_path / "lines.txt", tmp_path / "out", "--model", tmp_path]
    subprocess.run(command, env=offline_environment(tmp_path), check=True, timeout=600)

    rows = parquet.read_table(tmp_path / "out").to_pylist()
    assert sorted(row["text"] for row in rows) == sorted(lines)
    for row in rows:
        total = models.WEIGHTS[[int(word) for word in row["text"].split()]].sum(0)
        np.testing.assert_allclose(row["embedding"], total / np.linalg.norm(total), atol=1e-6)
