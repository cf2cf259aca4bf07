"""Several labels for an image: their moments, and a site's classifier for each label."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from fedsap_app.prototypes.adaptation import FOLDS, SHARPNESS, Samples
from fedsap_app.prototypes.discriminant import Moments, solve, upper_triangle
from fedsap_app.prototypes.metrics import (
    CLEAR_LEAD,
    assign_folds,
    balanced_weights,
    group_counts,
    standard_error,
)
from fedsap_app.prototypes.rules import (
    RULED_OUT,
    HeldOut,
    Rules,
    linear_scores,
    softened_temperature,
)

COMMON_SHRINKAGE = 0.6
SHRINKAGES = (0.75, 0.9, 0.6, 0.3, 0.1)  # The first serves where nothing can be held out.
LOW_RANK_WEIGHT = 0.3  # Of the others' covariance, of which a site has only a low-rank form.
FEWEST_TO_JUDGE = 3  # Held-out groups with a label, and without it.
BANK_SHRINKAGE = 0.75


@dataclass(frozen=True)
class LabelMoments(Moments):
    """The moments of images with several labels.

    Rows 2l and 2l + 1 are of the images marked as without label l, and as with it.
    """

    images: Tensor  # [1]: all of them, whatever their marks.
    total: Tensor  # [dim]: their sum.

    @classmethod
    def of(cls, features: Tensor, labels: Tensor, num_classes: int) -> Self:
        features = features.double()
        members = membership(labels)
        counts = members.sum(0).long()
        scatter = upper_triangle(features.T @ features)
        images = counts.new_tensor([len(features)])
        return cls(counts, members.T @ features, scatter, images, features.sum(0))

    @classmethod
    def empty(cls, num_classes: int, dim: int) -> Self:
        return cls.of(torch.zeros(0, dim), torch.zeros(0, num_classes // 2), num_classes)

    @staticmethod
    def explained(features: Tensor, labels: Tensor) -> Tensor:
        """The part of the scatter [dim, dim] that the marks account for. The sums span it."""
        design = F.pad(membership(labels), (0, 1), value=1.0)
        sums = design.T @ features.double()
        part: Tensor = sums.T @ torch.linalg.pinv(design.T @ design, hermitian=True) @ sums
        return part

    @property
    def size(self) -> float:
        return float(self.images.sum())

    def within(self) -> Tensor:
        """Return the scatter around the mean of all images, which serves every label."""
        return self.full_scatter() - self.total.outer(self.total) / max(self.size, 1)

    def are_of_unit_vectors(self) -> bool:
        fits = (self.counts.view(-1, 2).sum(1) <= self.size).all()
        return bool(fits) and super().are_of_unit_vectors()

    @property
    def evidence(self) -> Tensor:
        """One over the variance of `differences` [labels]. It is zero unless both marks occur."""
        pairs = self.counts.double().view(-1, 2)
        return pairs.prod(1) / pairs.sum(1).clamp(min=1)

    @property
    def differences(self) -> Tensor:
        """The vectors [labels, dim] from each label's absence to its presence."""
        return self.means[1::2] - self.means[::2]

    def classifier(self, shrinkage: float | None) -> Tensor:
        """The log odds of each label, as rows [labels, dim + 1]: weights, then the bias."""
        covariance = self.within() / max(self.size, 1)
        shrinkages = [shrinkage or COMMON_SHRINKAGE]
        (ratios,) = likelihood_ratios(self, self.differences, self.evidence, covariance, shrinkages)
        return with_prior(ratios, self.counts)


def membership(marks: Tensor) -> Tensor:
    """Mark the rows of the moments that each image adds to, as [images, 2 · labels]."""
    return torch.stack([marks == 0, marks == 1], 2).flatten(1).double()


def likelihood_ratios(
    at: LabelMoments,
    differences: Tensor,
    evidence: Tensor,
    covariance: Tensor,
    shrinkages: Sequence[float],
) -> list[Tensor]:
    """Log likelihood ratios [labels, dim + 1] for each shrinkage, centred on the images `at`.

    They are scaled as if a score were normal with and without the label, less the part of the
    gap between the two that the noise in `differences` would give by itself.
    """
    dim = len(covariance)
    pairs = at.counts.double().view(-1, 2)
    found = []
    share = pairs[:, 1] / pairs.sum(1).clamp(min=1)
    marked = at.sums.view(-1, 2, dim).sum(1) / pairs.sum(1, keepdim=True).clamp(min=1)
    middle = marked + (0.5 - share)[:, None] * differences
    variances = torch.linalg.eigvalsh(covariance).clamp(min=0)
    sphere = max(float(variances.mean()), 1e-10)
    for gamma in shrinkages:
        shrunk = (1 - gamma) * covariance
        shrunk.diagonal().add_(gamma * sphere)
        weights = solve(shrunk, differences.T).T
        gap = (weights * differences).sum(1)
        spread = (weights @ covariance * weights).sum(1)
        chance = (variances / ((1 - gamma) * variances + gamma * sphere)).sum()
        real = (gap - chance / evidence.clamp(min=1e-9)).maximum(gap / 10)
        noise = (spread - share * (1 - share) * real**2).maximum(spread / 10).clamp(min=1e-12)
        weights = weights * (real / noise * (evidence > 0))[:, None]
        found.append(torch.column_stack([weights, -(weights * middle).sum(1)]).float())
    return found


