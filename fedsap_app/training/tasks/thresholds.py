"""The threshold that gives a wanted sensitivity or specificity, from counts of held-out scores."""

import math

import numpy as np
import torch
from torch import Tensor

from fedsap_app.config.keys import TargetSettings
from fedsap_app.prototypes.groups import effective_groups, even_weights
from fedsap_app.training.tasks.operating_point import OperatingPoint

BINS = 256
# Log odds from −18 to 18, in steps that are finest where the classes meet.
CENTRES = 0.25 * torch.linspace(-5, 5, BINS, dtype=torch.float64).sinh()
FURTHEST = 15.0  # Past these log odds, a probability in single precision is 1.
MISSES_NEEDED = 3  # A threshold is supported once this many cases should lie on its far side.
SIGNIFICANCE = 0.01


def score_counts(odds: Tensor, marks: Tensor, groups: Tensor) -> Tensor:
    """[absent and present, `BINS`], from log odds [images]. A group counts as one."""
    counts, bins = torch.zeros(2, BINS, dtype=torch.float64), _bins(odds)
    for side in 0, 1:
        if (rows := marks == side).any():
            size = effective_groups(even_weights(groups[rows]), groups[rows])
            counts[side] = bins[rows].bincount(minlength=BINS) * size / int(rows.sum())
    return counts


def operating_point(
    own: Tensor, pooled: Tensor | None, offset: float, target: TargetSettings
) -> OperatingPoint:
    """A site keeps its own threshold if it has enough cases, or if they refute the pooled one.

    Both counts are of log odds less an offset, which at this site is `offset`.
    """
    from scipy.stats import binom

    level, sign = target.level or 0, 1 if target.sensitivity else -1
    needed = math.ceil(round(MISSES_NEEDED / (1 - level), 6))
    pooled = own if pooled is None else pooled
    # For a specificity, the absent cases take the place of the present ones, mirrored.
    own, pooled = (each if sign > 0 else each.flip(0, 1) for each in (own, pooled))
    ours, everyone = float(own[1].sum()), float(pooled[1].sum())
    if not max(ours, everyone):
        return OperatingPoint(threshold=None, source="own", cases=0, needed=needed)
    is_own = round(ours, 6) >= min(needed, round(everyone, 6))
    if ours and not is_own:
        missed = round(float(own[1, _cut(pooled, level) > CENTRES].sum()))
        is_own = binom.sf(missed - 1, max(round(ours), missed), 1 - level) < SIGNIFICANCE
    odds = sign * _cut(own if is_own else pooled, level) + offset
    return OperatingPoint(
        threshold=1 / (1 + math.exp(-min(max(odds, -2 * FURTHEST), FURTHEST))),
        source="own" if is_own else "pooled",
        cases=round(ours if is_own else everyone, 1),
        needed=needed,
    )


def _bins(odds: Tensor) -> Tensor:
    return torch.bucketize(odds.double().contiguous(), (CENTRES[1:] + CENTRES[:-1]) / 2)


def _cut(counts: Tensor, level: float) -> float:
    """The score that a new present case reaches with probability `level`.

    Of n cases, that is the one at place (n + 1)(1 − level). If no absent case lies right below,
    the cut moves halfway down to the next, which finds more and costs nothing.
    """
    absent, present = counts
    filled, ranks = present > 0, present.cumsum(0) - present / 2 + 0.5
    place = (float(present.sum()) + 1) * (1 - level)
    cut = float(np.interp(place, ranks[filled], CENTRES[filled]))
    below = CENTRES[(absent > 0) & (cut >= CENTRES)]
    return (cut + float(below[-1])) / 2 if len(below) else cut
