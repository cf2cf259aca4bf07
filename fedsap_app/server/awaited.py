"""Messages that await a reply, and finding out which of them will never get one."""

import time
from collections.abc import Iterator, Mapping

from flwr.app import Message, MessageType, RecordDict
from flwr.serverapp import Grid

from fedsap_app.flower.messages import why_lost
from fedsap_app.protocol.messages import PING
from fedsap_app.server.names import server_folder

FIRST_PING_SECONDS = 10.0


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

    def send(self, messages: Mapping[int, Message]) -> None:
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
        self._pings = {ping: key for ping, key in self._pings.items() if key in self.waiting}
        for key, (sent, due) in self._due.items():
            if now >= due:
                self._due[key], node = (sent, now + (now - sent) / 2), self.waiting[key]
                ping = Message(RecordDict(), node, f"{MessageType.QUERY}.{PING}")
                self._pings |= dict.fromkeys(self._push({node: ping}), key)

    def _push(self, messages: Mapping[int, Message]) -> dict[str, int]:
        accepted = set(self.grid.push_messages(list(messages.values()))) if messages else set()
        ids = {message.metadata.message_id: node for node, message in messages.items()}
        return {message_id: node for message_id, node in ids.items() if message_id in accepted}
