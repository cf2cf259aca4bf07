"""Enrolment: which node is which client, and the one label map that they all use."""

import math
import time

from flwr.app import Message, MessageType
from flwr.serverapp import Grid

from fedsap_app.common.errors import InputError, RunError, listing
from fedsap_app.common.names import fold, natural_order
from fedsap_app.protocol.checks import Rejected, read_body
from fedsap_app.protocol.events import say, warn
from fedsap_app.protocol.messages import Enrolment, Request, pack
from fedsap_app.runs.mode import DEPLOYMENT
from fedsap_app.runs.progress import Progress
from fedsap_app.server import announce
from fedsap_app.server.admission import (
    check_something_is_shared,
    label_map,
    objection,
    other_windows,
)
from fedsap_app.server.awaited import AwaitedReplies, Lost
from fedsap_app.server.names import admitted_names, check_name

ASK_AGAIN_SECONDS = 60.0
REMIND_SECONDS = 30.0


class Roster:
    def __init__(self, grid: Grid, request: Request, progress: Progress) -> None:
        self.grid, self.request, self.progress = grid, request, progress
        self.settings = request.settings
        self.nodes: dict[str, int] = {}  # The members that have enrolled in this Flower run.
        self._spellings: dict[str, str] = {}  # Their names, by folded name.
        # Members agree with each other, so one with each model stands for all.
        self._peers = {m.blueprint.name: m for m in reversed(progress.members.values())}
        self._awaited = AwaitedReplies(grid)
        self._waiting = self._awaited.waiting
        self._ask_after: dict[int, float] = {}
        self._fixed: int | None = None  # The number of clients, where the nodes know it.
        self._online: set[int] = set()

    def assemble(self) -> None:
        """Enrol the clients before the first round, or find them again on a resume."""
        known, awaited = set(self.progress.members), None
        started = reminded = time.monotonic()
        while True:
            self._poll(strict=not known or self.progress.mode.fixed_clients)
            least = self.settings.quorum if isinstance(self.settings.quorum, int) else 1
            wanted = len(known) or self._fixed or self.settings.clients or least
            present = len(known & set(self.nodes)) if known else len(self.nodes)
            waited = time.monotonic() - started
            if awaited != (awaited := sorted((known or admitted_names()) - set(self.nodes))):
                announce.waiting("enrolment", awaited)
            if present >= wanted and not self._waiting:
                break
            if waited > (self._patience() if self._waiting else self.settings.wait):
                wanted = max(wanted, present + len(self._waiting))
                self._go_on_without(sorted(known - set(self.nodes)), present, wanted, waited)
                break
            if time.monotonic() - reminded > REMIND_SECONDS:
                reminded = time.monotonic()
                say(
                    f"{present} of {max(wanted, present + len(self._waiting))} clients are ready"
                    + ("; others are preparing their images." if self._waiting else ".")
                )
            time.sleep(0.1 if admitted_names() else 0.01)
        if not self.progress.classes:
            self.progress.classes = label_map(self.progress, self.request)
            check_something_is_shared(self.progress, self.request)
        announce.unused_images(self.request, self.progress)
        announce.idle_gpus(self.settings, self.progress)

    def _patience(self) -> float:
        """How long a connected node may take to prepare its images."""
        if self._fixed or not self.nodes:
            return math.inf
        return max(self.settings.wait, self.settings.deadline or DEPLOYMENT.deadline or 0)

    def refresh(self) -> None:
        """Between rounds, let new and restarted sites in, without waiting for any."""
        if not self.progress.mode.fixed_clients:
            self._poll(strict=False)

    def _poll(self, strict: bool) -> None:
        """With `strict`, a node that cannot enrol stops the run; otherwise it is asked again."""
        self._online = set(self.grid.get_node_ids())
        now, busy = time.monotonic(), {*self.nodes.values(), *self._waiting.values()}
        new = [n for n in sorted(self._online - busy) if self._ask_after.get(n, 0) <= now]
        self._awaited.send({n: Message(pack(self.request), n, MessageType.QUERY) for n in new})
        members, known = self.progress.members, len(self.progress.members)
        for node, reply in self._awaited.collect():
            if isinstance(reply, Lost):
                self._ask_after[node] = now + 5
                continue
            try:
                self._admit(node, read_body(reply, Enrolment))
            except Rejected as rejection:
                text = f"A node was refused: {rejection}"
                if strict:
                    raise (InputError if rejection.bad_input else RunError)(text) from None
                self._ask_after[node] = now + ASK_AGAIN_SECONDS
                warn(text)
        if len(members) > known:
            self.progress.members = {n: members[n] for n in sorted(members, key=natural_order)}

    def _admit(self, node: int, enrolment: Enrolment) -> None:
        profile, members = enrolment.profile, self.progress.members
        if enrolment.clients and (profile is None or profile.mode.fixed_clients):
            self._fixed = enrolment.clients
            if (enrolment.nodes or 0) < enrolment.clients:
                raise Rejected(
                    f"The run has {enrolment.clients} clients but Flower has {enrolment.nodes} "
                    f"nodes. Add --federation-config 'num-supernodes={enrolment.clients} "
                    "client-resources-num-cpus=1'.",
                    bad_input=True,
                )
        if profile is None:
            self._ask_after[node] = float("inf")
            return
        if reason := check_name(self.grid, node, profile.name):
            raise Rejected(reason, bad_input=True)
        taken = self._spellings.get(fold(profile.name))
        # A name passes to a new node only once the old one is offline.
        if taken and (self.nodes[taken] in self._online or taken != profile.name):
            text = f"two nodes claim the name {profile.name}. Give each site its own name."
            raise Rejected(text, bad_input=True)
        if reason := objection(profile, self._peers.values(), self.progress, self.request):
            raise Rejected(reason, bad_input=True)
        is_new = profile.name not in members
        members[profile.name], self.nodes[profile.name] = profile, node
        self._spellings[fold(profile.name)] = profile.name
        self._peers.setdefault(profile.blueprint.name, profile)
        if is_new:
            announce.joined(profile, enrolment, self.request, len(self.nodes))
            if others := other_windows(profile, self.progress, self.request.traits):
                warn(
                    f"{profile.name} has another window than {listing(o.name for o in others)}. "
                    "That is right only if their images are on different scales."
                )

    def _go_on_without(self, missing: list[str], present: int, wanted: int, waited: float) -> None:
        text = f"After {waited:.0f} seconds, {present} of {wanted} clients are here"
        text += (
            f"; missing: {listing(missing)}." if missing else f": {listing(self.nodes) or 'none'}."
        )
        if present < self.settings.replies_needed(wanted) or self._fixed:
            raise RunError(f"{text} Start the other nodes, or raise wait or lower quorum.")
        warn(f"{text} The others can join later.")
