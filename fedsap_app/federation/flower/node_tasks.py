"""Taking a SuperNode's messages in a process that stays, where Flower starts one for each."""

from collections.abc import Callable
from contextlib import closing
from functools import partial

from flwr.app import Context, Message
from flwr.cli.install import install_from_fab
from flwr.clientapp.utils import get_load_client_app_fn
from flwr.common.constant import SubStatus
from flwr.proto.runtime_pb2 import AcquireTaskRequest
from flwr.supercore.constant import TaskType
from flwr.supercore.heartbeat import HeartbeatSender, make_task_heartbeat_fn_http
from flwr.supercore.interceptors import RuntimeTokenHttpInterceptor, SuperExecAuthHttpInterceptor
from flwr.supercore.protobuf.client import ProtobufClientInterceptor
from flwr.supercore.runtime import RuntimeHttpClient
from flwr.supernode.runtime import run_clientapp

from fedsap_app.federation.flower.patching import patch
from fedsap_app.federation.flower.runtime import FIRST_BACKOFF_SECONDS

ACQUIRE_TASK = "/flwr.proto.Runtime/AcquireTask"
App = Callable[[Message, Context], Message]
# Gets a message, its context, the bundle, and a way to install that and load its ClientApp.
Answer = Callable[[Message, Context, bytes, Callable[[], App]], Message]


class NodeTasks:
    def __init__(self, port: int, secret: bytes) -> None:
        self.port = port
        self.node = self._connect(
            SuperExecAuthHttpInterceptor(master_secret=secret, protected_methods=[ACQUIRE_TASK])
        )

    def answer_next(self, answer: Answer) -> Message | None:
        """Returns the reply that it passed on, or None if no message was waiting."""
        task = self.node.AcquireTask(AcquireTaskRequest(supported_task_types=[TaskType.CLIENT_APP]))
        if not task.token:
            return None
        with closing(self._connect(RuntimeTokenHttpInterceptor(task.token))) as client:
            heartbeat = HeartbeatSender(make_task_heartbeat_fn_http(client))
            heartbeat.start()
            message, context, run, fab = run_clientapp.pull_task_input(client)

            def install() -> App:
                install_from_fab(fab.content, skip_prompt=True)
                load = get_load_client_app_fn(default_app_ref="", app_path=None, multi_app=True)
                return load(run.fab_id, run.fab_version, fab.hash_str)

            reply = answer(message, context, fab.content, install)
            run_clientapp.push_message(client, reply, context)
            heartbeat.stop()
            run_clientapp.push_task_output(client, context, SubStatus.COMPLETED, "")
        return reply

    def _connect(self, interceptor: ProtobufClientInterceptor) -> RuntimeHttpClient:
        address = f"http://127.0.0.1:{self.port}"
        return RuntimeHttpClient(address, interceptors=[interceptor], verify=False)


def poll_sooner() -> None:
    patch(
        run_clientapp,
        "pull_and_inflate_object_from_tree",
        lambda pull: partial(pull, initial_backoff=FIRST_BACKOFF_SECONDS),
    )
