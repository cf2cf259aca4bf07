"""Low-rank adapters (Hu et al. 2022) inside a frozen vision transformer.

The pretrained weights are no part of a client's network. They are loaded once per process, when
first needed, so snapshots and messages hold the adapters alone and the server needs no encoder.
"""

import threading
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import lru_cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fedsap_app.common.errors import InputError
from fedsap_app.models.backbones import load_backbone
from fedsap_app.models.blueprint import Blueprint, Tuning
from fedsap_app.models.dinov2 import RUNNING_SUMS, Unset
from fedsap_app.models.weights import Weights
from fedsap_app.prototypes.parts import Parts

CPU_BLOCKS = 4
_attached = threading.Lock()  # The pretrained blocks are shared, and take one set of adapters.


def blocks_for(devices: Iterable[str]) -> str:
    """Choose how many blocks to tune. All clients tune the same, so one without a GPU decides."""
    return "all" if set(devices) == {"cuda"} else str(CPU_BLOCKS)


def plan_tuning(blueprint: Blueprint, weights: Weights, rank: int, reads_patches: bool) -> Tuning:
    model: Any = load_backbone(blueprint.name, weights, blueprint.shape[0]).module
    if type(model).__name__ not in ("Dinov2", "VisionTransformer"):
        raise InputError(
            f"model.rank tunes DINOv2 and timm's plain vision transformers, not {blueprint.name}. "
            "Set model.name=hf/facebook/dinov2-small or timm/vit_NAME, or use own-images."
        )
    layers = tuple(
        (name, layer.in_features, layer.out_features)
        for name, layer in model.blocks[-1].named_modules()
        if isinstance(layer, nn.Linear)
    )
    tokens = model.patch_embed.num_patches + model.num_prefix_tokens
    depth = len(model.blocks)
    return Tuning(
        rank=rank,
        depth=depth,
        blocks=min(CPU_BLOCKS, depth),
        activations=(tokens + RUNNING_SUMS if reads_patches else tokens, model.embed_dim),
        layers=layers,
        reads_patches=reads_patches,
    )


class _Pointwise(nn.Linear):
    """A linear layer that is computed as a convolution.

    On a CPU PyTorch gives matrix products to MKL, which leaves AMD's AVX-512 unused, and
    convolutions to oneDNN, which does not.
    """

    def forward(self, x: Tensor) -> Tensor:
        if not x.is_cpu or x.ndim != 3:
            return super().forward(x)
        as_image = x[:, None].permute(0, 3, 1, 2)
        return F.conv2d(as_image, self.weight[..., None, None], self.bias).permute(0, 2, 3, 1)[:, 0]


class LowRank(nn.Module):
    """Adds B·A·x to a linear layer's output. B starts at zero."""

    def __init__(self, inputs: int, outputs: int, rank: int) -> None:
        super().__init__()
        self.down = _Pointwise(inputs, rank, False)
        self.up = _Pointwise(rank, outputs, False)
        nn.init.zeros_(self.up.weight)

    def add(self, layer: nn.Module, inputs: tuple[Tensor], output: Tensor) -> Tensor:
        change: Tensor = self.up(self.down(inputs[0]))
        return output + change


class _Part(nn.Module):
    """Some of the transformer's blocks, with whatever comes before the first or after the last."""

    def __init__(self, blueprint: Blueprint, weights: Weights | None) -> None:
        super().__init__()
        assert blueprint.tuning is not None
        self.blueprint = blueprint
        self.weights = weights
        self.tuning = blueprint.tuning
        self.first_tuned = self.tuning.depth - self.tuning.blocks

    def pretrained(self, device: torch.device) -> Any:
        assert self.weights is not None
        name = self.blueprint.name
        size = self.blueprint.shape[0]
        return _pretrained(name, self.weights, size, device, self.tuning.reads_patches)

    def activations(self, images: Tensor) -> Tensor:
        """What the first tuned block receives."""
        model = self.pretrained(images.device)
        channels = zip(images.unbind(1), self.blueprint.mean, self.blueprint.std, strict=True)
        images = torch.stack([(channel - mean) / std for channel, mean, std in channels], 1)
        x: Tensor
        if self.tuning.reads_patches:
            x = model.advance(model.begin(images), range(self.first_tuned))
            return x
        x = model.norm_pre(model._pos_embed(model.patch_embed(images)))
        for block in list(model.blocks)[: self.first_tuned]:
            x = block(x)
        return x


