"""One exchange with many nodes, in which lateness and loss are ordinary."""

import math
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from flwr.app import Message
from flwr.serverapp import Grid

from fedsap_app.protocol.checks import Rejected
from fedsap_app.server.awaited import AwaitedReplies, Lost

Result = TypeVar("Result")
RETRY_SECONDS = 5.0


@dataclass(frozen=True)
class Traffic:
    replies: list[Message]
    left_out: dict[str, str]
    sent: dict[str, int]  # Bytes, up and down.


@dataclass
class Exchange(Generic[Result]):
    """Sends each node its message, and reads the replies with `read`, which may reject one."""

    grid: Grid
    messages: Mapping[int, Message]
    read: Callable[[int, Message], Result]
    tell_waiting: Callable[[set[int]], None] = lambda nodes: None
    results: dict[int, Result] = field(default_factory=dict)
    failures: dict[int, Rejected] = field(default_factory=dict)

    def run(self, deadline: float | None, enough: Callable[[set[int]], bool], poll: float) -> None:
        """Wait for the nodes that are online, until `deadline` seconds have passed.

        Nodes that are offline or get lost are waited for, and asked again, only while the others'
        replies are not `enough` and theirs could make the difference.
        """
        ends = time.monotonic() + (deadline or math.inf)
        awaited, outstanding = AwaitedReplies(self.grid), None
        waiting = awaited.waiting
        absent = dict.fromkeys(self.messages, Rejected("it is offline"))
        next_attempt = 0.0
        while (now := time.monotonic()) < ends:
            if absent and now >= next_attempt:
                next_attempt = now + RETRY_SECONDS
                online = set(self.grid.get_node_ids())
                lifetime = ends - now if deadline else None
                again = {n: self._copy(n, lifetime) for n in absent if n in online}
                awaited.send(again)
                asked = set(waiting.values())
                absent = {node: why for node, why in absent.items() if node not in asked}
            if outstanding != (outstanding := len(waiting) + len(absent)):
                self.tell_waiting({*waiting.values(), *absent})
            for node, reply in awaited.collect():
                if isinstance(reply, Lost):
                    absent[node] = Rejected(f"its reply was lost ({reply})")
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
