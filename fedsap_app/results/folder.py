"""The run folder: creating it, finding things in it, and keeping a second writer out."""

import csv
import json
import re
import secrets
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any, Literal

from filelock import FileLock, Timeout
from pydantic import BaseModel, Field, PositiveInt

from fedsap_app.common.errors import InputError, listing
from fedsap_app.common.files import damaged, private_folder, read_stored, write_atomically
from fedsap_app.common.names import csv_text, printable
from fedsap_app.config.loading import (
    Overrides,
    as_keys,
    load_settings,
    override,
    read_yaml,
    to_yaml,
)
from fedsap_app.config.schema import FEWEST_ROUNDS_THROUGH_PARTS, PART_ROUNDS, Settings
from fedsap_app.results.measures import MEASURES, Scores
from fedsap_app.results.migrations.runs import stored_settings, summary_with_model
from fedsap_app.results.progress import Progress, read_progress

ADJUSTABLE = (
    *("rounds", "eval_every", "eval_sampled", "deadline", "quorum", "wait"),
    *("report", "tensorboard"),
    *("engine", "device", "workers", "together", "ray_address", "checkpoint_seconds"),
)
LOCK_SECONDS = 10
# In a client's folder: its images, which test images it named rightly, and the others' view of all.
IMAGES, ANSWERS, OTHERS_SCORES = "share.json", "answers.json", "others.safetensors"
SCORES_HEADER = "round,client,measure,rule,value\n"


class RunStatus(BaseModel):
    """Where a deployed run is kept, and how far it is.

    The ServerApp keeps this in a file, and `deploy status` adds what Flower says of the run.
    """

    id: str = ""
    status: str = ""
    folder: str | None = None
    round: int | None = None  # The last one completed.
    rounds: int | None = None
    stage: str | None = None
    waiting_for: list[str] = []

    @classmethod
    def read(cls, server: Path, first_attempt: int | str) -> "RunStatus | None":
        path = _path(server, first_attempt)
        return read_stored(path, cls, "Delete it.") if path.exists() else None

    @classmethod
    def all(cls, server: Path) -> list["RunStatus"]:
        found = (cls.read(server, path.stem) for path in server.glob("work/runs/[0-9]*.json"))
        return [each for each in found if each]

    def write(self, server: Path, first_attempt: int | str) -> None:
        write_atomically(_path(server, first_attempt), self.model_dump_json())


def _path(server: Path, first_attempt: int | str) -> Path:
    return server / "work" / "runs" / f"{int(first_attempt)}.json"


def new_run_name(method: str) -> str:
    name = re.split("[:.]", method)[-1].lower()[:60]
    return f"{datetime.now():%Y%m%d-%H%M%S}-{name}-{secrets.token_hex(2)}"


def snapshot_path(state: Path, name: str) -> Path:
    """Return the path of a snapshot, in a client's own folder `state`."""
    return state / "snapshots" / f"{name}.safetensors"


PINNING = ".pinning"  # Locked while a simulation fixes its clients' images.


class _Row(BaseModel):
    """What every line of metrics.jsonl has."""

    round: PositiveInt
    seconds: float
    bytes: dict[Literal["up", "down"], int] = Field(min_length=2)
    train: dict[str, float]


