"""A client's state between messages: immutable files, named by round and attempt.

A simulation may hold them on their device, and write only those that a checkpoint is going to name.
"""

import secrets
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from pathlib import Path

import torch

from fedsap_app.common.errors import RunError
from fedsap_app.common.hardware import WORKERS_PER_GPU, count_cores, total_memory
from fedsap_app.common.tensors import Tensors, load_tensors, save_tensors
from fedsap_app.results.folder import snapshot_path
from fedsap_app.results.migrations.checksums import state_predates_checksums

held: dict[Path, Tensors] = {}


@dataclass(frozen=True)
class Snapshots:
    state: Path  # The client's folder.

    def path(self, name: str) -> Path:
        return snapshot_path(self.state, name)

    def load(self, name: str) -> Tensors:
        if (path := self.path(name)) in held:
            return _copy(held[path])
        if not path.exists():
            raise RunError(
                f"The snapshot {path} is missing. Restore that folder, or start a new run."
            )
        return load_tensors(path, not state_predates_checksums(self.state))

    def save(
        self, server_round: int, tensors: Tensors, durable: bool = True, hold: bool = False
    ) -> str:
        """Each attempt gets its own name, so a repeated message replaces nothing."""
        name = f"{server_round}-{secrets.token_hex(4)}"
        if hold and _has_room(tensors):
            held[self.path(name)] = _copy(tensors)
        else:
            save_tensors(self.path(name), tensors, durable)
        return name

    def prune(self, needed: Collection[str | None], server_round: int) -> None:
        """Remove everything from before this round that the server does not name as `needed`.

        Later rounds stay: a message that arrives late must not remove what a newer one needs.
        """
        folder = self.path("").parent
        for path in [*folder.glob("[0-9]*.safetensors"), *(p for p in held if p.parent == folder)]:
            if path.stem not in needed and _round(path.name) < server_round:
                held.pop(path, None)
                path.unlink(missing_ok=True)


def writer_of(paths: Iterable[Path]) -> Callable[[], None]:
    """Writes those that are held here. It may run in another thread, while training goes on."""
    chosen = {path: held[path] for path in paths if path in held}

    def write() -> None:
        for path, tensors in chosen.items():
            save_tensors(path, tensors, durable=False)

    return write


def _copy(tensors: Tensors) -> Tensors:
    return {name: tensor.detach().clone() for name, tensor in tensors.items()}


def _has_room(tensors: Tensors) -> bool:
    """All workers together hold at most a quarter of the memory."""
    limit = total_memory() // count_cores()
    if gpu := next((tensor.device for tensor in tensors.values() if tensor.is_cuda), None):
        limit = torch.cuda.get_device_properties(gpu).total_memory // WORKERS_PER_GPU
    return (len(held) + 1) * sum(tensor.nbytes for tensor in tensors.values()) < limit // 4


def _round(name: str) -> int:
    return int(name.partition("-")[0])
