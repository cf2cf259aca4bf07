"""Pretrained encoders from timm and transformers. A missing weight is an error."""

from dataclasses import dataclass

import numpy as np
import torch
from safetensors.torch import load_file
from torch import nn

from fedsap_app.common.errors import InputError, listing
from fedsap_app.models.blueprint import Blueprint
from fedsap_app.models.dinov2 import dinov2
from fedsap_app.models.weights import Weights


@dataclass(frozen=True)
class Backbone:
    """A module from standardised images to features [batch, dim], and the input it expects."""

    module: nn.Module
    size: int
    mean: tuple[float, ...]
    std: tuple[float, ...]
    means_tokens: bool = False


def load_backbone(
    name: str, weights: Weights, size: int | None, planned: Blueprint | None = None
) -> Backbone:
    """What was `planned` holds, so that a stored model keeps the features that it learned from."""
    try:
        if name.startswith("timm/"):
            return _from_timm(name.removeprefix("timm/"), weights, size)
        return _from_hf(name.removeprefix("hf/"), weights, size, planned)
    except (RuntimeError, ValueError, KeyError) as error:
        reason = " ".join(str(error).split())[:200]
        raise InputError(
            f"{weights.tensors} does not fit model.name={name}: {reason}. Set model.weights to "
            "that model's own weights, or change model.name."
        ) from None


def _from_timm(name: str, weights: Weights, size: int | None) -> Backbone:
    import timm

    config = timm.get_pretrained_cfg(name)
    if config is None:
        raise ValueError("timm has no such model")
    size = size or config.input_size[1]
    stored = load_file(weights.tensors)
    module = timm.create_model(
        name,
        pretrained=True,
        # Handed the tensors, timm neither downloads nor unpickles.
        pretrained_cfg_overlay={"state_dict": dict(stored), "custom_load": False},
        num_classes=0,
        **({"img_size": size} if config.fixed_input_size else {}),
    )
    # Without a classifier timm loads leniently. It does rename the keys of older checkpoints, so
    # a key is missing only if no unused one can stand for it.
    wanted = {key for key in module.state_dict() if "num_batches_tracked" not in key}
    heads = (config.classifier,) if isinstance(config.classifier, str) else config.classifier or ()
    unused = [key for key in set(stored) - set(module.state_dict()) if not key.startswith(heads)]
    if len(missing := wanted - set(stored)) > len(unused):
        raise ValueError(f"it lacks {listing(sorted(missing), most=3)}")
    return Backbone(module, size, tuple(config.mean), tuple(config.std))


def _from_hf(name: str, weights: Weights, size: int | None, planned: Blueprint | None) -> Backbone:
    config, processor = weights.read("config.json"), weights.read("preprocessor_config.json")
    stored = load_file(weights.tensors)
    if weights.needs_transformers:
        from fedsap_app.models.transformers_encoders import (
            PooledEncoder,
            follow_processor,
            load_model,
        )

        model = load_model(name, config, stored)
        if planned:
            native, mean, std = planned.shape[0], planned.mean, planned.std
        else:
            native, mean, std = follow_processor(name, weights)
        pooled = PooledEncoder(
            model, processor, size or native, planned.means_tokens if planned else None
        )
        return Backbone(pooled, size or native, mean, std, pooled.means_tokens)
    sides = processor.get("crop_size") or processor.get("size") or config.get("image_size", 224)
    size = size or (min(filter(None, sides.values())) if isinstance(sides, dict) else sides)
    scaled = processor.get("do_normalize", True) and processor.get("image_mean")
    each = (processor["image_mean"], processor["image_std"]) if scaled else ([0.0], [1.0])
    mean, std = (tuple(np.broadcast_to(values, 3).tolist()) for values in each)
    return Backbone(dinov2(config, stored, size), size, mean, std)


@torch.no_grad()
def feature_width(name: str, backbone: Backbone) -> int:
    """Also checks that an image gives one vector, the same each time, and another image another."""
    size, module = backbone.size, backbone.module.eval()
    images = torch.randn(2, 3, size, size, generator=torch.Generator().manual_seed(0))
    try:
        with torch.random.fork_rng(devices=[]):
            first, second = module(images), module(images)
    except (RuntimeError, ValueError, AssertionError, TypeError, AttributeError) as error:
        raise InputError(
            f"model.name={name} cannot take {size}-pixel images ({error}). Set "
            "data.image-size=null for its own size, or choose a plain image encoder."
        ) from None
    if first.ndim != 2 or not first.isfinite().all() or torch.equal(first[0], first[1]):
        problem = "does not give each image a feature vector of its own"
    elif (first - second).norm() > 1e-4 * first.norm():
        problem = "gives other features each time that it sees the same image"
    else:
        return int(first.shape[1])
    raise InputError(f"model.name={name} {problem}. Choose another encoder.")
