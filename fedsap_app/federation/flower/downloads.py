"""Fetching real sites' replies side by side.

Flower announces a reply before its parts have arrived, and its Grid then waits for them, past any
deadline. One site with half an upload would hold up the replies of all.
"""

import threading
import time
from collections.abc import Iterable
from concurrent.futures import Future, wait
from dataclasses import dataclass, field
from typing import Any

import httpx
from flwr.app import Error, Message, Metadata
from flwr.app.message import make_message
from flwr.common.constant import ErrorCode
from flwr.common.serde_utils import metadata_from_proto
from flwr.proto.message_pb2 import ObjectTree
from flwr.proto.runtime_pb2 import PullAppMessagesRequest
from flwr.supercore.inflatable.inflatable_protobuf_utils import (
    make_confirm_message_received_fn_protobuf,
    make_pull_object_fn_protobuf,
)
from flwr.supercore.inflatable.inflatable_utils import (
    ObjectPullError,
    ObjectUnavailableError,
    pull_and_inflate_object_from_tree,
)

from fedsap_app.federation.flower.environments import patch
from fedsap_app.federation.flower.runtime import FIRST_BACKOFF_SECONDS, set_id

PATIENCE_SECONDS = 0.2  # A small reply has arrived by then, and needs no second poll.
FORGET_SECONDS = 3600.0


@dataclass
class _Download:
    about: Metadata
    reply: Future[Message] = field(default_factory=Future)
    is_hopeless: bool = False  # No more of it will come.
    wanted_at: float = field(default_factory=time.monotonic)


class Downloads:
    """The replies that are on their way, for Flower's HttpGrid."""

    def __init__(self, grid: Any) -> None:
        self.grid = grid
        self.under_way: dict[str, _Download] = {}  # By the id of the message that it answers.

    @classmethod
    def taking_over(cls, grid: Any) -> "Downloads":
        downloads = cls(grid)
        patch(grid, "pull_messages", lambda _: downloads.pull_messages)
        return downloads

    def pull_messages(self, message_ids: Iterable[str]) -> list[Message]:
        wanted = set(message_ids)
        now = time.monotonic()
        request = PullAppMessagesRequest(message_ids=wanted - self.under_way.keys())
        announced = self.grid._runtime_client.PullMessages(request)
        pairs = zip(announced.messages_list, announced.message_object_trees, strict=True)
        started = [self._start(metadata_from_proto(each.metadata), tree) for each, tree in pairs]
        latest: dict[int, float] = {}
        for about in (download.about for download in self.under_way.values()):
            latest[about.src_node_id] = max(about.created_at, latest.get(about.src_node_id, 0))
        for key, download in list(self.under_way.items()):
            download.wanted_at = now if key in wanted else download.wanted_at
            # A node sends in order, so a later reply means that it is done with this one.
            download.is_hopeless |= download.about.created_at < latest[download.about.src_node_id]
            if now - download.wanted_at > FORGET_SECONDS:
                self.under_way.pop(key).is_hopeless = True
        wait([download.reply for download in started], PATIENCE_SECONDS)
        # Nor may that later reply overtake it.
        busy = {each.about.src_node_id for each in self.under_way.values() if not each.reply.done()}
        ready = [k for k, each in self.under_way.items() if each.about.src_node_id not in busy]
        return [self.under_way.pop(key).reply.result() for key in ready if key in wanted]

    def close(self) -> None:
        for download in self.under_way.values():
            download.is_hopeless = True

    def _start(self, about: Metadata, tree: ObjectTree) -> _Download:
        download = self.under_way[about.reply_to_message_id] = _Download(about)

        def fetch() -> None:
            try:
                download.reply.set_result(self._fetch(download, tree))
            except (ObjectPullError, ValueError, httpx.HTTPStatusError):
                error = Error(ErrorCode.MESSAGE_UNAVAILABLE, "its upload broke off")
                download.reply.set_result(make_message(metadata=about, error=error))
            except Exception as error:
                download.reply.set_exception(error)

        threading.Thread(target=fetch, daemon=True).start()
        return download

    def _fetch(self, download: _Download, tree: ObjectTree) -> Message:
        client = self.grid._runtime_client
        place = (self.grid.node, self.grid.run.run_id)
        pull_part = make_pull_object_fn_protobuf(client.PullObject, *place)

        def pull(part: str) -> bytes:
            is_last_try = download.is_hopeless
            try:
                return pull_part(part)
            except ObjectUnavailableError:
                if is_last_try:
                    raise ObjectPullError(part, "it was never sent") from None
                raise

        reply = pull_and_inflate_object_from_tree(
            tree,
            pull,
            make_confirm_message_received_fn_protobuf(client.ConfirmMessageReceived, *place),
            return_type=Message,
            max_tries_per_object=None,
            initial_backoff=FIRST_BACKOFF_SECONDS,
            backoff_cap=1.0,
        )
        set_id(reply, download.about.message_id)
        return reply
