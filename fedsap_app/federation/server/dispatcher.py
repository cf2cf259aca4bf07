"""Writing each client's task, and checking its reply against what it was asked."""

import secrets
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from flwr.app import ArrayRecord, ConfigRecord, Message, MessageType

from fedsap_app.common.errors import RunError, listing
from fedsap_app.common.events import warn
from fedsap_app.common.tensors import Tensors
from fedsap_app.config.schema import Settings
from fedsap_app.data.names import aimed_classes
from fedsap_app.federation.messages import (
    CALL_COUNTS,
    SCORE_COUNTS,
    Outcome,
    Rejected,
    Task,
    Update,
    check_outcome,
    check_values,
    pack,
    read_body,
    read_upload,
    to_record,
)
from fedsap_app.privacy.cohort import Cohort, noise_divisors
from fedsap_app.privacy.secure_sum import Totals
from fedsap_app.prototypes.bank import Pooled
from fedsap_app.results.held_out import BINS, no_calls, no_counts
from fedsap_app.results.progress import Profile, Progress

EVERYONE = "all sites"  # The client that a total stands as.


@dataclass(frozen=True)
class UploadForm:
    """What an upload must look like. With `totals`, only the uploads' total can be checked."""

    template: Tensors
    check: Callable[[Update], None]
    totals: Totals | None = None

    @property
    def is_masked(self) -> bool:
        return bool(self.totals and self.totals.privacy.secure_sum)


@dataclass
class Dispatcher:
    """The Strategy's link to its clients. The defaults are those under Flower's own loop."""

    blank: Task  # What all tasks of the run have in common.
    progress: Progress
    nodes: Mapping[str, int]  # The node of each client that can be reached.
    size_of: Callable[[Profile], int]
    personal: Callable[[str], Tensors]
    # The driver sets these four.
    absent: set[str] = field(default_factory=set)  # Left out of this round's secure sum.
    bound: set[str] = field(default_factory=set)  # If any: the only sites that this sum may have.
    seal_keys: list[bytes] | None = None  # None in a loop that cannot ask for them.
    durable: Mapping[str, str] = field(default_factory=dict)  # What the checkpoint on disk needs.

    def __post_init__(self) -> None:
        self.uploading: dict[int, str] = {}  # Who has been asked for an upload, by node.
        self.evaluating: dict[int, str] = {}
        self._checked: dict[int, tuple[Outcome, Update]] = {}

    @property
    def seals_uploads(self) -> bool:
        """Whether uploads get seals. Of two real sites neither can drop out, so they need none."""
        is_real = not self.progress.is_simulated
        return is_real and len(self.progress.learners) > 2 and self.seal_keys is not None

    def new_task(self, server_round: int, **what: object) -> Task:
        return self.blank.model_copy(update={"round": server_round, **what})

    def ask_for_uploads(
        self,
        names: Iterable[str],
        task: Task,
        form: UploadForm,
        arrays: ArrayRecord,
        config: ConfigRecord,
    ) -> list[Message]:
        """Messages that ask for an upload. A secure sum of under two sites gets none."""
        self.uploading = self._reachable(self.bound or names)
        self.form = form
        self._is_training = task.train
        if form.is_masked:
            task.cohort = self._secure_cohort(self.uploading.values())
            if len(task.cohort.keys) < 2:
                self.uploading = {}
        return self._messages(self.uploading, task, arrays, config)

    def ask_for_scores(
        self, names: Iterable[str], task: Task, arrays: ArrayRecord, config: ConfigRecord
    ) -> list[Message]:
        self.evaluating = self._reachable(names)
        return self._messages(self.evaluating, task, arrays, config)

    def check_reply(self, node: int, reply: Message) -> Message:
        """Raise `Rejected` unless the reply is a sound answer to what its node was asked."""
        outcome = read_body(reply, Outcome)
        uploads = node in self.uploading
        trained = uploads and self._is_training
        evaluated = node in self.evaluating
        check_outcome(outcome, trained, evaluated, self.progress.classes.values())
        if bool(outcome.seal) != (uploads and self.form.is_masked and self.seals_uploads):
            raise Rejected("its seal is not what was asked for")
        client = self.progress.members[(self.uploading if uploads else self.evaluating)[node]]
        if not uploads:
            update = Update(client, read_upload(reply, {}))
        elif self.form.totals:
            update = Update(client, read_upload(reply, self.form.totals.template()))
        else:
            update = Update(client, read_upload(reply, self.form.template))
            self.form.check(update)
        self._checked[node] = outcome, update
        return reply

    def usable(
        self, replies: Iterable[Message], asked: dict[int, str]
    ) -> list[tuple[Outcome, Update]]:
        """The sound replies of the nodes `asked`, ordered by client id. This empties `asked`."""
        by_node = {reply.metadata.src_node_id: reply for reply in replies}
        usable = []
        for node, name in asked.items():
            try:
                if node in by_node:
                    if node not in self._checked:
                        self.check_reply(node, by_node[node])
                    usable.append(self._checked[node])
            except Rejected as rejection:
                warn(f"Left {name} out: {rejection}")
        asked.clear()
        return usable

    def total(self, updates: Sequence[Update], state: Tensors) -> tuple[Update, Tensors]:
        """Return one update for masked or noisy ones, and what the state must remember."""
        totals = self.form.totals
        uploads = {u.client.name: u.tensors for u in updates}
        assert totals is not None
        tensors, kept = totals.combine(state, uploads, self.seal_keys or ())
        counts = dict.fromkeys(self.progress.classes, 10**12)
        everyone = updates[0].client.model_copy(update={"name": EVERYONE, "counts": counts})
        total = Update(everyone, tensors, tuple(uploads))
        try:
            if not totals.privacy.is_noisy:
                check_values(tensors)
                self.form.check(total)
        except Rejected as rejection:
            raise RunError(
                f"The sum from {listing(uploads)} is implausible: {rejection}. Secure sums "
                "hide whose fault that is. Look at each site's log, then resume."
            ) from None
        return total, kept

    def _reachable(self, names: Iterable[str]) -> dict[int, str]:
        wanted = set(names) & set(self.nodes) - self.absent
        return {self.nodes[name]: name for name in self.progress.members if name in wanted}

    def _secure_cohort(self, names: Iterable[str]) -> Cohort:
        members = self.progress.members
        privacy = self.blank.settings.privacy
        keys = {name: key for name in names if (key := members[name].mask_key)}
        cohort = Cohort(attempt=secrets.token_hex(16), keys=keys, is_sealed=self.seals_uploads)
        if privacy.is_noisy and privacy.shared_noise and self.progress.is_simulated:
            cohort.divisors = dict.fromkeys(keys, len(keys))
        elif privacy.is_noisy:
            cohort.divisors = noise_divisors({name: members[name].reliance for name in keys})
        return cohort

    def _messages(
        self, asked: Mapping[int, str], task: Task, arrays: ArrayRecord, config: ConfigRecord
    ) -> list[Message]:
        self._checked, progress, messages = {}, self.progress, []
        kind = MessageType.TRAIN if task.train else MessageType.EVALUATE
        # The largest first, so that no worker is left with a long task at the end of a round.
        for node in sorted(asked, key=lambda node: -self.size_of(progress.members[asked[node]])):
            name = asked[node]
            snapshots = {
                "snapshot": progress.snapshots.get(name),
                "durable": self.durable.get(name),
            }
            own = to_record(self.personal(name))
            sent = ArrayRecord({**arrays, **own}) if own else arrays
            content = pack(task.model_copy(update=snapshots), sent)
            content["config"] = ConfigRecord({**config, **content.config_records["config"]})
            messages.append(Message(content, node, kind, group_id=str(task.round)))
        return messages


