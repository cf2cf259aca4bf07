"""The catalogue of methods, and each method's own settings."""

from dataclasses import dataclass
from typing import Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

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
    two_depths: bool = False  # Shares features from inside the encoder too.
    cosine_head: bool = False

    @property
    def needs_one_model(self) -> bool:
        return self.shares_weights or self.closed_form or self.two_depths


def _ours(strategy: str, **traits: bool) -> MethodInfo:
    return MethodInfo(f"fedsap_app.methods.{strategy}", **traits)


METHODS = {
    "fedsap": _ours("fedsap:FedSAP", shares_class_statistics=True),
    "fedproto": _ours("fedproto:FedProto", shares_class_statistics=True),
    "local": _ours("local:Local"),
    "fedavg": _ours("fedavg:FedAvg", shares_weights=True),
    "fedlda": _ours("fedlda:FedLDA", shares_class_statistics=True, closed_form=True),
    "fedprox": _ours("fedprox:FedProx", shares_weights=True),
    "fedavg-ft": _ours("fedavg_ft:FedAvgFT", shares_weights=True),
    "fedper": _ours("fedper:FedPer", shares_weights=True),
    "fedrep": _ours("fedrep:FedRep", shares_weights=True),
    "ditto": _ours("ditto:Ditto", shares_weights=True),
    "moon": _ours("moon:Moon", shares_weights=True),
    "fednh": _ours("fednh:FedNH", shares_weights=True, cosine_head=True),
    "fedtgp": _ours("fedtgp:FedTGP", shares_class_statistics=True),
    "fedpac": _ours("fedpac:FedPAC", shares_weights=True),
    "fedmps": _ours("fedmps:FedMPS", shares_class_statistics=True, two_depths=True),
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


class FedProxOptions(Section):
    mu: NonNegativeFloat = 0.001


class FineTuningOptions(Section):
    epochs: PositiveInt = 1


class FedRepOptions(Section):
    head_epochs: PositiveInt = 1


class DittoOptions(Section):
    mu: NonNegativeFloat = 0.1
    epochs: PositiveInt = 1


class MoonOptions(Section):
    mu: NonNegativeFloat = 1.0
    temperature: PositiveFloat = 0.5


class FedNHOptions(Section):
    inertia: float = Field(0.9, ge=0, le=1)


class FedTGPOptions(Section):
    alignment: NonNegativeFloat = 10.0
    margin_limit: NonNegativeFloat = 100.0
    server_epochs: PositiveInt = 100


class FedPACOptions(Section):
    alignment: NonNegativeFloat = 1.0


class FedMPSOptions(Section):
    deep: NonNegativeFloat = 1.0
    shallow: NonNegativeFloat = 1.0
    soft_labels: NonNegativeFloat = 1.0
