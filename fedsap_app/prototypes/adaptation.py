"""A site's pooled classifier, and adapting it where the site's held-out images favour that.

Those can only show how well the site's own classes are told apart, so nothing else is adapted.
Whether an image is of an own class at all stays the pooled classifier's decision.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import chain
from statistics import fmean
from typing import NamedTuple

import torch
from torch import Tensor

from fedsap_app.prototypes.discriminant import Moments, fit_discriminants
from fedsap_app.prototypes.metrics import (
    CLEAR_LEAD,
    assign_folds,
    balanced_weights,
    group_counts,
    standard_error,
)
from fedsap_app.prototypes.rules import linear_scores, only, softened_temperature

FOLDS = 5
BORROWED_GROUPS = (100, 10, 0)  # What the others' mean of a class may count for.
SHRINKAGES = (0.9, 0.6, 0.2)
SHARPNESS = 2.0  # Makes the expected error nearly a count of errors, which wrong labels sway less.
EVIDENCE = 1.0  # Standard errors by which another classifier must beat the pooled one.
MOST_JUDGED = 3000  # Held-out images.


class Samples(NamedTuple):
    features: Tensor
    labels: Tensor
    groups: Tensor

    def rows(self, chosen: Tensor) -> "Samples":
        return Samples(*(column[chosen] for column in self))


@dataclass(frozen=True)
class Fitted:
    """A linear classifier, and its scores for held-out images."""

    matrix: Tensor  # [classes, dim + 1]: weights, then the bias.
    held_out: Tensor  # [images, classes]


class CrossValidation:
    """Holds out each fold of `train` in turn, and `validation` from a fit to all of `train`.

    An image is scored only if the site has another group of its class to learn from. With `most`,
    only about that many are scored.
    """

    def __init__(
        self, train: Samples, validation: Samples, num_classes: int, most: int | None = None
    ) -> None:
        self.train = train
        self.validation = validation
        self.own = Moments.of(train.features, train.labels, num_classes)
        self.folds = assign_folds(train.labels, train.groups, FOLDS)
        step = 1 + (len(train.labels) + len(validation.labels)) // most if most else 1
        chosen = [(self.folds == f) & self._has_rest(f)[train.labels] for f in range(FOLDS)]
        chosen.append(self.own.counts[validation.labels] > 0)
        *in_folds, validated = (each.nonzero().flatten()[::step] for each in chosen)
        self.parts = [*map(train.rows, in_folds), validation.rows(validated)]
        self.rows = torch.cat([*in_folds, len(train.labels) + validated])  # As in `HeldOut`.
        self.labels = torch.cat([part.labels for part in self.parts])
        self.groups = torch.cat([part.groups for part in self.parts])

    def run(self, fit: Callable[[Moments], Sequence[Tensor]]) -> list[Fitted]:
        """Cross-validate the classifiers that `fit` makes from the site's moments."""
        matrices = fit(self.own)
        scores = []
        for fold, part in enumerate(self.parts):
            fitted = matrices
            if fold < FOLDS and len(part.labels):
                out = self.train.rows(self.folds == fold)
                fitted = fit(self.own + Moments.of(*out[:2], len(self.own.counts)) * -1)
            scores.append([linear_scores(each, part.features) for each in fitted])
        return list(map(Fitted, matrices, map(torch.cat, zip(*scores, strict=True))))

    def calibrated(self, fitted: Fitted, offsets: Tensor | float = 0.0) -> Fitted:
        """Apply a temperature.

        A discriminant's scores are far too sure. `offsets` rule classes out meanwhile.
        """
        temperature = softened_temperature(fitted.held_out + offsets, self.labels, self.groups)
        return Fitted(fitted.matrix / temperature, fitted.held_out / temperature)

    def _has_rest(self, fold: int) -> Tensor:
        rest = self.folds != fold
        labels = self.train.labels[rest]
        groups = self.train.groups[rest]
        return group_counts(labels, groups, len(self.own.counts)) > 0


class Way(NamedTuple):
    borrowed: float  # Images, for each of the others' class means.
    shrinkage: float


