"""The two learning tasks, which hold all that differs between one label and several.

A task asks each image some questions, and each question has options. One label is one question,
whose options are the classes. Several labels are a question each, with the options absent and
present. A network has an output, and the bank a prototype, for every option of every question.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import ClassVar, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fedsap_app.common.names import MODEL
from fedsap_app.common.tensors import remembered
from fedsap_app.config.keys import TaskName
from fedsap_app.prototypes.adaptation import (
    FOLDS,
    CrossValidation,
    Samples,
    adapt,
    better_ways,
    pooled_moments,
    trust,
)
from fedsap_app.prototypes.bank import Bank, class_counts, class_sums
from fedsap_app.prototypes.discriminant import Moments, fit_discriminants
from fedsap_app.prototypes.labels import (
    LabelMoments,
    as_pairs,
    fit_labels,
    head_or_bank,
    label_folds,
    membership,
)
from fedsap_app.prototypes.losses import (
    alignment_loss,
    pair_alignment_loss,
    pair_separation_loss,
    separation_loss,
)
from fedsap_app.prototypes.metrics import assign_folds, balanced_weights, group_counts
from fedsap_app.prototypes.rules import HeldOut, Rules, joined, linear_scores, only

Thresholds = Mapping[int, float]  # By class, the least probability at which it is named.
TYPICAL_LEAD = 4.0  # The log odds of a class's mean image over the next class, once softened.


class Decisions(NamedTuple):
    """One entry for each question whose answer is known."""

    rows: Tensor
    questions: Tensor
    answers: Tensor  # The right option.
    outputs: Tensor  # The same, numbered through all questions.


class Others(NamedTuple):
    """The other sites' moments, and how a site is to use them."""

    moments: Moments
    is_trusted: bool = False  # Then the site takes the pooled classifier as it is.
    has_whole_matrix: bool = False
    is_noisy: bool = False


class SiteFit(NamedTuple):
    head: Tensor  # [outputs, dim + 1]: weights, then the bias.
    rules: Rules
    facts: dict[str, float]


