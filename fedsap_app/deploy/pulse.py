"""Noticing that a site's worker is stuck. Its node would wait for it for ever, and seem online."""

import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

BEAT_SECONDS = 1.0
SILENT_SECONDS = 45.0
STARTING_SECONDS = 600.0  # Importing PyTorch from a slow disk.


class Pulse:
    """In the worker: touches a file, for as long as what it is doing has time left."""

    def __init__(self, path: Path) -> None:
        self.path, self.until = path, time.monotonic() + STARTING_SECONDS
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
class Watch:
    """In the supervisor. It times the file's changes itself, since a clock can be set."""

    path: Path
    worker: int = 0
    touched: int = 0
    stuck_at: float = 0.0

    def is_stuck(self, worker: int) -> bool:
        now, touched = time.monotonic(), self.path.stat().st_mtime_ns if self.path.exists() else 0
        if worker != self.worker:
            self.stuck_at = now + STARTING_SECONDS
            with suppress(OSError):  # So that a disk that fills up later still has the file.
                self.path.touch()
                touched = self.path.stat().st_mtime_ns
        elif touched != self.touched:
            self.stuck_at = now + SILENT_SECONDS
        self.worker, self.touched = worker, touched
        return now > self.stuck_at
