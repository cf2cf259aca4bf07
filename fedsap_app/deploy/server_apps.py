"""Starting each run's ServerApp, as Flower's SuperExec would, and again if it is interrupted."""

import json
import subprocess
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from fedsap_app.common.errors import InputError
from fedsap_app.common.files import write_atomically
from fedsap_app.common.stored import read_stored
from fedsap_app.deploy import layout
from fedsap_app.deploy.supervisor import end, spawn
from fedsap_app.federation.flower.control import APP, Attempt, Control, Declined, ServerTasks
from fedsap_app.runs.location import RunLocation

PROMPT_RESTARTS = 8  # Within one round. After that they come ever more slowly.
LONGEST_PAUSE = 600.0


class ServerApps:
    def __init__(
        self, folder: Path, port: int, control: Control, environment: Mapping[str, str]
    ) -> None:
        self.folder, self.control, self.environment = folder, control, environment
        self.tasks = ServerTasks(port, folder / layout.AUTHORITY)
        self.apps: dict[int, subprocess.Popen[bytes]] = {}
        # The attempts not yet seen to end, which Flower may have given up on while we were down.
        self.path, self.open = folder / layout.ATTEMPTS, set[int]()
        with suppress(InputError):
            self.open = read_stored(self.path, set[int], "")
        self.restarts: dict[tuple[int, int], int] = {}  # By run and round.
        self.start_after = 0.0

    def tend(self) -> None:
        for run_id in [run_id for run_id, app in self.apps.items() if app.poll() is not None]:
            end(self.apps.pop(run_id))
        # After that, so that an app which has ended has also reported how.
        recent = {attempt.id: attempt for attempt in self.control.attempts(3)}
        self._note(self.open | {run_id for run_id, each in recent.items() if not each.is_over})
        for run_id in sorted(self.open):
            try:
                self._look_after(recent.get(run_id) or self.control.attempt(run_id))
            except Declined as error:
                print(f"Cannot carry run {run_id} on; `fedsap resume` can. {error}", flush=True)
                self._note(self.open - {run_id})
                with suppress(Declined):
                    self.control.stop(run_id)
        if self.open - self.apps.keys() and time.monotonic() >= self.start_after:
            self._start_next()

    def end_apps(self) -> None:
        """Checkpoints are atomic, so nothing needs a gentle stop."""
        while self.apps:
            app = self.apps.popitem()[1]
            app.kill()
            end(app)

    def _look_after(self, attempt: Attempt) -> None:
        if attempt.status == "pending" or (attempt.id in self.apps and not attempt.is_over):
            return
        if attempt.id in self.apps:
            end(self.apps.pop(attempt.id), 2)
        was_interrupted = attempt.status in ("starting", "running", "interrupted")
        if was_interrupted and attempt.run.fab_id == APP:
            successor = self.control.successor(attempt)
            self._note(self.open | {successor.id if successor else self._carry_on(attempt)})
        if not attempt.is_over:
            self.control.stop(attempt.id)
        self._note(self.open - {attempt.id})

    def _carry_on(self, attempt: Attempt) -> int:
        note = None
        with suppress(InputError):
            note = RunLocation.read(self.folder, attempt.first)
        place = attempt.first, note.round if note else 0
        self.restarts[place] = self.restarts.get(place, 0) + 1
        if (over := self.restarts[place] - PROMPT_RESTARTS) > 0:
            self.start_after = time.monotonic() + min(2 ** min(over, 10), LONGEST_PAUSE)
        print(
            f"Run {note.folder if note else attempt.first} was interrupted. Carrying it on.",
            flush=True,
        )
        return self.control.carry_on(attempt)

    def _start_next(self) -> None:
        if task := self.tasks.next():
            run_id, command = task
            self.apps[run_id] = spawn(command, self.environment, self.folder, quiet=True)
            self._note(self.open | {run_id})

    def _note(self, attempts: set[int]) -> None:
        if attempts != self.open:
            self.open = attempts
            with suppress(OSError):
                write_atomically(self.path, json.dumps(sorted(attempts)))
