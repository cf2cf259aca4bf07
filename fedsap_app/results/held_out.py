"""What held-out results show: the classes that a site's classifier names, and its thresholds."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fedsap_app.config.keys import DataSettings, TargetSettings
from fedsap_app.data.names import aimed_classes
from fedsap_app.prototypes.metrics import effective_groups, even_weights
from fedsap_app.results.measures import Estimate, Found, Measures, OperatingPoint
from fedsap_app.results.predictions import Predictions
from fedsap_app.training.examples import Examples
from fedsap_app.training.tasks import group_targets

BINS = 256
# Log odds from −18 to 18, in steps that are finest where the classes meet.
CENTRES = 0.25 * torch.linspace(-5, 5, BINS, dtype=torch.float64).sinh()
FURTHEST = 15.0  # Past these log odds, a probability in single precision is 1.
MISSES_NEEDED = 3  # A threshold is supported once this many cases should lie on its far side.
SIGNIFICANCE = 0.01
ENOUGH_HERE = 5  # Groups. With fewer of a class, a site goes by the other sites' results.
OWN, UNSEEN = range(2)


def score_counts(odds: Tensor, marks: Tensor, groups: Tensor) -> Tensor:
    """Count log odds [images] into [absent and present, `BINS`]. A group counts as one."""
    counts = torch.zeros(2, BINS, dtype=torch.float64)
    bins = _bins(odds)
    for side in 0, 1:
        if (rows := marks == side).any():
            size = effective_groups(even_weights(groups[rows]), groups[rows])
            counts[side] = bins[rows].bincount(minlength=BINS) * size / int(rows.sum())
    return counts


def operating_point(
    own: Tensor, pooled: Tensor | None, offset: float, target: TargetSettings
) -> OperatingPoint:
    """Set one class's threshold.

    A site keeps its own threshold if it has enough cases, or if they refute the pooled one. Both
    counts are of log odds less an offset, which at this site is `offset`.
    """
    from scipy.stats import binom

    level = target.level or 0
    sign = 1 if target.sensitivity else -1
    needed = math.ceil(round(MISSES_NEEDED / (1 - level), 6))
    pooled = own if pooled is None else pooled
    # For a specificity, the absent cases take the place of the present ones, mirrored.
    own, pooled = (each if sign > 0 else each.flip(0, 1) for each in (own, pooled))
    ours = float(own[1].sum())
    everyone = float(pooled[1].sum())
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
    filled = present > 0
    ranks = present.cumsum(0) - present / 2 + 0.5
    place = (float(present.sum()) + 1) * (1 - level)
    cut = float(np.interp(place, ranks[filled], CENTRES[filled]))
    below = CENTRES[(absent > 0) & (cut >= CENTRES)]
    return (cut + float(below[-1])) / 2 if len(below) else cut


def no_calls(classes: int) -> Tensor:
    """Return zeros [classes, cases without the class and with it, those named so and all]."""
    return torch.zeros(classes, 2, 2, dtype=torch.float64)


def count_calls(predictions: Predictions, minimum: int = 0) -> Tensor:
    """Count how often each class is named, in the form of `no_calls`.

    A group counts as one, and fewer than `minimum` groups are not counted.
    """
    counts = no_calls(predictions.probabilities.shape[1])
    for label in range(len(counts)):
        marks = predictions.marks[:, label]
        calls = predictions.calls[:, label]
        for side in 0, 1:
            if len(groups := predictions.groups[marks == side]):
                size = effective_groups(even_weights(groups), groups)
                share = float(calls[marks == side].double().mean())
                if size > minimum - 0.5:
                    counts[label, side] = torch.tensor([share * size, size])
    return counts


def with_naming(
    measures: Measures,
    classes: Sequence[str],
    nameable: Tensor,
    here: Tensor,
    elsewhere: Tensor | None,
    takes_likeliest: bool,
) -> Measures:
    """Add `found`, `named` and `overall`, from counts of calls.

    A class is named if it is found more often than its name is given to other images, and than a
    guess among the `nameable` [classes] would find it, with 95% confidence.
    """
    found = {}
    named = []
    guess = 1 / max(int(nameable.sum()), 1) if takes_likeliest else 0
    elsewhere = no_calls(len(classes)) if elsewhere is None else elsewhere
    for name, ours, theirs in zip(classes, here.tolist(), elsewhere.tolist(), strict=True):
        (wrongly, _), (found_share, is_here) = map(_better_known, ours, theirs)
        if found_share is None:
            continue
        found[name] = Found(
            share=found_share.value,
            groups=round(found_share.groups, 6),
            where="here" if is_here else "elsewhere",
            wrongly=wrongly and wrongly.value,
        )
        if found_share.interval[0] > max(guess, wrongly.value if wrongly else 0):
            named.append(name)
    measures = measures.model_copy(update={"found": found, "named": named}, deep=True)
    is_known = [name in found or not can for name, can in zip(classes, nameable, strict=True)]
    if found and all(is_known) and takes_likeliest:
        mean = Estimate.mean([Estimate(each.share, each.groups) for each in found.values()])
        measured = len(found) / len(classes)  # The other classes are never named.
        measures.overall = mean.value * measured
        measures.intervals["overall"] = mean.interval[0] * measured, mean.interval[1] * measured
        measures.effective_groups["overall"] = round(mean.groups, 6)
    return measures


def _better_known(ours: list[float], theirs: list[float]) -> tuple[Estimate | None, bool]:
    """The share that is named so, and whether it is this site's."""
    is_here = ours[1] >= min(ENOUGH_HERE, theirs[1] - 0.5)
    called, groups = ours if is_here else theirs
    return Estimate(min(called / groups, 1.0), groups) if groups > 0 else None, is_here


