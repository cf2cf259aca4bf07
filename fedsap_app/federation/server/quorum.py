"""Sending messages to many clients at once, and deciding whether enough of them have answered."""

import shlex
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import Generic, TypeVar

from flwr.app import Message
from flwr.serverapp import Grid

from fedsap_app.common.errors import InputError, RunError, listing
from fedsap_app.common.events import say, warn
from fedsap_app.federation.flower.runtime import why_lost
from fedsap_app.federation.messages import (
    Rejected,
    payload_bytes,
    ping,
)
from fedsap_app.federation.server import announce
from fedsap_app.federation.server.membership import admitted_keys, removed_names, server_folder
from fedsap_app.federation.server.strategy import BaseStrategy

FIRST_PING_SECONDS = 10.0
Result = TypeVar("Result")
RETRY_SECONDS = 5.0
SITE_DEADLINE = 3600.0  # The default for real sites. A simulation has none.
SITE_POLL_SECONDS, SIMULATION_POLL_SECONDS = 0.25, 0.02


class Lost(str):
    """Why the node or the link failed, as opposed to our code there. It stands in for a reply."""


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
        sent = self._push(messages)
        now = time.monotonic()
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
        """Ping the nodes that owe a reply, ever more rarely, since pings queue up at a busy one."""
        now = time.monotonic()
        self._due = {key: times for key, times in self._due.items() if key in self.waiting}
        self._pings = {own: key for own, key in self._pings.items() if key in self.waiting}
        for key, (sent, due) in self._due.items():
            if now >= due:
                self._due[key] = (sent, now + (now - sent) / 2)
                node = self.waiting[key]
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
        self.grid = grid
        self.read = read
        self.tell_waiting = tell_waiting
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
        check: Callable[[], None] = lambda: None,
    ) -> None:
        """Wait for the nodes that are online, until `deadline` seconds have passed.

        Nodes that are offline or get lost are waited for, and asked again, only while the others'
        replies are not enough and theirs could make the difference. `check` is called meanwhile,
        and can end the wait by raising.
        """
        ends = time.monotonic() + (deadline or 30 * 86400)
        waiting = self._awaited.waiting
        told = None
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
            check()
            time.sleep(poll_seconds)
        late = Rejected(f"it did not reply within deadline={deadline or 0:g} seconds")
        self.failures |= self._unasked | dict.fromkeys(waiting.values(), late)

    def _ask(self, lifetime: float) -> None:
        """Send copies that expire with the round, so that a slow site builds no queue."""
        self._next_attempt = time.monotonic() + RETRY_SECONDS
        online = set(self.grid.get_node_ids())
        copies = []
        for node in (node for node in self._unasked if node in online):
            message = self.messages[node]
            kind = message.metadata.message_type
            group = message.metadata.group_id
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


class SitesChanged(Exception):
    """A site was removed, or became another node by renewing its key."""


@dataclass(frozen=True)
class Traffic:
    replies: list[Message]
    left_out: dict[str, str]
    sent: dict[str, int]  # Bytes, up and down.


class Quorum:
    def __init__(self, strategy: BaseStrategy, grid: Grid) -> None:
        self.strategy = strategy
        self.grid = grid
        self.keys = admitted_keys()

    @property
    def how_to_resume(self) -> str:
        progress = self.strategy.progress
        path = self.strategy.folder.path
        link = "" if progress.is_simulated else " --superlink CONNECTION"
        return (
            f"The checkpoint holds {progress.round} rounds. Continue with: "
            f"fedsap resume {shlex.quote(str(path))}{link}"
        )

    def stop_if_sites_changed(self) -> None:
        if removed_names() & self.strategy.progress.members.keys():
            raise SitesChanged
        for name, key in admitted_keys().items():
            if self.keys.setdefault(name, key) != key and name in self.strategy.dispatcher.nodes:
                say(f"{name} has a new key. Waiting for it to return with that.")
                raise SitesChanged

    def ask(
        self,
        stage: str,
        messages: list[Message],
        required: Collection[str],
        grace: float = 0,
        read: Callable[[int, Message], Message] | None = None,
    ) -> Traffic:
        """Send the messages, and stop the run unless a quorum of `required` answers.

        For `grace` seconds, a quorum is no reason to go on without a node that was lost.
        """
        settings = self.strategy.settings
        dispatcher = self.strategy.dispatcher
        nodes = dispatcher.nodes
        grace_ends = time.monotonic() + grace
        required = sorted(dispatcher.bound) or required
        needed = len(dispatcher.bound) or settings.replies_needed(len(required))

        def tell_waiting(awaited: set[int]) -> None:
            announce.waiting(stage, (name for name, node in nodes.items() if node in awaited))

        exchange = Exchange(self.grid, messages, read or dispatcher.check_reply, tell_waiting)
        voters = {nodes.get(name) for name in required} & exchange.messages.keys()

        def is_enough(answered: set[int]) -> bool:
            least = len(voters) if time.monotonic() < grace_ends else needed
            return len(answered & voters) >= least

        self.stop_if_sites_changed()
        if self.strategy.progress.is_simulated:  # A node that is lost never comes back.
            exchange.run(settings.deadline, lambda _: True, SIMULATION_POLL_SECONDS)
        else:
            deadline = settings.deadline or SITE_DEADLINE
            exchange.run(deadline, is_enough, check=self.stop_if_sites_changed)
        self.stop_if_sites_changed()
        failures = {n: Rejected("it is offline") for n in required if nodes.get(n) not in voters}
        failures |= {n: exchange.failures[i] for n, i in nodes.items() if i in exchange.failures}
        self._leave_out(stage, failures)
        self._check_quorum(stage, required, failures, needed)
        replies = list(exchange.results.values())
        sent = {"up": sum(map(payload_bytes, replies)), "down": sum(map(payload_bytes, messages))}
        return Traffic(replies, {name: str(why) for name, why in failures.items()}, sent)

    def _leave_out(self, stage: str, failures: dict[str, Rejected]) -> None:
        """Report the clients that failed.

        In a simulation any failure but divergence stops the run, since it would bias it.
        """
        strategy = self.strategy
        for name, why in failures.items():
            if strategy.progress.is_simulated:
                if name in strategy.dispatcher.absent:
                    continue
                if not why.diverged and strategy.settings.deadline is None:
                    kind = InputError if why.bad_input else RunError
                    raise kind(f"Client {name} failed in {stage}: {why}\n{self.how_to_resume}")
            warn(f"Left {name} out of {stage}: {why}")

    def _check_quorum(
        self, stage: str, required: Collection[str], failures: dict[str, Rejected], needed: int
    ) -> None:
        missing = [name for name in required if name in failures]
        if (answered := len(required) - len(missing)) >= needed:
            return
        text = (
            f"{stage.capitalize()} has usable replies from {answered} of {len(required)}, and "
            f"its quorum is {needed}. Missing: {listing(missing)}. For {missing[0]}, "
            f"{str(failures[missing[0]]).rstrip('.')}."
        )
        if self.strategy.progress.is_simulated and all(failures[n].diverged for n in missing):
            raise RunError(text)  # A resume would diverge again.
        raise RunError(f"{text}\n{self.how_to_resume}")