def counts_form(settings: Settings, classes: dict[str, str]) -> UploadForm:
    aimed = aimed_classes(settings.target, settings.data, classes)
    template = {SCORE_COUNTS: no_counts(len(aimed)), CALL_COUNTS: no_calls(len(classes))}
    totals = Totals(settings.privacy, template, lambda _: Pooled.SUM, list(classes))
    return UploadForm(template, _check_counts, totals if settings.privacy.is_on else None)


def _check_counts(update: Update) -> None:
    if any((counts < 0).any() for counts in update.tensors.values()):
        raise Rejected("its counts of scores are negative")


def keep_counts(progress: Progress, updates: Sequence[Update]) -> None:
    """Add the counts up, and put them where the checkpoint finds them."""

    def total(name: str) -> list[float]:
        counts = torch.stack([update.tensors[name] for update in updates])
        return counts.sum(0).round(decimals=6).flatten().tolist()

    progress.score_counts = total(SCORE_COUNTS)
    progress.call_counts = total(CALL_COUNTS)


def pooled_counts(progress: Progress) -> Tensors:
    """Return all sites' counts, as the closing task carries them."""
    counts = {}
    if scores := progress.score_counts:
        counts[SCORE_COUNTS] = torch.tensor(scores, dtype=torch.float64).view(2, -1, 2, BINS)
    if progress.score_counts is not None and (calls := progress.call_counts):
        counts[CALL_COUNTS] = torch.tensor(calls, dtype=torch.float64).view(-1, 2, 2)
    return counts
