"""Watching a site's worker: its note for `deploy status`, and whether it is stuck."""

import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime, timedelta
from pathlib import Path

from pydantic import BaseModel

from fedsap_app.common.names import printable
from fedsap_app.deploy import layout

FINISHED, FAILED = "finished", "refused or failed"
BEAT_SECONDS = 1.0
SILENT_SECONDS = 45.0
STARTING_SECONDS = 600.0  # Importing PyTorch from a slow disk.


class Activity(BaseModel):
    run: str = ""
    method: str = ""
    step: str = ""
    detail: str = ""
    is_working: bool = False
    encoded: int | None = None  # In percent, while the operator may be told.
    rounds_left: int = 0
    first_round: tuple[int, float] | None = None  # The first that it trained in, and when.
    round_seconds: float | None = None
    time: float = 0.0

    @classmethod
    def read(cls, folder: Path) -> "Activity":
        with suppress(OSError, ValueError):
            return cls.model_validate_json((folder / layout.ACTIVITY).read_bytes())
        return cls()

    def __str__(self) -> str:
        step = self.step
        if not (self.is_working or step in (FINISHED, FAILED)):
            step = f"waiting for the server, after {step}"
        if self.detail:
            return f"{step}; {self.detail}"
        if left := self.rounds_left * (self.round_seconds or 0):
            return f"{step}; the rounds will take about {timedelta(seconds=round(left))} more"
        return step


def log_line(text: str) -> None:
    for line in text.split("\n"):
        print(f"{datetime.now().astimezone():%F %T}  {printable(line)}", flush=True)


class Heartbeat:
    """The worker's sign of life. It touches a file for as long as its task has time left."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.until = time.monotonic() + STARTING_SECONDS
        threading.Thread(target=self._beat, daemon=True).start()

    def allow(self, seconds: float) -> None:
        self.until = time.monotonic() + seconds

    def _beat(self) -> None:
        while True:
            if time.monotonic() < self.until:
                with suppress(OSError):
                    self.path.touch()
            time.sleep(BEAT_SECONDS)


@dataclass
class Watchdog:
    """Watches the worker's heartbeat.

    It times the file's changes itself, since a clock can be set.
    """

    path: Path
    worker: int = 0
    touched: int = 0
    stuck_at: float = 0.0

    def is_stuck(self, worker: int) -> bool:
        now = time.monotonic()
        touched = self.path.stat().st_mtime_ns if self.path.exists() else 0
        if worker != self.worker:
            self.stuck_at = now + STARTING_SECONDS
            with suppress(OSError):  # So that a disk that fills up later still has the file.
                self.path.touch()
                touched = self.path.stat().st_mtime_ns
        elif touched != self.touched:
            self.stuck_at = now + SILENT_SECONDS
        self.worker = worker
        self.touched = touched
        return now > self.stuck_at
