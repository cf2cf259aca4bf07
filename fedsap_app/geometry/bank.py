"""Class prototypes: computing a client's, and pooling several clients' into the bank."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fedsap_app.config.methods import Pooling

NORM_LIMIT = 3.0


@dataclass(frozen=True)
class Bank:
    prototypes: Tensor  # [classes, dim]; zero where a class is absent
    present: Tensor  # [classes], bool


def class_counts(labels: Tensor, num_classes: int) -> Tensor:
    """`bincount`, which on a GPU would make the host wait for the largest label."""
    return labels.new_zeros(num_classes).index_add_(0, labels, torch.ones_like(labels))


def class_sums(features: Tensor, labels: Tensor, num_classes: int) -> tuple[Tensor, Tensor]:
    """Per-class sums [classes, dim] and counts [classes] of features [images, dim]."""
    sums = features.new_zeros(num_classes, features.shape[1]).index_add_(0, labels, features)
    return sums, class_counts(labels, num_classes)


def shareable_means(sums: Tensor, counts: Tensor, minimum: int) -> tuple[Tensor, Tensor]:
    """Class means and counts, both zero for a class with fewer than `minimum` images."""
    shared = counts >= minimum
    means = sums / counts.clamp(min=1)[:, None]
    return torch.where(shared[:, None], means, 0.0), counts * shared


def pool(
    reports: Sequence[tuple[Tensor, Tensor]], num_classes: int, how: Pooling, trim: float = 0.2
) -> Bank:
    """Combine each client's (classes [held], prototypes [held, dim]); clients count equally.

    The median and the trimmed mean work per coordinate, and need three holders of a class to
    outvote one. To bound a class with fewer holders too, they first shorten every prototype to
    `NORM_LIMIT` times the typical client's longest.
    """
    classes = torch.cat([held for held, _ in reports])
    rows = torch.cat([prototypes for _, prototypes in reports])
    if how != "mean" and len(rows):
        longest = torch.stack([own.norm(dim=1).max() for _, own in reports if len(own)])
        lengths = rows.norm(dim=1, keepdim=True).clamp(min=1e-12)
        rows = rows * (NORM_LIMIT * longest.median() / lengths).clamp(max=1)
    prototypes = rows.new_zeros(num_classes, rows.shape[1])
    for label in classes.unique():
        prototypes[label] = _centre(rows[classes == label], how, trim)
    return Bank(prototypes, torch.bincount(classes, minlength=num_classes) > 0)


def _centre(rows: Tensor, how: Pooling, trim: float) -> Tensor:
    holders = len(rows)
    if how == "mean" or holders < 3:
        return rows.mean(0)
    cut = (holders - 1) // 2 if how == "median" else max(1, int(trim * holders))
    return rows.sort(0).values[cut : holders - cut].mean(0)
