"""A site's record of its noisy releases, over all runs."""

from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from filelock import FileLock
from pydantic import BaseModel, Field, PositiveFloat

from fedsap_app.common.files import FORMAT, write_atomically
from fedsap_app.common.stored import read_stored
from fedsap_app.privacy.noise import epsilon_of
from fedsap_app.privacy.policy import Policy, Refusal

SLACK = 1 + 1e-6  # For the search by which ε and σ are found from each other.


class Release(BaseModel):
    time: datetime
    experiment: str
    sigma: PositiveFloat


class Releases(BaseModel):
    format: int = FORMAT
    releases: list[Release] = Field(default_factory=list)


@dataclass(frozen=True)
class Ledger:
    folder: Path
    policy: Policy

    @property
    def path(self) -> Path:
        return self.folder / "ledger.json"

    def releases(self) -> list[Release]:
        remedy = "Restore it from a copy: without it, the site forgets what it has spent."
        return read_stored(self.path, Releases, remedy).releases if self.path.exists() else []

    def spent(self, *further: float) -> float:
        """The ε of all releases together, at the policy's δ; with those of `further` σ too."""
        sigmas = [*(release.sigma for release in self.releases()), *further]
        return epsilon_of(sigmas, self.policy.delta)

    @property
    def budget(self) -> float:
        return self.policy.total_epsilon

    def has_room(self, *sigmas: float) -> bool:
        return self.spent(*sigmas) <= self.budget * SLACK

    def check(self, sigma: float) -> None:
        if not self.has_room(sigma):
            spent = f"it spent ε = {self.spent():.3g} of {self.budget:g}"
            text = f"{spent}, and would reach {self.spent(sigma):.3g}. Its owner can raise that."
            raise Refusal("budget", text)

    def charge(self, experiment: str, sigma: float) -> None:
        """Before the release is made, so that a crash can waste budget but never hide spending."""
        self.folder.mkdir(parents=True, exist_ok=True)
        with FileLock(self.folder / ".ledger.lock"):
            self.check(sigma)
            new = Release(time=datetime.now(UTC), experiment=experiment, sigma=sigma)
            content = Releases(releases=[*self.releases(), new])
            write_atomically(self.path, content.model_dump_json(indent=1))
