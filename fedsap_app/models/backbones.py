"""Pretrained encoders from timm and transformers. A missing weight is an error."""

import inspect
from dataclasses import dataclass
from typing import Any

from safetensors.torch import load_file
from torch import Tensor, nn

from fedsap_app.common.errors import InputError, listing
from fedsap_app.common.tensors import Tensors
from fedsap_app.models.dinov2 import dinov2
from fedsap_app.models.weights import Weights


@dataclass(frozen=True)
class Backbone:
    """A module from standardised images to features [batch, dim], and the input it expects."""

    module: nn.Module
    size: int
    mean: tuple[float, ...]
    std: tuple[float, ...]


def load_backbone(name: str, weights: Weights, size: int | None) -> Backbone:
    load = _from_timm if name.startswith("timm/") else _from_hf
    try:
        return load(name.split("/", 1)[1], weights, size)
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


class _Pooled(nn.Module):
    def __init__(self, model: nn.Module, use_class_token: bool) -> None:
        super().__init__()
        self.model = model
        self.use_class_token = use_class_token
        resizable = "interpolate_pos_encoding" in inspect.signature(model.forward).parameters
        self.options = {"interpolate_pos_encoding": True} if resizable else {}

    def forward(self, images: Tensor) -> Tensor:
        output = self.model(pixel_values=images, **self.options)
        pooled = None if self.use_class_token else output.get("pooler_output")
        features: Tensor = output.last_hidden_state[:, 0] if pooled is None else pooled.flatten(1)
        return features


def _from_hf(name: str, weights: Weights, size: int | None) -> Backbone:
    config, processor = weights.read("config.json"), weights.read("preprocessor_config.json")
    native = processor.get("crop_size") or processor["size"]
    size = size or (min(native.values()) if isinstance(native, dict) else native)
    stored = load_file(weights.tensors)
    if weights.needs_transformers:
        module = _from_transformers(config, stored)
    else:
        module = dinov2(config, stored, size)
    return Backbone(module, size, tuple(processor["image_mean"]), tuple(processor["image_std"]))


def _from_transformers(settings: dict[str, Any], stored: Tensors) -> nn.Module:
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    config = transformers.AutoConfig.for_model(**settings)
    model, loading = transformers.MODEL_MAPPING[type(config)].from_pretrained(
        None, config=config, state_dict=stored, output_loading_info=True
    )
    missing = [key for key in loading["missing_keys"] if "num_batches_tracked" not in key]
    # A classifier's checkpoint has no pooling layer; its class token is the feature.
    if unpooled := [key for key in missing if not key.startswith("pooler.")]:
        raise ValueError(f"it lacks {listing(sorted(unpooled), most=3)}")
    if missing:
        model.pooler = None
    return _Pooled(model.float(), use_class_token=bool(missing))
