"""Computing the measures, and the gain over another classifier, from tables of predictions."""

from collections.abc import Sequence
from statistics import fmean

from torch import Tensor

from fedsap_app.prototypes.groups import (
    balanced_weights,
    effective_groups,
    even_weights,
    group_sums,
)
from fedsap_app.prototypes.metrics import accuracy, balanced_accuracy
from fedsap_app.results.measures import ClassMeasures, Estimate, Gain, Measures
from fedsap_app.results.predictions import Predictions

# An AUROC varies up to a third more than a balanced accuracy of the same size on the same images.
RANKING_EFFICIENCY = 0.75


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
    named, truth, groups = predictions.named, predictions.truth, predictions.decision_groups
    if (plain := accuracy(named, truth)) is None:
        return Measures()
    task, cases = predictions.task, len(predictions.groups.unique())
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
    """From two sets of answers [images], each right or not. `strata` all weigh the same."""
    weights = even_weights(groups) if strata is None else balanced_weights(strata)
    leads = group_sums(weights * (ours.double() - alone.double()), groups)
    discord = float((leads.square() / group_sums(weights, groups)).sum())
    won, lost = int((ours & ~alone).sum()), int((alone & ~ours).sum())
    lead = (won - lost) / len(groups) if strata is None else round(float(leads.sum()), 12)
    gain = Gain.of(won, lost, lead, discord, effective_groups(weights, groups))
    return gain.model_copy(update={"is_balanced": strata is not None})


def auroc_and_average_precision(scores: Tensor, is_positive: Tensor) -> tuple[float, float]:
    """Both kinds of image must occur. Equal scores share one threshold."""
    thresholds, places = (-scores).unique(return_inverse=True)
    hits, misses = (
        places[rows].bincount(minlength=len(thresholds)).double()
        for rows in (is_positive, ~is_positive)
    )
    area = misses @ (hits.cumsum(0) - hits / 2) / (hits.sum() * misses.sum())
    precision = hits @ (hits.cumsum(0) / (hits + misses).cumsum(0)) / hits.sum()
    return float(area), min(1.0, float(precision))


def _share(predictions: Predictions, label: int, mark: int) -> Estimate | None:
    """Of the cases with this mark for the class, those that were answered so."""
    rows = predictions.marks[:, label] == mark
    if not len(groups := predictions.groups[rows]):
        return None
    agreeing = int((predictions.calls[rows, label] == mark).sum())
    return Estimate(agreeing / len(groups), effective_groups(even_weights(groups), groups))


def _against_rest(predictions: Predictions, label: int) -> ClassMeasures:
    known = predictions.marks[:, label] >= 0
    marks, found = predictions.marks[known, label], _share(predictions, label, 1)
    estimates = {"sensitivity": found, "specificity": _share(predictions, label, 0)}
    if found and estimates["specificity"]:
        scores = predictions.probabilities[known, label]
        area, precision = auroc_and_average_precision(scores, marks == 1)
        size = effective_groups(balanced_weights(marks), predictions.groups[known])
        estimates["auroc"] = Estimate(area, RANKING_EFFICIENCY * size)
        estimates["average_precision"] = Estimate(precision, found.groups)
    return ClassMeasures.of(estimates, images=int(marks.sum()), negatives=int((marks == 0).sum()))
