"""Pickles of every released format open, and mean what they meant."""

import pickle

import numpy as np
import pytest

import tensmith

ATTENTION = b"""
fn main(q: f32[2, 16, 8], k: f32[2, 8, 16], v: f32[2, 16, 8]) {
  return y = matmul(softmax(matmul(q, k), axis = -1), v)
}
"""


def stored(*arguments: object) -> bytes:
    """A pickle that calls `Program` as format 1 does: with the unpacked files, and then with `arguments`."""

    def pushed(value: object) -> bytes:
        return pickle.dumps(value, protocol=3)[2:-1]

    source = b"ctensmith.source\n_unpack\n(" + pushed({"": ATTENTION}) + b"tR"
    return b"ctensmith.program\nProgram\n(" + source + b"".join(map(pushed, arguments)) + b"tR."


def kinds(program: tensmith.Program) -> list[str]:
    return [kernel["kind"] for kernel in program.explain().data["kernels"]]


@pytest.mark.parametrize("rule", ["recognize_attention", "recognize_inverted_filled_attention"])
def test_a_rule_of_format_1_is_renamed(rule: str) -> None:
    assert "attention" in kinds(pickle.loads(stored({})))
    program = pickle.loads(stored({"disable": [rule]}))
    for same in (program, pickle.loads(pickle.dumps(program))):
        assert "attention" not in kinds(same)

    ones = {info.name: np.ones(info.shape, np.float32) for info in program.inputs}
    np.testing.assert_allclose(program.run(ones)["y"], ones["v"], rtol=1e-6)


def test_a_later_format_is_refused() -> None:
    with pytest.raises(tensmith.OptionsError, match="format 99"):
        pickle.loads(stored({}, 99))
