"""Running the part of an encoder that never changes, at the precision that the machine suits."""

import torch
from torch import Tensor, nn

from fedsap_app.models.blueprint import Blueprint
from fedsap_app.models.network import build_front
from fedsap_app.models.weights import Weights


def has_bf16(device: torch.device) -> bool:
    """A processor without instructions for it would emulate it, slowly."""
    return device.type == "cuda" or torch.cpu._is_avx512_bf16_supported()


def precision_on(blueprint: Blueprint, device: torch.device) -> str:
    """`auto` leaves a GPU at float32, until bf16 has been tried on one."""
    if blueprint.precision != "auto":
        return blueprint.precision
    return "bf16" if device.type == "cpu" and has_bf16(device) else "float32"


class Front(nn.Module):
    """Images in 0–1 to what the network takes, in float32. Only products are rounded to bf16."""

    def __init__(self, blueprint: Blueprint, weights: Weights | None, device: torch.device) -> None:
        super().__init__()
        self.part = build_front(blueprint, weights).to(device)
        self.is_rounded = precision_on(blueprint, device) == "bf16"

    def forward(self, images: Tensor) -> Tensor:
        if not self.is_rounded or torch.compiler.is_exporting():
            outputs: Tensor = self.part(images)
            return outputs
        with torch.autocast(images.device.type, torch.bfloat16):
            outputs = self.part(images)
        return outputs.float()
