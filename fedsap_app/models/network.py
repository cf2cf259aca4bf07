"""Planning a client's blueprint from the settings, and assembling its network from that."""

import math
from collections.abc import Sequence
from copy import deepcopy

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fedsap_app.common.errors import InputError
from fedsap_app.common.files import file_digest
from fedsap_app.common.tensors import Tensors, load_tensors
from fedsap_app.config import plugins
from fedsap_app.config.keys import PRETRAINED_PREFIXES, DataSettings, ModelSettings
from fedsap_app.config.registry import Traits
from fedsap_app.data.cache import BlobCache
from fedsap_app.models.backbones import feature_width, load_backbone
from fedsap_app.models.blueprint import Blueprint
from fedsap_app.models.dinov2 import Dinov2
from fedsap_app.models.scratch import (
    ENCODERS,
    HEAD_DROPOUT,
    SMALLEST_SIDE,
    output_width,
    projection,
)
from fedsap_app.models.small_maps import skip_padding
from fedsap_app.models.tuning import FixedBlocks, TunedBlocks, TunedThroughParts, plan_tuning
from fedsap_app.models.weights import Weights, check_fit, describe_trained
from fedsap_app.prototypes.parts import Parts, feature_count

FILE_SIDE = 32  # For image files under a model from scratch.
ENLARGED_SIDE = 28  # For arrays that are too small for the model.
MIXED_FEATURES = 128


def plan_model(
    model: ModelSettings,
    data: DataSettings,
    traits: Traits,
    name: str,
    weights: Weights | None,
    native_shape: Sequence[int] | None,
    reads_patches: bool = False,
) -> Blueprint:
    features = model.features or (MIXED_FEATURES if len(set(model.name)) > 1 else None)
    if weights is not None:
        trainable = not traits.closed_form
        if name.startswith(PRETRAINED_PREFIXES):
            source = _describe_pretrained(name, weights, data.image_size)
            if model.is_frozen:
                source = source.model_copy(update={"precision": model.precision})
            features = features if trainable else None
            reads_patches = reads_patches and not weights.needs_transformers
            if model.rank:
                tuning = plan_tuning(source, weights, model.rank, reads_patches)
                return source.model_copy(
                    update={"frozen": True, "cosine_head": True, "tuning": tuning}
                )
            if reads_patches:
                side = source.shape[0] // weights.read("config.json")["patch_size"]
                return source.model_copy(update={"frozen": True, "patches": side**2})
        else:
            source = _describe_trained(name, weights, model, data.image_size)
            features = source.features
        return source.model_copy(
            update={
                "cosine_head": traits.cosine_head,
                "frozen": model.is_frozen,
                "features": features,
                "adapter": model.adapter if trainable and model.is_frozen else 0,
            }
        )
    height, width, channels = native_shape or (FILE_SIDE, FILE_SIDE, 3)
    if data.image_size:
        height = width = data.image_size
    if min(height, width) < SMALLEST_SIDE.get(name, 1):
        if data.image_size:
            raise InputError(
                f"model.name={name} needs larger images. Set data.image-size={SMALLEST_SIDE[name]} "
                "or more."
            )
        height = width = ENLARGED_SIDE
    shape = (height, width, channels)
    return Blueprint(
        name=name,
        shape=shape,
        mean=(data.mean,),
        std=(data.std,),
        features=features,
        cosine_head=traits.cosine_head,
    )


def plan_alone(blueprint: Blueprint, model: ModelSettings) -> Blueprint:
    """The model that `local` would have where another method has `blueprint`."""
    if blueprint.tuning or blueprint.patches:
        return blueprint
    trainable = {"adapter": model.adapter, "features": blueprint.features or model.features}
    return blueprint.model_copy(
        update={"cosine_head": False} | (trainable if blueprint.frozen else {})
    )


def _describe_trained(
    name: str, weights: Weights, model: ModelSettings, size: int | None
) -> Blueprint:
    """Plan a trained encoder, which keeps its size, width and scaling of pixels."""
    source = describe_trained(weights.tensors, name)
    check_fit(source, size, model.features)
    frozen_dim = source.features if model.is_frozen else None
    return source.model_copy(update={"backbone_dim": frozen_dim, "weights_digest": weights.digest})


