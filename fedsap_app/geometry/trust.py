"""How a site borrows from the others for its own classes, by cross-validation over its groups."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

import torch
from torch import Tensor

from fedsap_app.geometry.calibration import softened_temperature
from fedsap_app.geometry.discriminant import Moments, fit_discriminants
from fedsap_app.geometry.groups import (
    CLEAR_LEAD,
    assign_folds,
    balanced_weights,
    effective_groups,
    even_weights,
    group_counts,
    standard_error,
)
from fedsap_app.geometry.rules import RULED_OUT, linear_scores

SHRINKAGES = (0.9, 0.6, 0.3, 0.1, 0.02)
FOLDS, FEW_GROUPS = 5, 20
SHARPNESS = 2.0  # Makes the expected error nearly a count of errors, which wrong labels sway less.
EVIDENCE = 1.0  # Standard errors by which a way of borrowing must beat the site alone.
HEAD_START = 1.5  # Errors that borrowing is forgiven. They matter only where groups are few.
CHANCE_IMBALANCE = 2.0  # Twice the χ² that equally common classes give, for each degree of freedom.


class Borrowing(NamedTuple):
    trust: float = 0.0  # What one of the others' images counts for.
    moved: int = 0  # Or else: the groups that their class mean counts for, in this site's style.


ALONE = Borrowing()
BORROWINGS = (*map(Borrowing, (0.1, 0.3, 1.0)), Borrowing(moved=10), Borrowing(moved=100))


class Samples(NamedTuple):
    features: Tensor
    labels: Tensor
    groups: Tensor

    def rows(self, chosen: Tensor) -> "Samples":
        return Samples(*(column[chosen] for column in self))


@dataclass(frozen=True)
class Fitted:
    """A linear classifier, and its scores for held-out images. Its temperature is in both."""

    matrix: Tensor  # [classes, dim + 1]: weights, then the bias.
    held_out: Tensor  # [images, classes]


class CrossValidation:
    """Holds out each fold of `train` in turn, and `validation` from a fit to all of `train`."""

    def __init__(self, train: Samples, validation: Samples, num_classes: int) -> None:
        self.train, self.own = train, Moments.of(train.features, train.labels, num_classes)
        self.folds = assign_folds(train.labels, train.groups, FOLDS)
        chosen = [(self.folds == f) & self._has_rest(f)[train.labels] for f in range(FOLDS)]
        is_known = self.own.counts[validation.labels] > 0
        self.parts = [*map(train.rows, chosen), validation.rows(is_known)]
        places = [*(each.nonzero() for each in chosen), len(train.labels) + is_known.nonzero()]
        self.rows = torch.cat(places).flatten()  # As `HeldOut` counts them.
        self.labels = torch.cat([part.labels for part in self.parts])
        self.groups = torch.cat([part.groups for part in self.parts])
        self.weights = balanced_weights(self.labels)
        self.size = effective_groups(self.weights, self.groups) if len(self.labels) else 0.0

    @property
    def log_prior(self) -> Tensor:
        """The site's class frequencies, as far as its groups show them to be unequal.

        Five patients against three are no reason to prefer a class, and would outvote weak scores.
        """
        counts, train = self.own.counts, self.train
        shares, classes = counts[counts > 0] / counts.sum(), int((counts > 0).sum())
        groups = effective_groups(even_weights(train.labels), train.groups)
        chi_square = groups * classes * float((shares - 1 / classes).square().sum())
        belief = max(0.0, 1 - CHANCE_IMBALANCE * (classes - 1) / (chi_square + 1e-9))
        return torch.where(counts > 0, belief * log_prior(counts), RULED_OUT)

    def run(self, fit: Callable[[Moments], Sequence[Tensor]]) -> list[Fitted]:
        """`fit` gives some classifiers from the site's moments."""
        matrices, scores = fit(self.own), []
        for fold, part in enumerate(self.parts):
            fitted = matrices
            if fold < FOLDS and len(part.labels):
                out = self.train.rows(self.folds == fold)
                fitted = fit(self.own + Moments.of(*out[:2], len(self.own.counts)) * -1)
            scores.append(torch.stack([linear_scores(each, part.features) for each in fitted]))
        return list(map(Fitted, matrices, torch.cat(scores, 1)))

    def calibrated(self, fitted: Fitted, class_scores: Tensor) -> Fitted:
        """A discriminant's scores are far too sure to be averaged, or added to a prior."""
        temperature = softened_temperature(class_scores, self.labels, self.groups)
        return Fitted(fitted.matrix / temperature, fitted.held_out / temperature)

    def _has_rest(self, fold: int) -> Tensor:
        rest = self.train.rows(self.folds != fold)
        return group_counts(rest.labels, rest.groups, len(self.own.counts)) > 0


