"""Matrix products in place of convolutions over small maps give the same numbers."""

from copy import deepcopy
from itertools import product

import pytest
import torch
from torch import nn
from torch.profiler import profile

from fedsap_app.config.keys import TrainSettings
from fedsap_app.models import small_maps
from fedsap_app.models.blueprint import Blueprint
from fedsap_app.models.network import Network, build_network
from fedsap_app.models.small_maps import SmallMapConv2d, skip_padding
from fedsap_app.training.examples import Examples
from fedsap_app.training.loop import fit


@pytest.mark.parametrize("kernel", [2, 3, (3, 5), 7])
def test_outputs_and_gradients_for_any_size_stride_and_padding(monkeypatch, kernel):
    monkeypatch.setattr(small_maps, "FEWEST_WEIGHTS", 0)
    torch.manual_seed(0)
    for height, width, stride, padding in product(
        (1, 2, 3, 4), (1, 2, 5), (1, 2, (3, 1)), (3, 2, (3, 2), 1, 0)
    ):
        usual = nn.Conv2d(3, 4, kernel, stride, padding).double()
        skip_padding(ours := deepcopy(usual))
        maps = torch.randn(2, 3, height, width, dtype=torch.float64, requires_grad=True)
        if any(
            n + 2 * p < k
            for n, p, k in zip((height, width), usual.padding, usual.kernel_size, strict=True)
        ):
            continue
        results = [
            (
                outputs := layer(maps),
                *torch.autograd.grad(outputs.sin().sum(), [maps, *layer.parameters()]),
            )
            for layer in (usual, ours)
        ]
        torch.testing.assert_close(*results, atol=1e-12, rtol=0)


@pytest.mark.parametrize(
    "changes", [{}, {"weight-decay": 0.1}, {"optimizer": "adamw", "lr": 1e-4}], ids=str
)
def test_a_resnet_trains_as_under_plain_pytorch_in_float64(changes):
    torch.manual_seed(0)
    settings = TrainSettings(**{"batch-size": 6, "epochs": 3} | changes)
    shape = Blueprint(name="resnet18", shape=(8, 8, 3), mean=(0.5,), std=(0.5,))
    ours = build_network(shape, 3, None).double()
    usual, examples = deepcopy(ours), Examples(torch.rand(6, 3, 8, 8).double(), torch.arange(6) % 3)
    for layer in (each for each in usual.modules() if isinstance(each, SmallMapConv2d)):
        layer.__class__ = nn.Conv2d
    common = {"lr": settings.lr, "weight_decay": settings.weight_decay}
    optimiser = torch.optim.SGD(usual.parameters(), momentum=0.5, **common)
    if settings.optimizer == "adamw":
        optimiser = torch.optim.AdamW(usual.parameters(), **common)
    for _ in range(3):
        optimiser.zero_grad()
        nn.functional.cross_entropy(usual(examples.inputs)[1], examples.labels).backward()
        optimiser.step()
    with profile(record_shapes=True) as profiled:
        fit(ours, examples, settings)
    torch.testing.assert_close(ours.state_dict(), usual.state_dict(), atol=1e-9, rtol=0)
    assert sum(event.name == "aten::conv2d" for event in profiled.events()) == 3 * 10
    whole = [event for event in profiled.events() if [512, 512, 3, 3] in event.input_shapes]
    assert any(event.name.endswith("AccumulateGrad") for event in whole) == bool(changes)


def test_a_layer_that_meets_maps_of_two_sizes_gets_both_updates():
    class Twice(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.Conv2d(40, 40, 3, padding=1)

        def forward(self, maps):
            return sum(self.layer(maps[..., :n, :n]).mean((2, 3)) for n in (1, 2, 4))

    torch.manual_seed(0)
    usual = Network(Twice(), 40, 2).double().to(memory_format=torch.channels_last)
    usual.blueprint = "any"
    skip_padding(ours := deepcopy(usual))
    examples = Examples(torch.rand(4, 40, 4, 4).double(), torch.arange(4) % 2)
    for network in usual, ours:
        fit(network, examples, TrainSettings(epochs=3))
    torch.testing.assert_close(ours.state_dict(), usual.state_dict(), atol=1e-12, rtol=0)


@pytest.mark.parametrize(
    "changes", [{"groups": 2}, {"dilation": 2}, {"padding_mode": "reflect"}, {"padding": "same"}]
)
def test_other_convolutions_stay_as_they_are(changes):
    skip_padding(layer := nn.Conv2d(64, 64, 3, **{"padding": 1} | changes))
    assert type(layer) is nn.Conv2d
