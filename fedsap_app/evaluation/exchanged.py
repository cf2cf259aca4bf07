"""Noticing that a site has two class names the other way round than the rest."""

from itertools import combinations

import torch
from torch import Tensor

from fedsap_app.geometry.folds import Samples
from fedsap_app.geometry.groups import group_sums

SIGNIFICANCE = 0.001  # The chance of a false alarm at a site, over all its pairs of classes.
LEAST_SEPARATION = 1.5  # In standard deviations, between the two classes' groups.
# Where half of the other sites have it wrong, their two means nearly coincide, in either order.
LEAST_SHARE = 0.4
MOST_CLASSES = 100  # Beyond the commonest this many, pairs are not checked.


def exchanged_classes(own: Samples, scores: Tensor, means: Tensor | None) -> list[tuple[int, int]]:
    """The pairs of classes whose images here each lie on the other's side.

    The sides are those of the other sites' class `means` [classes, dim], which are zero for a class
    that they lack. Without those, they are those of the federation's `scores` [images, classes].
    """
    counts = own.labels.bincount()
    labels = sorted(counts.argsort(descending=True, stable=True)[:MOST_CLASSES].tolist())
    by_group = {
        label: _group_means(scores if means is None else own.features, own, label)
        for label in labels
        if counts[label] and (means is None or means[label].any())
    }
    pairs = list(combinations([label for label, rows in by_group.items() if len(rows) > 2], 2))
    found = []
    for first, second in pairs:
        ours = by_group[first], by_group[second]
        axes = torch.eye(scores.shape[1]) if means is None else means
        direction = (axes[first] - axes[second]).double()
        is_reversed = _is_reversed(
            ours[0] @ direction, ours[1] @ direction, SIGNIFICANCE / len(pairs)
        )
        if is_reversed and (means is None or _is_as_far(*ours, direction)):
            found.append((first, second))
    return found


def _group_means(values: Tensor, own: Samples, label: int) -> Tensor:
    rows = own.labels == label
    sizes = group_sums(torch.ones(int(rows.sum()), 1), own.groups[rows])
    return group_sums(values[rows].double(), own.groups[rows]) / sizes


def _is_reversed(firsts: Tensor, seconds: Tensor, significance: float) -> bool:
    """By Welch's test that the first class's groups lie lower."""
    gap, spread = seconds.mean() - firsts.mean(), ((firsts.var() + seconds.var()) / 2).sqrt()
    if not 0 < LEAST_SEPARATION * spread < gap:
        return False
    from scipy.stats import ttest_ind

    return bool(
        ttest_ind(firsts, seconds, equal_var=False, alternative="less").pvalue < significance
    )


def _is_as_far(firsts: Tensor, seconds: Tensor, direction: Tensor) -> bool:
    """Whether the others' means are reversed by a fair share of the distance between ours."""
    apart = firsts.mean(0) - seconds.mean(0)
    noise = sum(rows.var(0).sum() / len(rows) for rows in (firsts, seconds))
    return bool(-apart @ direction > LEAST_SHARE * (apart @ apart - noise))
