"""Enrolment: which node is which client, whether the clients fit together, and their label map."""

import math
import time
from collections.abc import Iterable

from flwr.app import Message, MessageType
from flwr.serverapp import Grid

from fedsap_app.common.errors import InputError, RunError, listing
from fedsap_app.common.events import say, warn
from fedsap_app.common.names import fold, natural_order
from fedsap_app.config.registry import Traits
from fedsap_app.data.census import nothing_shared
from fedsap_app.data.names import aimed_classes, class_key, normal_class, spelling
from fedsap_app.data.window import as_text
from fedsap_app.federation.messages import Enrolment, Rejected, Request, pack, read_body
from fedsap_app.federation.server import announce
from fedsap_app.federation.server.membership import admitted_names, check_name
from fedsap_app.federation.server.quorum import SITE_DEADLINE, AwaitedReplies, Lost
from fedsap_app.results.progress import Profile, Progress

SAME_WINDOW = 0.05  # Of its width.
ASK_AGAIN_SECONDS = 60.0
REMIND_SECONDS = 30.0


def objection(
    profile: Profile, peers: Iterable[Profile], progress: Progress, request: Request
) -> str | None:
    """Why a client cannot join those that have, if it cannot. It is compared with `peers`."""
    name = profile.name
    members = progress.members
    classes = progress.classes
    traits = request.traits
    counts = [0, *profile.counts.values()]
    if not {*profile.counts, *profile.is_shared} <= set(profile.classes) or (
        (max if request.settings.data.is_multi_label else sum)(counts) > profile.train_images
    ):
        return f"{name} reports class counts that do not add up."
    if name in members and members[name].counts != profile.counts:
        return f"{name} has other images than it enrolled with. Restore its state folder."
    if (classes or progress.round) and (
        unknown := [n for key, n in profile.classes.items() if key not in classes]
    ):
        return (
            f"{name} brings classes that this run does not have: {listing(unknown)}. Start a "
            "new run, with data.classes or data.aliases if need be."
        )
    for other in other_windows(profile, progress, traits):
        if not (profile.window_is_set and other.window_is_set):
            return _about_windows(profile, other)
    return next(filter(None, (_mismatch(profile, other, traits) for other in peers)), None)


def _about_windows(profile: Profile, other: Profile) -> str:
    assert profile.window and other.window
    both = min(profile.window + other.window), max(profile.window + other.window)
    return (
        f"{profile.name} scales its deep images by the window {as_text(profile.window)}, and "
        f"{other.name} by {as_text(other.window)}, so one value would look different at the two. "
        f"Set data.window={as_text(both)}. If their scales really differ, have each owner set "
        "`window` in site.yaml."
    )


def _mismatch(profile: Profile, other: Profile, traits: Traits) -> str | None:
    """How two clients' models differ, if in a way that matters. Their precision may."""
    mine = profile.blueprint
    both = f"{profile.name} and {other.name}"
    theirs = other.blueprint.model_copy(update={"precision": mine.precision})
    if profile.simulated != other.simulated:
        return f"{both} must both have, or both lack, their own data."
    if mine.name == theirs.name and mine.weights_digest != theirs.weights_digest:
        return f"{profile.name} has other pretrained weights than {other.name}. Use one copy."
    if profile.feature_dim != other.feature_dim:
        return f"{both} differ in feature width. Set model.features."
    if traits.needs_one_model and mine != theirs:
        return f"{both} differ in image shape. Set data.image-size."
    return None


def other_windows(profile: Profile, progress: Progress, traits: Traits) -> list[Profile]:
    """The members whose window is not this one's."""
    if profile.window is None or traits.sends_nothing:
        return []
    (low, high) = profile.window
    others = progress.members.values()
    return [
        other
        for other in others
        if other.window and other.name != profile.name
        if max(abs(other.window[0] - low), abs(other.window[1] - high)) > SAME_WINDOW * (high - low)
    ]


def label_map(progress: Progress, request: Request) -> dict[str, str]:
    data = request.settings.data
    members = progress.members.values()
    classes: dict[str, str] = {}
    for member in members:
        for key, name in member.classes.items():
            classes[key] = max(name, classes.get(key, name))
    for name in data.classes:
        if name not in classes:
            classes[class_key(name, data)] = spelling(name, data)
    if not progress.learners:
        raise InputError(
            "No site has labelled training images. Check their folders, or wait for more with "
            "clients=N."
        )
    if len(classes) < 2 and not (request.traits.label_free or (classes and data.is_multi_label)):
        raise InputError(
            f"The sites hold one class, {listing(classes.values())}, and a classifier needs "
            "two. Check their folders, wait for more with clients=N, or set data.classes."
        )
    aimed_classes(request.settings.target, data, classes)
    normal_class(request.settings.target, data, classes)
    return {key: classes[key] for key in sorted(classes, key=natural_order)}


def check_something_is_shared(progress: Progress, request: Request) -> None:
    shared = any(
        request.settings.privacy.is_noisy or any(member.sharing.values())
        for member in progress.members.values()
    )
    if request.traits.shares_only_statistics and not shared:
        raise InputError(nothing_shared(request.settings.data.share_minimum))


class Roster:
    def __init__(self, grid: Grid, request: Request, progress: Progress) -> None:
        self.grid = grid
        self.request = request
        self.progress = progress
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
        known = set(self.progress.members)
        told = None
        started = reminded = time.monotonic()
        while True:
            self._poll(strict=not known or self.progress.is_simulated)
            least = self.settings.quorum if isinstance(self.settings.quorum, int) else 1
            wanted = len(known) or self._fixed or self.settings.clients or least
            present = len(known & set(self.nodes)) if known else len(self.nodes)
            waited = time.monotonic() - started
            if (awaited := sorted((known or admitted_names()) - set(self.nodes))) != told:
                announce.waiting("enrolment", awaited)
                told = awaited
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
        return max(self.settings.wait, self.settings.deadline or SITE_DEADLINE)

    def refresh(self) -> None:
        """Between rounds, let new and restarted sites in, without waiting for any."""
        if not self.progress.is_simulated:
            self._poll(strict=False)

    def _poll(self, strict: bool) -> None:
        """Ask new nodes to enrol, and admit those that have answered.

        With `strict`, a node that cannot enrol stops the run; otherwise it is asked again.
        """
        self._online = set(self.grid.get_node_ids())
        now = time.monotonic()
        busy = {*self.nodes.values(), *self._waiting.values()}
        new = [n for n in sorted(self._online - busy) if self._ask_after.get(n, 0) <= now]
        self._awaited.send([Message(pack(self.request), n, MessageType.QUERY) for n in new])
        members = self.progress.members
        known = len(self.progress.members)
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
        profile = enrolment.profile
        members = self.progress.members
        if enrolment.clients and (profile is None or profile.simulated):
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
        members[profile.name] = profile
        self.nodes[profile.name] = node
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
