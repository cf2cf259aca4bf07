"""Usage: worker.py PORT SITE SITE_FOLDER APPROVED_BUNDLES

A site's one process for all messages, in place of the new one that Flower starts for each. So
torch, the GPU's context and the images stay loaded. Flower would also install the server's bundle
and import it. This runs the installed FedSAP, and another bundle only if the owner allows it.
"""

import logging
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import httpx
from flwr.app import Context, Message

from fedsap_app.common.code import CLIENT_APP, code_hash, load_app
from fedsap_app.common.errors import InputError
from fedsap_app.common.events import Event, Working, sending_events_to
from fedsap_app.common.files import write_atomically
from fedsap_app.common.machine import is_listening
from fedsap_app.deploy import layout
from fedsap_app.deploy.activity import FAILED, FINISHED, Activity, Heartbeat, log_line
from fedsap_app.deploy.bundles import Bundle
from fedsap_app.federation.flower.runtime import failed_reply
from fedsap_app.federation.flower.supernode import App, NodeTasks, poll_sooner
from fedsap_app.federation.messages import Problem, Request, Task, header, unpack
from fedsap_app.privacy import records

ENROLLING = "preparing its images"
NOTE_SECONDS = 1.0
IDLE_SECONDS = 600.0  # Then it ends, so that its memory and the GPU's are free between runs.
HANDOVER_SECONDS = 120.0  # For taking a message from the node, or giving it a reply.
app: App = load_app(CLIENT_APP)


class Recorder:
    def __init__(self, folder: Path, tells_progress: bool) -> None:
        self.folder = folder
        self.tells_progress = tells_progress
        self.now = Activity.read(folder)
        self.is_noisy = False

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
        now = self.now
        rounds = task.settings.num_rounds
        now.step = ENROLLING
        self.is_noisy = task.settings.privacy.is_noisy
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
        now.is_working = True
        now.detail = ""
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
        now.is_working = False
        now.detail = ""
        now.encoded = None
        if header(reply, "kind") != ("Outcome" if isinstance(task, Task) else "Enrolment"):
            problem = Problem.told_in(reply)
            now.step = FAILED
            now.rounds_left = 0
            now.detail = problem.text if problem else "see its log"
        elif isinstance(task, Task) and task.closing:
            now.step = FINISHED
            now.rounds_left = 0
        self._write()

    def _write(self) -> None:
        self.now.time = time.time()
        with suppress(OSError):  # A full disk is reported by what needs it.
            write_atomically(self.folder / layout.ACTIVITY, self.now.model_dump_json(), False)


@dataclass
class CodeGate:
    """Chooses the code that answers a message."""

    site: str
    records: Path
    approved: list[str]
    is_spent: bool = False  # Other code has run in this process.

    def choose(self, content: bytes, install: Callable[[], App]) -> App:
        bundle = Bundle({}, "")
        with suppress(InputError):  # What cannot be read is refused like any other.
            bundle = Bundle.read(content)
        if bundle.is_installed:
            return app
        if bundle.digest not in self.approved:
            return lambda message, _: self._refuse(message, bundle)
        self._log(bundle, "Approved bundle", "")
        self.is_spent = True
        for name in [name for name in sys.modules if name.split(".")[0] == "fedsap_app"]:
            del sys.modules[name]  # So that the bundle's own FedSAP is the one it imports.
        return install()

    def _refuse(self, message: Message, bundle: Bundle) -> Message:
        text = (
            f"{self.site}: its policy refuses the run, by the rule bundles in its site.yaml: the "
            "server's code is not the FedSAP installed there. Install the same version on both, or "
            f"have its owner approve the bundle {bundle.digest}."
        )
        print(text, file=sys.stderr, flush=True)
        self._log(bundle, "Refused bundle", text)
        return Problem(text, bad_input=True).reply_to(message)

    def _log(self, bundle: Bundle, kind: str, text: str) -> None:
        entry = records.AuditEntry(experiment="unknown", code=bundle.digest, kind=kind, text=text)
        records.append(self.records, entry)


def main(port: str, site: str, folder: str, approved: str) -> None:
    code_hash()  # That of the code in memory, whatever is installed later.
    heartbeat = Heartbeat(Path(folder) / layout.HEARTBEAT)
    gate = CodeGate(site, Path(folder) / layout.RECORDS, approved.split(","))
    recorder = Recorder(Path(folder), layout.read_site(Path(folder)).policy.progress)
    poll_sooner()
    while not is_listening(int(port)):
        time.sleep(0.1)

    def answer(
        message: Message, context: Context, bundle: bytes, install: Callable[[], App]
    ) -> Message:
        heartbeat.allow(message.metadata.ttl + HANDOVER_SECONDS)
        with recorder.answering(message) as replies:
            try:
                replies.append(gate.choose(bundle, install)(message, context))
            except Exception as error:
                logging.getLogger("flwr").exception("The ClientApp failed")
                reason = f"it raised {type(error).__name__}. Its own log says more."
                replies.append(failed_reply(message, reason))
        heartbeat.allow(HANDOVER_SECONDS)
        return replies[0]

    tasks = NodeTasks(int(port), (Path(folder) / layout.WORKER_SECRET).read_bytes())
    worked_at = None
    while not (worked_at and time.monotonic() - worked_at > IDLE_SECONDS):
        heartbeat.allow(HANDOVER_SECONDS)
        if (reply := tasks.answer_next(answer)) is None:
            time.sleep(
                min(max((time.monotonic() - worked_at) / 20, 0.08), 0.5) if worked_at else 0.5
            )
        elif gate.is_spent or reply.has_error():
            return  # After a failure, CUDA may not be fit for another message.
        else:
            worked_at = time.monotonic()


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    except httpx.TransportError:  # The supervisor says that the node has ended, and restarts both.
        sys.exit(1)
