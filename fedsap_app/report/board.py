"""Per-round metrics as TensorBoard event files."""

import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing, contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from fedsap_app.common.errors import InputError
from fedsap_app.config.schema import Settings
from fedsap_app.results.folder import RunFolder

BOARD = "tensorboard"


def check_installed() -> None:
    if find_spec("tensorboard") is None:
        raise InputError("TensorBoard needs that extra: pip install '.[tensorboard]'.")


class Board:
    """Writes one run's metrics for TensorBoard.

    It starts from the lines of `metrics.jsonl` so far, in place of earlier files.
    """

    def __init__(self, folder: Path, rows: Iterable[Mapping[str, Any]]) -> None:
        check_installed()
        from torch.utils.tensorboard import SummaryWriter

        shutil.rmtree(folder, ignore_errors=True)
        self.writer = SummaryWriter(folder, purge_step=0)
        for row in rows:
            self.add(row)

    def add(self, row: Mapping[str, Any]) -> None:
        for section in "accuracy", "validation", "train", "loss_weights", "bytes":
            for name, value in row.get(section, {}).items():
                if value is not None:
                    self.writer.add_scalar(f"{section}/{name}", value, row["round"])
        self.writer.flush()

    def close(self) -> None:
        self.writer.close()


@contextmanager
def board_of(run: RunFolder, settings: Settings) -> Iterator[Callable[[Mapping[str, Any]], None]]:
    """A function that shows a round's metrics while the run goes on, if `tensorboard` is set."""
    if not settings.tensorboard:
        yield lambda row: None
        return
    with closing(Board(run.path / BOARD / run.path.name, run.read_metrics())) as board:
        yield board.add


def write_tensorboard(folder: Path) -> Path:
    check_installed()
    from fedsap_app.report.subject import Subject  # It loads matplotlib.

    subject = Subject.open(folder.expanduser().resolve())
    shutil.rmtree(root := subject.folder / BOARD, ignore_errors=True)
    for run in (run for group in subject.distinct for run in group.runs.values()):
        Board(root / run.path.name, run.read_metrics()).close()
    return root
