"""Matrix products in place of convolutions over small maps give the same numbers."""

from copy import deepcopy
from itertools import product

import pytest
import torch
from torch import nn
from torch.profiler import profile

from fedsap_app.models.blueprint import Blueprint
from fedsap_app.models.network import build_network
from fedsap_app.models.small_maps import SmallMapConv2d, skip_padding


@pytest.mark.parametrize("kernel", [2, 3, (3, 5), 7])
def test_outputs_and_gradients_for_any_size_stride_and_padding(kernel):
    torch.manual_seed(0)
    for height, width, stride, padding in product(
        (1, 2, 3, 4), (1, 2, 5), (1, 2, (3, 1)), (3, 2, (3, 2), 1)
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


def test_a_resnet_trains_alike_in_float64_with_fewer_convolutions():
    torch.manual_seed(0)
    ours = build_network(
        Blueprint(name="resnet18", shape=(8, 8, 3), mean=(0.5,), std=(0.5,)), 3, None
    )
    usual, images, calls = deepcopy(ours.double()), torch.rand(6, 3, 8, 8).double(), []
    for layer in (each for each in usual.modules() if isinstance(each, SmallMapConv2d)):
        layer.__class__ = nn.Conv2d
    for network in usual, ours:
        optimiser = torch.optim.SGD(network.parameters(), 0.01, 0.5, weight_decay=0.1)
        for _ in range(2):
            optimiser.zero_grad()
            nn.functional.cross_entropy(network(images)[1], torch.arange(6) % 3).backward()
            optimiser.step()
        with profile() as profiled:
            network(images)
        calls.append(sum(event.name == "aten::conv2d" for event in profiled.events()))
    torch.testing.assert_close(ours.state_dict(), usual.state_dict(), atol=1e-10, rtol=0)
    assert calls == [20, 12]


@pytest.mark.parametrize(
    "changes", [{"groups": 2}, {"dilation": 2}, {"padding_mode": "reflect"}, {"padding": "same"}]
)
def test_other_convolutions_stay_as_they_are(changes):
    skip_padding(layer := nn.Conv2d(2, 2, 3, **{"padding": 1} | changes))
    assert type(layer) is nn.Conv2d
