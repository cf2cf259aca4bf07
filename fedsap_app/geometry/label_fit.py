"""A site's classifier for several labels, chosen and calibrated label by label."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fedsap_app.geometry.adaptation import SHARPNESS
from fedsap_app.geometry.calibration import softened_temperature
from fedsap_app.geometry.folds import FOLDS, Samples
from fedsap_app.geometry.groups import (
    CLEAR_LEAD,
    assign_folds,
    balanced_weights,
    group_counts,
    standard_error,
)
from fedsap_app.geometry.label_moments import (
    LabelMoments,
    as_pairs,
    likelihood_ratios,
    prior_odds,
    with_prior,
)
from fedsap_app.geometry.rules import RULED_OUT, HeldOut, Rules, linear_scores

SHRINKAGES = (0.75, 0.9, 0.6, 0.3, 0.1)  # The first serves where nothing can be held out.
OUTLINE_WEIGHT = 0.3  # Of the others' covariance, of which a site has only the outline.
FEWEST_TO_JUDGE = 3  # Held-out groups with a label, and without it.
BANK_SHRINKAGE = 0.75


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
        """[labels]: where `ratios` err less, by that many standard errors."""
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
    """Each label borrows from the others, unless the site alone is clearly better at it.

    Sites differ mostly by an offset, so what is borrowed is the way from absence to presence. A
    label that the site has not marked both ways gets the others' classifier.
    """
    outputs, shrinkages = 2 * train.labels.shape[1], [shrinkage] if shrinkage else SHRINKAGES
    own = LabelMoments.of(train.features, train.labels, outputs)

    def fit(moments: LabelMoments) -> Tensor:
        """[alone, and then borrowing; shrinkages; labels; dim + 1]"""
        scatter, size = moments.within(), max(moments.size, 1)
        ways = [(moments.differences, moments.evidence, scatter / size)]
        if others:
            weight = 1.0 if has_whole_matrix else OUTLINE_WEIGHT
            evidence = moments.evidence + others.evidence
            share = (others.evidence / evidence.clamp(min=1e-9))[:, None]
            covariance = (scatter + weight * others.within()) / (size + weight * others.size)
            ways.append((moments.differences.lerp(others.differences, share), evidence, covariance))
        return torch.stack([torch.stack(likelihood_ratios(moments, *w, shrinkages)) for w in ways])

    def scores(matrices: Tensor, features: Tensor) -> Tensor:
        return features @ matrices[..., :-1].mT + matrices[..., None, :, -1]

    matrices, folds = fit(own), label_folds(train.labels, train.groups)
    whole = Samples(*map(torch.cat, zip(train, validation, strict=True)))
    held_out = scores(matrices, whole.features)
    for rows in ((folds == fold).nonzero().flatten() for fold in folds.unique()):
        rest = own + LabelMoments.of(train.features[rows], train.labels[rows], outputs) * -1
        held_out[:, :, rows] = scores(fit(rest), train.features[rows])

    judge, best = _Judge(whole.labels, whole.groups), []
    for fitted, tested in zip(matrices, held_out, strict=True):
        heats = [judge.temperatures(each) for each in tested]
        n = min(range(len(heats)), key=lambda n: judge.mean_error(tested[n] / heats[n]))
        best.append((fitted[n] / heats[n][:, None], tested[n] / heats[n], shrinkages[n]))
    (alone, alone_tested, _), (ratios, tested, gamma) = best[0], best[-1]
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
    """`Rules.blend`: for each label the trained head, or the bank's two prototypes if the site has
    not marked the label both ways, or if they do better on its validation images."""
    outputs, dim = len(rules.own), train.features.shape[1]
    features, tested = (
        F.normalize(part.features, dim=1) if rules.unit_features else part.features
        for part in (train, validation)
    )
    own, inputs = (
        LabelMoments.of(features, train.labels, outputs),
        torch.cat([tested, head(validation.features)], 1),
    )
    judge, prior = _Judge(validation.labels, validation.groups), prior_odds(own.counts)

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
    counts, prototypes = rules.bank.present.long(), rules.bank.prototypes.double()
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
    """Each image's fold. Images are spread over the folds by their rarest label."""
    is_present = F.pad(marks == 1, (0, 1), value=True)
    rarest = torch.where(is_present, is_present.sum(0), len(marks) + 1).argmin(1)
    return assign_folds(rarest, groups, FOLDS)
