"""The records of a client's results: its measures, its gain over alone, and its scores by rule.

Most measures have a 95% interval that counts groups and not images. A new one is a field of
`Measures`. `predictions.py` computes it, `pooling.py` combines the sites' values, and `tables.py`
gives it a column.
"""

import math
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import BaseModel, Field, FiniteFloat, NonNegativeInt

from fedsap_app.common.names import percent

Fraction = Annotated[float, Field(ge=0, le=1)]
Word = Annotated[str, Field(max_length=40)]
Z = 1.96
UNDEFINED = "undefined"
Difference = Annotated[float, Field(ge=-1, le=1)]
ROC_BINS, TENTHS = 20, 10
Count = Annotated[int, Field(ge=0, le=10**8)]
Confusion = list[tuple[NonNegativeInt, NonNegativeInt, NonNegativeInt]]  # True, predicted, count.
Histogram = Annotated[list[Count], Field(min_length=ROC_BINS, max_length=ROC_BINS)]
MEASURES = ("accuracy", "balanced_accuracy", "validation")
RULES = ("head", "prototype", "all_classes")
REPRESENTATION = {  # What users see of `Representation`: each title, and whether it is an accuracy.
    "linear_probe": ("Linear probe", True),
    "linear_probe_untrained": ("Probe, untrained", True),
    "knn": ("kNN", True),
    "fine_tuned_1": ("Fine-tuned, 1%", True),
    "fine_tuned_10": ("Fine-tuned, 10%", True),
    "uniformity": ("Uniformity", False),
    "uniformity_projected": ("Uniformity, projected", False),
    "effective_rank": ("Effective rank", False),
}


class Estimate(NamedTuple):
    """A share, and the number of independent observations that it is worth."""

    value: float
    groups: float

    @property
    def interval(self) -> tuple[float, float]:
        """Wilson's. It takes a group's images to be right or wrong together, which is cautious."""
        value = self.value
        pull = Z**2 / self.groups
        margin = math.sqrt(pull * value * (1 - value) + pull**2 / 4)
        low, high = ((value + pull / 2 + sign * margin) / (1 + pull) for sign in (-1, 1))
        return max(0.0, min(low, value)), min(1.0, max(high, value))

    @classmethod
    def mean(cls, parts: Sequence["Estimate"], weights: Sequence[float] | None = None) -> Self:
        """Return the mean of estimates from different groups."""
        weights = weights or [1.0] * len(parts)
        variance = sum(w**2 / part.groups for w, part in zip(weights, parts, strict=True))
        value = min(1.0, fmean([part.value for part in parts], weights))
        return cls(value, sum(weights) ** 2 / variance)


