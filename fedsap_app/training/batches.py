"""Cutting an epoch into batches, and passing one through a network."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from fedsap_app.config.keys import TrainSettings
from fedsap_app.models.front import has_bf16

Draw = Sequence[Tensor]  # All that is random about one batch: its rows, and their augmentation.


def batch_sizes(count: int, settings: TrainSettings) -> list[int]:
    """One epoch's batches. A last batch of one image joins the batch before it."""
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
    """Under `train.batch-norm=keep`, those layers go on using the statistics that they have."""
    module.train()
    for layer in module.modules() if settings.batch_norm == "keep" else ():
        if isinstance(layer, nn.BatchNorm1d | nn.BatchNorm2d):
            layer.eval()


def forward(
    network: Callable[[Tensor], Sequence[Tensor]], inputs: Tensor, settings: TrainSettings
) -> Sequence[Tensor]:
    """Under `train.precision=bf16`, layers use it if the device can. Weights and losses never."""
    if settings.precision == "float32" or not has_bf16(inputs.device):
        return network(inputs)
    with torch.autocast(inputs.device.type, torch.bfloat16, cache_enabled=False):
        return [output.float() for output in network(inputs)]
