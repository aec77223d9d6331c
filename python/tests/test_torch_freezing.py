"""A frozen model follows every change to its parameters and buffers, and packs them once."""

import copy
import gc
import io
import mmap
import sys
import weakref
from collections.abc import Callable
from pathlib import Path

import pytest
import torch
from harness import assert_same, compiled
from torch import Tensor, nn

from tensmith.pytorch import record
from tensmith.pytorch.weights import FrozenWeight

# A square matrix of this width is large: it is sampled, and not compared whole.
WIDTH = 160


def _network() -> nn.Module:
    return nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 4))


@torch.no_grad()
def test_parameters_are_read_live() -> None:
    network, x = _network(), torch.randn(3, 8)
    function = compiled(network)
    function(x)
    for parameter in network.parameters():
        parameter.data.mul_(2)
    assert_same(function(x), network(x))


@torch.no_grad()
def test_frozen_parameters_are_packed_once_for_each_module() -> None:
    first, second, x = _network(), _network(), torch.randn(3, 8)
    function = compiled(lambda network, x: network(x), freeze=True)
    with record() as compiles:
        for network in (first, second, first, second):
            assert_same(function(network, x), network(x))
    assert [region.listing("ir").count("weight(") for region in compiles.regions] == [2, 2]

    first.load_state_dict(copy.deepcopy(second.state_dict()))
    assert_same(function(first, x), second(x))


@torch.no_grad()
def test_freezing_keeps_no_module_alive() -> None:
    network = _network()
    compiled(network, freeze=True)(torch.randn(3, 8))
    storage = weakref.ref(network[0].weight.untyped_storage())
    del network
    gc.collect()
    assert storage() is None


def test_a_frozen_module_still_trains() -> None:
    network, x = _network(), torch.randn(3, 8)
    gradients = [
        torch.autograd.grad(f(x).sum(), list(network.parameters()))
        for f in (compiled(network, freeze=True), network)
    ]
    torch.testing.assert_close(*gradients)


class Tagger(nn.Module):
    """Has each kind of tensor: large and packed, large and not packed, and small."""

    def __init__(self) -> None:
        super().__init__()
        self.table = nn.Embedding(WIDTH, WIDTH)
        self.large = nn.Linear(WIDTH, WIDTH)
        self.norm = nn.BatchNorm1d(WIDTH)
        self.small = nn.Linear(WIDTH, 3)
        self.eval()

    def forward(self, ids: Tensor) -> Tensor:
        return self.small(self.norm(self.large(self.table(ids))))


IDS = torch.tensor([3, 77, 5, 140])


def _recalibrate(model: Tagger) -> None:
    with torch.no_grad():
        model.train()(IDS)
    model.eval()


def _step_one_element(model: Tagger) -> None:
    """No sample would see this, and a fused optimiser leaves the version as it is."""
    weight = model.large.weight
    weight.grad = torch.zeros_like(weight)
    weight.grad[2, 41] = 1
    torch.optim.SGD([weight], lr=5, fused=True).step()


def _swap_in(model: Tagger) -> None:
    torch.__future__.set_swap_module_params_on_conversion(True)
    try:
        model.load_state_dict(Tagger().state_dict())
    finally:
        torch.__future__.set_swap_module_params_on_conversion(False)


CHANGES: dict[str, Callable[[Tagger], object]] = {
    "statistics": _recalibrate,
    "a fused optimiser": _step_one_element,
    "swapped tensors": _swap_in,
    "one element of a small weight": lambda model: model.small.weight.data[1, 9].add_(3),
    "one element of a table": lambda model: model.table.weight.data[77, 9].add_(3),
    "one element that PyTorch records": lambda model: model.large.weight.detach()[2, 41].add_(3),
    "all of a large weight": lambda model: model.large.weight.data.mul_(2),
    "new data": lambda model: setattr(model.large.weight, "data", torch.randn(WIDTH, WIDTH) / 9),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_frozen_model_follows_a_change(change: str) -> None:
    model = Tagger()
    frozen = compiled(model, freeze=True)
    with torch.no_grad():
        before = frozen(IDS)
    CHANGES[change](model)
    with torch.no_grad():
        assert_same(frozen(IDS), model(IDS), 1e-4)
        assert not torch.allclose(before, model(IDS), atol=1e-2)


@torch.inference_mode()
def test_a_model_that_was_made_in_inference_mode_follows_changes() -> None:
    model = Tagger()
    frozen = compiled(model, freeze=True)
    frozen(IDS)
    for weight in (model.large.weight, model.small.weight):
        weight[2, 41] += 3
        assert_same(frozen(IDS), model(IDS), 1e-4)


@torch.no_grad()
def test_a_sample_has_the_extremes() -> None:
    weight = torch.zeros(WIDTH, WIDTH)
    weight[2, 41], weight[90, 7] = 5, -5
    for clip in ({"max": 1}, {"min": -1}):
        before = FrozenWeight.of(weight)
        assert FrozenWeight.of(weight) is before
        weight.data.clamp_(**clip)
        assert FrozenWeight.of(weight) is not before


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@torch.no_grad()
def test_the_graphs_of_a_model_share_its_packed_weights() -> None:
    def resident_bytes() -> int:
        gc.collect()
        return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE

    layer = nn.Linear(4096, 4096)
    frozen = compiled(layer, dynamic=False, freeze=True)
    frozen(torch.randn(4, 4096))
    before = resident_bytes()
    with record() as compiles:
        for rows in (5, 6, 7):
            frozen(torch.randn(rows, 4096))
    assert len(compiles.regions) == 3
    assert resident_bytes() - before < layer.weight.nbytes


@torch.no_grad()
def test_parameters_that_keep_changing_are_read_live() -> None:
    layer, x = nn.Linear(8, 8), torch.randn(3, 8)
    frozen = compiled(layer, freeze=True)
    with record() as compiles, pytest.warns(UserWarning, match="now read live"):
        for _ in range(12):
            layer.weight.data[3, 3] += 1
            assert_same(frozen(x), layer(x))
    assert len(compiles.regions) == 9


@torch.no_grad()
def test_a_frozen_model_can_be_saved_and_loaded() -> None:
    layer, file = nn.Linear(8, 8), io.BytesIO()
    compiled(layer, freeze=True)(torch.randn(3, 8))
    torch.save(dict(layer.named_parameters()), file)
    file.seek(0)
    assert_same(torch.load(file, weights_only=True)["weight"], layer.weight)
