"""A real site's models, numbered, and the link `latest` to the one in use."""

import os
import shutil
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path

from filelock import FileLock
from pydantic import BaseModel

from fedsap_app.common.errors import InputError, listing
from fedsap_app.common.files import (
    FORMAT,
    file_digest,
    read_stored,
    scratch_folder,
    write_atomically,
)
from fedsap_app.results.migrations.early_files import unnumbered_models

MODELS, LATEST = "models", "latest"


class NumberedModel(BaseModel):
    number: int
    experiment: str
    time: datetime
    digest: str
    comparison: str = ""  # With the model that was in use when it came.
    sites: list[str] | None = None  # Those that it learned from, if that is known.

    def may_hold(self, sites: Collection[str]) -> list[str]:
        return [site for site in sites if self.sites is None or site in self.sites]


class _Index(BaseModel):
    format: int = FORMAT
    models: list[NumberedModel] = []
    used: list[int] = []  # In order; the last is in use.


class ModelHistory:
    """The numbered copies of a site's models.

    `STATE/EXPERIMENT/model` is replaced when its run is extended, so `STATE/models/N` is a copy.
    Use it inside `opened`.
    """

    def __init__(self, state: Path) -> None:
        self.state = state
        self.path = state / MODELS / "index.json"
        remedy = "Restore it from a copy, or move its folder away."
        self.index = read_stored(self.path, _Index, remedy) if self.path.exists() else _Index()

    @classmethod
    @contextmanager
    def opened(cls, state: Path) -> Iterator["ModelHistory"]:
        (state / MODELS).mkdir(exist_ok=True)
        with FileLock(state / MODELS / ".lock"):
            history = cls(state)
            if not history.path.exists():
                history._start_with(unnumbered_models(state))
            yield history

    @property
    def models(self) -> list[NumberedModel]:
        """The models that the owner has not deleted."""
        return [model for model in self.index.models if self.folder(model.number).is_dir()]

    @property
    def in_use(self) -> NumberedModel | None:
        return self.at(self.state / LATEST)

    def at(self, path: Path) -> NumberedModel | None:
        return next(
            (m for m in self.models if self.folder(m.number).resolve() == path.resolve()), None
        )

    def folder(self, number: int) -> Path:
        return self.state / MODELS / str(number)

    def find(self, source: Path) -> NumberedModel | None:
        known = source.parent.name, _digest(source)
        return next((m for m in self.models if (m.experiment, m.digest) == known), None)

    def add(
        self, source: Path, comparison: str = "", use: bool = False, sites: list[str] | None = None
    ) -> NumberedModel:
        """Copy a run's `model` folder in under the next number."""
        model = NumberedModel(
            number=max((model.number for model in self.index.models), default=0) + 1,
            experiment=source.parent.name,
            time=datetime.fromtimestamp(source.stat().st_mtime, UTC),
            digest=_digest(source),
            comparison=comparison,
            sites=sites,
        )
        while self.folder(model.number).exists():  # From a process that died before `_save`.
            model.number += 1
        with scratch_folder(self.path.parent / "next") as scratch:
            copy = shutil.copytree(source, Path(scratch) / "new", copy_function=_link_or_copy)
            copy.rename(self.folder(model.number))
        self.index.models.append(model)
        if use:
            self.promote(model.number)
        self._save()
        return model

    def promote(self, number: int) -> None:
        numbers = [model.number for model in self.models]
        if number not in numbers:
            choices = listing(map(str, numbers)) or "none yet"
            raise InputError(f"This site has no model {number}. It has: {choices}.")
        if self.index.used[-1:] != [number]:
            self.index.used.append(number)
        link = self.state / f".{LATEST}-{time.time_ns()}"
        link.symlink_to(self.folder(number).relative_to(self.state))
        link.replace(self.state / LATEST)
        self._save()

    def roll_back(self) -> int:
        """Go back to the model that was in use before this one."""
        now = self.in_use
        used = self.index.used
        while used and (not self.folder(used[-1]).is_dir() or (now and used[-1] == now.number)):
            used.pop()
        if not used:
            raise InputError("No other model was in use before. Name one with --promote NUMBER.")
        self.promote(used[-1])
        return used[-1]

    def _start_with(self, sources: list[Path]) -> None:
        latest = (self.state / LATEST).resolve()
        for source in sources:
            self.index.used.append(self.add(source, use=source.resolve() == latest).number)
        self._save()

    def _save(self) -> None:
        write_atomically(self.path, self.index.model_dump_json(indent=1))


def _digest(folder: Path) -> str:
    return " ".join(file_digest(path)[:16] for path in sorted(folder.glob("*.safetensors")))


def _link_or_copy(source: str, target: str) -> None:
    """Link the large files, which nobody edits, and copy the rest."""
    try:
        (os.link if source.endswith(".safetensors") else shutil.copy2)(source, target)
    except OSError:
        shutil.copy2(source, target)