class FixedBlocks(_Part):
    """Images in 0–1 to the activations that tuning starts from."""

    def forward(self, images: Tensor) -> Tensor:
        return self.activations(images)


class TunedBlocks(_Part):
    """Turns the frozen blocks' activations, or images, into features of unit length."""

    def __init__(self, blueprint: Blueprint, weights: Weights | None) -> None:
        super().__init__(blueprint, weights)
        tuning = self.tuning
        self.adapters = nn.ModuleList(
            LowRank(inputs, outputs, tuning.rank)
            for _ in range(tuning.blocks)
            for _, inputs, outputs in tuning.layers
        )

    def forward(self, inputs: Tensor) -> Tensor:
        x = inputs if self.first_tuned else self.activations(inputs)
        with self._adapted(inputs.device) as model:
            for block in list(model.blocks)[self.first_tuned :]:
                x = block(x)
        return F.normalize(model.forward_head(model.norm(x)), dim=1)

    @contextmanager
    def _adapted(self, device: torch.device) -> Iterator[Any]:
        """The pretrained model, with these adapters in it."""
        model = self.pretrained(device)
        blocks = list(model.blocks)[self.first_tuned :]
        layers = [block.get_submodule(name) for block in blocks for name, *_ in self.tuning.layers]
        with _attached, ExitStack() as hooks:
            for layer, adapter in zip(layers, self.adapters, strict=True):
                hooks.enter_context(layer.register_forward_hook(adapter.add))
            yield model

    @torch.no_grad()
    def switch_off(self) -> None:
        """Become the frozen encoder."""
        for parameter in self.parameters():
            parameter.zero_()


class TunedThroughParts(TunedBlocks):
    """An encoder whose features are those that part prototypes read from the tuned patches.

    The prototypes are learned first, on the frozen encoder, and stay as they are during tuning.
    """

    def __init__(self, blueprint: Blueprint, weights: Weights | None, outputs: int) -> None:
        super().__init__(blueprint, weights)
        self.prototypes = nn.Module()
        for name, tensor in Parts.blank(blueprint.token_dim, outputs).tensors().items():
            self.prototypes.register_buffer(name, tensor)

    @property
    def parts(self) -> Parts:
        return Parts.read(dict(self.prototypes.named_buffers()))

    def set_parts(self, parts: Parts) -> None:
        self.prototypes.load_state_dict(parts.tensors())

    def tokens(self, inputs: Tensor) -> Tensor:
        x = inputs if self.first_tuned else self.activations(inputs)
        with self._adapted(inputs.device) as model:
            x = model.advance(x, range(self.first_tuned, self.tuning.depth))
        tokens: Tensor = model.finish(x)
        return tokens

    def forward(self, inputs: Tensor) -> Tensor:
        return self.parts.features(self.tokens(inputs))


@lru_cache(maxsize=4)
@torch.inference_mode(False)
def _pretrained(
    name: str, weights: Weights, size: int, device: torch.device, keeps_patches: bool
) -> nn.Module:
    with torch.random.fork_rng(devices=[]):  # Whoever happens to load it draws the same after.
        model: Any = load_backbone(name, weights, size).module
    for layer in model.blocks.modules():
        if type(layer) in (nn.Linear, Unset):
            layer.__class__ = _Pointwise
    if model.global_pool == "token" and not keeps_patches:  # Only the class token is needed.
        model.blocks[-1].mlp.register_forward_pre_hook(lambda _, inputs: inputs[0][:, :1])
    pretrained: nn.Module = model.requires_grad_(False).eval().to(device)
    return pretrained
