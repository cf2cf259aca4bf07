"""Where a run stands. With the method's tensors, this is the whole checkpoint."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, Field, FiniteFloat, NonNegativeInt, PositiveInt
from safetensors import SafetensorError, safe_open

from fedsap_app.common.errors import InputError
from fedsap_app.common.files import FORMAT, check_tensor_file
from fedsap_app.config.registry import Traits
from fedsap_app.config.schema import Settings
from fedsap_app.models.blueprint import Blueprint
from fedsap_app.privacy.cohort import Exposure, MaskKey, Reliance
from fedsap_app.results.migrations.early_files import checkpoint_predates_checksums
from fedsap_app.results.migrations.runs import stored_progress

Name = Annotated[str, Field(min_length=1, max_length=2000)]
SnapshotName = Annotated[str, Field(pattern=r"^[0-9]{1,9}-[0-9a-f]{8}$")]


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
    model_bytes: NonNegativeInt = 0
    device: str
    window: tuple[FiniteFloat, FiniteFloat] | None = None  # A real site's, to two digits.
    window_is_set: bool = False  # By its owner or the run, and not from its images.
    learns: bool = True  # A site without labels only receives a model.
    hides_counts: bool = False  # Under `privacy.*`: `counts` is empty, and `train_images` 0.
    is_shared: dict[Name, bool] = Field(default_factory=dict)  # In their place, unless noisy.
    mask_key: MaskKey | None = None
    reliance: Reliance = Reliance()

    @property
    def sharing(self) -> dict[str, bool]:
        """Whether it sends statistics, for each class that it trains on."""
        return self.is_shared or {key: count > 0 for key, count in self.counts.items()}

    def counts_of(self, classes: Iterable[str]) -> list[int]:
        return [self.counts.get(key, 0) for key in classes]


class Progress(BaseModel):
    format: int = FORMAT
    experiment: str
    method: str
    may_be_subclass: bool = False  # Of `method`, so that one can continue it.
    revision: int = 1  # Of the method, when the run began.
    round: int = 0  # The last one completed.
    classes: dict[str, str] = Field(default_factory=dict)  # In label order.
    members: dict[str, Profile] = Field(default_factory=dict)
    snapshots: dict[str, str] = Field(default_factory=dict)  # Each member's last accepted one.
    # The last round's metrics, which are written once the next exchange has evaluated it.
    pending: dict[str, Any] = Field(default_factory=dict)
    settings: Settings | None = None  # Those of the finished rounds.
    removed: list[str] = Field(default_factory=list)  # Sites that the models have learned from.
    purged: int = 0  # How many of those are out of the banks, and of the running total.
    exposure: Exposure = Exposure()
    score_counts: list[float] | None = None  # All sites' after `round`, for an operating point.
    call_counts: list[float] | None = None  # Likewise, to show which classes are named.

    @property
    def learners(self) -> list[str]:
        return [name for name, member in self.members.items() if member.learns]

    @property
    def is_simulated(self) -> bool:
        """Whether the clients are fixed beforehand, and keep their state in the run folder.

        Real sites join late, drop out and return, and each keeps its own state.
        """
        return next((member.simulated for member in self.members.values()), True)

    def heard(self, part_rounds: int) -> list[str]:
        """The clients that have taken part in a round after the first `part_rounds`."""
        rounds = {name: int(each.partition("-")[0]) for name, each in self.snapshots.items()}
        return [name for name in self.learners if rounds.get(name, 0) > part_rounds]

    def note_exposure(self, senders: Iterable[Profile], traits: Traits) -> None:
        """Record which classes each sender has put into a secure sum."""
        shared = {}
        for sender in senders:
            sharing = sender.sharing.items() if traits.shares_class_statistics else ()
            shared[sender.name] = [self.classes[key] for key, is_shared in sharing if is_shared]
        self.exposure = self.exposure.after(shared, repeats=not traits.closed_form)

    @property
    def has_partial_sites(self) -> bool:
        """Whether a site lacks one of the classes, or withholds it."""
        shared = (sum(member.sharing.values()) for member in self.members.values())
        return any(count < len(self.classes) for count in shared)

    def can_start_over(self, settings: Settings) -> bool:
        """Behind a frozen encoder the finished rounds can be repeated, from cached features."""
        return not self.round or settings.model.is_frozen

    def has_named_sites(self, settings: Settings) -> bool:
        """Whether the clients are sites with a name, and not parts drawn by lot."""
        return not self.is_simulated or settings.data.partition in ("natural", "auto")

    def shows_rules(self, settings: Settings) -> bool:
        """Whether to show figures by rule, which only a paper's protocol needs."""
        return self.is_simulated and settings.data.partition != "auto"


def read_progress(checkpoint: Path) -> Progress:
    try:
        with safe_open(checkpoint, "numpy") as file:
            metadata = file.metadata() or {}
        stored = json.loads(metadata["progress"])
        check_tensor_file(checkpoint, metadata, not checkpoint_predates_checksums(stored))
        return Progress.model_validate(stored_progress(stored, checkpoint.parent))
    except (OSError, SafetensorError, ValueError, KeyError):
        raise InputError(f"{checkpoint} is damaged. Restore it, or start a new run.") from None
