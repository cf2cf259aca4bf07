"""Statistics on plain tensors: accuracy, confusion, silhouette, and arithmetic by group.

A group, such as a patient's images, is one observation. `groups` [images] holds any numbers, equal
within a group, and `weights` [images] sum to 1.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

CLEAR_LEAD = 2.0  # Standard errors.


def group_sums(values: Tensor, groups: Tensor) -> Tensor:
    numbers, places = groups.unique(return_inverse=True)
    return values.new_zeros(len(numbers), *values.shape[1:]).index_add_(0, places, values)


def group_counts(labels: Tensor, groups: Tensor, num_classes: int) -> Tensor:
    """How many groups have an image of each class."""
    cells = (groups * num_classes + labels).unique()
    return (cells % num_classes).bincount(minlength=num_classes)


def even_weights(labels: Tensor) -> Tensor:
    return torch.ones(len(labels), dtype=torch.float64) / len(labels)


def balanced_weights(labels: Tensor) -> Tensor:
    """Every class weighs the same, however rare."""
    weights = 1 / labels.bincount()[labels].double()
    return weights / weights.sum()


def effective_groups(weights: Tensor, groups: Tensor) -> float:
    """Kish's count: the number of groups if they weigh the same, and fewer if some dominate."""
    return 1 / float(group_sums(weights, groups).square().sum())


def standard_error(values: Tensor, weights: Tensor, groups: Tensor) -> float:
    """Return the standard error of the weighted mean of `values` [images]."""
    return float(group_sums(weights * (values - values @ weights), groups).norm())


def clearly_better(ours: Tensor, theirs: Tensor, labels: Tensor, groups: Tensor) -> bool:
    """Whether the first answers [images], each right or not, lead in balanced accuracy by more
    than chance would give."""
    leads = group_sums(balanced_weights(labels) * (ours.double() - theirs.double()), groups)
    return float(leads.sum() / (leads.norm() + 1e-12)) > CLEAR_LEAD


def assign_folds(labels: Tensor, groups: Tensor, folds: int) -> Tensor:
    """Return each image's fold. A group stays whole, and each class is spread over the folds.

    The order of the images decides, and not the groups' numbers.
    """
    numbers, places = groups.unique(return_inverse=True)
    rarity = labels.bincount()[labels] * (int(labels.max()) + 1) + labels
    keys = rarity * len(labels) + torch.arange(len(labels))
    first = keys.new_zeros(len(numbers)).scatter_reduce(0, places, keys, "amin", include_self=False)
    return (first.argsort().argsort() % folds)[places]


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
    sizes = members.sum(0)
    totals = torch.cdist(features.double(), features.double()) @ members
    within = (totals * members).sum(1) / (sizes[labels] - 1).clamp(min=1)
    nearest = (totals / sizes).masked_fill(members.bool(), torch.inf).amin(1)
    each = ((nearest - within) / torch.maximum(nearest, within)).nan_to_num()
    return float((each * (sizes[labels] > 1)).mean())