def pooled_moments(own: Moments, others: Moments | None) -> Moments:
    """Pool all sites' moments, with each class's mean halfway between this style and the others'.

    In a plain sum, only the classes that the site has would be in its style, and so its images of
    any class would look like those. The difference in style counts as variance within the classes.
    """
    if not others:
        return own
    offset = style_offset(own, others)
    moved = own + Moments.around(others.counts, others.means + offset, others.within())
    within = moved.within() + moved.size * (offset / 2).outer(offset / 2)
    return Moments.around(moved.counts, moved.means - offset / 2, within)


def style_offset(own: Moments, others: Moments) -> Tensor:
    """Sites differ mostly by one offset [dim] in their features, which classes in common show."""
    in_common = own.counts * others.counts / (own.counts + others.counts).clamp(min=1)
    return in_common.double() @ (own.means - others.means) / in_common.sum().clamp(min=1e-9)


def better_ways(
    pooled: Fitted, folds: CrossValidation, others: Moments | None, shrinkage: float | None
) -> list[Way]:
    """Return the ways that err less than `pooled`, and not clearly more than the best way.

    Every own class weighs the same. Without `others`, the ways differ only in their shrinkage.
    """
    if len(folds.labels.unique()) < 2:
        return []
    among_own = only(folds.own.counts > 0)
    sample = CrossValidation(folds.train, folds.validation, len(among_own), MOST_JUDGED)
    group_size = len(folds.train.labels) / len(folds.train.groups.unique())
    amounts = [groups * group_size for groups in BORROWED_GROUPS] if others else [0.0]
    shrinkages = (shrinkage,) if shrinkage else SHRINKAGES
    weights = balanced_weights(sample.labels)

    def fit(own: Moments) -> list[Tensor]:
        each = (fit_discriminants(borrowing(own, others, n), shrinkages) for n in amounts)
        return list(chain(*each))

    def errors_of(fitted: Fitted) -> Tensor:
        scores = SHARPNESS * sample.calibrated(fitted, among_own).held_out + among_own
        return 1 - scores.softmax(1).gather(1, sample.labels[:, None]).flatten().double()

    def leads(ours: Tensor, theirs: Tensor, margin: float) -> bool:
        lead = theirs - ours
        return bool(lead @ weights > margin * standard_error(lead, weights, sample.groups))

    def best_of(ways: list[Way]) -> Way:
        return min(ways, key=lambda way: float(errors[way] @ weights))

    tried = [[Way(amount, gamma) for gamma in shrinkages] for amount in amounts]
    errors = dict(zip(chain(*tried), map(errors_of, sample.run(fit)), strict=True))
    start = errors_of(Fitted(pooled.matrix, pooled.held_out[torch.isin(folds.rows, sample.rows)]))
    finalists = list(map(best_of, tried))
    least = errors[best_of(finalists)]
    return [
        way
        for way in finalists
        if leads(errors[way], start, EVIDENCE) and not leads(least, errors[way], CLEAR_LEAD)
    ]


def adapt(
    pooled: Fitted, folds: CrossValidation, others: Moments | None, ways: list[Way]
) -> Fitted:
    """Halfway from `pooled` to the mean of these ways' calibrated classifiers.

    They were chosen on few images, whose labels may be wrong, so they do not get the whole say.
    """

    def fit(own: Moments) -> list[Tensor]:
        each = ((borrowing(own, others, way.borrowed), [way.shrinkage]) for way in ways)
        return [fit_discriminants(*pair)[0] for pair in each]

    among_own = only(folds.own.counts > 0)
    each = [folds.calibrated(fitted, among_own) for fitted in folds.run(fit)]
    return Fitted(
        (pooled.matrix + torch.stack([fitted.matrix for fitted in each]).mean(0)) / 2,
        (pooled.held_out + torch.stack([fitted.held_out for fitted in each]).mean(0)) / 2,
    )


def borrowing(own: Moments, others: Moments | None, most: float) -> Moments:
    """The site's moments, and the others' as if in its style, with `most` images of a class."""
    if not (others and most):
        return own
    counts = others.counts.double().clamp(max=most)
    within = others.within() * counts.sum() / others.counts.sum()
    return own + Moments.around(counts, others.means + style_offset(own, others), within)


def trust(ways: list[Way], others: Moments) -> float:
    """What one of the others' images counts for in these ways, on average. Without any, 1."""
    counts = others.counts.double()
    return fmean([float(counts.clamp(max=w.borrowed).sum() / counts.sum()) for w in ways] or [1])
