"""Usage: node.py SITE_FOLDER DEVICE FLOWER_OPTIONS...

Flower's SuperNode, with changes through its private names. It says what it runs on, and how far it
is with its images. It returns at once after a crash, waits less while a run is under way, and
passes on only whole messages.
"""

import logging
import sys
import time
from contextlib import suppress
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import httpx
from flwr.proto.fleet_pb2 import ActivateNodeRequest, ActivateNodeResponse, DeactivateNodeRequest
from flwr.supernode import fleet_http_connection, start_client_internal
from flwr.supernode.cli.flower_supernode import flower_supernode
from flwr.supernode.fleet_http_client import FleetHttpClient

from fedsap_app.common.code import version
from fedsap_app.common.files import write_atomically
from fedsap_app.deploy import layout
from fedsap_app.deploy.activity import Activity, log_line
from fedsap_app.deploy.receiving import store_whole_message

FLOWERS_IDLE_SECONDS = 3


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


class _Link(logging.Filter):
    """One line when the server is lost and one when it is back, for Flower's line at each try."""

    was_up: bool | None = None

    @classmethod
    def is_up(cls, now: bool) -> None:
        if cls.was_up != now:
            cls.was_up = now
            log_line(
                "Connected to the server." if now else "The server does not answer. Trying on."
            )

    def filter(self, record: logging.LogRecord) -> bool:
        if (text := str(record.msg)).startswith(
            ("Connection attempt failed", "Connection success")
        ):
            self.is_up(text.startswith("Connection success"))
            return False
        return "EXPERIMENTAL" not in text


class _Client(FleetHttpClient):
    folder: Path
    device: str

    def ActivateNode(self, request: ActivateNodeRequest) -> ActivateNodeResponse:
        """Flower refuses a node for a minute after it has died, taking it for a second one."""
        with suppress(FileNotFoundError, ValueError, httpx.HTTPStatusError):
            earlier = int((self.folder / layout.NODE_ID).read_text())
            self.DeactivateNode(DeactivateNodeRequest(node_id=earlier))
        self._client.headers[layout.SITE_HEADER] = f"{self.device} {version()}"
        response = super().ActivateNode(request)
        with suppress(OSError):
            write_atomically(self.folder / layout.NODE_ID, str(response.node_id), durable=False)
        _Link.is_up(True)
        return response

    def SendNodeHeartbeat(self, request: Any) -> Any:
        encoded = Activity.read(self.folder).encoded
        self._client.headers[layout.PROGRESS_HEADER] = "-" if encoded is None else str(encoded)
        response = super().SendNodeHeartbeat(request)
        _Link.is_up(True)
        return response


def main() -> None:
    _Client.folder, _Client.device = Path(sys.argv.pop(1)), sys.argv.pop(1)
    loop: Any = start_client_internal
    loop.time = SimpleNamespace(sleep=_Pace().sleep)
    loop._pull_and_store_message = partial(store_whole_message, loop._pull_and_store_message)
    vars(fleet_http_connection)["FleetHttpClient"] = _Client
    logging.getLogger("flwr").addFilter(_Link())
    logging.getLogger("uvicorn.error").addFilter(lambda record: record.levelno > logging.INFO)
    flower_supernode()


if __name__ == "__main__":
    main()
