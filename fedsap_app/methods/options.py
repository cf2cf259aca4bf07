"""Each method's options. They stand beside the methods, so that settings load without torch.

A class's `key` is the name of its method, and the prefix of its settings, as in `fedsap.ramp`.
"""

from typing import Annotated, ClassVar, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from fedsap_app.config.section import MethodOptions, matches
from fedsap_app.prototypes.curriculum import USUAL_SHARES

Layer = Annotated[
    str, matches("fedcmd.layer", r"fc[1-9][0-9]*|classifier", "fc1, fc2 and so on, or classifier")
]


class Schedule(MethodOptions):
    """A loss weight that rises between two rounds."""

    ramp: Literal["linear", "cosine", "sigmoid", "step", "constant"] = "linear"
    """The shape in which the weight rises. `constant` gives it in full from the start."""
    start: NonNegativeInt | None = None
    """The round after which it rises. The default is at 20% of the run for `fedsap`, at 50% for
    `semi`, and where tuning begins for `fedsap-tuned`."""
    end: NonNegativeInt | None = None
    """The round in which it is full. The default is the last one that trains, or 60% of the run for
    `semi`."""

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
    """The full weight λ of the alignment loss."""
    bank: Literal["mean", "median", "trimmed-mean"] = "mean"
    """How the clients' prototypes are pooled."""
    trim: float = Field(0.2, gt=0, lt=0.5)
    """The share that `trimmed-mean` drops from each end. It drops at least one client."""
    sphere: bool = False
    """Align directions alone, which goes beyond the papers."""


class FedSAPOptions(Schedule, FedProtoOptions, key="fedsap"):
    default_span = USUAL_SHARES
    separation: NonNegativeFloat = 0.1
    """The weight of the separation loss."""
    scale: PositiveFloat = 32.0
    """The scale of its cosines."""


class TunedOptions(Schedule, key="fedsap-tuned"):
    alignment: NonNegativeFloat = 1.0
    """The full weight of alignment, which is on the sphere."""
    separation: NonNegativeFloat = 1.0
    """The weight of the separation loss."""
    scale: PositiveFloat = 16.0
    """The scale of its cosines."""
    trust: Literal["pooled", "auto"] = "auto"
    """Whether all sites get the pooled classifier, or each adapts it."""

    def default_ends(self, rounds: int) -> tuple[int, int]:
        """Return a span from the first round of tuning to the last."""
        return 2, max(2, rounds - 2)


class SemiOptions(Schedule, key="semi"):
    """Pseudo-labelling, for the methods that have it."""

    default_span = (0.5, 0.6)
    weight: NonNegativeFloat = 1.0
    """The full weight of the loss on pseudo-labels. With 0, unlabelled images are not used."""
    threshold: float = Field(0.95, ge=0, le=1)
    """The confidence that a pseudo-label needs."""
    scale: PositiveFloat = 32.0
    """The scale of the cosines behind that confidence."""
    ratio: int = Field(3, ge=1, le=100)
    """The unlabelled images in a batch for each labelled one."""
    classes: Literal["own", "all"] = "own"
    """`all` also offers classes of which the client has no labelled image."""


class FedLDAOptions(MethodOptions, key="fedlda"):
    trust: Literal["pooled", "auto"] = "pooled"
    """Whether all sites get the pooled classifier, or each adapts it to its style."""
    shrinkage: float | None = Field(None, gt=0, le=1)
    """The shrinkage γ of the covariance. The default follows from the moments."""


class FedProxOptions(MethodOptions, key="fedprox"):
    mu: NonNegativeFloat = 0.001
    """The weight of the proximal term."""


class FineTuningOptions(MethodOptions, key="fedavg-ft"):
    epochs: PositiveInt = 1
    """The epochs of fine-tuning."""


class FedRepOptions(MethodOptions, key="fedrep"):
    head_epochs: PositiveInt = 1
    """The epochs on the head, before those on the encoder."""


class DittoOptions(MethodOptions, key="ditto"):
    mu: NonNegativeFloat = 0.1
    """How strongly the private model is drawn towards the global one."""
    epochs: PositiveInt = 1
    """The private model's epochs."""


class MoonOptions(MethodOptions, key="moon"):
    mu: NonNegativeFloat = 1.0
    """The weight of the contrastive term."""
    temperature: PositiveFloat = 0.5
    """Its temperature."""


class FedNHOptions(MethodOptions, key="fednh"):
    inertia: float = Field(0.9, ge=0, le=1)
    """The share of the head that each round keeps."""
    scale: PositiveFloat | None = None
    """Where the head's learned scale starts. The default is 20 for ResNet-18, and otherwise 1."""


class FedTGPOptions(MethodOptions, key="fedtgp"):
    alignment: NonNegativeFloat = 10.0
    """The weight of the alignment loss."""
    margin_limit: NonNegativeFloat = 100.0
    """The largest margin between prototypes that the server trains for."""
    server_epochs: PositiveInt = 100
    """The server's epochs in each round."""


class FedPACOptions(MethodOptions, key="fedpac"):
    alignment: NonNegativeFloat = 1.0
    """The weight of the alignment loss."""
    head_lr: PositiveFloat = 0.1
    """The learning rate of the epoch on the head."""


class FedMPSOptions(MethodOptions, key="fedmps"):
    deep: NonNegativeFloat = 1.0
    """The weight of the contrast with the deep prototypes."""
    shallow: NonNegativeFloat = 1.0
    """The weight of the contrast with the shallow ones."""
    soft_labels: NonNegativeFloat = 1.0
    """The weight of the server's soft labels."""


class FedCMDOptions(MethodOptions, key="fedcmd"):
    selection_rounds: NonNegativeInt | None = None
    """The rounds of FedAvg before a layer becomes personal. The default is a tenth of the run."""
    layer: Layer | None = None
    """The personal layer, such as `fc1` or `classifier`. By default the clients vote."""
    distance: Literal["gaussian", "mean"] = "gaussian"
    """`mean` compares means alone, as the authors' code does."""

    def pinned(self, rounds: int) -> Self:
        """Fix the rounds of selection, which by default are a tenth of the run."""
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
    """The smallest share of an image's area that a view keeps."""
    flip: bool = True
    """Mirror half of the views."""
    colour: float = Field(0.8, ge=0, le=1)
    """The reach of the changes in colour. With 0, no view turns grey either."""
    projector: int | None = Field(None, ge=2, le=16384)
    """The projector's hidden width. The default is four times that of the features."""
    probe_epochs: PositiveInt = 200
    """The epochs of the linear probe that judges the encoder."""
    fine_tune_epochs: NonNegativeInt = 200
    """The epochs of the fine-tuning that judges it, or 0 for none."""


class SSDOptions(MethodOptions, key="ssd"):
    scaling: NonNegativeFloat = 1.0
    """The weight of the loss on dimension scaling."""
    distillation: NonNegativeFloat = 0.1
    """The weight of the distillation loss."""
    factor: PositiveFloat = 10.0
    """How much a client stretches its own directions."""
    form: Literal["code", "paper"] = "code"
    """Whether the formulas are those of the authors' code or of their paper."""


class FedSimCLROptions(MethodOptions, key="fedsimclr"):
    temperature: PositiveFloat = 0.5
    """The temperature of the contrastive loss."""


class FedDecorrOptions(MethodOptions, key="feddecorr"):
    beta: NonNegativeFloat = 0.1
    """The weight of the decorrelation loss."""
