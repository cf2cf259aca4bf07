"""How a simulation is run: which clients train together, and where their state is kept.

The rules look at the model, the data and the machine, and never at a clock.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Protocol, runtime_checkable

from fedsap_app.common.machine import count_gpus, total_memory
from fedsap_app.config.schema import Settings
from fedsap_app.results.progress import Profile
from fedsap_app.training.together import STACKABLE

# On a CPU, stacking pays where a round has many steps that are mostly overhead.
LIGHT_MODELS, MOST_PIXELS_PER_BATCH, FEWEST_STEPS = ("cnn-bn", "cnn", "lenet"), 32**3, 10
FEWEST_TOGETHER, MOST_TOGETHER = 4, {"cpu": 10, "cuda": 50}
CHECKPOINT_SECONDS = 30.0
FEWEST_BYTES = 10**7  # Of all clients' models. Smaller ones cost nothing to write.
HELD_SHARE = 1 / 12  # Of the memory. A model is held up to three times: new, old and being written.
BYTES_A_SECOND = 5 * 10**6  # So that checkpoints take a small part of the time.


@runtime_checkable
class OwnWorkers(Protocol):
    """A Grid that runs the clients itself."""

    stacks: int  # How many stacks a round should have, at least.
    together: int  # It answers up to so many training messages at once.

    def pin(self, sizes: Mapping[int, int]) -> None:
        """From now on, serve each node in one process. `sizes` says how much work each is."""

    def write_snapshots(self, paths: list[Path]) -> Callable[[], None]:
        """Called between rounds. The result, called in another thread, returns once they exist."""


@dataclass(frozen=True)
class SpeedPlan:
    together: int = 1
    checkpoint_seconds: float = 0.0
    holds_snapshots: bool = False

    @classmethod
    def choose(
        cls, settings: Settings, clients: list[Profile], is_stackable: bool, stacks: int
    ) -> "SpeedPlan":
        """What the settings leave open. A run with a deadline may lose workers, so it is plain."""
        size = sum(client.model_bytes for client in clients)
        is_on_gpu = all(client.device == "cuda" for client in clients)
        seconds = settings.checkpoint_seconds
        has_room = True
        if seconds is None:
            pays = (is_on_gpu or size >= FEWEST_BYTES) and not settings.deadline
            seconds = max(CHECKPOINT_SECONDS, size / BYTES_A_SECOND) if pays else 0.0
            has_room = is_on_gpu or size <= HELD_SHARE * total_memory()
        together = 1
        learns_all = settings.train.batch_norm == "learn"
        is_stackable &= learns_all and not settings.model.is_frozen
        if is_stackable and {*settings.model.name} & {*STACKABLE}:
            together = settings.together or _together(settings, clients, is_on_gpu, stacks)
        # Clients that sit rounds out would be tied to a worker for little gain.
        return cls(together, seconds, bool(seconds) and has_room and settings.participation == 1)


def _together(settings: Settings, clients: list[Profile], is_on_gpu: bool, stacks: int) -> int:
    """Return how many clients train together, leaving that many `stacks` or one for each GPU."""
    train = settings.train
    cohort = settings.cohort_size(len(clients))
    pixels = max(math.prod(client.blueprint.shape[:2]) for client in clients) * train.batch_size
    steps = fmean(client.train_images for client in clients) * train.epochs / train.batch_size
    is_light = {*settings.model.name} <= {*LIGHT_MODELS} and pixels <= MOST_PIXELS_PER_BATCH
    if settings.deadline or settings.ray_address or settings.plugins:
        return 1
    if is_on_gpu:
        return min(MOST_TOGETHER["cuda"], math.ceil(cohort / max(1, count_gpus())))
    share = math.ceil(cohort / stacks)
    pays = is_light and steps >= FEWEST_STEPS and share >= FEWEST_TOGETHER
    return min(MOST_TOGETHER["cpu"], share) if pays else 1
