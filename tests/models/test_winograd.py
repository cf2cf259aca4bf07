import pytest
import torch
import torch.nn.functional as F

from fedsap_app.models.winograd import WinogradConv2d


def outputs_and_gradients(convolve, layer, images, slopes):
    outputs = convolve(images)
    return outputs, *torch.autograd.grad(outputs, [images, layer.weight, layer.bias], slopes)


def test_a_kernel_of_ones_sums_each_window():
    layer = WinogradConv2d(1, 1)
    layer.load_state_dict({"weight": torch.ones(1, 1, 5, 5), "bias": torch.tensor([0.5])})
    # The windows of 0..35 in six rows are centred on 14, 15, 20 and 21.
    sums = layer(torch.arange(36.0).view(1, 1, 6, 6)).flatten()
    assert sums.tolist() == pytest.approx([350.5, 375.5, 500.5, 525.5], rel=1e-5)


@pytest.mark.parametrize(("dtype", "error"), [(torch.float64, 1e-12), (torch.float32, 2e-5)])
@pytest.mark.parametrize("size", [(1, 5, 5), (10, 12, 12), (3, 14, 9), (2, 6, 24), (2, 25, 7)])
def test_outputs_and_gradients_are_a_plain_convolutions(dtype, error, size):
    torch.manual_seed(0)
    batch, height, width = size
    layer = WinogradConv2d(32, 64).to(dtype, memory_format=torch.channels_last)
    images = torch.rand(batch, 32, height, width, dtype=dtype, requires_grad=True)
    slopes = torch.randn(batch, 64, height - 4, width - 4, dtype=dtype)
    with torch.inference_mode():
        layer(images)

    def plain(images):
        return F.conv2d(images, layer.weight, layer.bias)

    results = (outputs_and_gradients(f, layer, images, slopes) for f in (layer, plain))
    for ours, theirs in zip(*results, strict=True):
        assert ours.shape == theirs.shape
        assert (ours - theirs).abs().max() <= error * theirs.abs().max()
    assert torch.equal(layer.eval()(images), plain(images))
