"""Running many inline simulations side by side, in a few processes.

Each worker is this module's `main`. It reads one run folder from each line of its input, carries
out that run, and answers with a line.
"""

import json
import os
import select
import subprocess
import sys
import time
import traceback
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import timedelta
from functools import cached_property
from pathlib import Path
from statistics import fmean

from fedsap_app.cli.plan import run_name
from fedsap_app.common.errors import FedSAPError, InputError
from fedsap_app.common.events import RoundScored
from fedsap_app.common.machine import Workers, collect_garbage_rarely, count_gpus, gpu_environment
from fedsap_app.config.plugins import search_path
from fedsap_app.config.schema import Settings
from fedsap_app.federation.engines.api import resume
from fedsap_app.federation.engines.display import Display
from fedsap_app.results.folder import RunFolder

LOG = "log.txt"
FIRST_ROUNDS = 2  # The very first is slower than the rest.
Active = dict[int, tuple[Settings, int]]  # Each worker's run, with its rounds at the start.


def main() -> None:
    collect_garbage_rarely()
    answers = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    for line in sys.stdin:
        folder = Path(json.loads(line))
        failure = ""
        with (folder / LOG).open("w") as log:
            for stream in sys.stdout, sys.stderr:
                stream.flush()
                os.dup2(log.fileno(), stream.fileno())
        try:
            resume(folder)
        except Exception as error:
            is_ours = isinstance(error, FedSAPError)
            failure = (str(error) if is_ours else repr(error)).partition("\n")[0]
            print(f"Error: {error}" if is_ours else traceback.format_exc(), file=sys.stderr)
        sys.stdout.flush()
        print(json.dumps(failure), file=answers, flush=True)


if __name__ == "__main__":
    main()