def changed_settings(old: Settings, new: Settings) -> list[str]:
    """The settings of `old` that `new` changes and may not, as key=value."""
    before, after = (as_keys(settings) for settings in (old, new))
    fixed = (key for key in before | after if key.replace("-", "_") not in ADJUSTABLE)
    return [f"{key}={before.get(key)}" for key in fixed if before.get(key) != after.get(key)]


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @classmethod
    def at(cls, path: str | Path) -> "RunFolder":
        return cls(Path(path).expanduser().resolve())

    @classmethod
    def fresh(cls, path: str | Path | None, method: str) -> "RunFolder":
        """A place for a new run. Nothing is created yet."""
        folder = cls.at(path or Path("runs") / new_run_name(method))
        if folder.path.exists() and (folder.path.is_file() or any(folder.path.iterdir())):
            raise InputError(
                f"{folder.path} already exists, and a run folder is never overwritten. Choose "
                f"another --out, or continue that run with: fedsap resume {folder.path}"
            )
        return folder

    @property
    def config(self) -> Path:
        return self.path / "config.yaml"

    @property
    def checkpoint(self) -> Path:
        return self.path / "checkpoint.safetensors"

    @property
    def metrics(self) -> Path:
        return self.path / "metrics.jsonl"

    @property
    def summary(self) -> Path:
        return self.path / "summary.json"

    @property
    def scores(self) -> Path:
        return self.path / "scores.csv"

    @property
    def open_sum(self) -> Path:
        return self.path / "open-sum.json"

    def client_state(self, number: int) -> Path:
        return self.path / "state" / str(number)

    def create(self, settings: Settings) -> None:
        try:
            private_folder(self.path)
            with self.config.open("x", encoding="utf-8") as file:  # Of two racing runs, one fails.
                file.write(to_yaml(settings))
        except OSError as error:
            raise InputError(
                f"Cannot start a run in {self.path}: {error.strerror}. Choose another --out."
            ) from None

    def remove_if_unused(self) -> None:
        """Remove the folder if it holds nothing but the settings."""
        if {path.name for path in self.path.iterdir()} <= {self.config.name, ".lock", PINNING}:
            shutil.rmtree(self.path)

    def save_settings(self, settings: Settings) -> None:
        write_atomically(self.config, to_yaml(settings))

    def progress(self) -> Progress | None:
        return read_progress(self.checkpoint) if self.checkpoint.exists() else None

    def settings(self) -> Settings:
        if not self.config.is_file():
            raise InputError(f"{self.path} is not a run folder: it has no {self.config.name}.")
        return load_settings(None, stored_settings(read_yaml(self.config)))

    def settings_to_resume(self, overrides: Overrides) -> Settings:
        """The stored settings with those changes that leave the finished rounds valid."""
        stored = self.settings().pinned()
        settings = override(stored, overrides)
        rule = f"A resumed run can change only {', '.join(ADJUSTABLE).replace('_', '-')}."
        if changed_settings(stored, settings):
            raise InputError(f"{rule} Start a new run instead.")
        progress = self.progress()
        if (
            progress
            and progress.settings
            and (edits := changed_settings(progress.settings, stored))
        ):
            raise InputError(
                f"{self.config} was edited: the run had {listing(edits)}. {rule} Undo the edit, or "
                "start a new run."
            )
        # A tuned run ends with two rounds of their own kind, which a shorter one must still have.
        ending = 2 if settings.model.rank and settings.num_rounds < stored.num_rounds else 0
        least = progress.round + ending if progress else 0
        if stored.reads_patches and not settings.reads_patches:
            least = max(least, PART_ROUNDS + 1)
        if stored.tunes_through_parts and not settings.tunes_through_parts:
            least = max(least, FEWEST_ROUNDS_THROUGH_PARTS)
        if progress and settings.num_rounds < least:
            raise InputError(
                f"rounds={settings.num_rounds}, but {self.path} has finished {progress.round}. "
                f"Set rounds={min(least, stored.num_rounds)} or more."
            )
        return settings

    def read_metrics(self) -> list[dict[str, Any]]:
        """The complete lines; a crash can leave half of the last."""
        lines = self.metrics.read_bytes().split(b"\n")[:-1] if self.metrics.exists() else []
        try:
            for line in lines:
                _Row.model_validate(json.loads(line))
        except ValueError:
            remedy = "Restore it; or delete it and resume, which loses only the curves."
            raise damaged(self.metrics, remedy) from None
        return [json.loads(line) for line in lines]

    def append_metrics(self, row: dict[str, Any]) -> None:
        with self.metrics.open("a", encoding="utf-8") as file:
            file.write(json.dumps(row) + "\n")

    def append_scores(self, done: int, scores: Mapping[str, Scores]) -> None:
        with self.scores.open("a", encoding="utf-8", newline="") as file:
            csv.writer(file, lineterminator="\n").writerows(
                (done, csv_text(printable(client)), measure, rule, value)
                for client, each in scores.items()
                for measure in MEASURES
                for rule, value in getattr(each, measure)
                if value is not None
            )

    def read_scores(self) -> list[str]:
        """The complete lines of `scores`, without its header."""
        text = self.scores.read_text("utf-8", "replace") if self.scores.exists() else ""
        return [f"{line}\n" for line in text.split("\n")[1:-1]]

    def rewind(self, done: int, settings: Settings) -> int:
        """Remove what is newer than a checkpoint of `done` rounds. Returns how many lines of
        metrics before it are missing."""
        if done < settings.num_rounds:
            self.summary.unlink(missing_ok=True)  # It would describe a shorter run.
            if not settings.report and (page := self.path / "report.html").exists():
                page.replace(page.with_stem(f"report-after-{done}-rounds"))
        kept = [row for row in self.read_metrics() if row["round"] < done]
        write_atomically(self.metrics, "".join(json.dumps(row) + "\n" for row in kept))
        earlier = {str(number) for number in range(done)}
        lines = [line for line in self.read_scores() if line.partition(",")[0] in earlier]
        write_atomically(self.scores, SCORES_HEADER + "".join(lines))
        return max(done - 1 - len(kept), 0)

    def read_summary(self) -> dict[str, Any]:
        remedy = f"Write it anew with: fedsap resume {self.path}"
        summary = read_stored(self.summary, dict[str, Any], remedy)
        if not {"format", "accuracy"} <= set(summary):
            raise damaged(self.summary, remedy)
        try:
            return summary_with_model(summary, lambda: self.settings().model.is_frozen)
        except (LookupError, ValueError):
            raise damaged(self.summary, remedy) from None

    @contextmanager
    def locked(self, wait: float = LOCK_SECONDS) -> Iterator[None]:
        """The wait covers the moment that a killed run's processes take to go."""
        lock = FileLock(self.path / ".lock")
        try:
            lock.acquire(timeout=wait)
        except Timeout:
            raise InputError(f"{self.path} is in use by a running job. Stop that first.") from None
        try:
            yield
        finally:
            lock.release()