class Figures(BaseModel):
    """Some measures as fields, which are None where the images leave them undefined."""

    intervals: dict[Word, tuple[Fraction, Fraction]] = Field(default_factory=dict, max_length=30)
    effective_groups: dict[Word, Annotated[float, Field(ge=1e-6, le=1e9)]] = Field(
        default_factory=dict, max_length=30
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
        value = getattr(self, name)
        groups = self.effective_groups.get(name)
        return None if value is None or groups is None else Estimate(value, groups)

    def text(self, name: str) -> str:
        """Such as `91.2% (84 to 95)`. The two measures of ranking are not percentages."""
        value = getattr(self, name)
        ends = self.intervals.get(name)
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

    images: NonNegativeInt  # Or groups, where the answers are for groups.
    negatives: NonNegativeInt | None = None  # The same without the class.
    sensitivity: Fraction | None = None
    specificity: Fraction | None = None
    auroc: Fraction | None = None
    average_precision: Fraction | None = None


class Found(BaseModel):
    """How often a classifier finds one class, on held-out images."""

    share: Fraction
    groups: float = Field(gt=0, le=1e9)
    where: Literal["here", "elsewhere"]
    wrongly: Fraction | None = None  # The share of the other images that get its name.


class Measures(Figures):
    accuracy: Fraction | None = None
    balanced_accuracy: Fraction | None = None
    auroc: Fraction | None = None  # The mean over the tested classes.
    average_precision: Fraction | None = None  # Likewise, but of two classes the rarer one's.
    # The means over the classes that have a threshold, or else over all of several labels.
    sensitivity: Fraction | None = None
    specificity: Fraction | None = None
    missed: Fraction | None = None  # With `target.normal`: findings that are called normal.
    false_alarms: Fraction | None = None  # And normal cases that are called a finding.
    baseline: Fraction | None = None  # The accuracy of always naming the commonest class.
    test_images: NonNegativeInt = 0
    test_groups: NonNegativeInt = 0
    test_cases: NonNegativeInt | None = None  # The groups, where each gets one answer.
    classes_tested: NonNegativeInt = 0
    per_class: dict[str, ClassMeasures] = Field(default_factory=dict)
    # What a run adds.
    classes_named: NonNegativeInt | None = None  # Those that it can give as an answer at all.
    named: list[str] | None = None  # Those that it is shown to find more often than by chance.
    found: dict[str, Found] = Field(default_factory=dict)
    overall: Fraction | None = None  # The mean of `found` over all the federation's classes.
    validation: Fraction | None = None  # Accuracy on the site's validation images.
    all_classes: Fraction | None = None  # Balanced accuracy on all simulated sites' test images.


class Gain(BaseModel):
    """A measure minus the same alone, with a 95% interval."""

    only_federated: NonNegativeInt  # Images that only the federated model got right.
    only_alone: NonNegativeInt
    difference: Difference
    low: Difference
    high: Difference
    is_balanced: bool = False  # Of balanced accuracy. A comparison's are of plain accuracy.
    # Whether most of a loss is from naming classes that the site lacks. That is the price of being
    # able to, and the site's own images cannot show what it buys.
    names_more: bool = False

    @classmethod
    def of(cls, won: int, lost: int, difference: float, discord: float, groups: float) -> Self:
        """Make a gain from paired answers.

        The interval is Agresti and Min's (2005): Wald's, with half a group more in each cell.
        `discord` is the mean square of the groups' differences.
        """
        centre = groups * difference / (groups + 2)
        margin = Z * math.sqrt(groups * (discord - difference * centre) + 1) / (groups + 2)
        low, high = max(centre - margin, -1), min(centre + margin, 1)
        return cls(only_federated=won, only_alone=lost, difference=difference, low=low, high=high)

    @classmethod
    def unpaired(cls, ours: float, alone: float, images: int) -> Self:
        """Make a gain from two accuracies, as if the classifiers differed as much as they can."""
        difference = ours - alone
        discord = min(ours + alone, 2 - ours - alone)
        won, lost = (round(images * (discord + sign * difference) / 2) for sign in (1, -1))
        return cls.of(won, lost, difference, discord, images)

    @property
    def verdict(self) -> str:
        if self.names_more:
            return "names more"
        if self.low > 0 or self.high < 0:
            return "gains" if self.low > 0 else "loses"
        return "may gain" if self.difference > 0 else "may lose" if self.difference else "even"

    def __str__(self) -> str:
        return f"{100 * self.difference:+.1f} ({100 * self.low:+.1f} to {100 * self.high:+.1f})"


class OperatingPoint(BaseModel):
    threshold: float | None = Field(ge=0, le=1)  # None without any case to set it from.
    source: Literal["own", "pooled"]
    cases: float = Field(ge=0, le=1e9)  # The held-out groups that it rests on.
    needed: int = Field(ge=0, le=10**12)  # How many would support it.


class ByRule(BaseModel):
    """A figure for each rule. It is None if a method lacks the rule, or no image was scored."""

    head: Fraction | None = None
    prototype: Fraction | None = None
    all_classes: Fraction | None = None


class OwnImages(BaseModel):
    """One rule's results on the client's own test images."""

    accuracy: Fraction | None
    balanced_accuracy: Fraction | None
    confusion: Confusion


class Representation(BaseModel):
    """How good an encoder that saw no labels is, on all the simulated clients' images together."""

    linear_probe: Fraction | None
    linear_probe_validation: Fraction | None
    linear_probe_untrained: Fraction | None
    knn: Fraction | None
    fine_tuned_1: Fraction | None
    fine_tuned_10: Fraction | None
    uniformity: FiniteFloat
    uniformity_projected: FiniteFloat | None = None
    effective_rank: FiniteFloat


class Scores(BaseModel):
    """All of a client's results.

    `head` and `prototype` are on the client's own images; `all_classes` on the common ones.
    """

    accuracy: ByRule = ByRule()
    balanced_accuracy: ByRule = ByRule()
    validation: ByRule = ByRule()
    test_images: NonNegativeInt = 0
    silhouette: float | None = Field(None, ge=-1, le=1)  # Of the validation images' features.
    # The rest comes after the last round only.
    rules: dict[str, OwnImages] = Field(default_factory=dict)
    representation: Representation | None = None
    choices: dict[Word, Word | FiniteFloat] = Field(default_factory=dict, max_length=10)
    # These are of the classifier that `predict` uses. Classes are given by number.
    model: Measures | None = None
    alone: "Scores | None" = None
    gain: Gain | None = None
    unseen: Measures | None = None  # Of the classifier that is fitted without this site.
    operating_points: dict[NonNegativeInt, OperatingPoint] = {}
    confusion: Confusion = []
    histograms: dict[NonNegativeInt, tuple[Histogram, Histogram]] = {}
    calibration: list[tuple[NonNegativeInt, FiniteFloat, NonNegativeInt]] = Field(
        [], max_length=TENTHS
    )
    untested: list[NonNegativeInt] = []
    exchanged: list[tuple[NonNegativeInt, NonNegativeInt]] = []
    copies: Fraction = 0.0  # The share of the site's images that have a copy.
    sites_per_group: float = Field(1.0, ge=1, le=10**4)  # Over 1 if simulated sites share groups.

    def withholding(self, labels: set[int], classes: Sequence[str]) -> "Scores":
        """Return these scores without what they say of some classes in particular."""
        hidden = {classes[label] for label in labels}

        def rows(cells: Confusion) -> Confusion:
            return [cell for cell in cells if cell[0] not in labels]

        told = self.model_copy(deep=True)
        told.confusion, told.untested = rows(told.confusion), sorted({*told.untested, *labels})
        told.histograms = {n: pair for n, pair in told.histograms.items() if n not in labels}
        told.exchanged = [pair for pair in told.exchanged if labels.isdisjoint(pair)]
        told.operating_points = {n: p for n, p in told.operating_points.items() if n not in labels}
        for result in told.rules.values():
            result.confusion = rows(result.confusion)
        for model in filter(
            None, (told.model, told.unseen, told.alone.model if told.alone else None)
        ):
            model.per_class = {n: each for n, each in model.per_class.items() if n not in hidden}
            model.found = {n: each for n, each in model.found.items() if n not in hidden}
            model.named = model.named and [n for n in model.named if n not in hidden]
        return told
