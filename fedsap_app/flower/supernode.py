"""Flower's SuperNode, changed to return at once after a crash, to wait less while a run is under
way, to pass on only whole messages, and to send headers of ours."""

import logging
import time
from contextlib import suppress
from functools import partial
from types import SimpleNamespace
from typing import Any, Protocol

import httpx
from flwr.proto.fleet_pb2 import ActivateNodeRequest, ActivateNodeResponse, DeactivateNodeRequest
from flwr.supernode import fleet_http_connection, start_client_internal
from flwr.supernode.cli.flower_supernode import flower_supernode
from flwr.supernode.fleet_http_client import FleetHttpClient

from fedsap_app.flower.patching import patch
from fedsap_app.flower.receiving import store_whole_message

FLOWERS_IDLE_SECONDS = 3
LOST, REGAINED = "Connection attempt failed", "Connection success"  # How its log lines begin.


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