def prior_odds(counts: Tensor) -> Tensor:
    """Log odds [labels], from counts [2 · labels]."""
    return ((counts[1::2] + 0.5) / (counts[::2] + 0.5)).log().float()


def with_prior(ratios: Tensor, counts: Tensor) -> Tensor:
    """A label that was never seen is ruled out."""
    biases = torch.where(counts[1::2] > 0, ratios[:, -1] + prior_odds(counts), RULED_OUT)
    return torch.column_stack([ratios[:, :-1], biases])


def as_pairs(odds: Tensor, dim: int = 0) -> Tensor:
    """Log odds for each label, as a zero for its absence and a score for its presence."""
    return torch.stack([torch.zeros_like(odds), odds], dim + 1).flatten(dim, dim + 1)


class LabelFit(NamedTuple):
    matrix: Tensor  # [2 · labels, dim + 1]
    held_out: HeldOut
    facts: dict[str, float]


class _Judge:
    """Judges log likelihood ratios [images, labels] on held-out images."""

    def __init__(self, marks: Tensor, groups: Tensor) -> None:
        self.known: dict[int, tuple[Tensor, Tensor, Tensor]] = {}  # For the labels with enough.
        for label, column in enumerate(marks.T):
            rows = column >= 0
            if group_counts(column[rows], groups[rows], 2).min() >= FEWEST_TO_JUDGE:
                self.known[label] = rows, column[rows], groups[rows]

    def temperatures(self, ratios: Tensor) -> Tensor:
        found = torch.ones(ratios.shape[1])
        for label, (rows, marks, groups) in self.known.items():
            pairs = as_pairs(ratios[rows, label, None], 1)
            found[label] = softened_temperature(pairs, marks, groups)
        return found

    def mean_error(self, ratios: Tensor) -> float:
        each = (self._errors(ratios, n) @ balanced_weights(k[1]) for n, k in self.known.items())
        return float(sum(each))

    def leads(self, ratios: Tensor, rival: Tensor, margin: float) -> Tensor:
        """Mark the labels at which `ratios` err less, by that many standard errors."""
        found = torch.zeros(ratios.shape[1], dtype=torch.bool)
        for label, (_, marks, groups) in self.known.items():
            lead = self._errors(rival, label) - self._errors(ratios, label)
            weights = balanced_weights(marks)
            found[label] = lead @ weights > margin * standard_error(lead, weights, groups)
        return found

    def _errors(self, ratios: Tensor, label: int) -> Tensor:
        rows, marks, _ = self.known[label]
        return (SHARPNESS * ratios[rows, label] * (1 - 2 * marks)).sigmoid().double()


