"""Pretrained encoders from timm and transformers. A missing weight is an error."""

import inspect
import re
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image
from safetensors.torch import load_file
from torch import Tensor, nn

from fedsap_app.common.errors import InputError, listing
from fedsap_app.common.tensors import Tensors
from fedsap_app.models.blueprint import Blueprint
from fedsap_app.models.dinov2 import dinov2
from fedsap_app.models.weights import Weights

CLASS_TOKEN = re.compile("cls_token|class_embedding|class_token")
PLAIN_SIDE = 300  # A processor that leaves it alone takes any size.
TWO_TOWERS = ("clip", "siglip", "chinese_clip")  # Of which the image tower is used.


class PooledEncoder(nn.Module):
    """Gives one vector for each image.

    `means_tokens` is None to have it follow from whether the model has a class token.
    """

    def __init__(
        self, model: Any, processor: dict[str, Any], size: int, means_tokens: bool | None
    ) -> None:
        super().__init__()
        self.model = model
        family = model.config.model_type
        self.takes_bgr = processor.get(
            "do_flip_channel_order", family in ("mobilevit", "mobilevitv2")
        )
        has_pooler = getattr(model, "pooler", None) is not None
        has_token = any(CLASS_TOKEN.search(name) for name, _ in model.named_parameters())
        self.means_tokens = not (has_token or has_pooler) if means_tokens is None else means_tokens
        resizable = "interpolate_pos_encoding" in inspect.signature(model.forward).parameters
        self.options: dict[str, Any] = {"interpolate_pos_encoding": True} if resizable else {}
        is_masked = model.config.model_type == "vit_mae"
        self.patches = (size // model.config.patch_size) ** 2 if is_masked else 0

    def forward(self, images: Tensor) -> Tensor:
        options = self.options
        if self.patches:  # ViT-MAE orders its patches by this noise, which is otherwise random.
            order = torch.arange(self.patches, device=images.device).expand(images.shape[0], -1)
            options = options | {"noise": order}
        output = self.model(pixel_values=images.flip(1) if self.takes_bgr else images, **options)
        pooled: Tensor | None = output.get("pooler_output")
        if pooled is not None:
            return pooled.flatten(1)
        hidden: Tensor = output.last_hidden_state  # Tokens, or a map as SegFormer gives.
        if hidden.ndim == 4:
            return hidden.mean((2, 3))
        return hidden.mean(1) if self.means_tokens else hidden[:, 0]


def load_model(name: str, settings: dict[str, Any], stored: Tensors) -> nn.Module:
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    family = settings.get("model_type")
    refusal = InputError(
        f"model.name=hf/{name} is a {family} model, which FedSAP cannot use as an image encoder. "
        "Choose a plain one, such as DINOv2, ViT, ResNet, CLIP or SigLIP, or any timm/NAME."
    )
    if family not in transformers.CONFIG_MAPPING:
        raise refusal
    config = transformers.AutoConfig.for_model(**settings)
    if family == "vit_mae":
        config.mask_ratio = 0.0
    is_compound = config.is_encoder_decoder or {"text_config", "vision_config"} & set(settings)
    if type(config) not in transformers.MODEL_MAPPING or (is_compound and family not in TWO_TOWERS):
        raise refusal
    model, loading = transformers.MODEL_MAPPING[type(config)].from_pretrained(
        None, config=config, state_dict=stored, output_loading_info=True
    )
    model = model.vision_model if family in TWO_TOWERS else model
    if "pixel_values" not in inspect.signature(model.forward).parameters:
        raise refusal
    missing = [key for key in loading["missing_keys"] if "num_batches_tracked" not in key]
    # A classifier's checkpoint has no pooling layer; its class token is the feature.
    if unpooled := [key for key in missing if not key.startswith("pooler.")]:
        raise ValueError(f"it lacks {listing(sorted(unpooled), most=3)}")
    if missing:
        model.pooler = None
    module: nn.Module = model.float()
    return module


def follow_processor(
    name: str, weights: Weights
) -> tuple[int, tuple[float, ...], tuple[float, ...]]:
    """The side, mean and deviation that give what the model's own processor gives.

    They are measured on plain pictures, since each family spells its settings differently.
    """
    import transformers

    refusal = InputError(
        f"model.name=hf/{name} prepares images in a way that FedSAP cannot follow: it only resizes "
        "and standardises them. Choose another encoder, or check its preprocessor_config.json."
    )
    folder = weights.files["config.json"].parent
    levels = (0, 255, 51)
    try:
        processor = transformers.AutoImageProcessor.from_pretrained(
            folder, local_files_only=True, trust_remote_code=False
        )
        plain = [Image.new("RGB", (PLAIN_SIDE, PLAIN_SIDE), (level,) * 3) for level in levels]
        pixels = processor(images=plain, return_tensors="pt")["pixel_values"].double()
    except (OSError, ValueError, KeyError, TypeError, ImportError):
        raise refusal from None
    if pixels.shape[:3] != (len(levels), 3, pixels.shape[-1]) or pixels.ndim != 4:
        raise refusal
    black, white, grey = pixels[:, :, 0, 0]
    is_plain = torch.allclose(pixels, pixels[:, :, :1, :1], atol=1e-4) and (white > black).all()
    if not (
        is_plain
        and torch.allclose(
            grey, black.lerp(white, 0.2), atol=1e-3 * float(white.max() - black.min())
        )
    ):
        raise refusal
    spread = 1 / (white - black)
    size = pixels.shape[-1]
    mean, std = (
        tuple(float(f"{v:.6g}") + 0.0 for v in each.tolist()) for each in (-black * spread, spread)
    )
    return 224 if size == PLAIN_SIDE else size, mean, std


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
    config = weights.read("config.json")
    processor = weights.read("preprocessor_config.json")
    stored = load_file(weights.tensors)
    if weights.needs_transformers:
        model = load_model(name, config, stored)
        if planned:
            native = planned.shape[0]
            mean = planned.mean
            std = planned.std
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
    """Return the features' width.

    It checks that an image gives one vector, the same each time, and another image another.
    """
    size = backbone.size
    module = backbone.module.eval()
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
