"""The task in which every image is of exactly one class."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from fedsap_app.common.names import MODEL
from fedsap_app.common.tensors import remembered
from fedsap_app.prototypes.adaptation import (
    FOLDS,
    CrossValidation,
    Samples,
    adapt,
    better_ways,
    pooled_moments,
    trust,
)
from fedsap_app.prototypes.bank import Bank
from fedsap_app.prototypes.discriminant import Moments, fit_discriminants
from fedsap_app.prototypes.losses import alignment_loss, separation_loss
from fedsap_app.prototypes.metrics import assign_folds, balanced_weights
from fedsap_app.prototypes.rules import HeldOut, Rules, joined, linear_scores, only
from fedsap_app.training.task import Decisions, LearningTask, Others, SiteFit, Thresholds

TYPICAL_LEAD = 4.0  # The log odds of a class's mean image over the next class, once softened.


class SingleLabel(LearningTask):
    is_exclusive = True
    moments = Moments

    def output_names(self, classes: Sequence[str]) -> list[str]:
        return list(classes)

    def options(self, scores: Tensor) -> Tensor:
        return scores.unsqueeze(-2)

    def of_classes(self, values: Tensor) -> Tensor:
        return values

    def classes_of(self, outputs: Tensor) -> Tensor:
        return outputs

    def answers(self, targets: Tensor) -> Tensor:
        return targets[:, None]

    def marks(self, targets: Tensor, classes: int) -> Tensor:
        return (targets[:, None] == torch.arange(classes)).long()

    def decisions(self, targets: Tensor) -> Decisions:
        rows = torch.arange(len(targets), device=targets.device)
        return Decisions(rows, torch.zeros_like(rows), targets, targets)

    def folds(self, targets: Tensor, groups: Tensor) -> Tensor:
        return assign_folds(targets, groups, FOLDS)

    def calls(self, probabilities: Tensor, thresholds: Thresholds) -> Tensor:
        """Name one class for each image.

        One with a threshold is named from there on, and never below.
        """
        classes = torch.arange(probabilities.shape[1], device=probabilities.device)
        for label, least in thresholds.items():
            rank = torch.where(probabilities[:, label, None] >= least, 2.0, -1.0)
            probabilities = torch.where(classes == label, rank, probabilities)
        return probabilities.argmax(1, keepdim=True) == classes

    def by_option(self, values: Tensor) -> Tensor:
        return values

    def loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        return F.cross_entropy(logits, targets)

    def alignment(self, features: Tensor, targets: Tensor, bank: Bank, sphere: bool) -> Tensor:
        return alignment_loss(features, targets, bank, sphere)

    def separation(self, features: Tensor, targets: Tensor, bank: Bank, scale: float) -> Tensor:
        return separation_loss(features, targets, bank, scale)

    def crowds(self, targets: Tensor, groups: Tensor, minimum: int) -> Tensor:
        return targets

    def fit_common(self, moments: Moments, shrinkage: float | None) -> Tensor:
        return fit_discriminants(moments, [shrinkage])[0]

    def softened(self, common: Tensor, moments: Moments) -> Tensor:
        held = moments.counts > 0
        if held.sum() < 2:
            return common
        best = linear_scores(common[held], moments.means[held].float()).topk(2).values
        return common / max(1.0, float((best[:, 0] - best[:, 1]).median()) / TYPICAL_LEAD)

    def fit_site(
        self,
        train: Samples,
        validation: Samples,
        outputs: int,
        others: Others | None,
        shrinkage: float | None,
    ) -> SiteFit:
        """The head chooses among the site's own classes, and the rule `model` among all."""
        return _best_fit(train, validation, outputs, others, shrinkage)

    def settle(
        self,
        rules: Rules,
        samples: Callable[[], tuple[Samples, Samples]],
        head: Callable[[Tensor], Tensor],
        is_frozen: bool,
    ) -> Rules:
        """Behind one frozen encoder the sites share their features, and can name every class.

        The bank stands in for the others' moments. It does not say how many images are behind a
        prototype or how they vary, so both are taken to be as at this site.
        """
        if not (is_frozen and rules.bank):
            return rules
        train, validation = samples()
        if rules.unit_features:
            train = train._replace(features=F.normalize(train.features, dim=1))
            validation = validation._replace(features=F.normalize(validation.features, dim=1))
        own = Moments.of(train.features, train.labels, len(rules.own))
        counts = rules.bank.present.double() * own.size / rules.own.sum()
        within = own.within() * counts.sum() / own.size
        bank = Moments.around(counts, rules.bank.prototypes.double(), within)
        others = Others(bank) if counts.any() else None
        fitted = self.fit_site(train, validation, len(counts), others, None).rules
        return replace(
            fitted,
            bank=rules.bank,
            log_prior=rules.log_prior,
            unit_features=rules.unit_features,
            others=None,
        )


@remembered
def _best_fit(
    train: Samples,
    validation: Samples,
    outputs: int,
    others: Others | None,
    shrinkage: float | None,
) -> SiteFit:
    """Fit with the others' moments, or without them if their noise makes that worse."""
    folds = CrossValidation(train, validation, outputs)
    fit = _fit_site(folds, others, shrinkage)
    if not (others and others.is_noisy and len(folds.labels)):
        return fit
    alone = _fit_site(folds, None, shrinkage)._replace(facts={"trust": 0.0})
    return max(fit, alone, key=lambda each: _expected_finds(each.rules, folds))


def _fit_site(folds: CrossValidation, others: Others | None, shrinkage: float | None) -> SiteFit:
    own = folds.own.counts > 0
    theirs = others.moments if others else None

    def fit_pooled(moments: Moments) -> list[Tensor]:
        if others and (others.is_trusted or others.is_noisy):  # Noise would pass for a style.
            return fit_discriminants(moments + others.moments, [shrinkage])
        return fit_discriminants(pooled_moments(moments, theirs), [shrinkage])

    pooled = folds.calibrated(folds.run(fit_pooled)[0])
    rules = Rules(
        own,
        log_prior=only(own),
        pooled=pooled.matrix,
        others=theirs.means if theirs else None,
        default=MODEL,
        is_calibrated=True,
        held_out=HeldOut(pooled.held_out, folds.rows),
    )
    ways = [] if others and others.is_trusted else better_ways(pooled, folds, theirs, shrinkage)
    facts = {"trust": round(trust(ways, theirs), 3)} if theirs else {}
    if not ways:
        return SiteFit(pooled.matrix, rules, facts)
    adapted = adapt(pooled, folds, theirs, ways)
    held_out = HeldOut(joined(pooled.held_out, adapted.held_out, own), folds.rows, pooled.held_out)
    return SiteFit(adapted.matrix, replace(rules, adapted=adapted.matrix, held_out=held_out), facts)


def _expected_finds(rules: Rules, folds: CrossValidation) -> float:
    """The sum over all classes of the share that is found. Heavy noise leaves less than alone.

    The site cannot test a class that it lacks. Known only through noise, such a class is found
    less often than its own, so it counts with the square of their share.
    """
    assert rules.held_out is not None
    right = rules.held_out.scores.argmax(1) == folds.labels
    share = float(balanced_weights(folds.labels) @ right.double())
    lacking = rules.nameable(MODEL, None, True) & ~rules.own
    return share * int(rules.own.sum()) + share**2 * int(lacking.sum())
