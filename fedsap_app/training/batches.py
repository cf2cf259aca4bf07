"""Cutting an epoch into batches, augmenting them on their device, and passing them on.

Each augmentation takes `draws`, uniform in 0–1, with a row per image. They are drawn beforehand, so
that a step holds no randomness, and the CPU and a GPU see the same images.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fedsap_app.config.keys import Augmentation, TrainSettings
from fedsap_app.models.front import has_bf16

Draw = Sequence[Tensor]  # All that is random about one batch: its rows, and their augmentation.
SHIFT_DRAWS, DISTORTION_DRAWS = 3, 14
COLOUR_CHANCE, GREY_CHANCE = 0.8, 0.2


def batch_sizes(count: int, settings: TrainSettings) -> list[int]:
    """Return the sizes of one epoch's batches.

    A last batch of one image joins the batch before it.
    """
    full, rest = divmod(count, settings.batch_size)
    sizes = [settings.batch_size] * full
    if rest and not (full and settings.drop_last):
        sizes += [rest + sizes.pop()] if full and rest == 1 else [rest]
    return sizes


def into_batches(
    columns: Sequence[Tensor], settings: TrainSettings, device: torch.device
) -> list[Draw]:
    """Cut an epoch's draws, which have a row per image, into those of each batch."""
    sizes = batch_sizes(len(columns[0]), settings)
    parts = (column.to(device, non_blocking=True)[: sum(sizes)].split(sizes) for column in columns)
    return list(zip(*parts, strict=True))


def at_least_two(draw: Draw, dim: int = 0) -> Draw:
    """Batch norm cannot train on a single image, so a lone one is shown twice."""
    return [torch.cat([part, part], dim) for part in draw] if draw[0].shape[dim] == 1 else draw


def start_training(module: nn.Module, settings: TrainSettings) -> None:
    """Put a module in training mode.

    Under `train.batch-norm=keep`, those layers stay as they are.
    """
    module.train()
    for layer in module.modules() if settings.batch_norm == "keep" else ():
        if isinstance(layer, nn.BatchNorm1d | nn.BatchNorm2d):
            layer.eval()


def forward(
    network: Callable[[Tensor], Sequence[Tensor]], inputs: Tensor, settings: TrainSettings
) -> Sequence[Tensor]:
    """Pass a batch through the network.

    Under `train.precision=bf16`, layers use it if the device can. Weights and losses never.
    """
    if settings.precision == "float32" or not has_bf16(inputs.device):
        return network(inputs)
    with torch.autocast(inputs.device.type, torch.bfloat16, cache_enabled=False):
        return [output.float() for output in network(inputs)]


def augment(images: Tensor, how: Augmentation, draws: Tensor) -> Tensor:
    """Shift images [batch, height, width, channels] by up to an eighth, and perhaps mirror them.

    Edge pixels fill the gap. Cached features [batch, dim] pass through unchanged.
    """
    if how == "none" or images.ndim != 4:
        return images
    batch, height, width, channels = images.shape

    def shifted(size: int, draw: Tensor) -> Tensor:
        offsets = (draw * (2 * (size // 8) + 1)).long() - size // 8
        return (torch.arange(size, device=images.device) + offsets).clamp(0, size - 1)

    down, across, mirror = draws.split(1, dim=1)
    rows = shifted(height, down)
    columns = shifted(width, across)
    if how == "flip-shift":
        columns = torch.where(mirror < 0.5, columns.flip(1), columns)
    sources = (rows[:, :, None] * width + columns[:, None, :]).view(batch, -1, 1)
    return images.flatten(1, 2).gather(1, sources.expand(-1, -1, channels)).view_as(images)


@dataclass(frozen=True)
class Distortion:
    """A strong view of images [batch, channels, height, width] in 0–1. Features pass through."""

    crop: float  # The smallest share of the area that is kept.
    flip: bool
    aspect: float = 4 / 3
    degrees: float = 0.0
    colour: float = 0.0  # The reach of brightness, contrast and saturation; hue gets a quarter.
    cutout: float = 0.0  # The side of a blanked square, as a share of the image's.

    def __call__(self, images: Tensor, draws: Tensor) -> Tensor:
        if images.ndim != 4:
            return images
        placing, tinting, blanking = draws.split([6, 6, 2], dim=1)
        images = self._place(images, placing)
        images = self._tint(images, tinting) if self.colour else images
        images = self._blank(images, blanking) if self.cutout else images
        return images.contiguous(memory_format=torch.channels_last)

    def _place(self, images: Tensor, draws: Tensor) -> Tensor:
        area = self.crop + (1 - self.crop) * draws[:, 0]
        shape, across, down, turn, mirror = (2 * draws[:, 1:] - 1).unbind(1)
        aspect = (shape * math.log(self.aspect)).exp()
        width, height = (area * aspect).sqrt().clamp(max=1), (area / aspect).sqrt().clamp(max=1)
        left, top = across * (1 - width), down * (1 - height)
        width = torch.where(mirror < 0, -width, width) if self.flip else width
        angle = turn * math.radians(self.degrees)
        cos, sin = angle.cos(), angle.sin()
        matrices = torch.stack(
            [width * cos, -height * sin, left, width * sin, height * cos, top], 1
        )
        grid = F.affine_grid(matrices.view(-1, 2, 3), list(images.shape), align_corners=False)
        return F.grid_sample(images, grid, padding_mode="border", align_corners=False)

    def _tint(self, images: Tensor, draws: Tensor) -> Tensor:
        draws = draws[:, :, None, None]
        changes = (2 * draws[:, 2:] - 1) * self.colour * (draws[:, :1] < COLOUR_CHANCE)
        brightness, contrast, saturation, hue = changes.split(1, dim=1)
        images = (images * (1 + brightness)).clamp(0, 1)
        images = images.lerp(_grey(images).mean((2, 3), keepdim=True), -contrast).clamp(0, 1)
        if images.shape[1] != 3:
            return images
        images = images.lerp(_grey(images), -saturation).clamp(0, 1)
        # A change of hue is a turn about the grey axis.
        angle = hue * (math.tau / 4)
        axis = images.mean(1, keepdim=True)
        sideways = (images.roll(1, 1) - images.roll(-1, 1)) / math.sqrt(3)
        images = (axis + angle.cos() * (images - axis) + angle.sin() * sideways).clamp(0, 1)
        return torch.where(draws[:, 1:2] < GREY_CHANCE, _grey(images), images)

    def _blank(self, images: Tensor, draws: Tensor) -> Tensor:
        rows, columns = (
            (torch.linspace(0, 1, size, device=images.device) - centre).abs() < self.cutout / 2
            for size, centre in zip(images.shape[2:], draws.split(1, dim=1), strict=True)
        )
        inside = rows[:, None, :, None] & columns[:, None, None, :]
        return torch.where(inside, images.mean((2, 3), keepdim=True), images)


def _grey(images: Tensor) -> Tensor:
    if images.shape[1] != 3:
        return images
    return 0.299 * images[:, :1] + 0.587 * images[:, 1:2] + 0.114 * images[:, 2:]
