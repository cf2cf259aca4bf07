"""Cross-validation over a site's groups, for classifiers that are fitted to moments."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from fedsap_app.geometry.calibration import softened_temperature
from fedsap_app.geometry.discriminant import Moments
from fedsap_app.geometry.groups import assign_folds, group_counts
from fedsap_app.geometry.rules import linear_scores

FOLDS = 5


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
        self.train, self.validation = train, validation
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
        """`fit` gives some classifiers from the site's moments."""
        matrices, scores = fit(self.own), []
        for fold, part in enumerate(self.parts):
            fitted = matrices
            if fold < FOLDS and len(part.labels):
                out = self.train.rows(self.folds == fold)
                fitted = fit(self.own + Moments.of(*out[:2], len(self.own.counts)) * -1)
            scores.append([linear_scores(each, part.features) for each in fitted])
        return list(map(Fitted, matrices, map(torch.cat, zip(*scores, strict=True))))

    def calibrated(self, fitted: Fitted, offsets: Tensor | float = 0.0) -> Fitted:
        """A discriminant's scores are far too sure. `offsets` rule classes out meanwhile."""
        temperature = softened_temperature(fitted.held_out + offsets, self.labels, self.groups)
        return Fitted(fitted.matrix / temperature, fitted.held_out / temperature)

    def _has_rest(self, fold: int) -> Tensor:
        rest = self.folds != fold
        labels, groups = self.train.labels[rest], self.train.groups[rest]
        return group_counts(labels, groups, len(self.own.counts)) > 0
