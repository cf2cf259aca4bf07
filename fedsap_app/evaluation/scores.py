"""A client's evaluation results, in the form in which they are sent and stored."""

import math
from collections.abc import Sequence
from typing import Annotated

from pydantic import BaseModel, Field, FiniteFloat, NonNegativeInt

Fraction = Annotated[float, Field(ge=0, le=1)]
Difference = Annotated[float, Field(ge=-1, le=1)]
Word = Annotated[str, Field(max_length=40)]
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
    confusion: list[tuple[NonNegativeInt, NonNegativeInt, NonNegativeInt]]  # True, predicted, count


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


class Gain(BaseModel):
    """Accuracy minus that alone, on the same test images, with a 95% interval."""

    only_federated: NonNegativeInt  # Images that only the federated model got right.
    only_alone: NonNegativeInt
    difference: Difference
    low: Difference
    high: Difference

    @classmethod
    def of(cls, ours: Sequence[bool], alone: Sequence[bool]) -> "Gain":
        """The interval is Agresti and Min's (2005): Wald's, with half an image more per cell."""
        won = sum(a and not b for a, b in zip(ours, alone, strict=True))
        lost, padded = won - sum(ours) + sum(alone), len(ours) + 2
        centre, difference = (won - lost) / padded, (won - lost) / len(ours)
        margin = 1.96 * math.sqrt(won + lost + 1 - (won - lost) * centre) / padded
        low, high = max(centre - margin, -1), min(centre + margin, 1)
        return cls(only_federated=won, only_alone=lost, difference=difference, low=low, high=high)

    @property
    def verdict(self) -> str:
        if self.low > 0 or self.high < 0:
            return "gains" if self.low > 0 else "loses"
        return "may gain" if self.difference > 0 else "may lose" if self.difference else "even"

    def __str__(self) -> str:
        return f"{100 * self.difference:+.1f} ({100 * self.low:+.1f} to {100 * self.high:+.1f})"


class Scores(BaseModel):
    """`head` and `prototype` are on the client's own images; `all_classes` on the common ones."""

    accuracy: ByRule = ByRule()
    balanced_accuracy: ByRule = ByRule()
    validation: ByRule = ByRule()
    test_images: NonNegativeInt = 0
    silhouette: float | None = Field(None, ge=-1, le=1)  # Of the validation images' features.
    rules: dict[str, OwnImages] = Field(default_factory=dict)  # After the last round only.
    alone: "Scores | None" = None
    gain: Gain | None = None
    choices: dict[Word, Word | FiniteFloat] = Field(default_factory=dict, max_length=10)
    # For each tenth of the default rule's confidence: test images, summed confidence, right ones.
    calibration: list[tuple[NonNegativeInt, FiniteFloat, NonNegativeInt]] = Field([], max_length=10)
    representation: Representation | None = None