def fit_labels(
    train: Samples,
    validation: Samples,
    others: LabelMoments | None,
    is_trusted: bool,
    has_whole_matrix: bool,
    shrinkage: float | None,
) -> LabelFit:
    """Fit a site's classifier for each label.

    Each label borrows from the others, unless the site alone is clearly better at it. Sites differ
    mostly by an offset, so what is borrowed is the way from absence to presence. A label that the
    site has not marked both ways gets the others' classifier.
    """
    outputs = 2 * train.labels.shape[1]
    shrinkages = [shrinkage] if shrinkage else SHRINKAGES
    own = LabelMoments.of(train.features, train.labels, outputs)

    def fit(moments: LabelMoments) -> Tensor:
        """Return matrices [alone and then borrowing, shrinkages, labels, dim + 1]."""
        scatter = moments.within()
        size = max(moments.size, 1)
        ways = [(moments.differences, moments.evidence, scatter / size)]
        if others:
            weight = 1.0 if has_whole_matrix else LOW_RANK_WEIGHT
            evidence = moments.evidence + others.evidence
            share = (others.evidence / evidence.clamp(min=1e-9))[:, None]
            covariance = (scatter + weight * others.within()) / (size + weight * others.size)
            ways.append((moments.differences.lerp(others.differences, share), evidence, covariance))
        return torch.stack([torch.stack(likelihood_ratios(moments, *w, shrinkages)) for w in ways])

    def scores(matrices: Tensor, features: Tensor) -> Tensor:
        return features @ matrices[..., :-1].mT + matrices[..., None, :, -1]

    matrices = fit(own)
    folds = label_folds(train.labels, train.groups)
    whole = Samples(*map(torch.cat, zip(train, validation, strict=True)))
    held_out = scores(matrices, whole.features)
    for rows in ((folds == fold).nonzero().flatten() for fold in folds.unique()):
        rest = own + LabelMoments.of(train.features[rows], train.labels[rows], outputs) * -1
        held_out[:, :, rows] = scores(fit(rest), train.features[rows])

    judge = _Judge(whole.labels, whole.groups)
    best = []
    for fitted, tested in zip(matrices, held_out, strict=True):
        heats = [judge.temperatures(each) for each in tested]
        n = min(range(len(heats)), key=lambda n: judge.mean_error(tested[n] / heats[n]))
        best.append((fitted[n] / heats[n][:, None], tested[n] / heats[n], shrinkages[n]))
    (alone, alone_tested, _) = best[0]
    (ratios, tested, gamma) = best[-1]
    keeps_own = judge.leads(alone_tested, tested, CLEAR_LEAD) & (not is_trusted)
    matrix = with_prior(torch.where(keeps_own[:, None], alone, ratios), own.counts)
    odds = torch.where(keeps_own, alone_tested, tested) + prior_odds(own.counts)
    facts = {"shrinkage": gamma}
    if others:
        is_theirs = (own.evidence == 0) & (others.evidence > 0)
        matrix[is_theirs] = others.classifier(shrinkage)[is_theirs]
        odds[:, is_theirs] = linear_scores(matrix[is_theirs], whole.features)
        facts["trust"] = round(1 - float(keeps_own.double().mean()), 3)
    odds[:, matrix[:, -1] <= RULED_OUT / 2] = RULED_OUT
    return LabelFit(as_pairs(matrix), HeldOut(as_pairs(odds, 1), torch.arange(len(odds))), facts)


def head_or_bank(
    rules: Rules, train: Samples, validation: Samples, head: Callable[[Tensor], Tensor]
) -> Tensor:
    """Choose between the trained head and the bank's two prototypes, for each label.

    The bank is taken if the site has not marked the label both ways, or if it does better on the
    validation images.
    """
    outputs = len(rules.own)
    dim = train.features.shape[1]
    features, tested = (
        F.normalize(part.features, dim=1) if rules.unit_features else part.features
        for part in (train, validation)
    )
    own = LabelMoments.of(features, train.labels, outputs)
    inputs = torch.cat([tested, head(validation.features)], 1)
    judge = _Judge(validation.labels, validation.groups)
    prior = prior_odds(own.counts)

    def calibrated(ratios: Tensor) -> tuple[Tensor, Tensor]:
        ratios = ratios / judge.temperatures(linear_scores(ratios, inputs))[:, None]
        return ratios, linear_scores(ratios, inputs)

    identity = torch.eye(outputs)
    ours = torch.column_stack([F.pad(identity[1::2] - identity[::2], (dim, 0)), -prior])
    ours, ours_tested = calibrated(ours)
    blend = with_prior(ours, own.counts)
    if rules.bank is None:
        return as_pairs(blend)
    # The bank does not say how common a label is, or from how many images it comes.
    counts = rules.bank.present.long()
    prototypes = rules.bank.prototypes.double()
    bank = LabelMoments(counts, prototypes, own.scatter, own.images, own.total)
    evidence = torch.where(bank.evidence > 0, torch.inf, 0.0)
    covariance = own.within() / own.size
    (theirs,) = likelihood_ratios(bank, bank.differences, evidence, covariance, [BANK_SHRINKAGE])
    theirs = torch.column_stack([F.pad(theirs[:, :-1], (0, outputs)), theirs[:, -1]])
    theirs, theirs_tested = calibrated(theirs)
    is_better = judge.leads(theirs_tested, ours_tested, 0) | (own.evidence == 0)
    theirs[:, -1] += prior
    return as_pairs(torch.where((is_better & (evidence > 0))[:, None], theirs, blend))


def label_folds(marks: Tensor, groups: Tensor) -> Tensor:
    """Return each image's fold. Images are spread over the folds by their rarest label."""
    is_present = F.pad(marks == 1, (0, 1), value=True)
    rarest = torch.where(is_present, is_present.sum(0), len(marks) + 1).argmin(1)
    return assign_folds(rarest, groups, FOLDS)
