"""The part of running on GPUs that can be tested without one."""

import itertools
from typing import cast

import pytest
import torch

from tensmith import UnsupportedError
from tensmith.pytorch.cuda import Instances
from tensmith.pytorch.launch import check_tensor


def test_a_capture_gets_the_instance_that_ran_its_sizes() -> None:
    instances = Instances(itertools.count().__next__)
    assert [instances.for_call((3,)), instances.for_call((9,))] == [0, 0]
    assert instances.for_capture((3,)) == 0
    # A plain call could make an instance grow, so it gets none that was captured.
    assert instances.for_call((100,)) == 1
    assert [instances.for_capture((9,)), instances.for_capture((3,))] == [0, 0]
    assert [instances.for_capture((100,)), instances.for_call((3,))] == [1, 2]


def test_a_gpu_that_cannot_be_opened_is_left_to_pytorch() -> None:
    with pytest.raises(UnsupportedError, match="cuda:99 is not available"):
        check_tensor(cast(torch.Tensor, _OnAbsentGpu()))


class _OnAbsentGpu:
    """Describes a tensor. One of PyTorch's fake ones would leave it believing in GPUs that are not there."""

    dtype = torch.float32
    layout = torch.strided
    device = torch.device("cuda", 99)
    is_nested = False

    def is_neg(self) -> bool:
        return False
