"""Flower's SuperNode, adapted, and taking its messages in one process that stays.

It returns at once after a crash, waits less while a run is under way, passes on only whole
messages, and sends headers of ours.
"""

import logging
import time
from collections.abc import Callable
from contextlib import closing, suppress
from functools import partial
from types import SimpleNamespace
from typing import Any, Protocol

import httpx
from flwr.app import Context, Message
from flwr.cli.install import install_from_fab
from flwr.clientapp.utils import get_load_client_app_fn
from flwr.common.constant import SubStatus
from flwr.proto.fleet_pb2 import ActivateNodeRequest, ActivateNodeResponse, DeactivateNodeRequest
from flwr.proto.message_pb2 import ObjectTree
from flwr.proto.runtime_pb2 import AcquireTaskRequest
from flwr.supercore.constant import TaskType
from flwr.supercore.heartbeat import HeartbeatSender, make_task_heartbeat_fn_http
from flwr.supercore.inflatable.inflatable_object import iterate_object_tree
from flwr.supercore.inflatable.inflatable_utils import pull_objects
from flwr.supercore.interceptors import RuntimeTokenHttpInterceptor, SuperExecAuthHttpInterceptor
from flwr.supercore.protobuf.client import ProtobufClientInterceptor
from flwr.supercore.runtime import RuntimeHttpClient
from flwr.supernode import fleet_http_connection, start_client_internal
from flwr.supernode.cli.flower_supernode import flower_supernode
from flwr.supernode.fleet_http_client import FleetHttpClient
from flwr.supernode.runtime import run_clientapp

from fedsap_app.federation.flower.environments import patch
from fedsap_app.federation.flower.runtime import FIRST_BACKOFF_SECONDS

Announcement = tuple[Message, ObjectTree]  # A message without content, and its parts' ids.
FLOWERS_IDLE_SECONDS = 3
LOST, REGAINED = "Connection attempt failed", "Connection success"  # How its log lines begin.
ACQUIRE_TASK = "/flwr.proto.Runtime/AcquireTask"
App = Callable[[Message, Context], Message]
# Gets a message, its context, the bundle, and a way to install that and load its ClientApp.
Answer = Callable[[Message, Context, bytes, Callable[[], App]], Message]


def store_whole_message(
    store: Callable[..., int | None],
    receive: Callable[[], Announcement | None],
    pull_object: Callable[[int, str], bytes],
    confirm_message_received: Callable[[int, str], None],
    **rest: Any,
) -> int | None:
    """Receive all parts of a message before the node passes it on.

    `store` is Flower's `_pull_and_store_message`, and the others are its arguments.
    """
    parts: dict[str, bytes] = {}

    def receive_whole() -> Announcement | None:
        if (announced := receive()) is None:
            return None
        about = announced[0].metadata
        tree = announced[1]
        ids = list({part.object_id for part in iterate_object_tree(tree)})
        try:
            pull = partial(pull_object, about.run_id)
            parts.update(pull_objects(ids, pull, initial_backoff=FIRST_BACKOFF_SECONDS))
            confirm_message_received(about.run_id, about.message_id)
        except Exception as error:  # The server learns of the loss from its next ping.
            logging.getLogger("flwr").error("Failed to receive a message: %s", error)
            return None
        return announced

    return store(
        receive=receive_whole,
        pull_object=lambda _, part: parts[part],
        confirm_message_received=lambda *_: None,
        **rest,
    )


class NodeOwner(Protocol):
    node_id: int | None  # The one that this site's node had last.

    def headers(self) -> dict[str, str]: ...

    def note_link(self, is_up: bool) -> None: ...


class _Pace:
    """Sleeps a tenth of the time since the node last had work, up to what Flower asks for."""

    busy_at = -float("inf")

    def sleep(self, seconds: float) -> None:
        now = time.monotonic()
        if seconds < FLOWERS_IDLE_SECONDS:  # It waits for the worker, in memory.
            self.busy_at = now
            time.sleep(0.02)
        else:
            time.sleep(min(max((now - self.busy_at) / 10, 0.15), seconds))


def adapt_supernode(owner: NodeOwner) -> None:
    class Client(FleetHttpClient):
        def ActivateNode(self, request: ActivateNodeRequest) -> ActivateNodeResponse:
            """Take the earlier node off first.

            Flower refuses a node for a minute after it has died, taking it for a second one.
            """
            if earlier := owner.node_id:
                with suppress(httpx.HTTPStatusError):
                    self.DeactivateNode(DeactivateNodeRequest(node_id=earlier))
            self._client.headers.update(owner.headers())
            response = super().ActivateNode(request)
            owner.node_id = response.node_id
            owner.note_link(True)
            return response

        def SendNodeHeartbeat(self, request: Any) -> Any:
            self._client.headers.update(owner.headers())
            response = super().SendNodeHeartbeat(request)
            owner.note_link(True)
            return response

    def is_news(record: logging.LogRecord) -> bool:
        if (text := str(record.msg)).startswith((LOST, REGAINED)):
            owner.note_link(text.startswith(REGAINED))
            return False
        return "EXPERIMENTAL" not in text

    loop = start_client_internal
    patch(loop, "time", lambda _: SimpleNamespace(sleep=_Pace().sleep))
    patch(loop, "_pull_and_store_message", lambda store: partial(store_whole_message, store))
    patch(fleet_http_connection, "FleetHttpClient", lambda _: Client)
    logging.getLogger("flwr").addFilter(is_news)
    logging.getLogger("uvicorn.error").addFilter(lambda record: record.levelno > logging.INFO)


def run_supernode(owner: NodeOwner) -> None:
    """Run the SuperNode, with its options from the command line."""
    adapt_supernode(owner)
    flower_supernode()


class NodeTasks:
    def __init__(self, port: int, secret: bytes) -> None:
        self.port = port
        self.node = self._connect(
            SuperExecAuthHttpInterceptor(master_secret=secret, protected_methods=[ACQUIRE_TASK])
        )

    def answer_next(self, answer: Answer) -> Message | None:
        """Answer a waiting message, and return the reply, or None if there was none."""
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
