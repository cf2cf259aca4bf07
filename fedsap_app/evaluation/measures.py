"""The measures of a classifier, each with a 95% interval that counts groups and not images."""

import math
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Annotated, Any, NamedTuple, Self

import torch
from pydantic import BaseModel, Field, NonNegativeInt
from torch import Tensor

from fedsap_app.common.tables import percent
from fedsap_app.evaluation.predictions import Predictions
from fedsap_app.geometry.groups import balanced_weights, effective_groups, even_weights
from fedsap_app.geometry.metrics import accuracy, balanced_accuracy

Fraction = Annotated[float, Field(ge=0, le=1)]
Word = Annotated[str, Field(max_length=40)]
Z = 1.96
# An AUROC varies up to a third more than a balanced accuracy of the same size on the same images.
RANKING_EFFICIENCY = 0.75
UNDEFINED = "undefined"


class Estimate(NamedTuple):
    """A share, and the number of independent observations that it is worth."""

    value: float
    groups: float

    @property
    def interval(self) -> tuple[float, float]:
        """Wilson's. It takes a group's images to be right or wrong together, which is cautious."""
        value, pull = self.value, Z**2 / self.groups
        margin = math.sqrt(pull * value * (1 - value) + pull**2 / 4)
        low, high = ((value + pull / 2 + sign * margin) / (1 + pull) for sign in (-1, 1))
        return max(0.0, min(low, value)), min(1.0, max(high, value))

    @classmethod
    def mean(cls, parts: Sequence["Estimate"], weights: Sequence[float] | None = None) -> Self:
        """Of estimates from different groups."""
        weights = weights or [1.0] * len(parts)
        variance = sum(w**2 / part.groups for w, part in zip(weights, parts, strict=True))
        value = min(1.0, fmean([part.value for part in parts], weights))
        return cls(value, sum(weights) ** 2 / variance)


class Figures(BaseModel):
    """Some measures as fields, which are None where the images leave them undefined."""

    intervals: dict[Word, tuple[Fraction, Fraction]] = Field(default_factory=dict, max_length=10)
    effective_groups: dict[Word, Annotated[float, Field(ge=1e-6, le=1e9)]] = Field(
        default_factory=dict, max_length=10
    )

    @classmethod
    def of(cls, estimates: Mapping[str, Estimate | None], **others: Any) -> Self:
        known = {name: each for name, each in estimates.items() if each}
        return cls(
            **{name: each.value for name, each in known.items()} | others,
            intervals={name: each.interval for name, each in known.items()},
            effective_groups={name: round(each.groups, 6) for name, each in known.items()},
        )

    def estimate(self, name: str) -> Estimate | None:
        value, groups = getattr(self, name), self.effective_groups.get(name)
        return None if value is None or groups is None else Estimate(value, groups)

    def text(self, name: str) -> str:
        """Such as `91.2% (84 to 95)`. The two measures of ranking are not percentages."""
        value, ends = getattr(self, name), self.intervals.get(name)
        if value is None:
            return UNDEFINED
        if name in ("auroc", "average_precision"):
            return f"{value:.3f}" + (" ({:.2f} to {:.2f})".format(*ends) if ends else "")
        if ends is None:
            return percent(value)
        low, high = math.floor(round(100 * ends[0], 6)), math.ceil(round(100 * ends[1], 6))
        return f"{percent(value)} ({low} to {high})"


class ClassMeasures(Figures):
    """One class against the rest."""

    images: NonNegativeInt
    sensitivity: Fraction | None = None
    specificity: Fraction | None = None
    auroc: Fraction | None = None
    average_precision: Fraction | None = None


class Measures(Figures):
    accuracy: Fraction | None = None
    balanced_accuracy: Fraction | None = None
    auroc: Fraction | None = None  # The mean over the tested classes.
    average_precision: Fraction | None = None  # Likewise, but of two classes the rarer one's.
    baseline: Fraction | None = None  # The accuracy of always naming the commonest class.
    test_images: NonNegativeInt = 0
    test_groups: NonNegativeInt = 0
    classes_tested: NonNegativeInt = 0
    per_class: dict[str, ClassMeasures] = Field(default_factory=dict)
    # What a run adds.
    classes_named: NonNegativeInt | None = None
    validation: Fraction | None = None  # Accuracy on the site's validation images.
    all_classes: Fraction | None = None  # Balanced accuracy on all simulated sites' test images.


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
