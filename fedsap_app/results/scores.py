"""A client's evaluation results, in the form in which they are sent and stored."""

from collections.abc import Sequence
from typing import Annotated

from pydantic import BaseModel, Field, FiniteFloat, NonNegativeInt

from fedsap_app.results.measures import Fraction, Gain, Measures, Word
from fedsap_app.training.tasks.operating_point import OperatingPoint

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


class ByRule(BaseModel):
    """None where a method lacks the rule, or there are no images to score."""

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
    """`head` and `prototype` are on the client's own images; `all_classes` on the common ones."""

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
        """Without what is said of these classes in particular."""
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
