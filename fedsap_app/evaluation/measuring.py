"""Computing the measures, and the gain over another classifier, from tables of predictions."""

from collections.abc import Sequence
from statistics import fmean

import torch
from torch import Tensor

from fedsap_app.evaluation.gain import Gain
from fedsap_app.evaluation.measures import ClassMeasures, Estimate, Measures
from fedsap_app.evaluation.predictions import Predictions
from fedsap_app.geometry.groups import balanced_weights, effective_groups, even_weights, group_sums
from fedsap_app.geometry.metrics import accuracy, balanced_accuracy

# An AUROC varies up to a third more than a balanced accuracy of the same size on the same images.
RANKING_EFFICIENCY = 0.75


def measure(predictions: Predictions, classes: Sequence[str]) -> Measures:
    named, targets, groups = predictions.named, predictions.targets, predictions.groups
    if (plain := accuracy(named, targets)) is None:
        return Measures()
    per_class = {classes[label]: _against_rest(predictions, label) for label in predictions.classes}
    estimates = {"accuracy": Estimate(plain, effective_groups(even_weights(targets), groups))}
    if (balanced := balanced_accuracy(named, targets)) is not None:
        size, each = effective_groups(balanced_weights(targets), groups), list(per_class.values())
        ranked = [min(reversed(each), key=lambda c: c.images)] if len(each) == 2 else each
        estimates["balanced_accuracy"] = Estimate(balanced, size)
        area = fmean(c.auroc or 0 for c in each)
        estimates["auroc"] = Estimate(area, RANKING_EFFICIENCY * size)
        precision = Estimate.mean([e for c in ranked if (e := c.estimate("average_precision"))])
        estimates["average_precision"] = Estimate(precision.value, min(precision.groups, size))
    return Measures.of(
        estimates,
        baseline=max(c.images for c in per_class.values()) / len(targets),
        test_images=len(targets),
        test_groups=len(groups.unique()),
        classes_tested=len(per_class),
        per_class=per_class,
    )


def measure_gain(ours: Tensor, alone: Tensor, groups: Tensor) -> Gain:
    """From two sets of answers [images], each right or not."""
    weights = even_weights(groups)
    leads = group_sums(weights * (ours.double() - alone.double()), groups)
    discord = float((leads.square() / group_sums(weights, groups)).sum())
    won, lost = int((ours & ~alone).sum()), int((alone & ~ours).sum())
    return Gain.of(
        won, lost, (won - lost) / len(groups), discord, effective_groups(weights, groups)
    )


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


def _against_rest(predictions: Predictions, label: int) -> ClassMeasures:
    is_positive, groups = predictions.targets == label, predictions.groups
    agrees = (predictions.named == label) == is_positive

    def share(rows: Tensor) -> Estimate:
        size = effective_groups(even_weights(groups[rows]), groups[rows])
        return Estimate(int(agrees[rows].sum()) / int(rows.sum()), size)

    estimates = {"sensitivity": share(is_positive)}
    if not torch.all(is_positive):
        scores = predictions.probabilities[:, label]
        area, precision = auroc_and_average_precision(scores, is_positive)
        size = effective_groups(balanced_weights(is_positive.long()), groups)
        estimates["specificity"] = share(~is_positive)
        estimates["auroc"] = Estimate(area, RANKING_EFFICIENCY * size)
        estimates["average_precision"] = Estimate(precision, estimates["sensitivity"].groups)
    return ClassMeasures.of(estimates, images=int(is_positive.sum()))
