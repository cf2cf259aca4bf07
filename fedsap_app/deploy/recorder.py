"""Keeping a site's log, and its note of what it is doing, as its worker answers messages."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from flwr.app import Message

from fedsap_app.common.events import Event, Working, sending_events_to
from fedsap_app.common.files import write_atomically
from fedsap_app.deploy import layout
from fedsap_app.deploy.activity import FAILED, FINISHED, Activity, log_line
from fedsap_app.federation.messages import Problem, Request, Task, header, unpack

ENROLLING = "preparing its images"
NOTE_SECONDS = 1.0


class Recorder:
    def __init__(self, folder: Path, tells_progress: bool) -> None:
        self.folder, self.tells_progress = folder, tells_progress
        self.now, self.is_noisy = Activity.read(folder), False

    @contextmanager
    def answering(self, message: Message) -> Iterator[list[Message]]:
        """Put the reply in the list. Pings and the opening of seals are not worth a line."""
        replies: list[Message] = []
        task = self._begin(message)
        with sending_events_to(self._take):
            yield replies
        if task:
            self._end(task, replies[0])

    def _begin(self, message: Message) -> Request | None:
        kinds: dict[str, type[Request]] = {"Request": Request, "Task": Task}
        try:
            task = unpack(message, kinds[header(message, "kind")])
        except (KeyError, ValueError):
            return None
        if self.now.run != task.experiment:
            self.now = Activity(run=task.experiment, method=task.settings.method)
        now, rounds = self.now, task.settings.num_rounds
        now.step, self.is_noisy = ENROLLING, task.settings.privacy.is_noisy
        if isinstance(task, Task):
            now.step = "writing its model" if task.closing else "scoring"
            now.rounds_left = max(rounds - task.round + 1, 0)
        if isinstance(task, Task) and task.train:
            now.step = f"round {task.round} of {rounds}"
            first, since = now.first_round = now.first_round or (task.round, time.time())
            now.round_seconds = (
                (time.time() - since) / (task.round - first) if task.round > first else None
            )
        else:
            now.first_round = now.first_round if isinstance(task, Task) else None
        now.is_working, now.detail = True, ""
        log_line(f"Run {now.run} ({now.method}): {now}.")
        self._write()
        return task

    def _take(self, event: Event) -> None:
        if event.text:
            log_line(event.text)
        if isinstance(event, Working):
            is_told = self.tells_progress and not self.is_noisy and event.done < event.total
            self.now.encoded = 100 * event.done // event.total if is_told else None
            self.now.detail = event.detail.rpartition(": ")[2]
            if time.time() - self.now.time > NOTE_SECONDS:
                self._write()

    def _end(self, task: Request, reply: Message) -> None:
        now = self.now
        now.is_working, now.detail, now.encoded = False, "", None
        if header(reply, "kind") != ("Outcome" if isinstance(task, Task) else "Enrolment"):
            problem = Problem.told_in(reply)
            now.step, now.rounds_left = FAILED, 0
            now.detail = problem.text if problem else "see its log"
        elif isinstance(task, Task) and task.closing:
            now.step, now.rounds_left = FINISHED, 0
        self._write()

    def _write(self) -> None:
        self.now.time = time.time()
        with suppress(OSError):  # A full disk is reported by what needs it.
            write_atomically(self.folder / layout.ACTIVITY, self.now.model_dump_json(), False)
