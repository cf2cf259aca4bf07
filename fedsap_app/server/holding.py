"""`checkpoint-seconds`: what a Grid must offer so that clients' state can stay in memory."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Protocol, runtime_checkable


@runtime_checkable
class Holding(Protocol):
    def pin(self, sizes: Mapping[int, int]) -> None:
        """From now on, serve each node in one process. `sizes` says how much work each is."""

    def write_snapshots(self, paths: list[Path]) -> Callable[[], None]:
        """Called between rounds. The result, called in another thread, returns once they exist."""
