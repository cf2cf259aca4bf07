"""Each method's options. They stand beside the methods, so that settings load without torch."""

from typing import Annotated, ClassVar, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from fedsap_app.config.section import MethodOptions, spelt
from fedsap_app.prototypes.curriculum import USUAL_SHARES

Layer = Annotated[
    str, spelt("fedcmd.layer", r"fc[1-9][0-9]*|classifier", "fc1, fc2 and so on, or classifier")
]


class Schedule(MethodOptions):
    """A loss weight that rises between two rounds."""

    ramp: Literal["linear", "cosine", "sigmoid", "step", "constant"] = "linear"
    start: NonNegativeInt | None = None
    end: NonNegativeInt | None = None

    default_span: ClassVar[tuple[float, float]]  # As shares of the run.

    def default_ends(self, rounds: int) -> tuple[int, int]:
        return round(self.default_span[0] * rounds), round(self.default_span[1] * rounds)

    def pinned(self, rounds: int) -> Self:
        first, last = self.default_ends(rounds)
        end = self.end if self.end is not None else max(last, self.start or 0)
        start = self.start if self.start is not None else min(first, end)
        return self.model_copy(update={"start": start, "end": end})

    @property
    def span(self) -> tuple[int, int]:
        """The ramp's ends, once pinned."""
        assert self.start is not None and self.end is not None
        return self.start, self.end

    @model_validator(mode="after")
    def _ramp_runs_forward(self) -> Self:
        if self.start is not None and self.end is not None and self.end < self.start:
            key = self.key
            raise ValueError(
                f"{key}.end={self.end} is before {key}.start={self.start}. Raise {key}.end."
            )
        return self


class FedProtoOptions(MethodOptions, key="fedproto"):
    alignment: NonNegativeFloat = 1.0
    bank: Literal["mean", "median", "trimmed-mean"] = "mean"
    trim: float = Field(0.2, gt=0, lt=0.5)
    sphere: bool = False


class FedSAPOptions(Schedule, FedProtoOptions, key="fedsap"):
    default_span = USUAL_SHARES
    separation: NonNegativeFloat = 0.1
    scale: PositiveFloat = 32.0


class TunedOptions(Schedule, key="fedsap-tuned"):
    alignment: NonNegativeFloat = 1.0
    separation: NonNegativeFloat = 1.0
    scale: PositiveFloat = 16.0
    trust: Literal["pooled", "auto"] = "auto"

    def default_ends(self, rounds: int) -> tuple[int, int]:
        """From the first round of tuning to the last."""
        return 2, max(2, rounds - 2)


class SemiOptions(Schedule, key="semi"):
    """Pseudo-labelling, for the methods that have it."""

    default_span = (0.5, 0.6)
    weight: NonNegativeFloat = 1.0
    threshold: float = Field(0.95, ge=0, le=1)
    scale: PositiveFloat = 32.0
    ratio: int = Field(3, ge=1, le=100)
    classes: Literal["own", "all"] = "own"


class FedLDAOptions(MethodOptions, key="fedlda"):
    trust: Literal["pooled", "auto"] = "pooled"
    shrinkage: float | None = Field(None, gt=0, le=1)


class FedProxOptions(MethodOptions, key="fedprox"):
    mu: NonNegativeFloat = 0.001


class FineTuningOptions(MethodOptions, key="fedavg-ft"):
    epochs: PositiveInt = 1


class FedRepOptions(MethodOptions, key="fedrep"):
    head_epochs: PositiveInt = 1


class DittoOptions(MethodOptions, key="ditto"):
    mu: NonNegativeFloat = 0.1
    epochs: PositiveInt = 1


class MoonOptions(MethodOptions, key="moon"):
    mu: NonNegativeFloat = 1.0
    temperature: PositiveFloat = 0.5


class FedNHOptions(MethodOptions, key="fednh"):
    inertia: float = Field(0.9, ge=0, le=1)
    scale: PositiveFloat | None = None


class FedTGPOptions(MethodOptions, key="fedtgp"):
    alignment: NonNegativeFloat = 10.0
    margin_limit: NonNegativeFloat = 100.0
    server_epochs: PositiveInt = 100


class FedPACOptions(MethodOptions, key="fedpac"):
    alignment: NonNegativeFloat = 1.0
    head_lr: PositiveFloat = 0.1


class FedMPSOptions(MethodOptions, key="fedmps"):
    deep: NonNegativeFloat = 1.0
    shallow: NonNegativeFloat = 1.0
    soft_labels: NonNegativeFloat = 1.0


class FedCMDOptions(MethodOptions, key="fedcmd"):
    selection_rounds: NonNegativeInt | None = None
    layer: Layer | None = None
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


class LabelFreeOptions(MethodOptions, key="label-free"):
    """What the methods without labels have in common."""

    crop: float = Field(0.08, gt=0, le=1)
    flip: bool = True
    colour: float = Field(0.8, ge=0, le=1)
    projector: int | None = Field(None, ge=2, le=16384)
    probe_epochs: PositiveInt = 200
    fine_tune_epochs: NonNegativeInt = 200


class SSDOptions(MethodOptions, key="ssd"):
    scaling: NonNegativeFloat = 1.0
    distillation: NonNegativeFloat = 0.1
    factor: PositiveFloat = 10.0
    form: Literal["code", "paper"] = "code"


class FedSimCLROptions(MethodOptions, key="fedsimclr"):
    temperature: PositiveFloat = 0.5


class FedDecorrOptions(MethodOptions, key="feddecorr"):
    beta: NonNegativeFloat = 0.1
