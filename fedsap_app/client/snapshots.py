"""A client's state between messages: immutable files, named by round and attempt."""

import secrets
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from fedsap_app.common.errors import RunError
from fedsap_app.common.tensors import Tensors, load_tensors, save_tensors
from fedsap_app.runs.folder import snapshot_path


@dataclass(frozen=True)
class Snapshots:
    state: Path  # The client's folder.

    def path(self, name: str) -> Path:
        return snapshot_path(self.state, name)

    def load(self, name: str) -> Tensors:
        if not (path := self.path(name)).exists():
            raise RunError(
                f"The snapshot {path} is missing. Restore that folder, or start a new run."
            )
        return load_tensors(path)

    def save(self, server_round: int, tensors: Tensors, durable: bool = True) -> str:
        """Each attempt gets its own name, so a repeated message replaces nothing."""
        name = f"{server_round}-{secrets.token_hex(4)}"
        save_tensors(self.path(name), tensors, durable)
        return name

    def prune(self, needed: Collection[str | None], server_round: int) -> None:
        """Remove everything from before this round that the server does not name as `needed`.

        Later rounds stay: a message that arrives late must not remove what a newer one needs.
        """
        for path in self.path("").parent.glob("[0-9]*.safetensors"):
            if path.stem not in needed and _round(path.name) < server_round:
                path.unlink(missing_ok=True)


def _round(name: str) -> int:
    return int(name.partition("-")[0])