class Choice(NamedTuple):
    fitted: Fitted
    alone: Fitted
    facts: dict[str, float]


def log_prior(counts: Tensor) -> Tensor:
    """The site's class frequencies. A class that it lacks is ruled out."""
    return torch.where(counts > 0, (counts / counts.sum()).log(), RULED_OUT).float()


def choose_trust(
    folds: CrossValidation,
    others: Moments | None,
    trust: float | None = None,
    shrinkage: float | None = None,
) -> Choice:
    """The mean of the ways of borrowing that beat the site alone, or else the site alone.

    They are judged by their expected error on held-out images, with every class weighing the same.
    `trust` and `shrinkage` are chosen too, unless they are given.
    """
    ways = [] if others is None else BORROWINGS if trust is None else [Borrowing(trust)]
    groups = len(folds.train.groups.unique())
    shrinkages = (shrinkage,) if shrinkage else (1.0,) * (groups < FEW_GROUPS) + SHRINKAGES
    group_size = len(folds.train.labels) / groups
    among_own = log_prior((folds.own.counts > 0).float())

    def fit(own: Moments) -> list[Tensor]:
        each = [own, *(_borrowed(own, others, way, group_size) for way in ways if others)]
        return [matrix for moments in each for matrix in fit_discriminants(moments, shrinkages)]

    def errors(fitted: Fitted) -> Tensor:
        shares = (SHARPNESS * fitted.held_out + among_own).softmax(1)
        return 1 - shares.gather(1, folds.labels[:, None]).flatten().double()

    fits = iter(folds.calibrated(each, each.held_out + among_own) for each in folds.run(fit))

    def best_of(candidates: list[tuple[float, Fitted]]) -> tuple[float, Fitted]:
        """Few groups show little of a covariance, so there less shrinkage must clearly pay."""
        best = min(candidates, key=lambda pair: float(errors(pair[1]) @ folds.weights))
        for candidate in candidates if groups < FEW_GROUPS else ():
            loss = errors(candidate[1]) - errors(best[1])
            if loss @ folds.weights <= CLEAR_LEAD * standard_error(
                loss, folds.weights, folds.groups
            ):
                return candidate
        return best

    best = {way: best_of(list(zip(shrinkages, fits, strict=False))) for way in (ALONE, *ways)}
    alone = best[ALONE][1]
    kept = [w for w in ways if trust or _helps(errors(best[w][1]), errors(alone), folds)]
    chosen = [best[way] for way in kept or [ALONE]]
    facts = {"shrinkage": fmean(gamma for gamma, _ in chosen)}
    if others:
        shares = [_share(others, way, group_size) for way in kept or [ALONE]]
        facts |= {"trust": fmean(shares), "moved_means": fmean([w.moved > 0 for w in kept] or [0])}
    mean = Fitted(
        torch.stack([fitted.matrix for _, fitted in chosen]).mean(0),
        torch.stack([fitted.held_out for _, fitted in chosen]).mean(0),
    )
    return Choice(mean, alone, {name: round(value, 3) for name, value in facts.items()})


def moved_to(own: Moments, others: Moments, most: float) -> Moments:
    """The others' moments as if they had this site's style, and `most` images of a class at most.

    Sites differ mostly by one offset in their features, which the classes in common show.
    """
    in_common = own.counts * others.counts / (own.counts + others.counts).clamp(min=1)
    offset = in_common.double() @ (own.means - others.means) / in_common.sum().clamp(min=1e-9)
    counts = others.counts.double().clamp(max=most)
    within = others.within() * counts.sum() / others.counts.sum()
    return Moments.around(counts, others.means + offset, within)


def _borrowed(own: Moments, others: Moments, way: Borrowing, group_size: float) -> Moments:
    return own + (
        moved_to(own, others, way.moved * group_size) if way.moved else others * way.trust
    )


def _share(others: Moments, way: Borrowing, group_size: float) -> float:
    counted = others.counts.double().clamp(max=way.moved * group_size).sum()
    return way.trust + float(counted / others.counts.sum())


def _helps(errors: Tensor, alone: Tensor, folds: CrossValidation) -> bool:
    """A site that hardly errs by itself has nothing to gain, so it forgives no more than that."""
    if not len(errors):  # Each class is one group here, so the others know more.
        return True
    lead, forgiven = alone - errors, min(HEAD_START / folds.size, float(alone @ folds.weights))
    margin = EVIDENCE * standard_error(lead, folds.weights, folds.groups)
    return float(lead @ folds.weights) + forgiven > margin
