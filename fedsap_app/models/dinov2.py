"""DINOv2's Hub checkpoints, in a vision transformer whose parts are named as timm names them.

The default encoder is one. Importing timm for it would add 2.2 seconds and 200 MB to every
`predict`, which otherwise takes about three for an image, and transformers would add 3.5. It also
encodes 5% faster than timm's. A test holds it equal to transformers'.
"""

import math
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fedsap_app.common.tensors import Tensors, under

RUNNING_SUMS = 2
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


class Unset(nn.Linear):
    """A layer that is not initialised, since its weights are about to be loaded."""

    def reset_parameters(self) -> None:
        pass


def _group(**parts: nn.Module | nn.Parameter) -> Any:
    group = nn.Module()
    for name, part in parts.items():
        setattr(group, name, part)
    return group


class _Block(nn.Module):
    def __init__(self, dim: int, heads: int, hidden: int) -> None:
        super().__init__()
        self.heads = heads
        self.norm1 = nn.LayerNorm(dim, 1e-6)
        self.attn = _group(qkv=Unset(dim, 3 * dim), proj=Unset(dim, dim))
        self.ls1 = _group(gamma=nn.Parameter(torch.empty(dim)))
        self.norm2 = nn.LayerNorm(dim, 1e-6)
        layers = OrderedDict(fc1=Unset(dim, hidden), act=nn.GELU(), fc2=Unset(hidden, dim))
        self.mlp = nn.Sequential(layers)
        self.ls2 = _group(gamma=nn.Parameter(torch.empty(dim)))

    def forward(self, x: Tensor, class_token_only: bool = False) -> Tensor:
        parts = self.attn.qkv(self.norm1(x)).unflatten(2, (3, self.heads, -1))
        query, key, value = parts.permute(2, 0, 3, 1, 4).unbind(0)
        if class_token_only:
            x = x[:, :1]
            query = query[:, :, :1]
        attended = F.scaled_dot_product_attention(query, key, value).transpose(1, 2).flatten(2)
        x = x + self.attn.proj(attended) * self.ls1.gamma
        result: Tensor = x + self.mlp(self.norm2(x)) * self.ls2.gamma
        return result


class _Patches(nn.Module):
    def __init__(self, dim: int, patch: int, size: int) -> None:
        super().__init__()
        self.proj = nn.Conv2d(3, dim, patch, patch)
        self.num_patches = (size // patch) ** 2

    def forward(self, images: Tensor) -> Tensor:
        patches: Tensor = self.proj(images)
        return patches.flatten(2).transpose(1, 2)


class Dinov2(nn.Module):
    """DINOv2's vision transformer.

    `models/tuning.py` calls its parts, as it does those of timm's.
    """

    global_pool, num_prefix_tokens = "token", 1

    def __init__(self, config: Mapping[str, Any], size: int) -> None:
        super().__init__()
        self.embed_dim = dim = config["hidden_size"]
        self.patch_embed = _Patches(dim, config["patch_size"], size)
        self.norm_pre = nn.Identity()
        self.cls_token = nn.Parameter(torch.empty(1, 1, dim))
        self.pos_embed = nn.Parameter(torch.empty(1, 1 + self.patch_embed.num_patches, dim))
        shape = dim, config["num_attention_heads"], int(dim * config["mlp_ratio"])
        self.blocks = nn.ModuleList(_Block(*shape) for _ in range(config["num_hidden_layers"]))
        self.norm = nn.LayerNorm(dim, 1e-6)

    def _pos_embed(self, x: Tensor) -> Tensor:
        return torch.cat([self.cls_token.expand(x.shape[0], -1, -1), x], 1) + self.pos_embed

    def forward_head(self, x: Tensor) -> Tensor:
        return x[:, 0]

    def forward(self, images: Tensor) -> Tensor:
        x = self._pos_embed(self.patch_embed(images))
        for block in self.blocks:
            x = block(x, block is self.blocks[-1])
        return self.forward_head(self.norm(x))

    def tokens(self, images: Tensor) -> Tensor:
        """Return three summaries, then the last block's patches, as [batch, 3 + patches, dim].

        The summaries are the last class token, the sum of those after a third and two thirds of the
        blocks, and the sum of the patches' standard deviations at all three depths.
        """
        return self.finish(self.advance(self.begin(images), range(len(self.blocks))))

    def begin(self, images: Tensor) -> Tensor:
        """What the first block receives, after two rows in which `advance` adds up summaries."""
        return F.pad(self._pos_embed(self.patch_embed(images)), (0, 0, RUNNING_SUMS, 0))

    def advance(self, state: Tensor, blocks: range) -> Tensor:
        """Run these blocks on what `begin` gave, and add their share of the summaries."""
        class_tokens = state[:, :1]
        spreads = state[:, 1:2]
        x = state[:, RUNNING_SUMS:]
        depths = [math.ceil(len(self.blocks) * third / 3) for third in (1, 2, 3)]
        for number in blocks:
            x = self.blocks[number](x)
            if times := depths.count(number + 1):
                seen = self.norm(x.float())
                class_tokens = class_tokens + depths[:2].count(number + 1) * seen[:, :1]
                spreads = spreads + times * _deviation(seen[:, 1:])
        return torch.cat([class_tokens, spreads, x], 1)

    def finish(self, state: Tensor) -> Tensor:
        """The state after the last block, in the form that `tokens` describes."""
        last = self.norm(state[:, RUNNING_SUMS:])
        return torch.cat([last[:, :1], state[:, :RUNNING_SUMS], last[:, 1:]], 1)


def _deviation(patches: Tensor) -> Tensor:
    """Return the standard deviation. `torch.std` takes several times as long along this axis."""
    variance = (patches - patches.mean(1, keepdim=True)).square().mean(1, keepdim=True)
    return variance.clamp(min=1e-12).sqrt()  # At 0 the root has no gradient.


def dinov2(config: Mapping[str, Any], stored: Tensors, size: int) -> nn.Module:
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
    class_position = state["pos_embed"][:, :1]
    positions = state["pos_embed"][:, 1:]
    side = math.isqrt(positions.shape[1])
    grid = positions.unflatten(1, (side, side)).permute(0, 3, 1, 2)
    grid = F.interpolate(grid, size // config["patch_size"], mode="bicubic")
    state["pos_embed"] = torch.cat([class_position, grid.flatten(2).transpose(1, 2)], 1)
    model = Dinov2(config, size)
    model.load_state_dict(state)
    return model