class _Worker:
    """The other end of `worker.py`. After a failure, the next run gets a new process."""

    def __init__(self, environment: dict[str, str]) -> None:
        self.environment = environment
        self.process: subprocess.Popen[bytes] | None = None

    def begin(self, folder: Path) -> None:
        self.process = self.process or subprocess.Popen(
            [sys.executable, "-P", "-m", "fedsap_app.cli.pool"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            bufsize=0,
            env=self.environment,
        )
        assert self.process.stdin and self.process.stdout
        self.answers = self.process.stdout
        with suppress(BrokenPipeError):  # `failure` reports that.
            self.process.stdin.write(f"{json.dumps(str(folder))}\n".encode())

    def fileno(self) -> int:
        return self.answers.fileno()

    def failure(self) -> str:
        """Why the run that has just ended failed. It is empty if the run finished."""
        answer = self.answers.readline()
        if failure := json.loads(answer) if answer else "its process ended, perhaps out of memory":
            self.end()
        return str(failure)

    def end(self) -> None:
        if self.process:
            with self.process:
                self.process.kill()
        self.process = None


@dataclass
class RunPool:
    """Takes a comparison's runs side by side.

    `rounds_planned` covers the whole study, for the estimate of the time left.
    """

    root: Path
    display: Display
    rounds_planned: int
    failures: dict[str, str] = field(default_factory=dict)
    _settled: dict[str, int] = field(default_factory=dict)
    _told: dict[str, int] = field(default_factory=dict)  # By run: the rounds passed to `on_round`.
    _rounds_run: int = 0
    _has_told_duration: bool = False
    _started: float = field(default_factory=time.monotonic)

    def folder(self, settings: Settings) -> RunFolder:
        name = run_name(settings)
        return self._existing.get(name) or RunFolder(self.root / name)

    @cached_property
    def _existing(self) -> dict[str, RunFolder]:
        """Find the existing runs by their settings, whatever their folders are called."""
        found = {}
        for folder in (RunFolder(path.parent) for path in self.root.glob("*/config.yaml")):
            with suppress(InputError):
                found[run_name(folder.settings())] = folder
        return found

    def run(self, runs: Sequence[Settings]) -> None:
        """Skip what is finished, resume what was begun, and record failures without stopping."""
        queue = []
        for name, settings in {run_name(settings): settings for settings in runs}.items():
            if self.folder(settings).summary.exists():
                self._settled[name] = settings.num_rounds
            elif name not in self._settled and settings.local_plugins:
                self.display.show(self._run_here(settings))
            elif name not in self._settled:
                queue.append(settings)
        if queue:
            self._run_in_workers(queue)

    def _run_in_workers(self, queue: list[Settings]) -> None:
        first = queue[0]
        gpus = 0 if first.device == "cpu" else count_gpus()
        plan = Workers.plan(len(queue), first.num_threads, gpus, first.workers)
        self.display.show(f"Starting {len(queue)} of them, with {plan.explain()}.")
        plugins = search_path() if any(settings.plugins for settings in queue) else {}
        workers = [_Worker(gpu_environment(slot, gpus) | plugins) for slot in range(plan.count)]
        active: Active = {}
        try:
            while queue or active:
                for slot in sorted(set(range(plan.count)) - set(active))[: len(queue)]:
                    folder = self._created(settings := queue.pop(0))
                    active[slot] = settings, len(folder.read_metrics())
                    workers[slot].begin(folder.path)
                ready = select.select([workers[slot] for slot in active], [], [], 1.0)[0]
                for slot, (settings, before) in list(active.items()):
                    self._tell_rounds(settings, before)
                    if workers[slot] in ready:
                        del active[slot]
                        verdict = self._settle(settings, workers[slot].failure(), before)
                        self.display.show(f"{verdict} {self._time_left(active)}")
                self._tell_duration(active)
                self.display.status(self._time_left(active))
        finally:
            for worker in workers:
                worker.end()

    def _created(self, settings: Settings) -> RunFolder:
        folder = self.folder(settings)
        if not folder.config.exists():
            folder.create(settings)
        return folder

    def _run_here(self, settings: Settings) -> str:
        """Take the runs in this process, for a class from a script or a notebook."""
        name = run_name(settings)
        self._settled[name] = settings.num_rounds
        try:
            resume(self._created(settings).path, quiet=True)
        except FedSAPError as error:
            self.failures[name] = str(error).partition("\n")[0]
        self._tell_rounds(settings, 0)
        return f"Failed: {name}." if name in self.failures else f"Finished {name}."

    def _settle(self, settings: Settings, failure: str, before: int) -> str:
        name = run_name(settings)
        folder = self.folder(settings)
        self._settled[name] = settings.num_rounds
        self._rounds_run += len(folder.read_metrics()) - before
        if not failure:
            return f"Finished {name}."
        self.failures[name] = failure
        return f"Failed: {name}; see {folder.path / LOG}."

    def _tell_rounds(self, settings: Settings, before: int) -> None:
        """Pass new rounds on to the callback.

        Each figure is named after its run, so that one callback can take all runs.
        """
        folder = self.folder(settings)
        name = folder.path.name
        rows = folder.read_metrics() if self.display.on_round else []
        for event in map(RoundScored.of, rows[self._told.get(name, before) :]):
            event.metrics = {f"{name}/{key}": value for key, value in event.metrics.items()}
            self._told[name] = event.round
            self.display.take(event)

    def _tell_duration(self, active: Active) -> None:
        """Say once how long the comparison will take, since a run may take hours to finish."""
        if self._has_told_duration or self._rounds_run or not active:
            return
        begun = [(self.folder(s).read_metrics(), before) for s, before in active.values()]
        if all(len(rows) >= before + FIRST_ROUNDS for rows, before in begun):
            pace = fmean(rows[-1]["seconds"] for rows, _ in begun) / len(active)
            done = sum(self._settled.values()) + sum(len(rows) for rows, _ in begun)
            rounds = max(self.rounds_planned - done, 0)
            left = timedelta(seconds=round(rounds * pace))
            self.display.show(f"At the pace of the first rounds, the rest will take {left}.")
            self._has_told_duration = True

    def _time_left(self, active: Active) -> str:
        begun = [(len(self.folder(s).read_metrics()), before) for s, before in active.values()]
        run = self._rounds_run + sum(now - before for now, before in begun)
        left = self.rounds_planned - sum(self._settled.values()) - sum(now for now, _ in begun)
        if run <= 0:
            return "Estimating the time left."
        seconds = max(left, 0) * (time.monotonic() - self._started) / run
        return f"About {timedelta(seconds=round(seconds))} left."
