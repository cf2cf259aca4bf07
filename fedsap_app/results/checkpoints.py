"""Writing the server's checkpoint while the next round runs."""

import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from operator import is_not
from pathlib import Path

from fedsap_app.common.files import flush
from fedsap_app.common.tensors import Tensors, save_tensors
from fedsap_app.results.folder import RunFolder, snapshot_path
from fedsap_app.results.progress import Profile, Progress


class Checkpoints:
    """One write at a time. Its failure is raised by the next `wait` or `save`."""

    def __init__(self, folder: RunFolder) -> None:
        self.folder = folder
        self.durable: dict[str, str] = {}  # The snapshots that the checkpoint on disk names.
        self.saved_at = time.monotonic()
        # Where clients hold their snapshots in memory, this has them written.
        self.write_snapshots: Callable[[list[Path]], Callable[[], None]] = lambda _: lambda: None
        self._members: tuple[list[Profile], str] = [], '{"members":{}}'
        self._writer = ThreadPoolExecutor(1)
        self._writing: tuple[Future[None], dict[str, str]] | None = None

    def save(self, progress: Progress, state: Tensors) -> None:
        """`state` must not change before `wait`."""
        self.wait()
        snapshots = dict(progress.snapshots)
        unflushed = [
            snapshot_path(self.folder.client_state(number), snapshots[name])
            for number, name in enumerate(progress.members if progress.is_simulated else ())
            if snapshots.get(name) != self.durable.get(name)
        ]
        written = self.write_snapshots(unflushed)
        write = self._writer.submit(self._write, written, unflushed, state, self._as_json(progress))
        self._writing, self.saved_at = (write, snapshots), time.monotonic()

    def _as_json(self, progress: Progress) -> str:
        """With thousands of clients, their profiles are most of it, and they seldom change."""
        members = list(progress.members.values())
        if len(members) != len(self._members[0]) or any(map(is_not, members, self._members[0])):
            self._members = members, progress.model_dump_json(include={"members"})
        return f"{self._members[1][:-1]},{progress.model_dump_json(exclude={'members'})[1:]}"

    def wait(self) -> None:
        if self._writing:
            (write, snapshots), self._writing = self._writing, None
            write.result()
            self.durable = snapshots

    def close(self) -> None:
        self._writer.shutdown()
        self.wait()

    def _write(
        self, written: Callable[[], None], unflushed: list[Path], state: Tensors, progress: str
    ) -> None:
        written()
        for path in unflushed:
            with suppress(FileNotFoundError):  # Its worker is on another machine.
                flush(path)
        save_tensors(self.folder.checkpoint, state, progress=progress)
