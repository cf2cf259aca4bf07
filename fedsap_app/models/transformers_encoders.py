"""One feature vector an image, from each family of transformers' image models."""

import inspect
from typing import Any

import torch
from torch import Tensor, nn

from fedsap_app.common.errors import InputError, listing
from fedsap_app.common.tensors import Tensors

TWO_TOWERS = ("clip", "siglip", "chinese_clip")  # Of which the image tower is used.


class _Pooled(nn.Module):
    def __init__(self, model: Any, use_class_token: bool, takes_bgr: bool, size: int) -> None:
        super().__init__()
        self.model, self.use_class_token, self.takes_bgr = model, use_class_token, takes_bgr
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
        pooled: Tensor | None = None if self.use_class_token else output.get("pooler_output")
        if pooled is not None:
            return pooled.flatten(1)
        hidden: Tensor = output.last_hidden_state  # Tokens, or a map as SegFormer gives.
        return hidden.mean((2, 3)) if hidden.ndim == 4 else hidden[:, 0]


def from_transformers(
    name: str, settings: dict[str, Any], processor: dict[str, Any], stored: Tensors, size: int
) -> nn.Module:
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
    takes_bgr = processor.get("do_flip_channel_order", family in ("mobilevit", "mobilevitv2"))
    return _Pooled(model.float(), bool(missing), takes_bgr, size)