class LearningTask(ABC):
    """All that differs between one label for an image and several.

    `targets` are class numbers [images], or marks [images, labels]; −1 is not known.
    """

    is_exclusive: ClassVar[bool]  # Whether an image is of exactly one class.
    moments: ClassVar[type[Moments]]

    # Outputs, questions and classes.

    @abstractmethod
    def output_names(self, classes: Sequence[str]) -> list[str]: ...

    def outputs(self, classes: int) -> int:
        return len(self.output_names([""] * classes))

    @abstractmethod
    def options(self, scores: Tensor) -> Tensor:
        """Reshape [..., outputs] as [..., questions, options]."""

    @abstractmethod
    def of_classes(self, values: Tensor) -> Tensor:
        """Select from [..., outputs] those [..., classes] that stand for a class's presence."""

    @abstractmethod
    def classes_of(self, outputs: Tensor) -> Tensor:
        """The class that each of these outputs is about."""

    @abstractmethod
    def answers(self, targets: Tensor) -> Tensor:
        """Return the right option of each question [images, questions]."""

    @abstractmethod
    def marks(self, targets: Tensor, classes: int) -> Tensor:
        """Mark [images, classes] with 1 for present, 0 for absent, and −1 for not known."""

    @abstractmethod
    def decisions(self, targets: Tensor) -> Decisions: ...

    @abstractmethod
    def folds(self, targets: Tensor, groups: Tensor) -> Tensor:
        """Return each image's fold in a cross-validation."""

    def sides(self, targets: Tensor, outputs: int) -> Tensor:
        """Mark the outputs that are right, and those known to be wrong, as [images, 2, outputs]."""
        known = self.decisions(targets)
        right = torch.zeros(len(targets), outputs, dtype=torch.float64, device=targets.device)
        right[known.rows, known.outputs] = 1
        wrong = self.options(right).sum(2, keepdim=True) - self.options(right)
        return torch.stack([right, wrong.flatten(1)], 1)

    def counts(self, targets: Tensor, outputs: int) -> Tensor:
        return class_counts(self.decisions(targets).outputs, outputs)

    def group_counts(self, targets: Tensor, groups: Tensor, outputs: int) -> Tensor:
        known = self.decisions(targets)
        return group_counts(known.outputs, groups[known.rows], outputs)

    def sums(self, features: Tensor, targets: Tensor, outputs: int) -> tuple[Tensor, Tensor]:
        """Return the features' sums [outputs, dim], and the counts."""
        known = self.decisions(targets)
        return class_sums(features[known.rows], known.outputs, outputs)

    # From scores to answers.

    def probabilities(self, scores: Tensor) -> Tensor:
        return self.of_classes(self.options(scores).softmax(-1).flatten(-2))

    def choices(self, scores: Tensor, targets: Tensor) -> tuple[Tensor, Decisions]:
        """The scores [decisions, options] between which each decision lies."""
        known = self.decisions(targets)
        return self.options(scores)[known.rows, known.questions], known

    def best(self, scores: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Return the output with the best score for each decision, and the right one."""
        choices, known = self.choices(scores, targets)
        return known.outputs - known.answers + choices.argmax(1), known.outputs

    @abstractmethod
    def calls(self, probabilities: Tensor, thresholds: Thresholds) -> Tensor:
        """Which classes are named [images, classes]."""

    @abstractmethod
    def by_option(self, values: Tensor) -> Tensor:
        """Shares [images, classes] as shares [images, outputs]."""

    # Training.

    @abstractmethod
    def loss(self, logits: Tensor, targets: Tensor) -> Tensor: ...

    @abstractmethod
    def alignment(self, features: Tensor, targets: Tensor, bank: Bank, sphere: bool) -> Tensor: ...

    @abstractmethod
    def separation(self, features: Tensor, targets: Tensor, bank: Bank, scale: float) -> Tensor: ...

    # What may leave a site.

    @abstractmethod
    def crowds(self, targets: Tensor, groups: Tensor, minimum: int) -> Tensor:
        """Numbers [images] that are equal where sums cannot tell the images apart."""

    def shared_rows(self, targets: Tensor, groups: Tensor, minimum: int) -> Tensor:
        """The images [images] that a sum hides among `minimum` groups."""
        crowds = self.crowds(targets.cpu(), groups, minimum)
        sizes = group_counts(crowds, groups, max(crowds.tolist(), default=0) + 1)
        return (sizes[crowds] >= minimum).to(targets.device)

    def without_withheld(self, targets: Tensor, withheld: Tensor, minimum: int) -> Tensor:
        """Targets for sums over some of a site's images, whose `withheld` targets are given."""
        return targets

    # Closed forms.

    @abstractmethod
    def fit_common(self, moments: Moments, shrinkage: float | None) -> Tensor:
        """Fit one classifier [outputs, dim + 1] for every site."""

    def softened(self, common: Tensor, moments: Moments) -> Tensor:
        """The same with probabilities that are usable where no image can calibrate them."""
        return common

    @abstractmethod
    def fit_site(
        self,
        train: Samples,
        validation: Samples,
        outputs: int,
        others: Others | None,
        shrinkage: float | None,
    ) -> SiteFit:
        """A site's classifier: from its own images, and from the others' where they help."""

    @abstractmethod
    def settle(
        self,
        rules: Rules,
        samples: Callable[[], tuple[Samples, Samples]],
        head: Callable[[Tensor], Tensor],
        is_frozen: bool,
    ) -> Rules:
        """Make one classifier of a trained head and of what the federation has sent.

        `samples` gives the training and the validation ones.
        """


def group_targets(targets: Tensor, places: Tensor) -> Tensor:
    """Return each group's target.

    `places` [images] number the groups from 0. A group has what any of its images has.
    """
    found = targets.new_full((len(places.unique()), *targets.shape[1:]), -1)
    index = places.view(-1, *[1] * (targets.ndim - 1)).expand_as(targets)
    return torch.scatter_reduce(found, 0, index, targets, "amax")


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


class MultiLabel(LearningTask):
    """Output 2l is label l's absence, and output 2l + 1 its presence."""

    is_exclusive = False
    moments = LabelMoments

    def output_names(self, classes: Sequence[str]) -> list[str]:
        return [output for name in classes for output in (f"no {name}", name)]

    def options(self, scores: Tensor) -> Tensor:
        return scores.unflatten(-1, (scores.shape[-1] // 2, 2))

    def of_classes(self, values: Tensor) -> Tensor:
        return values[..., 1::2]

    def classes_of(self, outputs: Tensor) -> Tensor:
        return outputs // 2

    def answers(self, targets: Tensor) -> Tensor:
        return targets

    def marks(self, targets: Tensor, classes: int) -> Tensor:
        return targets

    def decisions(self, targets: Tensor) -> Decisions:
        rows, labels = (targets >= 0).nonzero().T
        return Decisions(rows, labels, targets[rows, labels], 2 * labels + targets[rows, labels])

    def folds(self, targets: Tensor, groups: Tensor) -> Tensor:
        return label_folds(targets, groups)

    def calls(self, probabilities: Tensor, thresholds: Thresholds) -> Tensor:
        least = [thresholds.get(label, 0.5) for label in range(probabilities.shape[1])]
        return probabilities >= probabilities.new_tensor(least)

    def by_option(self, values: Tensor) -> Tensor:
        return torch.stack([1 - values, values], 2).flatten(1)

    def loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        pairs = self.options(logits).flatten(0, 1)
        marks = targets.flatten()
        total = F.cross_entropy(pairs, marks, ignore_index=-1, reduction="sum")
        return total / (marks >= 0).sum().clamp(min=1)

    def alignment(self, features: Tensor, targets: Tensor, bank: Bank, sphere: bool) -> Tensor:
        return pair_alignment_loss(features, targets, bank, sphere)

    def separation(self, features: Tensor, targets: Tensor, bank: Bank, scale: float) -> Tensor:
        return pair_separation_loss(features, targets, bank, scale)

    def crowds(self, targets: Tensor, groups: Tensor, minimum: int) -> Tensor:
        """Crowd 0 is safe. The others are sets of images with the same marks.

        The sums overlap, so their differences can single images out: all images, less those with
        a mark for some label, leaves the one without. A group's leverage is its largest share in
        any such combination. In a plain mean of n groups that is 1/n.
        """
        if not targets.numel():
            return torch.zeros(len(targets), dtype=torch.int64)
        patterns, places = targets.unique(dim=0, return_inverse=True)
        sizes = ((groups * len(patterns) + places).unique() % len(patterns)).bincount().double()
        design = F.pad(membership(patterns), (0, 1), value=1.0)
        is_safe = torch.ones(len(patterns), dtype=torch.bool)
        while True:
            inverse = torch.linalg.pinv(design.T * (sizes * is_safe) @ design, hermitian=True)
            is_exposed = is_safe & ((design @ inverse * design).sum(1) >= 1 / (minimum - 0.5))
            if not is_exposed.any():
                return torch.where(is_safe, 0, torch.arange(len(patterns)) + 1)[places]
            is_safe &= ~is_exposed

    def without_withheld(self, targets: Tensor, withheld: Tensor, minimum: int) -> Tensor:
        _, patterns = torch.cat([targets, withheld]).unique(dim=0, return_inverse=True)
        is_withheld = torch.isin(*patterns.split([len(targets), len(withheld)]))
        rest = targets.masked_fill(is_withheld[:, None], -1)
        is_hidden = self.shared_rows(rest, torch.arange(len(rest)), minimum)
        return rest.masked_fill(~is_hidden[:, None], -1)

    def fit_common(self, moments: Moments, shrinkage: float | None) -> Tensor:
        assert isinstance(moments, LabelMoments)
        return as_pairs(moments.classifier(shrinkage))

    def fit_site(
        self,
        train: Samples,
        validation: Samples,
        outputs: int,
        others: Others | None,
        shrinkage: float | None,
    ) -> SiteFit:
        theirs, is_trusted, is_whole = others[:3] if others else (None, False, False)
        assert theirs is None or isinstance(theirs, LabelMoments)
        fit = fit_labels(train, validation, theirs, is_trusted, is_whole, shrinkage)
        rules = Rules(
            self.counts(train.labels, outputs) > 0,
            others=theirs.means if theirs else None,
            default="head",
            is_calibrated=True,
            held_out=fit.held_out,
        )
        return SiteFit(fit.matrix, rules, fit.facts)

    def settle(
        self,
        rules: Rules,
        samples: Callable[[], tuple[Samples, Samples]],
        head: Callable[[Tensor], Tensor],
        is_frozen: bool,
    ) -> Rules:
        blend = head_or_bank(rules, *samples(), head)
        return replace(rules, blend=blend, default=MODEL, is_calibrated=True)


TASKS: dict[TaskName, LearningTask] = {"single-label": SingleLabel(), "multi-label": MultiLabel()}


def task_of(targets: Tensor) -> LearningTask:
    return TASKS["multi-label" if targets.ndim == 2 else "single-label"]
