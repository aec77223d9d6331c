"""A quick share of `operator_sweep.py`: an operator or two from each family of lowerings."""

import pytest
from operator_sweep import DTYPES, Outcome, check

NAMES = """add div.floor_rounding remainder pow clamp masked_fill sum var max.reduction_with_dim cumsum topk
gather index_add scatter_reduce.amax __getitem__ cat constant_pad_nd unfold diagonal slice_scatter baddbmm
log_softmax nn.functional.group_norm nn.functional.conv_transpose2d nn.functional.max_pool1d"""


@pytest.mark.parametrize("name", NAMES.split())
def test_an_operator_compiles_and_matches_eager_mode(name: str) -> None:
    assert {check(name, dtype) for dtype in DTYPES} - {Outcome.ABSENT} == {Outcome.COMPILED}