def no_counts(aimed: int) -> Tensor:
    """Return zeros [`OWN` and `UNSEEN`, aimed classes, absent and present, bins]."""
    return torch.zeros(2, aimed, 2, BINS, dtype=torch.float64)


@dataclass(frozen=True)
class ThresholdFitter:
    target: TargetSettings
    share_minimum: int
    classes: list[int]
    held: Tensor  # [absent and present, all classes]: the site's training cases.
    has_prior: bool = True  # Whether the scores hold the site's class frequencies.

    @classmethod
    def of(
        cls, target: TargetSettings, data: DataSettings, classes: Mapping[str, str], train: Examples
    ) -> "ThresholdFitter":
        targets = train.labels.cpu()
        if data.unit == "group":
            targets = group_targets(targets, train.units.unique(return_inverse=True)[1])
        marks = train.task.marks(targets, len(classes))
        held = torch.stack([(marks == mark).sum(0) for mark in (0, 1)])
        return cls(target, data.share_minimum, aimed_classes(target, data, classes), held)

    def is_own(self, label: int) -> bool:
        """Whether the site has trained on cases with the class, and without."""
        return bool(self.held[:, label].all())

    def counts(self, own: Predictions, unseen: Predictions | None) -> Tensor:
        """Return the counts to send. Too few groups to hide among are not counted."""
        counts = no_counts(len(self.classes))
        for place, label in enumerate(self.classes):
            if self.is_own(label):
                counts[OWN, place] = _counts(own, label, self._prior(label))
            if unseen:
                counts[UNSEEN, place] = _counts(unseen, label, 0)
        return counts * (counts.sum(3, keepdim=True) > self.share_minimum - 0.5)

    def points(
        self, held_out: Predictions, pooled: Tensor | None, is_unseen: bool = False
    ) -> dict[int, OperatingPoint]:
        """Set the thresholds of the site's own classifier, or of one that `is_unseen`."""
        found = {}
        for place, label in enumerate(self.classes):
            has_unseen = pooled is not None and pooled[UNSEEN, place].any()
            kind = UNSEEN if is_unseen or (has_unseen and not self.is_own(label)) else OWN
            offset = 0 if kind == UNSEEN else self._prior(label)
            own = _counts(held_out, label, offset) * (not is_unseen)
            everyone = None if pooled is None else pooled[kind, place]
            found[label] = operating_point(own, everyone, offset, self.target)
        return found

    def _prior(self, label: int) -> float:
        """Return a class's log odds at this site.

        Scores are counted without it, since a class is commoner at some sites than at others.
        """
        if not self.has_prior:
            return 0.0
        absent, present = self.held[:, label] + 0.5
        return float((present / absent).log())


def _counts(predictions: Predictions, label: int, offset: float) -> Tensor:
    odds = predictions.probabilities[:, label].double().logit(1e-12) - offset
    return score_counts(odds, predictions.marks[:, label], predictions.groups)
