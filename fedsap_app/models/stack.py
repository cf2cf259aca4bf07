"""Several clients' networks of one shape, run as a single network with grouped layers."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fedsap_app.common.tensors import Tensors
from fedsap_app.models.network import Network

# `Stack` rewrites each layer as these architectures use it. Any other could differ unnoticed.
STACKABLE = ("cnn-bn", "cnn", "cnn-wide", "lenet")


class Stack:
    """From images [clients, batch, channels, height, width] to features and logits, in training.

    In the convolutions each client has its own run of channels. On the CPU, dropout masks come
    from each client's generator, so they are those that it would have drawn alone.
    """

    def __init__(self, networks: Sequence[Network], generators: Sequence[torch.Generator]) -> None:
        self.clients, self.generators = len(networks), generators
        self.columns = list(zip(*map(_layers, networks), strict=True))
        self.tensors = [_joined(column) for column in self.columns]

    def parameters(self) -> list[Tensor]:
        return [t for layer in self.tensors for t in layer.values() if t.requires_grad]

    def __call__(self, images: Tensor) -> tuple[Tensor, Tensor]:
        x = images.permute(1, 3, 4, 0, 2).flatten(3).permute(0, 3, 1, 2)
        x = x.contiguous(memory_format=torch.channels_last)
        outputs = []
        for (layer, *_), tensors in zip(self.columns, self.tensors, strict=True):
            outputs.append(x := self._apply(layer, tensors, x))
        return outputs[-3], x  # The encoder is followed by dropout and the head.

    @torch.no_grad()
    def unstack(self, steps: int) -> None:
        """Hand each network its weights, after `steps` batches."""
        for column, tensors in zip(self.columns, self.tensors, strict=True):
            for name, joined in tensors.items():
                for layer, part in zip(column, joined.chunk(self.clients), strict=True):
                    getattr(layer, name).copy_(part)
            for layer in column:
                if isinstance(layer, nn.BatchNorm2d) and layer.num_batches_tracked is not None:
                    layer.num_batches_tracked.add_(steps)

    def _apply(self, layer: nn.Module, tensors: Tensors, x: Tensor) -> Tensor:
        clients, weight, bias = self.clients, tensors.get("weight"), tensors.get("bias")
        if isinstance(layer, nn.Conv2d):
            return F.conv2d(x, tensors["weight"], bias, layer.stride, layer.padding, 1, clients)
        if isinstance(layer, nn.BatchNorm2d):
            running = tensors["running_mean"], tensors["running_var"]
            return F.batch_norm(x, *running, weight, bias, True, layer.momentum or 0, layer.eps)
        if isinstance(layer, nn.Flatten):
            return x.unflatten(1, (clients, -1)).transpose(0, 1).flatten(2)
        if isinstance(layer, nn.Linear):
            # Transposed like this, the gradient comes out in the weight's own layout.
            weights = tensors["weight"].unflatten(0, (clients, -1))
            return torch.baddbmm(tensors["bias"].view(clients, -1, 1), weights, x.mT).mT
        if isinstance(layer, nn.Dropout | nn.Dropout2d):
            return x * self._mask(x, 1 - layer.p) if layer.p else x
        shared: Tensor = layer(x)
        return shared

    def _mask(self, x: Tensor, kept: float) -> Tensor:
        size = (len(x), x.shape[1] // self.clients, 1, 1) if x.ndim == 4 else (1, *x.shape[1:])
        masks = [
            x.new_empty(size).bernoulli_(kept, generator=None if x.is_cuda else generator)
            for generator in self.generators
        ]
        return torch.cat(masks, int(x.ndim == 4)) / kept


def _layers(network: Network) -> list[nn.Module]:
    encoder = [layer for layer in network.encoder.modules() if type(layer) is not nn.Sequential]
    return [*encoder, network.dropout, network.head]


def _joined(column: Sequence[nn.Module]) -> Tensors:
    tensors = {}
    for name, first in column[0].state_dict(keep_vars=True).items():
        if first.is_floating_point():
            joined = torch.cat([getattr(layer, name).detach() for layer in column])
            if joined.ndim == 4:
                joined = joined.contiguous(memory_format=torch.channels_last)
            tensors[name] = joined.requires_grad_(first.requires_grad)
    return tensors
