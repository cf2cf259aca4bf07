"""The settings under `target`: what a classifier is to find, and what its thresholds aim at."""

from typing import Self

from pydantic import Field, model_validator

from fedsap_app.config.section import Names, Section


class TargetSettings(Section):
    classes: Names = Field((), alias="class")
    normal: str | None = None
    sensitivity: float | None = Field(None, gt=0, lt=1)
    specificity: float | None = Field(None, gt=0, lt=1)

    @property
    def level(self) -> float | None:
        """The share that is aimed at. None without a target."""
        return self.sensitivity or self.specificity

    @property
    def measure(self) -> str:
        return "specificity" if self.specificity else "sensitivity"

    @model_validator(mode="after")
    def _has_one_aim(self) -> Self:
        if self.sensitivity and self.specificity:
            raise ValueError(
                "A threshold can aim at target.sensitivity or at target.specificity. Set one."
            )
        if self.classes and not self.level:
            raise ValueError("target.class needs an aim. Add target.sensitivity=0.9, say.")
        return self
