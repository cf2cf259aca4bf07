"""Flower's SuperNode, changed to return at once after a crash, to wait less while a run is under
way, to pass on only whole messages, and to send headers of ours."""

import logging
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from types import SimpleNamespace
from typing import Any, Protocol

import httpx
from flwr.app import Message
from flwr.proto.fleet_pb2 import ActivateNodeRequest, ActivateNodeResponse, DeactivateNodeRequest
from flwr.proto.message_pb2 import ObjectTree
from flwr.supercore.inflatable.inflatable_object import iterate_object_tree
from flwr.supercore.inflatable.inflatable_utils import pull_objects
from flwr.supernode import fleet_http_connection, start_client_internal
from flwr.supernode.cli.flower_supernode import flower_supernode
from flwr.supernode.fleet_http_client import FleetHttpClient

from fedsap_app.federation.flower.patching import patch
from fedsap_app.federation.flower.runtime import FIRST_BACKOFF_SECONDS

Announcement = tuple[Message, ObjectTree]  # A message without content, and its parts' ids.
FLOWERS_IDLE_SECONDS = 3
LOST, REGAINED = "Connection attempt failed", "Connection success"  # How its log lines begin.


def store_whole_message(
    store: Callable[..., int | None],
    receive: Callable[[], Announcement | None],
    pull_object: Callable[[int, str], bytes],
    confirm_message_received: Callable[[int, str], None],
    **rest: Any,
) -> int | None:
    """`store` is Flower's `_pull_and_store_message`, and the others are its arguments."""
    parts: dict[str, bytes] = {}

    def receive_whole() -> Announcement | None:
        if (announced := receive()) is None:
            return None
        about, tree = announced[0].metadata, announced[1]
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
            """Flower refuses a node for a minute after it has died, taking it for a second one."""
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
    """It takes its options from the command line."""
    adapt_supernode(owner)
    flower_supernode()
