import pytest
import torch
import torch.nn.functional as F

from fedsap_app.models.dense import WideLinear


def test_a_hand_worked_layer():
    layer = WideLinear(3, 2)
    weight = torch.tensor([[1.0, 2, 3], [0, -1, 1]])
    layer.load_state_dict({"weight": weight, "bias": torch.tensor([0.5, 0])})
    inputs = torch.tensor([[1.0, 0, 2]], requires_grad=True)
    outputs = layer(inputs)
    outputs.backward(torch.tensor([[1.0, 10]]))
    assert outputs.tolist() == [[7.5, 2]]
    assert inputs.grad.tolist() == [[1, -8, 13]]
    assert layer.weight.grad.tolist() == [[1, 0, 2], [10, 0, 20]]
    assert layer.bias.grad.tolist() == [1, 10]


@pytest.mark.parametrize("size", [(1, 1024, 512), (10, 1024, 512), (130, 64, 1), (3, 1600, 7)])
@pytest.mark.parametrize("objective", ["squares", "sum", "gradient penalty"])
def test_outputs_and_gradients_are_a_plain_layers(size, objective):
    torch.manual_seed(0)
    layer, inputs = WideLinear(*size[1:]), torch.randn(size[:2], requires_grad=True)

    def plain(inputs):
        return F.linear(inputs, layer.weight, layer.bias)

    def results(apply):
        outputs = apply(inputs)
        loss = outputs.sum() if objective == "sum" else outputs.square().sum()
        if objective == "gradient penalty":
            loss = torch.autograd.grad(loss, inputs, create_graph=True)[0].square().sum()
        return outputs, *torch.autograd.grad(loss, [inputs, layer.weight, layer.bias])

    for ours, theirs in zip(results(layer), results(plain), strict=True):
        assert ours.shape == theirs.shape
        assert (ours - theirs).abs().max() <= 1e-5 * theirs.abs().max()
    assert torch.equal(layer.eval()(inputs), plain(inputs))


def test_torch_func_gives_a_gradient_per_example():
    layer, inputs = WideLinear(3, 2), torch.arange(12.0).view(4, 1, 3)

    def total(weight, row):
        return torch.func.functional_call(layer, {"weight": weight}, row).sum()

    slopes = torch.vmap(torch.func.grad(total), (None, 0))(layer.weight, inputs)
    assert torch.equal(slopes, inputs.expand(4, 2, 3))
