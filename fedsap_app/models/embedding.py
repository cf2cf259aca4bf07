"""Running a network over many inputs, in evaluation mode."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from fedsap_app.common.streams import Inputs
from fedsap_app.common.tensors import CPU
from fedsap_app.models.network import Network, as_input
from fedsap_app.models.tuning import TunedBlocks

VALUES_ON_CPU, VALUES_ON_GPU = 400_000, 4_000_000  # In one batch.
# For each tensor of inputs, its last two sets of features, with the adapters that made them.
_remembered = WeakTensorKeyDictionary()
_settled: ContextVar[tuple[Network, dict[Inputs, tuple[Tensor, Tensor]]] | None] = ContextVar(
    "settled", default=None
)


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
    """They are slow to compute, and all clients ask for the same ones of the common test images."""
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