def _describe_pretrained(name: str, weights: Weights, size: int | None) -> Blueprint:
    """Cached, so that a run whose features are cached too never loads the encoder."""
    cache = BlobCache("encoders")
    key = repr(("blueprint", name, size, [file_digest(path) for path in weights.files.values()]))
    if found := dict(cache.find([key])):
        return Blueprint.model_validate_json(found[key])
    backbone = load_backbone(name, weights, size)
    shape = (backbone.size, backbone.size, 3)
    blueprint = Blueprint(
        name=name,
        shape=shape,
        mean=backbone.mean,
        std=backbone.std,
        means_tokens=backbone.means_tokens,
        backbone_dim=feature_width(name, backbone),
        weights_digest=weights.digest,
    )
    cache.store({key: blueprint.model_dump_json().encode()})
    return blueprint


def as_input(examples: Tensor) -> Tensor:
    """Stored pixels [batch, height, width, channels] as floats in 0–1, channels first.

    Features pass through. The permutation is a view, which leaves memory in channels-last order.
    """
    return examples.permute(0, 3, 1, 2) / 255 if examples.dtype == torch.uint8 else examples


class Standardise(nn.Module):
    mean: Tensor
    std: Tensor

    def __init__(self, blueprint: Blueprint) -> None:
        super().__init__()
        for name, values in ("mean", blueprint.mean), ("std", blueprint.std):
            self.register_buffer(name, torch.tensor(values).view(1, -1, 1, 1), persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        return (images - self.mean) / self.std


class Adapter(nn.Module):
    """A residual layer on frozen features.

    It starts as the identity, so that all clients begin in one feature space.
    """

    def __init__(self, dim: int, hidden: int) -> None:
        super().__init__()
        self.scale = math.sqrt(dim)  # From unit length to unit size per coordinate.
        self.down = nn.Linear(dim, hidden)
        self.up = nn.Linear(hidden, dim, bias=False)
        nn.init.zeros_(self.up.weight)

    def forward(self, features: Tensor) -> Tensor:
        features = features * self.scale
        adapted: Tensor = features + self.up(F.relu(self.down(features)))
        return adapted


class CosineHead(nn.Linear):
    """Logits s · W ĥ, with a learned scale s that starts at 1."""

    def __init__(self, dim: int, num_classes: int) -> None:
        super().__init__(dim, num_classes, bias=False)
        self.scale = nn.Parameter(torch.ones(()))

    @staticmethod
    def towards(directions: Tensor, scale: float) -> Tensors:
        """The state of a head whose logits are `scale` × the cosines to these [classes, dim]."""
        return {"weight": F.normalize(directions, dim=1), "scale": torch.tensor(scale)}

    def forward(self, features: Tensor) -> Tensor:
        return self.scale * super().forward(F.normalize(features, dim=1))


class Network(nn.Module):
    """The trainable part: inputs to features [batch, dim] and logits [batch, classes]."""

    blueprint: Blueprint  # Set where it was built from one.

    def __init__(self, encoder: nn.Module, dim: int, num_classes: int, dropout: float = 0) -> None:
        super().__init__()
        self.encoder = encoder
        self.dropout = nn.Dropout(dropout)
        self.head = nn.Linear(dim, num_classes)

    def forward(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        features = self.encoder(inputs)
        return features, self.head(self.dropout(features))


class FrozenEncoder(nn.Module):
    """Images in 0–1 to features of unit length."""

    def __init__(self, blueprint: Blueprint, weights: Weights) -> None:
        super().__init__()
        self.encoder = build_encoder(blueprint, weights)
        self.requires_grad_(False).eval()

    def forward(self, images: Tensor) -> Tensor:
        return F.normalize(self.encoder(images).float(), dim=1)


class FrozenTokens(nn.Module):
    """Images in 0–1 to the tokens that part prototypes read."""

    def __init__(self, blueprint: Blueprint, weights: Weights) -> None:
        super().__init__()
        self.standardise, self.transformer = build_encoder(blueprint, weights).children()
        self.requires_grad_(False).eval()

    def forward(self, images: Tensor) -> Tensor:
        assert isinstance(self.transformer, Dinov2)
        return self.transformer.tokens(self.standardise(images))


def build_network(blueprint: Blueprint, num_classes: int, weights: Weights | None) -> Network:
    """A fresh network, drawn from torch's generator. `weights` matter only for tuning."""
    encoder: nn.Module
    if blueprint.has_parts:
        encoder = (
            TunedThroughParts(blueprint, weights, num_classes)
            if blueprint.tuning
            else nn.Identity()
        )
        dim = feature_count(blueprint.token_dim, num_classes)
    elif blueprint.tuning:
        encoder = TunedBlocks(blueprint, weights)
        dim = blueprint.token_dim
    elif blueprint.backbone_dim is None:
        encoder = build_encoder(blueprint, weights)
        dim = output_width(encoder, blueprint.shape)
    else:
        if not blueprint.frozen:
            encoder = build_encoder(blueprint, weights).train()
        elif blueprint.adapter:
            encoder = Adapter(blueprint.backbone_dim, blueprint.adapter)
        else:
            encoder = nn.Identity()
        encoder = nn.Sequential(encoder, projection(blueprint.backbone_dim, blueprint.features))
        dim = blueprint.features or blueprint.backbone_dim
    skip_padding(encoder)
    num_classes = max(num_classes, 1)  # Sites without labels have none.
    network = Network(encoder, dim, num_classes, HEAD_DROPOUT.get(blueprint.name, 0.0))
    if blueprint.cosine_head:
        network.head = CosineHead(dim, num_classes)
    network.blueprint = blueprint
    return network


def build_front(blueprint: Blueprint, weights: Weights | None) -> nn.Module:
    """Build the module from images in 0–1 to what the network takes."""
    if not (weights and blueprint.is_precomputed):
        return nn.Identity()
    if blueprint.patches:
        return FrozenTokens(blueprint, weights)
    return (
        FixedBlocks(blueprint, weights) if blueprint.tuning else FrozenEncoder(blueprint, weights)
    )


def under_linear_head(like: Network, tuned: bool = False) -> Network:
    """The frozen encoder behind `like`, or a copy of its tuned one, with a head still to be set."""
    blueprint = like.blueprint
    plain = {"adapter": 0, "cosine_head": False}
    encoder = deepcopy(like.encoder) if blueprint.tuning else nn.Identity()
    if isinstance(encoder, TunedBlocks) and not tuned:
        encoder.switch_off()
    dim = like.head.in_features if blueprint.has_parts else blueprint.backbone_dim or 0
    network = Network(encoder, dim, like.head.out_features)
    # In one of our own encoders, `features` is its width and not a projection after it.
    features = None if blueprint.name.startswith(PRETRAINED_PREFIXES) else blueprint.features
    network.blueprint = blueprint.model_copy(update=plain | {"features": features})
    return network.to(like.head.weight.device)


def set_head(network: Network, matrix: Tensor) -> None:
    """Set the head from `matrix` [classes, dim + 1], which holds weights and then the bias."""
    network.head.load_state_dict({"weight": matrix[:, :-1], "bias": matrix[:, -1]})


def is_tuned(network: Network) -> bool:
    """Whether adapters inside its encoder have been trained, and are switched on."""
    encoder = network.encoder
    return isinstance(encoder, TunedBlocks) and bool(
        encoder.get_parameter("adapters.0.up.weight").any()
    )


def parts_inside(network: Network) -> Parts | None:
    """The part prototypes of an encoder that is tuned through them."""
    return network.encoder.parts if isinstance(network.encoder, TunedThroughParts) else None


def build_encoder(blueprint: Blueprint, weights: Weights | None) -> nn.Module:
    """Build an encoder for images in 0–1: pretrained, trained by an earlier run, or fresh."""
    from_hub = blueprint.name.startswith(PRETRAINED_PREFIXES)
    if from_hub:
        assert weights is not None
        body = load_backbone(blueprint.name, weights, blueprint.shape[0], blueprint).module
    else:
        build = ENCODERS.get(blueprint.name) or plugins.load(blueprint.name)
        body = build(blueprint.shape, blueprint.features)
    encoder: nn.Module = nn.Sequential(Standardise(blueprint), body)
    if weights and not from_hub:
        encoder.load_state_dict(load_tensors(weights.tensors, needs_checksum=False))  # By digest.
    encoder.to(memory_format=torch.channels_last)
    return encoder
