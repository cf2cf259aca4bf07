"""Augmentation of whole batches, with an independent draw for each image."""

import torch
from torch import Tensor

from fedsap_app.config.schema import Augmentation


def augment(images: Tensor, how: Augmentation) -> Tensor:
    """Shift images [batch, height, width, channels] by up to an eighth, and perhaps mirror them.

    Edge pixels fill the gap. Cached features [batch, dim] pass through unchanged.
    """
    if how == "none" or images.ndim != 4:
        return images
    batch, height, width, channels = images.shape

    def shifted(size: int) -> Tensor:
        offsets = torch.randint(-(size // 8), size // 8 + 1, (batch, 1), device=images.device)
        return (torch.arange(size, device=images.device) + offsets).clamp(0, size - 1)

    rows, columns = shifted(height), shifted(width)
    if how == "flip-shift":
        mirrored = torch.rand(batch, 1, device=images.device) < 0.5
        columns = torch.where(mirrored, columns.flip(1), columns)
    sources = (rows[:, :, None] * width + columns[:, None, :]).view(batch, -1, 1)
    return images.flatten(1, 2).gather(1, sources.expand(-1, -1, channels)).view_as(images)
