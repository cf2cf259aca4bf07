"""One exchange with many nodes, in which lateness and loss are ordinary."""

import math
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from flwr.app import Message
from flwr.common.constant import ErrorCode
from flwr.serverapp import Grid

from fedsap_app.protocol.checks import Rejected

Result = TypeVar("Result")
_CLIENT_FAILED = (ErrorCode.CLIENT_APP_RAISED_EXCEPTION, ErrorCode.LOAD_CLIENT_APP_EXCEPTION)
RETRY_SECONDS = 5.0


def was_lost(reply: Message) -> bool:
    """Whether the node or the link failed, as opposed to our code on the node."""
    return reply.has_error() and reply.error.code not in _CLIENT_FAILED


def post(grid: Grid, messages: Mapping[int, Message]) -> dict[str, int]:
    """Send, and return the node for each message id. Replies are matched by that id alone."""
    sent = list(messages.values())
    accepted = set(grid.push_messages(sent)) if sent else set()
    ids = {message.metadata.message_id: node for node, message in messages.items()}
    return {message_id: node for message_id, node in ids.items() if message_id in accepted}


def collect(grid: Grid, waiting: dict[str, int]) -> Iterable[tuple[int, Message]]:
    """The replies that have arrived, each removed from `waiting`. A duplicate is dropped."""
    for reply in grid.pull_messages(list(waiting)) if waiting else ():
        if (node := waiting.pop(reply.metadata.reply_to_message_id, None)) is not None:
            yield node, reply


@dataclass
class Exchange(Generic[Result]):
    """Sends each node its message, and reads the replies with `read`, which may reject one."""

    grid: Grid
    messages: Mapping[int, Message]
    read: Callable[[int, Message], Result]
    results: dict[int, Result] = field(default_factory=dict)
    failures: dict[int, Rejected] = field(default_factory=dict)

    def run(self, deadline: float | None, enough: Callable[[set[int]], bool], poll: float) -> None:
        """Wait for the nodes that are online, until `deadline` seconds have passed.

        Nodes that are offline or get lost are waited for, and asked again, only while the others'
        replies are not `enough` and theirs could make the difference.
        """
        ends = time.monotonic() + (deadline or math.inf)
        waiting: dict[str, int] = {}
        absent = dict.fromkeys(self.messages, Rejected("it is offline"))
        next_attempt = 0.0
        while (now := time.monotonic()) < ends:
            if absent and now >= next_attempt:
                next_attempt = now + RETRY_SECONDS
                online = set(self.grid.get_node_ids())
                lifetime = ends - now if deadline else None
                again = {n: self._copy(n, lifetime) for n in absent if n in online}
                waiting |= post(self.grid, again)
                asked = set(waiting.values())
                absent = {node: why for node, why in absent.items() if node not in asked}
            for node, reply in collect(self.grid, waiting):
                if was_lost(reply):
                    absent[node] = Rejected(f"its reply was lost ({reply.error.reason})")
                    next_attempt = time.monotonic() + RETRY_SECONDS
                    continue
                try:
                    self.results[node] = self.read(node, reply)
                except Rejected as rejection:
                    self.failures[node] = rejection
            answered = set(self.results)
            if not waiting and (enough(answered) or not enough(answered | set(absent))):
                break
            time.sleep(poll)
        late = Rejected(f"it did not reply within deadline={deadline or 0:g} seconds")
        self.failures |= absent | dict.fromkeys(waiting.values(), late)

    def _copy(self, node: int, lifetime: float | None) -> Message:
        """A fresh message that expires with the round, so that a slow site builds no queue."""
        message = self.messages[node]
        kind, group = message.metadata.message_type, message.metadata.group_id
        return Message(message.content, node, kind, ttl=lifetime or 30 * 86400.0, group_id=group)
