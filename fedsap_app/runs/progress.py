"""Where a run stands. With the method's tensors, this is the whole checkpoint."""

from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, Field, NonNegativeInt, PositiveInt, ValidationError
from safetensors import SafetensorError, safe_open

from fedsap_app.common.errors import InputError
from fedsap_app.common.files import FORMAT
from fedsap_app.common.stored import check_tensor_file
from fedsap_app.config.schema import Settings
from fedsap_app.models.blueprint import Blueprint
from fedsap_app.runs.venue import DEPLOYMENT, SIMULATION, Venue

Name = Annotated[str, Field(min_length=1, max_length=2000)]
SnapshotName = Annotated[str, Field(pattern=r"^[0-9]{1,9}-[0-9a-f]{8}$")]


class MaskKey(BaseModel):
    """A site's public key for one run's secure sums, in hexadecimal."""

    public: str = Field(pattern=r"^[0-9a-f]{64}$")
    signature: str = Field(pattern=r"^([0-9a-f]{2}){0,200}$")


class Profile(BaseModel):
    """What a client says of itself at enrolment."""

    name: Name
    simulated: bool
    classes: dict[Name, Name] = Field(max_length=100_000)  # From key to spelling.
    counts: dict[Name, NonNegativeInt]  # Training images per held class; 0 where withheld.
    train_images: int = Field(ge=0, le=10**8)
    unlabelled_images: int = Field(0, ge=0, le=10**8)
    blueprint: Blueprint
    feature_dim: PositiveInt
    device: str
    hides_counts: bool = False  # Under `privacy.*`: `counts` is empty, and `train_images` 0.
    mask_key: MaskKey | None = None

    @property
    def venue(self) -> Venue:
        return SIMULATION if self.simulated else DEPLOYMENT

    def counts_of(self, classes: Iterable[str]) -> list[int]:
        return [self.counts.get(key, 0) for key in classes]


class Progress(BaseModel):
    format: int = FORMAT
    experiment: str
    method: str | None = None  # Older checkpoints do not say.
    round: int = 0  # The last one completed.
    classes: dict[str, str] = Field(default_factory=dict)  # In label order.
    members: dict[str, Profile] = Field(default_factory=dict)
    snapshots: dict[str, str] = Field(default_factory=dict)  # Each member's last accepted one.
    # The last round's metrics, which are written once the next exchange has evaluated it.
    pending: dict[str, Any] = Field(default_factory=dict)
    settings: Settings | None = None  # Those of the finished rounds. Older checkpoints lack them.
    removed: list[str] = Field(default_factory=list)  # Sites that the models have learned from.

    @property
    def venue(self) -> Venue:
        return next((member.venue for member in self.members.values()), SIMULATION)

    def can_start_over(self, settings: Settings, sites: int) -> bool:
        """Whether that many sites can repeat the finished rounds, at little cost.

        A secure sum needs two, and under noise it would spend their privacy budgets again.
        """
        model, privacy = settings.model, settings.privacy
        is_barred = privacy.secure_sum and (sites < 2 or privacy.epsilon is not None)
        return not self.round or (model.is_frozen and not model.rank and not is_barred)

    def has_named_sites(self, settings: Settings) -> bool:
        """Whether the clients are sites with a name, and not parts drawn by lot."""
        return self.venue is DEPLOYMENT or settings.data.partition in ("natural", "auto")

    def shows_rules(self, settings: Settings) -> bool:
        """Figures by rule are for a paper's protocol, and not for people with their own images."""
        return self.venue is SIMULATION and settings.data.partition != "auto"


def read_progress(checkpoint: Path) -> Progress:
    try:
        with safe_open(checkpoint, "numpy") as file:
            metadata = file.metadata() or {}
        check_tensor_file(checkpoint, metadata)
        return Progress.model_validate_json(metadata["progress"])
    except (OSError, SafetensorError, ValidationError, KeyError):
        raise InputError(f"{checkpoint} is damaged. Restore it, or start a new run.") from None
