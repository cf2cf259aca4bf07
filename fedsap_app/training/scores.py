"""A client's evaluation results, in the form in which they are sent and stored."""

from typing import Annotated

from pydantic import BaseModel, Field, NonNegativeInt

Fraction = Annotated[float, Field(ge=0, le=1)]
RULES = ("head", "prototype", "all_classes")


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


class Scores(BaseModel):
    """`head` and `prototype` are on the client's own images; `all_classes` on the common ones."""

    accuracy: ByRule
    balanced_accuracy: ByRule
    validation: ByRule
    test_images: NonNegativeInt
    silhouette: float | None = Field(None, ge=-1, le=1)  # Of the validation images' features.
    rules: dict[str, OwnImages] = Field(default_factory=dict)  # After the last round only.
    alone: "Scores | None" = None
