"""Arithmetic in which a group, such as a patient's images, is one observation.

`groups` [images] holds any numbers, equal within a group. `weights` [images] sum to 1.
"""

import torch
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
    """Of the weighted mean of `values` [images]."""
    return float(group_sums(weights * (values - values @ weights), groups).norm())


def clearly_better(ours: Tensor, theirs: Tensor, labels: Tensor, groups: Tensor) -> bool:
    """Whether the first answers [images], each right or not, lead in balanced accuracy by more
    than chance would give."""
    leads = group_sums(balanced_weights(labels) * (ours.double() - theirs.double()), groups)
    return float(leads.sum() / (leads.norm() + 1e-12)) > CLEAR_LEAD


def assign_folds(labels: Tensor, groups: Tensor, folds: int) -> Tensor:
    """Each image's fold. A group stays whole, and each class is spread over the folds.

    The order of the images decides, and not the groups' numbers.
    """
    numbers, places = groups.unique(return_inverse=True)
    rarity = labels.bincount()[labels] * (int(labels.max()) + 1) + labels
    keys = rarity * len(labels) + torch.arange(len(labels))
    first = keys.new_zeros(len(numbers)).scatter_reduce(0, places, keys, "amin", include_self=False)
    return (first.argsort().argsort() % folds)[places]
