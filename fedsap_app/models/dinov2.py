"""DINOv2's Hub checkpoints in timm's vision transformer.

The default encoder is one, and this way it needs no transformers. A test holds the two equal.
"""

import math
from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from fedsap_app.common.tensors import Tensors, under

_RENAMED = {
    "embeddings.patch_embeddings.projection": "patch_embed.proj",
    "embeddings.cls_token": "cls_token",
    "embeddings.position_embeddings": "pos_embed",
    "encoder.layer": "blocks",
    "attention.output.dense": "attn.proj",
    "layer_scale1.lambda1": "ls1.gamma",
    "layer_scale2.lambda1": "ls2.gamma",
    "layernorm": "norm",
}


def dinov2(config: Mapping[str, Any], stored: Tensors, size: int) -> nn.Module:
    from timm.models.vision_transformer import VisionTransformer

    state = {}
    for name, tensor in (under("dinov2.", stored) or stored).items():
        for theirs, ours in _RENAMED.items():
            name = name.replace(theirs, ours)
        state[name] = tensor
    state.pop("embeddings.mask_token", None)
    for layer in range(config["num_hidden_layers"]):
        for kind in "weight", "bias":
            prefix = f"blocks.{layer}.attention.attention"
            parts = [state.pop(f"{prefix}.{part}.{kind}") for part in ("query", "key", "value")]
            state[f"blocks.{layer}.attn.qkv.{kind}"] = torch.cat(parts)
    class_position, positions = state["pos_embed"][:, :1], state["pos_embed"][:, 1:]
    side = math.isqrt(positions.shape[1])
    grid = positions.unflatten(1, (side, side)).permute(0, 3, 1, 2)
    grid = F.interpolate(grid, size // config["patch_size"], mode="bicubic")
    state["pos_embed"] = torch.cat([class_position, grid.flatten(2).transpose(1, 2)], 1)
    model: nn.Module = VisionTransformer(
        img_size=size,
        patch_size=config["patch_size"],
        embed_dim=config["hidden_size"],
        depth=config["num_hidden_layers"],
        num_heads=config["num_attention_heads"],
        mlp_ratio=config["mlp_ratio"],
        init_values=1.0,
        num_classes=0,
        weight_init="skip",
    )
    model.load_state_dict(state)
    return model
