"""One feature vector an image, from each family of transformers' image models."""

import inspect
import re
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn

from fedsap_app.common.errors import InputError, listing
from fedsap_app.common.tensors import Tensors
from fedsap_app.models.weights import Weights

CLASS_TOKEN = re.compile("cls_token|class_embedding|class_token")
PLAIN_SIDE = 300  # A processor that leaves it alone takes any size.
TWO_TOWERS = ("clip", "siglip", "chinese_clip")  # Of which the image tower is used.


class PooledEncoder(nn.Module):
    """`means_tokens` is None to have it follow from whether the model has a class token."""

    def __init__(
        self, model: Any, processor: dict[str, Any], size: int, means_tokens: bool | None
    ) -> None:
        super().__init__()
        self.model, family = model, model.config.model_type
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
    folder, levels = weights.files["config.json"].parent, (0, 255, 51)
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
    spread, size = 1 / (white - black), pixels.shape[-1]
    mean, std = (
        tuple(float(f"{v:.6g}") + 0.0 for v in each.tolist()) for each in (-black * spread, spread)
    )
    return 224 if size == PLAIN_SIDE else size, mean, std
