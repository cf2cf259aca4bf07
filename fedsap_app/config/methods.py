"""The catalogue of methods, and each method's own settings."""

from dataclasses import dataclass
from typing import Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, model_validator

from fedsap_app.config.section import Section

Ramp = Literal["linear", "cosine", "sigmoid", "step", "constant"]
Pooling = Literal["mean", "median", "trimmed-mean"]


@dataclass(frozen=True)
class MethodInfo:
    """What must be known about a method before its code is imported."""

    strategy: str
    shares_weights: bool = False
    shares_class_statistics: bool = False
    closed_form: bool = False  # Solved in one round on frozen features, with no adapter.


METHODS = {
    "fedsap": MethodInfo("fedsap_app.methods.fedsap:FedSAP", shares_class_statistics=True),
    "fedproto": MethodInfo("fedsap_app.methods.fedproto:FedProto", shares_class_statistics=True),
    "local": MethodInfo("fedsap_app.methods.local:Local"),
    "fedavg": MethodInfo("fedsap_app.methods.fedavg:FedAvg", shares_weights=True),
    "fedlda": MethodInfo(
        "fedsap_app.methods.fedlda:FedLDA", shares_class_statistics=True, closed_form=True
    ),
}


class FedProtoOptions(Section):
    alignment: NonNegativeFloat = 1.0
    bank: Pooling = "mean"
    trim: float = Field(0.2, gt=0, lt=0.5)


class FedSAPOptions(FedProtoOptions):
    ramp: Ramp = "linear"
    start: NonNegativeInt | None = None
    end: NonNegativeInt | None = None
    separation: NonNegativeFloat = 0.1
    scale: PositiveFloat = 32.0

    def pinned(self, rounds: int) -> Self:
        """Fix the ramp in absolute rounds: by default from 20% of the run to its end."""
        end = self.end if self.end is not None else max(rounds, self.start or 0)
        start = self.start if self.start is not None else min(round(0.2 * rounds), end)
        return self.model_copy(update={"start": start, "end": end})

    @model_validator(mode="after")
    def _ramp_runs_forward(self) -> Self:
        if self.start is not None and self.end is not None and self.end < self.start:
            raise ValueError(
                f"fedsap.end={self.end} is before fedsap.start={self.start}. Raise fedsap.end."
            )
        return self


class FedLDAOptions(Section):
    shrinkage: float | None = Field(None, gt=0, le=1)
