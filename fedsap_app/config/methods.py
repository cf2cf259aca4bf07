"""The catalogue of methods, and each method's own settings."""

from dataclasses import dataclass
from typing import ClassVar, Literal, Self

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
    pseudo_labels: bool = False  # Learns from unlabelled images beside labelled ones.
    label_free: bool = False  # Trains on every image, and on no label.
    stackable: bool = False  # One plain fit, whose losses are the same function at every client.
    replayable: bool = True  # A step changes only tensors, so a CUDA graph can repeat it.

    @property
    def needs_one_model(self) -> bool:
        return self.shares_weights or self.closed_form or self.two_depths


def _ours(strategy: str, **traits: bool) -> MethodInfo:
    return MethodInfo(f"fedsap_app.methods.{strategy}", **traits)


_PROTOTYPES = {"shares_class_statistics": True, "stackable": True}
_LABEL_FREE = {"shares_weights": True, "label_free": True}
METHODS = {
    "fedsap": _ours("fedsap:FedSAP", pseudo_labels=True, **_PROTOTYPES),
    "fedproto": _ours("fedproto:FedProto", pseudo_labels=True, **_PROTOTYPES),
    "local": _ours("local:Local", stackable=True),
    "fedavg": _ours("fedavg:FedAvg", shares_weights=True, stackable=True),
    "fedlda": _ours("fedlda:FedLDA", shares_class_statistics=True, closed_form=True),
    "fedprox": _ours("fedprox:FedProx", shares_weights=True),
    "fedavg-ft": _ours("fedavg_ft:FedAvgFT", shares_weights=True, stackable=True),
    "fedper": _ours("fedper:FedPer", shares_weights=True, stackable=True),
    "fedrep": _ours("fedrep:FedRep", shares_weights=True),
    "ditto": _ours("ditto:Ditto", shares_weights=True),
    "moon": _ours("moon:Moon", shares_weights=True),
    "fednh": _ours("fednh:FedNH", shares_weights=True, cosine_head=True),
    "fedtgp": _ours("fedtgp:FedTGP", **_PROTOTYPES),
    "fedpac": _ours("fedpac:FedPAC", shares_weights=True),
    "fedmps": _ours(
        "fedmps:FedMPS", shares_class_statistics=True, two_depths=True, replayable=False
    ),
    "fedcmd": _ours("fedcmd:FedCMD", shares_weights=True),
    "ssd": _ours("ssd:SSD", **_LABEL_FREE),
    "fedalignuniform": _ours("fedalignuniform:FedAlignUniform", **_LABEL_FREE),
    "fedsimclr": _ours("fedsimclr:FedSimCLR", **_LABEL_FREE),
    "feddecorr": _ours("feddecorr:FedDecorr", **_LABEL_FREE),
}


class Schedule(Section):
    """A loss weight that rises between two rounds."""

    ramp: Ramp = "linear"
    start: NonNegativeInt | None = None
    end: NonNegativeInt | None = None

    key: ClassVar[str]
    default_span: ClassVar[tuple[float, float]]  # As shares of the run.

    def pinned(self, rounds: int) -> Self:
        """Fix the ramp in absolute rounds."""
        first, last = (round(share * rounds) for share in self.default_span)
        end = self.end if self.end is not None else max(last, self.start or 0)
        start = self.start if self.start is not None else min(first, end)
        return self.model_copy(update={"start": start, "end": end})

    @model_validator(mode="after")
    def _ramp_runs_forward(self) -> Self:
        if self.start is not None and self.end is not None and self.end < self.start:
            key = self.key
            raise ValueError(
                f"{key}.end={self.end} is before {key}.start={self.start}. Raise {key}.end."
            )
        return self


class FedProtoOptions(Section):
    alignment: NonNegativeFloat = 1.0
    bank: Pooling = "mean"
    trim: float = Field(0.2, gt=0, lt=0.5)
    sphere: bool = False


class FedSAPOptions(Schedule, FedProtoOptions):
    separation: NonNegativeFloat = 0.1
    scale: PositiveFloat = 32.0

    key = "fedsap"
    default_span = (0.2, 1.0)


class SemiOptions(Schedule):
    """Pseudo-labelling, for the methods that have it."""

    weight: NonNegativeFloat = 1.0
    threshold: float = Field(0.95, ge=0, le=1)
    scale: PositiveFloat = 32.0
    ratio: int = Field(3, ge=1, le=100)
    classes: Literal["own", "all"] = "own"

    key = "semi"
    default_span = (0.5, 0.6)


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


class FedCMDOptions(Section):
    selection_rounds: NonNegativeInt | None = None
    layer: str | None = Field(None, pattern=r"^(fc[1-9][0-9]*|classifier)$")
    distance: Literal["gaussian", "mean"] = "gaussian"

    def pinned(self, rounds: int) -> Self:
        """By default, selection takes a tenth of the run."""
        if self.selection_rounds is not None:
            return self
        return self.model_copy(update={"selection_rounds": max(1, round(rounds / 10))})

    @model_validator(mode="after")
    def _layer_gets_chosen(self) -> Self:
        if self.selection_rounds == 0 and self.layer is None:
            raise ValueError("fedcmd.selection-rounds=0 leaves no vote. Set fedcmd.layer too.")
        return self


class LabelFreeOptions(Section):
    """What the methods without labels have in common."""

    crop: float = Field(0.08, gt=0, le=1)
    flip: bool = True
    colour: float = Field(0.8, ge=0, le=1)
    projector: int | None = Field(None, ge=2, le=16384)
    probe_epochs: PositiveInt = 200
    fine_tune_epochs: NonNegativeInt = 200


class SSDOptions(Section):
    scaling: NonNegativeFloat = 1.0
    distillation: NonNegativeFloat = 0.1
    factor: PositiveFloat = 10.0
    form: Literal["code", "paper"] = "code"


class FedSimCLROptions(Section):
    temperature: PositiveFloat = 0.5


class FedDecorrOptions(Section):
    beta: NonNegativeFloat = 0.1
