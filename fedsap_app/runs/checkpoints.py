"""Writing the server's checkpoint while the next round runs."""

from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from fedsap_app.common.files import flush
from fedsap_app.common.tensors import Tensors, save_tensors
from fedsap_app.runs.folder import RunFolder, snapshot_path
from fedsap_app.runs.progress import Progress


class Checkpoints:
    """One write at a time. Its failure is raised by the next `wait` or `save`."""

    def __init__(self, folder: RunFolder) -> None:
        self.folder = folder
        self.durable: dict[str, str] = {}  # The snapshots that the checkpoint on disk names.
        self._writer = ThreadPoolExecutor(1)
        self._writing: tuple[Future[None], dict[str, str]] | None = None

    def save(self, progress: Progress, state: Tensors) -> None:
        """`state` must not change before `wait`."""
        self.wait()
        snapshots = dict(progress.snapshots)
        unflushed = [
            snapshot_path(self.folder.client_state(number), snapshots[name])
            for number, name in enumerate(progress.members)
            if progress.venue.clients_in_run_folder
            and snapshots.get(name) != self.durable.get(name)
        ]
        write = self._writer.submit(self._write, unflushed, state, progress.model_dump_json())
        self._writing = write, snapshots

    def wait(self) -> None:
        if self._writing:
            (write, snapshots), self._writing = self._writing, None
            write.result()
            self.durable = snapshots

    def close(self) -> None:
        self._writer.shutdown()
        self.wait()

    def _write(self, unflushed: list[Path], state: Tensors, progress: str) -> None:
        for path in unflushed:
            with suppress(FileNotFoundError):  # Its worker is on another machine.
                flush(path)
        save_tensors(self.folder.checkpoint, state, progress=progress)
