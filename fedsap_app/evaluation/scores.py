"""A client's evaluation results, in the form in which they are sent and stored."""

from typing import Annotated

from pydantic import BaseModel, Field, FiniteFloat, NonNegativeInt

Fraction = Annotated[float, Field(ge=0, le=1)]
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


class Scores(BaseModel):
    """`head` and `prototype` are on the client's own images; `all_classes` on the common ones."""

    accuracy: ByRule = ByRule()
    balanced_accuracy: ByRule = ByRule()
    validation: ByRule = ByRule()
    test_images: NonNegativeInt = 0
    silhouette: float | None = Field(None, ge=-1, le=1)  # Of the validation images' features.
    rules: dict[str, OwnImages] = Field(default_factory=dict)  # After the last round only.
    alone: "Scores | None" = None
    representation: Representation | None = None
