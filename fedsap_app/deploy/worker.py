"""Usage: worker.py PORT SITE SITE_FOLDER APPROVED_BUNDLES

A site's one process for all messages, in place of the new one that Flower starts for each. So
torch, the GPU's context and the images stay loaded. Flower would also install the server's bundle
and import it. This runs the installed FedSAP, and another bundle only if the owner allows it.
"""

import logging
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from flwr.app import Context, Message

from fedsap_app.common.code import CLIENT_APP, code_hash, load_app
from fedsap_app.common.errors import InputError
from fedsap_app.common.network import is_listening
from fedsap_app.deploy import layout
from fedsap_app.deploy.activity import Heartbeat
from fedsap_app.deploy.bundles import Bundle
from fedsap_app.deploy.recorder import Recorder
from fedsap_app.federation.flower.node_tasks import App, NodeTasks, poll_sooner
from fedsap_app.federation.flower.runtime import failed_reply
from fedsap_app.federation.messages import Problem
from fedsap_app.privacy import records

IDLE_SECONDS = 600.0  # Then it ends, so that its memory and the GPU's are free between runs.
HANDOVER_SECONDS = 120.0  # For taking a message from the node, or giving it a reply.
app: App = load_app(CLIENT_APP)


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
    main(*sys.argv[1:])
