"""The task in which every image is of exactly one class."""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from fedsap_app.geometry.bank import Bank
from fedsap_app.geometry.discriminant import Moments, fit_discriminants
from fedsap_app.geometry.losses import alignment_loss, separation_loss
from fedsap_app.geometry.reaching import beside_head, beside_own_classes
from fedsap_app.geometry.rules import RULED_OUT, HeldOut, Rules, linear_scores
from fedsap_app.geometry.trust import CrossValidation, Samples, choose_trust
from fedsap_app.tasks.task import Decisions, LearningTask, Others, SiteFit, Thresholds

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

    def calls(self, probabilities: Tensor, thresholds: Thresholds) -> Tensor:
        """A class with a threshold is named from there on, and never below."""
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

    def with_unshared(self, common: Tensor, own: Samples, shrinkage: float | None) -> Tensor:
        """Each takes the scores of the shared own class that its images are mistaken for, plus the
        margin by which this site's own analysis tells the two apart."""
        moments = Moments.of(own.features, own.labels, len(common))
        held, known = moments.counts > 0, common[:, -1] > RULED_OUT / 2
        if not (held & known).any():
            return common
        alone, matrix = self.fit_common(moments, shrinkage), common.clone()
        for label in (held & ~known).nonzero().flatten():
            scores = linear_scores(common, own.features[own.labels == label]).mean(0)
            rival = torch.where(held & known, scores, RULED_OUT).argmax()
            matrix[label] = common[rival] + alone[label] - alone[rival]
        return matrix

    def fit_site(
        self,
        train: Samples,
        validation: Samples,
        outputs: int,
        others: Others | None,
        shrinkage: float | None,
    ) -> SiteFit:
        """The head chooses among the site's own classes. With `others`, the pooled classifier
        names the images that are not of the site's own kind."""
        folds = CrossValidation(train, validation, outputs)
        theirs, trust = (others.moments, others.trust) if others else (None, None)
        choice, prior = choose_trust(folds, theirs, trust, shrinkage), folds.log_prior
        if theirs:
            rules = beside_own_classes(folds, choice, theirs, shrinkage)
        else:
            rules = Rules(
                folds.own.counts > 0,
                log_prior=prior,
                default="head",
                is_calibrated=True,
                held_out=HeldOut(choice.fitted.held_out + prior, folds.rows),
            )
        return SiteFit(choice.fitted.matrix, rules, choice.facts)

    def settle(
        self,
        rules: Rules,
        samples: Callable[[], tuple[Samples, Samples]],
        head: Callable[[Tensor], Tensor],
        is_frozen: bool,
    ) -> Rules:
        """Behind one frozen encoder the sites share their features, and can name every class."""
        if not is_frozen:
            return rules
        return beside_head(rules, CrossValidation(*samples(), len(rules.own)), head)
