"""Running networks over many inputs, and the frozen part of an encoder at a suitable precision."""

import platform
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.weak import WeakTensorKeyDictionary

from fedsap_app.common.tensors import CPU, Inputs
from fedsap_app.config.keys import PATCH_ENCODERS
from fedsap_app.models.blueprint import Blueprint
from fedsap_app.models.network import Network, as_input, build_front
from fedsap_app.models.tuning import TunedBlocks
from fedsap_app.models.weights import Weights

VALUES_ON_CPU, VALUES_ON_GPU = 400_000, 4_000_000  # In one batch.
# For each tensor of inputs, its last two sets of features, with the adapters that made them.
_remembered = WeakTensorKeyDictionary()
_settled: ContextVar[tuple[Network, dict[Inputs, tuple[Tensor, Tensor]]] | None] = ContextVar(
    "settled", default=None
)
# With seven bits, the sum of two products fits the 16 bits that processors without VNNI keep.
LARGEST_WEIGHT, LARGEST_INPUT, ZERO = 63, 127, 128


@contextmanager
def settled(network: Network) -> Iterator[None]:
    """A promise that `network` will not change, so that `embed` runs it once for each input."""
    outer = _settled.get()
    token = _settled.set(outer if outer and outer[0] is network else (network, {}))
    try:
        yield
    finally:
        _settled.reset(token)


def embed(network: Network, inputs: Inputs) -> tuple[Tensor, Tensor]:
    """Features and logits."""
    unchanging, known = _settled.get() or (None, {})
    if network is not unchanging:
        return _embed(network, inputs)
    if inputs not in known:
        known[inputs] = _embed(network, inputs)
    return known[inputs]


@torch.no_grad()
def _embed(network: Network, inputs: Inputs) -> tuple[Tensor, Tensor]:
    head = network.eval().head
    if not len(inputs):
        return head.weight.detach()[:0], head.weight.detach().T[:0]
    if isinstance(network.encoder, TunedBlocks):
        features = _tuned_features(network.encoder, inputs)
        return features, head(features)
    parts = [network(batch) for batch in _batches(inputs)]
    return torch.cat([part[0] for part in parts]), torch.cat([part[1] for part in parts])


def _tuned_features(encoder: TunedBlocks, inputs: Inputs) -> Tensor:
    """Return tuned features, and remember them.

    They are slow to compute, and all clients ask for the same ones of the common test images.
    """
    adapters = torch.cat([tensor.flatten() for tensor in encoder.state_dict().values()])
    known: list[tuple[Tensor, Tensor]] = _remembered.setdefault(inputs, [])
    for theirs, features in known:
        if torch.equal(theirs, adapters):
            return features
    features = torch.cat([encoder(batch) for batch in _batches(inputs)])
    known[:] = [(adapters, features), *known[:1]]
    return features


def _batches(inputs: Inputs) -> Iterator[Tensor]:
    size = max(8, (VALUES_ON_CPU if inputs.device == CPU else VALUES_ON_GPU) // inputs[0].numel())
    return map(as_input, inputs.split(size))


def has_int8(device: torch.device) -> bool:
    is_x86 = platform.machine().lower() in ("x86_64", "amd64")
    return device.type == "cpu" and is_x86 and torch.backends.mkldnn.is_available()


class Int8Linear(nn.Module):
    """A linear layer that multiplies in 8 bits.

    Each output has its own scale, and so has each token, whatever else is in the batch. On other
    devices, and in ONNX, the rounded weights multiply inputs that are not rounded.
    """

    weight: Tensor
    scales: Tensor
    bias: Tensor

    def __init__(self, layer: nn.Linear) -> None:
        super().__init__()
        scales = layer.weight.detach().abs().amax(1).clamp(min=1e-12) / LARGEST_WEIGHT
        weight = (layer.weight.detach() / scales[:, None]).round_().to(torch.int8)
        for name, tensor in ("weight", weight), ("scales", scales), ("bias", layer.bias.detach()):
            self.register_buffer(name, tensor, persistent=False)
        if has_int8(weight.device):
            self._packed = torch.ops.onednn.qlinear_prepack(weight, None)
            self._offset = torch.tensor(ZERO + 0.5)
            self._no_zero = torch.zeros(1, dtype=torch.int64)

    def forward(self, inputs: Tensor) -> Tensor:
        if torch.compiler.is_exporting() or not has_int8(inputs.device):
            return F.linear(inputs, self.weight.float() * self.scales[:, None], self.bias)
        tokens = inputs.reshape(-1, inputs.shape[-1])
        largest = torch.maximum(tokens.amax(1, keepdim=True), -tokens.amin(1, keepdim=True))
        steps = largest.clamp_(min=1e-12) / LARGEST_INPUT
        rounded = torch.addcmul(self._offset, tokens, 1 / steps).to(torch.uint8)
        weights = self._packed, self.scales, self._no_zero
        sums = torch.ops.onednn.qlinear_pointwise(
            rounded, 1.0, ZERO, *weights, None, 1.0, 0, torch.float32, "none", [], ""
        )
        return torch.addcmul(self.bias, sums, steps, out=sums).view(*inputs.shape[:-1], -1)


def quantise(module: nn.Module) -> None:
    """Replace every linear layer in a module."""
    for name, child in module.named_children():
        if isinstance(child, nn.Linear):
            setattr(module, name, Int8Linear(child))
        else:
            quantise(child)


def has_bf16(device: torch.device) -> bool:
    """Whether the device has instructions for it. Any other would emulate it, slowly."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    return torch.cpu._is_avx512_bf16_supported()


def with_int8_where_faster(blueprint: Blueprint, device: torch.device) -> Blueprint:
    """Settle `auto` as int8 at a site without bf16. Its model then keeps that everywhere."""
    can_round = blueprint.name in PATCH_ENCODERS and not blueprint.tuning and has_int8(device)
    if blueprint.precision == "auto" and can_round and not has_bf16(device):
        return blueprint.model_copy(update={"precision": "int8"})
    return blueprint


def precision_on(blueprint: Blueprint, device: torch.device) -> str:
    """Return the precision to compute in. `auto` leaves a GPU at float32."""
    if blueprint.precision != "auto":
        return blueprint.precision
    return "bf16" if device.type == "cpu" and has_bf16(device) else "float32"


class Front(nn.Module):
    """Turns images in 0–1 into what the network takes, in float32. Only products are rounded."""

    def __init__(self, blueprint: Blueprint, weights: Weights | None, device: torch.device) -> None:
        super().__init__()
        self.precision = precision_on(blueprint, device)
        part = build_front(blueprint, weights)
        if self.precision == "int8":
            quantise(part)
        self.part = part.to(device)

    def forward(self, images: Tensor) -> Tensor:
        outputs: Tensor
        if self.precision == "float32" or torch.compiler.is_exporting():
            outputs = self.part(images)
        elif self.precision == "int8":
            # Rounding magnifies the last bit, which can depend on the size of a batch.
            outputs = torch.cat([self.part(each) for each in images.split(1)])
        else:
            with torch.autocast(images.device.type, torch.bfloat16):
                outputs = self.part(images)
        return outputs.float()
