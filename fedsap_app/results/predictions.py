"""The table of predictions, and the measures that are computed from it.

Every figure about a classifier is a function of this table. A site tells only coarse counts of it,
which add across sites.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from statistics import fmean
from typing import NamedTuple, Self

import torch
from torch import Tensor

from fedsap_app.prototypes.metrics import (
    accuracy,
    balanced_accuracy,
    balanced_weights,
    effective_groups,
    even_weights,
    group_sums,
)
from fedsap_app.prototypes.parts import Parts
from fedsap_app.prototypes.rules import distance
from fedsap_app.results.measures import ROC_BINS, TENTHS, ClassMeasures, Estimate, Gain, Measures
from fedsap_app.training.site_classifier import Readout
from fedsap_app.training.tasks import Decisions, LearningTask, Thresholds, group_targets, task_of

# An AUROC varies up to a third more than a balanced accuracy of the same size on the same images.
RANKING_EFFICIENCY = 0.75
FEWEST_FOR_A_SUM = 5  # Groups. The summed confidence of fewer would be close to one image's.

Histograms = dict[int, tuple[list[int], list[int]]]  # By class: its own images, and the others.
Tenth = tuple[int, float, int]  # Images, their summed confidence, and the right ones.


@dataclass(frozen=True)
class Predictions:
    """A row for each case, on the CPU. A case is an image, or a group that gets one answer.

    `named`, `truth`, `right` and `confidence` have an entry for each of the task's `decisions`,
    which with one label is one for each row.
    """

    probabilities: Tensor  # [cases, classes]
    targets: Tensor
    groups: Tensor  # Equal numbers mark the images of one patient, say, or copies.
    thresholds: Thresholds = field(default_factory=dict)
    images: int | None = None  # Where the cases are groups, the images in them.

    @classmethod
    def of(
        cls, readout: Readout, scores: Tensor, targets: Tensor, groups: Tensor, units: Tensor
    ) -> Self:
        """Make the table from each image's calibrated scores.

        `units` are the groups that get an answer.
        """
        shares, _, places = readout.answers(scores, units)
        if readout.pooling is None:
            return cls(shares, targets, groups, readout.thresholds)
        targets = group_targets(targets, places)
        groups = group_targets(groups, places)
        return cls(shares, targets, groups, readout.thresholds, len(scores))

    def __len__(self) -> int:
        return len(self.targets)

    @property
    def task(self) -> LearningTask:
        return task_of(self.targets)

    @cached_property
    def marks(self) -> Tensor:
        return self.task.marks(self.targets, self.probabilities.shape[1])

    @cached_property
    def calls(self) -> Tensor:
        return self.task.calls(self.probabilities, self.thresholds)

    @cached_property
    def decisions(self) -> Decisions:
        return self.task.decisions(self.targets)

    @cached_property
    def named(self) -> Tensor:
        return self.task.best(self.task.by_option(self.calls.float()), self.targets)[0]

    @property
    def truth(self) -> Tensor:
        return self.decisions.outputs

    @property
    def right(self) -> Tensor:
        return self.named == self.truth

    @property
    def confidence(self) -> Tensor:
        return self.task.by_option(self.probabilities)[self.decisions.rows, self.named]

    @property
    def decision_groups(self) -> Tensor:
        return self.groups[self.decisions.rows]

    @property
    def classes(self) -> list[int]:
        """The classes that have a case here."""
        return (self.marks == 1).any(0).nonzero().flatten().tolist()


class Outputs(NamedTuple):
    """A row for each image, on the CPU."""

    features: Tensor
    scores: Tensor  # Calibrated.
    distances: Tensor  # To the nearest known class. Zero if the model does not know them.

    @classmethod
    def of(
        cls, features: Tensor, scores: Tensor, centres: Tensor | None, parts: Parts | None
    ) -> "Outputs":
        distances = torch.zeros(len(scores))
        if centres is not None:
            distances = distance(features, centres.to(features.device), parts)
        return cls(features.cpu(), scores.cpu(), distances.cpu())


def _over_classes(predictions: Predictions, per_class: list[ClassMeasures]) -> dict[str, Estimate]:
    """The measures that weigh each class equally. There are none if only one class is tested."""
    tested = [each for each in per_class if each.auroc is not None]
    if not tested:
        return {}
    truth = predictions.truth
    size = effective_groups(balanced_weights(truth), predictions.decision_groups)
    ranked = tested
    if len(tested) == 2 and predictions.task.is_exclusive:  # The rarer class is the positive one.
        ranked = [min(reversed(tested), key=lambda each: each.images)]
    precision = Estimate.mean([e for each in ranked if (e := each.estimate("average_precision"))])
    return {
        "balanced_accuracy": Estimate(balanced_accuracy(predictions.named, truth) or 0, size),
        "auroc": Estimate(fmean(each.auroc or 0 for each in tested), RANKING_EFFICIENCY * size),
        "average_precision": Estimate(precision.value, min(precision.groups, size)),
    }


def _sensitivity_and_specificity(
    predictions: Predictions, labels: list[int], cases: int
) -> dict[str, Estimate]:
    estimates = {}
    for name, mark in ("sensitivity", 1), ("specificity", 0):
        shares = [_share(predictions, label, mark) for label in labels]
        if known := [share for share in shares if share]:
            mean = Estimate.mean(known)
            estimates[name] = Estimate(mean.value, min(mean.groups, cases))
    return estimates


def measure(
    predictions: Predictions, classes: Sequence[str], normal: int | None = None
) -> Measures:
    named = predictions.named
    truth = predictions.truth
    groups = predictions.decision_groups
    if (plain := accuracy(named, truth)) is None:
        return Measures()
    task = predictions.task
    cases = len(predictions.groups.unique())
    per_class = {label: _against_rest(predictions, label) for label in predictions.classes}
    estimates = {"accuracy": Estimate(plain, effective_groups(even_weights(truth), groups))}
    estimates |= _over_classes(predictions, list(per_class.values()))
    if predictions.thresholds or not task.is_exclusive:
        labels = list(predictions.thresholds or range(len(classes)))
        estimates |= _sensitivity_and_specificity(predictions, labels, cases)
    if normal is not None:
        for name, mark in ("missed", 0), ("false_alarms", 1):
            if right := _share(predictions, normal, mark):
                estimates[name] = Estimate(1 - right.value, right.groups)
    counts = task.options(task.counts(predictions.targets, task.outputs(len(classes))))
    return Measures.of(
        estimates,
        baseline=int(counts.amax(1).sum()) / len(truth),
        test_images=predictions.images or len(predictions),
        test_groups=cases,
        test_cases=predictions.images and len(predictions),
        classes_tested=len(per_class),
        per_class={classes[label]: figures for label, figures in per_class.items()},
    )


def measure_gain(ours: Tensor, alone: Tensor, groups: Tensor, strata: Tensor | None = None) -> Gain:
    """Compare two sets of answers [images], each right or not. `strata` all weigh the same."""
    weights = even_weights(groups) if strata is None else balanced_weights(strata)
    leads = group_sums(weights * (ours.double() - alone.double()), groups)
    discord = float((leads.square() / group_sums(weights, groups)).sum())
    won = int((ours & ~alone).sum())
    lost = int((alone & ~ours).sum())
    lead = (won - lost) / len(groups) if strata is None else round(float(leads.sum()), 12)
    gain = Gain.of(won, lost, lead, discord, effective_groups(weights, groups))
    return gain.model_copy(update={"is_balanced": strata is not None})


def auroc_and_average_precision(scores: Tensor, is_positive: Tensor) -> tuple[float, float]:
    """Return the two measures of ranking.

    Both kinds of image must occur. Equal scores share one threshold.
    """
    thresholds, places = (-scores).unique(return_inverse=True)
    hits, misses = (
        places[rows].bincount(minlength=len(thresholds)).double()
        for rows in (is_positive, ~is_positive)
    )
    area = misses @ (hits.cumsum(0) - hits / 2) / (hits.sum() * misses.sum())
    precision = hits @ (hits.cumsum(0) / (hits + misses).cumsum(0)) / hits.sum()
    return float(area), min(1.0, float(precision))


def _share(predictions: Predictions, label: int, mark: int) -> Estimate | None:
    """Return the share of the cases with this mark for the class that were answered so."""
    rows = predictions.marks[:, label] == mark
    if not len(groups := predictions.groups[rows]):
        return None
    agreeing = int((predictions.calls[rows, label] == mark).sum())
    return Estimate(agreeing / len(groups), effective_groups(even_weights(groups), groups))


def _against_rest(predictions: Predictions, label: int) -> ClassMeasures:
    known = predictions.marks[:, label] >= 0
    marks = predictions.marks[known, label]
    found = _share(predictions, label, 1)
    estimates = {"sensitivity": found, "specificity": _share(predictions, label, 0)}
    if found and estimates["specificity"]:
        scores = predictions.probabilities[known, label]
        area, precision = auroc_and_average_precision(scores, marks == 1)
        size = effective_groups(balanced_weights(marks), predictions.groups[known])
        estimates["auroc"] = Estimate(area, RANKING_EFFICIENCY * size)
        estimates["average_precision"] = Estimate(precision, found.groups)
    return ClassMeasures.of(estimates, images=int(marks.sum()), negatives=int((marks == 0).sum()))


def histograms(predictions: Predictions) -> Histograms:
    """Count each class's scores into bins, for ROC curves. With one class there is none.

    The bins end at set shares of false alarms, which lie closest where those are few. So the curve
    does not depend on the scale of the scores, and no score leaves the site.
    """
    found: Histograms = {}
    levels = 1 - torch.linspace(1, 0, ROC_BINS + 1, dtype=torch.float64)[1:-1] ** 2
    for label in predictions.classes:
        scores = predictions.probabilities[:, label].double()
        marks = predictions.marks[:, label]
        if (marks == 0).any():
            edges = scores[marks == 0].quantile(levels, interpolation="higher")
            bins = torch.bucketize(scores.contiguous(), edges)
            own, rest = (bins[marks == mark].bincount(minlength=ROC_BINS) for mark in (1, 0))
            found[label] = own.tolist(), rest.tolist()
    return found


def reliability(predictions: Predictions, is_coarse: bool = False) -> list[Tenth]:
    """Count the answers by tenth of confidence.

    If `is_coarse`, a few images stand at the middle of their tenth.
    """
    confidence = predictions.confidence
    right = predictions.right
    tenths = []
    places = (confidence * TENTHS).long().clamp(max=TENTHS - 1)
    for number in range(TENTHS):
        inside = places == number
        images = int(inside.sum())
        total = float(confidence[inside].sum())
        if is_coarse:
            is_few = len(predictions.decision_groups[inside].unique()) < FEWEST_FOR_A_SUM
            total = round(images * (number + 0.5) / TENTHS, 2) if is_few else round(total, 1)
        tenths.append((images, total, int(right[inside].sum())))
    return tenths


def calibration_error(tenths: Sequence[Sequence[float]]) -> float:
    """The mean gap between confidence and accuracy, over the images in `reliability`'s tenths."""
    gaps = sum(abs(confidence - right) for _, confidence, right in tenths)
    return gaps / sum(tenth[0] for tenth in tenths)
