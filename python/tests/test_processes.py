"""Programs in other processes: pickled, or inherited by a fork."""

import multiprocessing
import pickle
import shutil
from pathlib import Path

import models
import numpy as np
import pytest

import tensmith

X = np.random.default_rng(1).standard_normal((500, 8), dtype=np.float32)
EXPECTED = np.maximum(X @ models.WEIGHTS, 0)


def test_a_pickle_needs_none_of_the_files(tmp_path: Path) -> None:
    (folder := tmp_path / "files").mkdir()
    (folder / "my.rules").write_text("rule as_maximum: finite {\n match relu(x)\n rewrite maximum(x, 0.0)\n}")
    path = models.save_with_external_data(models.dense(), folder)
    program = tensmith.compile(
        path, rules=folder / "my.rules", force="as_maximum", numerics="finite", dims={"n": 500}
    )
    shutil.rmtree(folder)

    for _ in range(2):
        program = pickle.loads(pickle.dumps(program))
        np.testing.assert_allclose(program.run({"x": X})["y"], EXPECTED, atol=1e-5)
    assert program.inputs[0].shape == (500, 8)
    assert program.explain().data["kept"]["as_maximum"] == 1


def test_a_program_and_its_pickle_outlast_a_write_to_the_files(tmp_path: Path) -> None:
    program = tensmith.compile(models.save_with_external_data(models.dense(), tmp_path))
    for file in tmp_path.rglob("*"):
        if file.is_file():
            file.write_bytes(b"")
    for same in (program, pickle.loads(pickle.dumps(program))):
        np.testing.assert_allclose(same.run({"x": X})["y"], EXPECTED, atol=1e-5)


def test_a_program_whose_weights_are_mapped_runs_and_pickles(tmp_path: Path) -> None:
    program = tensmith.compile(models.save_with_external_data(models.dense(), tmp_path), map_weights=True)
    np.testing.assert_allclose(pickle.loads(pickle.dumps(program)).run({"x": X})["y"], EXPECTED, atol=1e-5)


def test_a_program_travels_to_a_new_process() -> None:
    program = tensmith.compile(models.dense().SerializeToString())
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        np.testing.assert_allclose(pool.apply(program.run, [{"x": X}])["y"], EXPECTED, atol=1e-5)
        with pytest.raises(tensmith.InputError, match="`x`"):
            pool.apply(program.run, [{}])


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="this system cannot fork")
def test_a_forked_child_runs_and_compiles() -> None:
    model = models.dense().SerializeToString()
    inherited = tensmith.compile(model, threads=2)
    inherited.run({"x": X})

    def child() -> None:
        for program in (inherited, tensmith.compile(model)):
            np.testing.assert_allclose(program.run({"x": X})["y"], EXPECTED, atol=1e-5)

    process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
    process.start()
    process.join(300)
    assert process.exitcode == 0
