"""Showing a run's events: a progress bar in a terminal, and plain lines elsewhere."""

from typing import Self

from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn
from rich.table import Column

from fedsap_app.common.errors import RunError
from fedsap_app.common.events import Event, FolderNamed, OnRound, RoundDone, RoundScored, Working
from fedsap_app.common.names import printable


class Display:
    def __init__(self, quiet: bool = False, on_round: OnRound | None = None) -> None:
        self.on_round = on_round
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

    def __exit__(self, *failure: object) -> None:
        if self.live:
            self.bar.stop()

    def status(self, text: str) -> None:
        """Name what is being waited for. Only a terminal shows it."""
        self.bar.update(self.task, description=text)

    def show(self, line: str) -> None:
        self.console.print(printable(line))

    def take(self, event: Event) -> None:
        if isinstance(event, RoundScored):
            self._call_back(event)
        elif isinstance(event, Working) and self.live:
            total = event.total if event.done < event.total else None
            self.status(event.step if total else "Working")
            detail = printable(event.detail) if total else ""
            self.bar.reset(self.task, completed=event.done, total=total or None, detail=detail)
        elif isinstance(event, RoundDone) and self.live:
            self.status(f"Round {event.round}/{event.rounds}")
            self.bar.update(
                self.task, completed=event.round, total=event.rounds, detail=event.detail
            )
        else:
            if isinstance(event, FolderNamed):
                self.status("Preparing the clients")
            for line in event.text.split("\n") if event.text else ():
                self.show(line)

    def _call_back(self, event: RoundScored) -> None:
        try:
            if self.on_round:
                self.on_round(event.round, event.metrics)
        except Exception as error:
            raise RunError(f"on_round raised {error!r} at round {event.round}.") from error
