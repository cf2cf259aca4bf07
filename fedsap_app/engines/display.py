"""Showing a run's log: a progress bar in a terminal, and plain lines elsewhere."""

from types import TracebackType
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn
from rich.table import Column

from fedsap_app.common.names import printable
from fedsap_app.protocol.events import ROUND


class Display:
    def __init__(self, quiet: bool = False) -> None:
        self.console = Console(
            quiet=quiet, markup=False, highlight=False, emoji=False, soft_wrap=True
        )
        self.live = self.console.is_interactive and not quiet
        self.bar = Progress(
            SpinnerColumn(),
            TextColumn("{task.description}", markup=False),
            BarColumn(20),
            TextColumn(
                "{task.fields[detail]}", markup=False, table_column=Column(no_wrap=True, ratio=1)
            ),
            console=self.console,
            transient=True,
            expand=True,
        )
        self.task = self.bar.add_task("Starting", total=None, detail="")

    def __enter__(self) -> Self:
        if self.live:
            self.bar.start()
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        trace: TracebackType | None,
    ) -> None:
        if self.live:
            self.bar.stop()

    def status(self, text: str) -> None:
        """Name what is being waited for. Only a terminal shows it."""
        self.bar.update(self.task, description=text)

    def show(self, line: str) -> None:
        if self.live and (found := ROUND.fullmatch(line)):
            done, rounds, left, detail = found.groups()
            self.bar.update(
                self.task,
                description=f"Round {done}/{rounds}",
                completed=int(done),
                total=int(rounds),
                detail=f"{left} left{detail}",
            )
        else:
            self.console.print(printable(line))
