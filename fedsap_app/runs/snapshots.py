"""A client's state between messages: immutable files, named by round and attempt."""

import secrets
from dataclasses import dataclass
from pathlib import Path

from fedsap_app.errors import RunError
from fedsap_app.tensors import Tensors, load_tensors, save_tensors


@dataclass(frozen=True)
class Snapshots:
    folder: Path

    def load(self, name: str) -> Tensors:
        path = self.folder / f"{name}.safetensors"
        if not path.exists():
            raise RunError(
                f"The snapshot {path} is missing. Restore that folder, or start a new run."
            )
        return load_tensors(path)

    def save(self, server_round: int, tensors: Tensors) -> str:
        """Each attempt gets its own name, so a repeated message replaces nothing."""
        name = f"{server_round}-{secrets.token_hex(4)}"
        save_tensors(self.folder / f"{name}.safetensors", tensors)
        return name

    def prune(self, base: str | None, server_round: int) -> None:
        """Remove what the server can no longer name, given that it builds this round on `base`.

        That is everything before this round but the base. Later rounds stay: a message that
        arrives late must not remove what a newer one needs.
        """
        for path in self.folder.glob("[0-9]*.safetensors"):
            if path.stem != base and _round(path.name) < server_round:
                path.unlink(missing_ok=True)


def _round(name: str) -> int:
    return int(name.partition("-")[0])
