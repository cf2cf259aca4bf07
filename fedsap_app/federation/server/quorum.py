"""Asking the clients, and deciding whether enough of them have answered to go on."""

import shlex
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass

from flwr.app import Message
from flwr.serverapp import Grid

from fedsap_app.common.errors import InputError, RunError, listing
from fedsap_app.common.events import say, warn
from fedsap_app.federation.checks import Rejected
from fedsap_app.federation.messages import payload_bytes
from fedsap_app.federation.server import announce
from fedsap_app.federation.server.exchange import SIMULATION_POLL_SECONDS, SITE_DEADLINE, Exchange
from fedsap_app.federation.server.membership import admitted_keys, removed_names
from fedsap_app.federation.server.strategy import BaseStrategy


class SitesChanged(Exception):
    """A site was removed, or became another node by renewing its key."""


@dataclass(frozen=True)
class Traffic:
    replies: list[Message]
    left_out: dict[str, str]
    sent: dict[str, int]  # Bytes, up and down.


class Quorum:
    def __init__(self, strategy: BaseStrategy, grid: Grid) -> None:
        self.strategy, self.grid, self.keys = strategy, grid, admitted_keys()

    @property
    def how_to_resume(self) -> str:
        progress, path = self.strategy.progress, self.strategy.folder.path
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
        settings, dispatcher = self.strategy.settings, self.strategy.dispatcher
        nodes, grace_ends = dispatcher.nodes, time.monotonic() + grace
        required = sorted(dispatcher.bound) or required
        needed = len(dispatcher.bound) or settings.replies_needed(len(required))

        def tell_waiting(awaited: set[int]) -> None:
            announce.waiting(stage, (name for name, node in nodes.items() if node in awaited))

        exchange = Exchange(self.grid, messages, read or dispatcher.check_reply, tell_waiting)
        voters = {nodes.get(name) for name in required} & exchange.messages.keys()

        def is_enough(answered: set[int]) -> bool:
            self.stop_if_sites_changed()
            least = len(voters) if time.monotonic() < grace_ends else needed
            return len(answered & voters) >= least

        self.stop_if_sites_changed()
        if self.strategy.progress.is_simulated:  # A node that is lost never comes back.
            exchange.run(settings.deadline, lambda _: True, SIMULATION_POLL_SECONDS)
        else:
            exchange.run(settings.deadline or SITE_DEADLINE, is_enough)
        self.stop_if_sites_changed()
        failures = {n: Rejected("it is offline") for n in required if nodes.get(n) not in voters}
        failures |= {n: exchange.failures[i] for n, i in nodes.items() if i in exchange.failures}
        self._leave_out(stage, failures)
        self._check_quorum(stage, required, failures, needed)
        replies = list(exchange.results.values())
        sent = {"up": sum(map(payload_bytes, replies)), "down": sum(map(payload_bytes, messages))}
        return Traffic(replies, {name: str(why) for name, why in failures.items()}, sent)

    def _leave_out(self, stage: str, failures: dict[str, Rejected]) -> None:
        """In a simulation any failure but divergence stops the run, since it would bias it."""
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
