"""Accuracy, confusion and silhouette on plain tensors. `results/measuring.py` builds on them."""

import torch
import torch.nn.functional as F
from torch import Tensor


def accuracy(predictions: Tensor, labels: Tensor) -> float | None:
    return int((predictions == labels).sum()) / len(labels) if len(labels) else None


def balanced_accuracy(predictions: Tensor, labels: Tensor) -> float | None:
    """Mean recall over the classes that occur in `labels`, which must be two at least."""
    if len(labels.unique()) < 2:
        return None
    counts = labels.bincount()
    hits = labels[predictions == labels].bincount(minlength=len(counts))
    return float((hits[counts > 0].double() / counts[counts > 0]).mean())


def confusion(predictions: Tensor, labels: Tensor, num_classes: int) -> list[tuple[int, int, int]]:
    """The non-zero cells of the confusion matrix, as (true, predicted, count)."""
    cells, counts = (labels * num_classes + predictions).unique(return_counts=True)
    return [
        (*divmod(cell, num_classes), count)
        for cell, count in zip(cells.tolist(), counts.tolist(), strict=True)
    ]


def silhouette(features: Tensor, labels: Tensor) -> float | None:
    """Rousseeuw's mean silhouette of features [images, dim]; None with fewer than two classes.

    It is scikit-learn's figure. Its function is slower to import and to call, and would add over
    three seconds to the 13 of the default run, inline and without a report.
    """
    classes, labels = labels.unique(return_inverse=True)
    if len(classes) < 2:
        return None
    members = F.one_hot(labels).double()
    sizes, totals = members.sum(0), torch.cdist(features.double(), features.double()) @ members
    within = (totals * members).sum(1) / (sizes[labels] - 1).clamp(min=1)
    nearest = (totals / sizes).masked_fill(members.bool(), torch.inf).amin(1)
    each = ((nearest - within) / torch.maximum(nearest, within)).nan_to_num()
    return float((each * (sizes[labels] > 1)).mean())
