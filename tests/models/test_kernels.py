import pytest
import torch

from fedsap_app.models.network import Network
from fedsap_app.models.scratch import cnn_wide
from fedsap_app.models.stack import can_stack


@pytest.mark.parametrize(
    ("name", "widest", "own"),
    [
        ("AMD EPYC", "AVX2", {"WinogradConv2d", "WideLinear"}),
        ("AMD EPYC", "AVX512", {"WideLinear"}),
        ("Intel Xeon 2.50GHz", "AVX512", {"WinogradConv2d"}),
        ("Apple M2", "DEFAULT", set()),
    ],
)
def test_each_processor_gets_its_kernels_and_loads_the_others_weights(
    monkeypatch, name, widest, own
):
    here, images = cnn_wide((28, 28, 1), None), torch.rand(4, 1, 28, 28)
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"cpu_name": name}, raising=False)
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: widest)
    there = cnn_wide((28, 28, 1), None)
    monkeypatch.undo()
    kinds = {type(layer) for layer in there}
    assert {kind.__name__ for kind in kinds if kind.__module__.startswith("fedsap")} == own
    assert can_stack(Network(there, 512, 10))
    there.load_state_dict(here.state_dict())
    torch.testing.assert_close(there(images), here(images), atol=1e-4, rtol=1e-4)
