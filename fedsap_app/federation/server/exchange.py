"""One exchange with many nodes, in which lateness and loss are ordinary."""

import time
from collections.abc import Callable, Iterable, Iterator
from typing import Generic, TypeVar

from flwr.app import Message
from flwr.serverapp import Grid

from fedsap_app.federation.checks import Rejected
from fedsap_app.federation.flower.runtime import why_lost
from fedsap_app.federation.messages import ping
from fedsap_app.federation.server.membership import server_folder

FIRST_PING_SECONDS = 10.0
Result = TypeVar("Result")
RETRY_SECONDS = 5.0
SITE_DEADLINE = 3600.0  # The default for real sites. A simulation has none.
SITE_POLL_SECONDS, SIMULATION_POLL_SECONDS = 0.25, 0.02


class Lost(str):
    """In place of a reply: why the node or the link failed, as opposed to our code on the node."""


class AwaitedReplies:
    """Flower notices a lost message only if its node stays offline for a minute. But a real node
    answers in order, so one that answers a later ping first has lost it."""

    def __init__(self, grid: Grid) -> None:
        self.grid = grid
        self.waiting: dict[str, int] = {}  # The node of each message id.
        self._pings: dict[str, str] = {}  # For each ping's id, the id that it follows.
        self._due: dict[str, tuple[float, float]] = {}  # When it was sent, and its next ping.
        self._needs_pings = server_folder() is not None

    def send(self, messages: list[Message]) -> None:
        sent, now = self._push(messages), time.monotonic()
        self.waiting |= sent
        if self._needs_pings:
            self._due |= dict.fromkeys(sent, (now, now + FIRST_PING_SECONDS))

    def collect(self) -> Iterator[tuple[int, Message | Lost]]:
        """What has arrived, matched by id alone. A duplicate is dropped."""
        self._ping()
        passed = []
        for reply in self.grid.pull_messages([*self.waiting, *self._pings]) if self.waiting else ():
            answered = reply.metadata.reply_to_message_id
            loss = why_lost(reply)
            if (node := self.waiting.pop(answered, None)) is not None:
                yield node, reply if loss is None else Lost(loss)
            elif (earlier := self._pings.pop(answered, None)) and loss is None:
                passed.append(earlier)
        for earlier in passed:
            if (node := self.waiting.pop(earlier, None)) is not None:
                yield node, Lost("it was restarted, or its link broke")

    def _ping(self) -> None:
        """Ever more rarely, since a busy node finds them all waiting."""
        now = time.monotonic()
        self._due = {key: times for key, times in self._due.items() if key in self.waiting}
        self._pings = {own: key for own, key in self._pings.items() if key in self.waiting}
        for key, (sent, due) in self._due.items():
            if now >= due:
                self._due[key], node = (sent, now + (now - sent) / 2), self.waiting[key]
                self._pings |= dict.fromkeys(self._push([ping(node)]), key)

    def _push(self, messages: list[Message]) -> dict[str, int]:
        accepted = set(self.grid.push_messages(messages)) if messages else set()
        sent = (message.metadata for message in messages)
        return {each.message_id: each.dst_node_id for each in sent if each.message_id in accepted}


class Exchange(Generic[Result]):
    """Sends each node its message, and reads the replies with `read`, which may reject one."""

    def __init__(
        self,
        grid: Grid,
        messages: Iterable[Message],
        read: Callable[[int, Message], Result],
        tell_waiting: Callable[[set[int]], None] = lambda nodes: None,
    ) -> None:
        self.grid, self.read, self.tell_waiting = grid, read, tell_waiting
        self.messages = {message.metadata.dst_node_id: message for message in messages}
        self.results: dict[int, Result] = {}
        self.failures: dict[int, Rejected] = {}
        self._awaited = AwaitedReplies(grid)
        self._unasked = dict.fromkeys(self.messages, Rejected("it is offline"))
        self._next_attempt = 0.0

    def run(
        self,
        deadline: float | None,
        is_enough: Callable[[set[int]], bool],
        poll_seconds: float = SITE_POLL_SECONDS,
    ) -> None:
        """Wait for the nodes that are online, until `deadline` seconds have passed.

        Nodes that are offline or get lost are waited for, and asked again, only while the others'
        replies are not enough and theirs could make the difference.
        """
        ends = time.monotonic() + (deadline or 30 * 86400)
        waiting, told = self._awaited.waiting, None
        while (now := time.monotonic()) < ends:
            if self._unasked and now >= self._next_attempt:
                self._ask(lifetime=ends - now)
            if (outstanding := {*waiting.values(), *self._unasked}) != told:
                self.tell_waiting(outstanding)
                told = outstanding
            self._collect()
            answered = set(self.results)
            if not waiting and (is_enough(answered) or not is_enough({*answered, *self._unasked})):
                break
            time.sleep(poll_seconds)
        late = Rejected(f"it did not reply within deadline={deadline or 0:g} seconds")
        self.failures |= self._unasked | dict.fromkeys(waiting.values(), late)

    def _ask(self, lifetime: float) -> None:
        """Send copies that expire with the round, so that a slow site builds no queue."""
        self._next_attempt = time.monotonic() + RETRY_SECONDS
        online, copies = set(self.grid.get_node_ids()), []
        for node in (node for node in self._unasked if node in online):
            message = self.messages[node]
            kind, group = message.metadata.message_type, message.metadata.group_id
            copies.append(Message(message.content, node, kind, ttl=lifetime, group_id=group))
        self._awaited.send(copies)
        for node in self._awaited.waiting.values():
            self._unasked.pop(node, None)

    def _collect(self) -> None:
        for node, reply in self._awaited.collect():
            if isinstance(reply, Lost):
                self._unasked[node] = Rejected(f"its reply was lost ({reply})")
                self._next_attempt = time.monotonic() + RETRY_SECONDS
                continue
            try:
                self.results[node] = self.read(node, reply)
            except Rejected as rejection:
                self.failures[node] = rejection
