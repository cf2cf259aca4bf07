"""Running the part of an encoder that never changes, at the precision that the machine suits."""

import torch
from torch import Tensor, nn

from fedsap_app.config.schema import PATCH_ENCODERS
from fedsap_app.models.blueprint import Blueprint
from fedsap_app.models.int8 import has_int8, quantise
from fedsap_app.models.network import build_front
from fedsap_app.models.weights import Weights


def has_bf16(device: torch.device) -> bool:
    """Whether the device has instructions for it. Any other would emulate it, slowly."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    return torch.cpu._is_avx512_bf16_supported()


def with_int8_where_faster(blueprint: Blueprint, device: torch.device) -> Blueprint:
    """`auto` becomes int8 at a site without bf16, and its model then keeps that everywhere."""
    can_round = blueprint.name in PATCH_ENCODERS and not blueprint.tuning and has_int8(device)
    if blueprint.precision == "auto" and can_round and not has_bf16(device):
        return blueprint.model_copy(update={"precision": "int8"})
    return blueprint


def precision_on(blueprint: Blueprint, device: torch.device) -> str:
    """`auto` leaves a GPU at float32, until bf16 has been tried on one."""
    if blueprint.precision != "auto":
        return blueprint.precision
    return "bf16" if device.type == "cpu" and has_bf16(device) else "float32"


class Front(nn.Module):
    """Images in 0–1 to what the network takes, in float32. Only products are rounded."""

    def __init__(self, blueprint: Blueprint, weights: Weights | None, device: torch.device) -> None:
        super().__init__()
        self.precision, part = precision_on(blueprint, device), build_front(blueprint, weights)
        if self.precision == "int8":
            quantise(part)
        self.part = part.to(device)

    def forward(self, images: Tensor) -> Tensor:
        outputs: Tensor
        if self.precision == "float32" or torch.compiler.is_exporting():
            outputs = self.part(images)
        elif self.precision == "int8":
            # Rounding magnifies the last bit, which can depend on the size of a batch.
            outputs = torch.cat([self.part(each) for each in images.split(1)])
        else:
            with torch.autocast(images.device.type, torch.bfloat16):
                outputs = self.part(images)
        return outputs.float()
