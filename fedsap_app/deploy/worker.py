"""Usage: worker.py PORT SITE SITE_FOLDER APPROVED_BUNDLES

A site's one process for all messages, in place of the new one that Flower starts for each. So
torch, the GPU's context and the images stay loaded. Flower would also install the server's bundle
and import it. This runs the installed FedSAP, and another bundle only if the owner allows it.
"""

import logging
import sys
import time
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path

from flwr.app import ConfigRecord, Context, Error, Message, RecordDict
from flwr.cli.install import install_from_fab
from flwr.clientapp.utils import get_load_client_app_fn
from flwr.common.constant import ErrorCode, SubStatus
from flwr.proto.runtime_pb2 import AcquireTaskRequest
from flwr.supercore.constant import TaskType
from flwr.supercore.fab import Fab
from flwr.supercore.heartbeat import HeartbeatSender, make_task_heartbeat_fn_http
from flwr.supercore.interceptors import RuntimeTokenHttpInterceptor, SuperExecAuthHttpInterceptor
from flwr.supercore.protobuf.client import ProtobufClientInterceptor
from flwr.supercore.run import Run
from flwr.supercore.runtime import RuntimeHttpClient
from flwr.supernode.runtime.run_clientapp import pull_task_input, push_message, push_task_output

from fedsap_app.client.app import app
from fedsap_app.common.code import code_hash
from fedsap_app.common.errors import InputError
from fedsap_app.common.network import is_listening
from fedsap_app.deploy import layout
from fedsap_app.deploy.bundles import Bundle
from fedsap_app.deploy.pulse import Pulse
from fedsap_app.deploy.recorder import Recorder
from fedsap_app.engines.grids import poll_sooner
from fedsap_app.privacy import audit
from fedsap_app.protocol.messages import Problem, header

ACQUIRE_TASK = "/flwr.proto.Runtime/AcquireTask"
IDLE_SECONDS = 600.0  # Then it ends, so that its memory and the GPU's are free between runs.
HANDOVER_SECONDS = 120.0  # For taking a message from the node, or giving it a reply.
App = Callable[[Message, Context], Message]


@dataclass
class Gate:
    """Chooses the code that answers a message."""

    site: str
    records: Path
    approved: list[str]
    is_spent: bool = False  # Other code has run in this process.

    def choose(self, fab: Fab, run: Run) -> App:
        bundle = Bundle({}, "")
        with suppress(InputError):  # What cannot be read is refused like any other.
            bundle = Bundle.read(fab.content)
        if bundle.is_installed:
            return app
        if bundle.digest not in self.approved:
            return lambda message, _: self._refuse(message, bundle)
        self._log(bundle, "Approved bundle", "")
        self.is_spent = True
        install_from_fab(fab.content, skip_prompt=True)
        for name in [name for name in sys.modules if name.split(".")[0] == "fedsap_app"]:
            del sys.modules[name]  # So that the bundle's own FedSAP is the one it imports.
        load = get_load_client_app_fn(default_app_ref="", app_path=None, multi_app=True)
        return load(run.fab_id, run.fab_version, fab.hash_str)

    def _refuse(self, message: Message, bundle: Bundle) -> Message:
        text = (
            f"{self.site}: its policy refuses the run, by the rule bundles in its site.yaml: the "
            "server's code is not the FedSAP installed there. Install the same version on both, or "
            f"have its owner approve the bundle {bundle.digest}."
        )
        print(text, file=sys.stderr, flush=True)
        self._log(bundle, "Refused bundle", text)
        return Message(RecordDict({"config": ConfigRecord({"refusal": text})}), reply_to=message)

    def _log(self, bundle: Bundle, kind: str, text: str) -> None:
        entry = audit.Entry(experiment="unknown", code=bundle.digest, kind=kind, text=text)
        audit.append(self.records, entry)


def answer(client: RuntimeHttpClient, gate: Gate, pulse: Pulse, recorder: Recorder) -> bool:
    """Returns whether this process is fit for another message: after a failure, CUDA may not be."""
    heartbeat = HeartbeatSender(make_task_heartbeat_fn_http(client))
    heartbeat.start()
    message, context, run, fab = pull_task_input(client)
    pulse.allow(message.metadata.ttl + HANDOVER_SECONDS)
    with recorder.answering(message) as replies:
        try:
            reply = gate.choose(fab, run)(message, context)
        except Exception as error:
            logging.getLogger("flwr").exception("The ClientApp failed")
            reason = f"it raised {type(error).__name__}. Its own log says more."
            reply = Message(Error(ErrorCode.CLIENT_APP_RAISED_EXCEPTION, reason), reply_to=message)
        replies.append(reply)
    pulse.allow(HANDOVER_SECONDS)
    push_message(client, reply, context)
    heartbeat.stop()
    push_task_output(client, context, SubStatus.COMPLETED, "")
    return not (gate.is_spent or reply.has_error() or header(reply, "kind") == Problem.__name__)


def main(port: str, site: str, folder: str, approved: str) -> None:
    code_hash()  # That of the code in memory, whatever is installed later.
    pulse = Pulse(Path(folder) / layout.PULSE)
    gate = Gate(site, Path(folder) / layout.RECORDS, approved.split(","))
    recorder = Recorder(Path(folder), layout.read_site(Path(folder)).policy.progress)
    poll_sooner(sys.modules[pull_task_input.__module__], "pull_and_inflate_object_from_tree")
    while not is_listening(int(port)):
        time.sleep(0.1)

    def connect(*interceptors: ProtobufClientInterceptor) -> RuntimeHttpClient:
        return RuntimeHttpClient(
            f"http://127.0.0.1:{port}", interceptors=interceptors, verify=False
        )

    secret = (Path(folder) / layout.WORKER_SECRET).read_bytes()
    signing = SuperExecAuthHttpInterceptor(master_secret=secret, protected_methods=[ACQUIRE_TASK])
    node, worked_at = connect(signing), None
    while not (worked_at and time.monotonic() - worked_at > IDLE_SECONDS):
        pulse.allow(HANDOVER_SECONDS)
        task = node.AcquireTask(AcquireTaskRequest(supported_task_types=[TaskType.CLIENT_APP]))
        if not task.token:
            time.sleep(
                min(max((time.monotonic() - worked_at) / 20, 0.08), 0.5) if worked_at else 0.5
            )
            continue
        with closing(connect(RuntimeTokenHttpInterceptor(task.token))) as client:
            if not answer(client, gate, pulse, recorder):
                return
        worked_at = time.monotonic()


if __name__ == "__main__":
    main(*sys.argv[1:])
