"""The base Strategy: from the server's state to messages, and from replies to the next state."""

import secrets
from collections.abc import Collection, Iterable, Mapping, Sequence
from statistics import fmean
from typing import Any, ClassVar

import numpy as np
import torch
from flwr.app import ArrayRecord, ConfigRecord, Message, MessageType, MetricRecord
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Strategy

from fedsap_app.common.errors import InputError, RunError, listing
from fedsap_app.common.seeds import derive
from fedsap_app.common.tensors import Tensors
from fedsap_app.config import plugins
from fedsap_app.config.configured import Configured
from fedsap_app.config.registry import METHODS, load_method
from fedsap_app.config.schema import PART_ROUNDS, Settings
from fedsap_app.config.traits import Traits
from fedsap_app.evaluation.scores import Scores
from fedsap_app.geometry.parts import feature_count
from fedsap_app.models.blueprint import Blueprint
from fedsap_app.models.network import Network, build_network
from fedsap_app.models.tuning import blocks_for
from fedsap_app.models.weights import locate_weights
from fedsap_app.privacy.cohort import Cohort, noise_divisors
from fedsap_app.privacy.totals import TOTAL, Totals
from fedsap_app.protocol.checks import (
    Rejected,
    Update,
    check_outcome,
    check_values,
    read_body,
    read_upload,
)
from fedsap_app.protocol.events import say, warn
from fedsap_app.protocol.messages import (
    CALL_COUNTS,
    SCORE_COUNTS,
    Outcome,
    Request,
    Task,
    pack,
    to_record,
    to_tensors,
)
from fedsap_app.runs.folder import RunFolder, new_run_name
from fedsap_app.runs.progress import Profile, Progress
from fedsap_app.runs.summary import mean_scores
from fedsap_app.server.conditions import Conditions
from fedsap_app.server.names import removed_names
from fedsap_app.server.removal import without_sites
from fedsap_app.tasks.kinds import TASKS
from fedsap_app.tasks.task import LearningTask
from fedsap_app.tasks.thresholds import BINS
from fedsap_app.training.learner import Learner

EVERYONE = "all sites"  # The client that a total stands as.


class BaseStrategy(Configured, Traits, Strategy):
    """It never waits and writes no checkpoint: `Driver`, or Flower's own loop, calls it."""

    learner: ClassVar[type[Learner]] = Learner
    stackable = False  # One plain fit, whose losses are the same function at every client.

    def __init__(self, settings: Settings, folder: RunFolder) -> None:
        self.settings, self.folder = settings, folder
        self.progress = Progress(
            experiment=new_run_name(settings.method), method=settings.method, revision=self.revision
        )
        self.state: Tensors = {}  # All that the method remembers.
        self.nodes: Mapping[str, int] = {}  # The node of each client that can be reached.
        self.conditions = Conditions()
        self.scores: dict[str, Scores] = {}  # From the latest evaluation of everyone.
        self.sampled_scores: list[Scores] = []  # Of the clients that train next.
        self._training: dict[int, str] = {}  # Who has been asked, by node.
        self._evaluating: dict[int, str] = {}
        self._checked: dict[int, tuple[Outcome, Update]] = {}
        self._template: Tensors | None = None

    # The hooks.

    def initial_state(self) -> Tensors:
        return {}

    def broadcast(self, state: Tensors) -> Tensors:
        """What clients receive."""
        return state

    def personal(self, state: Tensors, client: str) -> Tensors:
        """What one client receives in addition, or instead where the names are the same."""
        return {}

    def loss_weights(self, server_round: int) -> dict[str, float]:
        """The weight of each term in the learner's `losses`."""
        return {}

    def upload_template(self) -> Tensors:
        """Tensors with the names, shapes and dtypes that an upload must have."""
        return {}

    def check_upload(self, update: Update) -> None:
        """Raise `Rejected` if an upload of the right form is implausible."""

    def aggregate(self, state: Tensors, updates: Sequence[Update]) -> Tensors:
        """The next state. `updates` are checked, and ordered by client id."""
        return state

    def forget(self, state: Tensors, client: str) -> Tensors:
        """The state without what it keeps for a site that was removed."""
        return state

    def conclude(self, state: Tensors) -> dict[str, object]:
        """After the last round: what to add to `summary.json`, under `findings`."""
        return {}

    def cohort(self, server_round: int) -> list[str]:
        """The clients that train in a round. Seed and round decide, so a resume draws the same."""
        names = self.progress.learners
        random = np.random.default_rng(derive(self.settings.seed, "cohort", server_round))
        chosen = random.permutation(len(names))[: self.settings.cohort_size(len(names))]
        return [names[index] for index in sorted(chosen)]

    def size_of(self, client: Profile) -> int:
        """The images that a client trains on, and so its weight in an average."""
        return max(client.train_images, 1)

    # What the hooks can build on.

    @property
    def task(self) -> LearningTask:
        return TASKS[self.settings.data.task]

    @property
    def num_classes(self) -> int:
        """The outputs of a network: with several labels, two for each."""
        return self.task.outputs(len(self.progress.classes))

    @property
    def feature_dim(self) -> int:
        if self.blueprint.has_parts:
            return feature_count(self.blueprint.token_dim, self.num_classes)
        return next(iter(self.progress.members.values())).feature_dim

    @property
    def blueprint(self) -> Blueprint:
        planned = next(iter(self.progress.members.values())).blueprint
        return planned.tuned_in(self.settings.model.tuned_blocks)

    @property
    def part_rounds(self) -> int:
        return PART_ROUNDS if self.blueprint.has_parts and not self.trains_alone else 0

    @property
    def heard(self) -> list[str]:
        """The clients that have taken part in a round after those."""
        snapshots, first = self.progress.snapshots, self.part_rounds + 1
        rounds = {name: int(snapshot.partition("-")[0]) for name, snapshot in snapshots.items()}
        return [name for name in self.progress.learners if rounds.get(name, 0) >= first]

    def fresh_network(self) -> Network:
        """The common starting point, for methods that share weights."""
        blueprint, local = self.blueprint, self.settings.model.weights
        weights = None if blueprint.frozen else locate_weights(blueprint.name, local)
        torch.default_generator.manual_seed(derive(self.settings.seed, "start"))
        return build_network(blueprint, self.num_classes, weights)

    # Flower's interface.

    def summary(self) -> None:
        members, models = self.progress.members.values(), ", ".join(self.settings.model.name)
        devices = " and ".join(sorted({member.device for member in members}))
        clients = "1 client" if len(members) == 1 else f"{len(members)} clients"
        held = f"{clients}, {len(self.progress.classes)} classes, {models} on {devices}"
        say(f"{self.settings.method}: {held if members else models}.")

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> list[Message]:
        """Send the round's cohort `arrays` and this round's loss weights."""
        self._training, self._template = (
            self._reachable(self.conditions.bound or self.cohort(server_round)),
            None,
        )
        task = self._new_task(
            server_round, train=True, loss_weights=self.loss_weights(server_round)
        )
        if self.masks_uploads:
            task.cohort = self._secure_cohort(list(self._training.values()))
            # Nothing would mask a lone upload.
            self._training = self._training if len(task.cohort.keys) > 1 else {}
        return self._messages(self._training, task, arrays, config)

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord, MetricRecord]:
        """Move the state on, and return what clients receive next, and their mean metrics."""
        asked = self._training
        trained, self._training = self._usable(replies, asked), {}
        if self.masks_uploads and len(trained) < len(asked):  # `Driver` asks again instead.
            warn(f"Round {server_round} is lost: without every site's reply, no masks cancel.")
            trained = []
        if trained:
            torch.default_generator.manual_seed(derive(self.settings.seed, "server", server_round))
            self.state = self._aggregated([update for _, update in trained])
        self.progress.round, self.progress.score_counts = server_round, None
        self.progress.snapshots |= {u.client.name: o.snapshot for o, u in trained if o.snapshot}
        metrics, combined = [outcome.metrics for outcome, _ in trained], MetricRecord()
        for name in sorted({name for each in metrics for name in each}):
            combine = sum if name.startswith("count/") else fmean
            combined[name] = combine([each[name] for each in metrics if name in each])
        return to_record(self.broadcast(self.state)), combined

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> list[Message]:
        """Ask for the round's result to be scored, if that is due. The last one writes models."""
        settings = self.settings
        closing = server_round >= settings.num_rounds
        everyone = self.progress.members if closing else self.progress.learners
        is_due = settings.evaluates(server_round)
        self._evaluating = self._reachable(
            everyone if is_due else self._sampled_after(server_round)
        )
        task = self._new_task(server_round + 1, evaluate=True, closing=closing)
        if closing and not self.progress.mode.fixed_clients:
            task.sites = [*self.progress.learners, *self.progress.removed] * (
                not self.sends_nothing
            )
            task.removed = sorted(removed_names())
        if closing and (counts := self._pooled_counts()):
            arrays = arrays or to_record(self.broadcast(self.state))
            arrays = ArrayRecord({**arrays, **to_record(counts)})
        return self._messages(self._evaluating, task, arrays, config)

    def aggregate_evaluate(self, server_round: int, replies: Iterable[Message]) -> MetricRecord:
        scored, self._evaluating = self._usable(replies, self._evaluating), {}
        scores = {update.client.name: o.scores for o, update in scored if o.scores}
        self.scores = scores if self.settings.evaluates(server_round) else {}
        self.sampled_scores = [scores[n] for n in self._sampled_after(server_round) if n in scores]
        return MetricRecord(
            {
                f"{measure}/{rule}": value
                for measure, by_rule in mean_scores(self.scores.values()).items()
                for rule, value in by_rule.items()
                if value is not None
            }
        )

    # What a loop needs besides.

    def request(self) -> Request:
        return Request(
            settings=self.settings,
            traits=Traits.of(type(self)),
            experiment=self.progress.experiment,
            run_folder=str(self.folder.path),
        )

    def continue_from(self, saved: Progress) -> None:
        """Raises `InputError` if another method made it."""
        ours, theirs = self.settings.method, saved.method
        is_heir = (
            saved.may_be_subclass and theirs in METHODS and isinstance(self, load_method(theirs))
        )
        if ours != theirs and not is_heir:
            raise InputError(
                f"{self.folder.path} was trained by {theirs}, so {ours} cannot continue it. Resume "
                "with that method, or start a new run."
            )
        if saved.round and saved.revision != self.revision:
            warn(
                f"{ours} has changed since this run began, so its results mix two versions and "
                "may be worse than either. For figures to compare, start a new run."
            )
        self.progress = saved.model_copy(update={"method": ours, "may_be_subclass": False})

    def remove_sites(self, state: Tensors | None, names: Collection[str]) -> Tensors | None:
        """Returns the state without them, or None if the run starts over."""
        self.progress, self.settings = without_sites(self.progress, self.settings, self, names)
        if state is None or not self.progress.round:
            return None
        for name in names:  # A total cannot be taken apart, so it goes as a whole.
            state = {key: tensor for key, tensor in state.items() if not key.startswith(TOTAL)}
            state = self.forget(state, EVERYONE if self.settings.privacy.is_on else name)
        return state

    def take_counts(self, counts: Tensors) -> None:
        self.progress.score_counts = counts[SCORE_COUNTS].flatten().tolist()
        self.progress.call_counts = counts[CALL_COUNTS].flatten().tolist()

    def _pooled_counts(self) -> Tensors:
        counts, progress = {}, self.progress
        if scores := progress.score_counts:
            counts[SCORE_COUNTS] = torch.tensor(scores, dtype=torch.float64).view(2, -1, 2, BINS)
        if progress.score_counts is not None and (calls := progress.call_counts):
            counts[CALL_COUNTS] = torch.tensor(calls, dtype=torch.float64).view(-1, 2, 2)
        return counts

    def begin(
        self,
        nodes: Mapping[str, int],
        arrays: ArrayRecord,
        saved: Tensors | None,
        conditions: Conditions,
    ) -> None:
        """Once clients have enrolled: settle the defaults that depend on them, and the state."""
        settings, progress, self.nodes = self.settings, self.progress, nodes
        self._training, self._evaluating, self.conditions = {}, {}, conditions
        torch.set_num_threads(settings.num_threads)
        defaults: dict[str, Any] = (
            {"clients": len(progress.members)} if progress.mode.fixed_clients else {}
        )
        if settings.together is None:  # Rounding depends on it, so a resume must do the same.
            defaults["together"] = conditions.together
        if settings.alone is None:
            wanted = progress.has_named_sites(settings) or settings.model.is_frozen
            is_same = self.trains_alone or (self.closed_form and len(progress.members) == 1)
            defaults["alone"] = wanted and not (is_same or self.label_free)
        if settings.model.rank and not settings.model.tuned_blocks:
            blocks = blocks_for(member.device for member in progress.members.values())
            defaults["model"] = settings.model.model_copy(update={"tuned_blocks": blocks})
        is_masked = any(member.mask_key for member in progress.members.values())
        self.settings = settings.model_copy(update=defaults).with_secure_sum(is_masked)
        torch.default_generator.manual_seed(derive(settings.seed, "server", 0))
        self.state = self.initial_state() | to_tensors(arrays) if saved is None else saved

    def configure_counting(self, names: Iterable[str], arrays: ArrayRecord) -> list[Message]:
        """After the last round, ask for counts of held-out scores."""
        asked = self._reachable(names)
        task = self._new_task(self.progress.round + 1, count_scores=True)
        if self.settings.privacy.secure_sum:
            task.cohort = self._secure_cohort(list(asked.values()))
        return self._messages(asked, task, arrays, ConfigRecord())

    def check_reply(self, node: int, reply: Message) -> Message:
        """Raise `Rejected` unless the reply is a sound answer to what its node was asked."""
        trained, evaluated = node in self._training, node in self._evaluating
        outcome = read_body(reply, Outcome)
        check_outcome(outcome, trained, evaluated, self.progress.classes.values())
        if self._template is None:
            totals = self._totals()
            self._template = totals.template() if totals else self.upload_template()
        if bool(outcome.seal) != (trained and self.masks_uploads and self.seals_uploads):
            raise Rejected("its seal is not what was asked for")
        client = self.progress.members[self._training.get(node) or self._evaluating[node]]
        update = Update(client, read_upload(reply, self._template if trained else {}))
        if trained and not self.settings.privacy.is_on:
            self.check_upload(update)
        self._checked[node] = outcome, update
        return reply

    @property
    def masks_uploads(self) -> bool:
        """Then a round needs the reply of every client that it asks to train."""
        return bool(self.settings.privacy.secure_sum and self.upload_template())

    @property
    def seals_uploads(self) -> bool:
        """Of two real sites neither can drop out, so their sum needs no second exchange."""
        is_real = not self.progress.mode.fixed_clients
        return is_real and len(self.progress.learners) > 2 and self.conditions.seal_keys is not None

    def _secure_cohort(self, names: list[str]) -> Cohort:
        members, privacy = self.progress.members, self.settings.privacy
        keys = {name: key for name in names if (key := members[name].mask_key)}
        cohort = Cohort(attempt=secrets.token_hex(16), keys=keys, is_sealed=self.seals_uploads)
        if privacy.epsilon and privacy.shared_noise and self.progress.mode.fixed_clients:
            cohort.divisors = dict.fromkeys(keys, len(keys))
        elif privacy.epsilon:
            cohort.divisors = noise_divisors({name: members[name].reliance for name in keys})
        return cohort

    def _totals(self) -> Totals | None:
        if not (self.settings.privacy.is_on and (upload := self.upload_template())):
            return None
        shape = list(self.progress.classes), self.feature_dim, self.settings.releases_matrix
        return Totals(self.settings.privacy, upload, self.learner.pooling, *shape)

    def _aggregated(self, updates: list[Update]) -> Tensors:
        if not (totals := self._totals()):
            return self.aggregate(self.state, updates)
        uploads, progress = {u.client.name: u.tensors for u in updates}, self.progress
        tensors, kept = totals.combine(self.state, uploads, self.conditions.seal_keys or ())
        counts = dict.fromkeys(progress.classes, 10**12)
        everyone = updates[0].client.model_copy(update={"name": EVERYONE, "counts": counts})
        total = Update(everyone, tensors, tuple(uploads))
        if self.masks_uploads:
            shared = {u.client.name: self._classes_sent_by(u.client) for u in updates}
            progress.exposure = progress.exposure.after(shared, repeats=not self.closed_form)
        try:
            if not totals.is_noisy:
                check_values(total.tensors)
                self.check_upload(total)
        except Rejected as rejection:
            raise RunError(
                f"The sum from {listing(total.senders)} is implausible: {rejection}. Secure sums "
                "hide whose fault that is. Look at each site's log, then resume."
            ) from None
        return self.aggregate(self.state, [total]) | kept

    def _classes_sent_by(self, client: Profile) -> list[str]:
        sharing = client.sharing.items() if self.shares_class_statistics else ()
        return [self.progress.classes[key] for key, is_shared in sharing if is_shared]

    def _usable(
        self, replies: Iterable[Message], asked: Mapping[int, str]
    ) -> list[tuple[Outcome, Update]]:
        """The sound replies of the nodes `asked`, ordered by client id."""
        by_node, usable = {reply.metadata.src_node_id: reply for reply in replies}, []
        for node in (node for node in asked if node in by_node):
            try:
                if node not in self._checked:
                    self.check_reply(node, by_node[node])
                usable.append(self._checked[node])
            except Rejected as rejection:
                warn(f"Left {asked[node]} out: {rejection}")
        return usable

    def _sampled_after(self, done: int) -> list[str]:
        return self.cohort(done + 1) if self.settings.evaluates_sampled(done) else []

    def _reachable(self, names: Iterable[str]) -> dict[int, str]:
        wanted = set(names) & set(self.nodes) - self.conditions.absent
        return {self.nodes[name]: name for name in self.progress.members if name in wanted}

    def _new_task(self, server_round: int, **what: Any) -> Task:
        return Task(
            **dict(self.request()),
            round=server_round,
            learner=plugins.register(self.learner),
            options=plugins.register(self.Options),
            classes=self.progress.classes,
            snapshot=None,
            hold=self.conditions.holds_snapshots,
            removals=self.progress.purged,
            **what,
        )

    def _messages(
        self, asked: Mapping[int, str], task: Task, arrays: ArrayRecord, extra: ConfigRecord
    ) -> list[Message]:
        self._checked, progress, messages = {}, self.progress, []
        arrays = arrays or to_record(self.broadcast(self.state))
        kind = MessageType.TRAIN if task.train else MessageType.EVALUATE
        # The largest first, so that no worker is left with a long task at the end of a round.
        for node in sorted(asked, key=lambda node: -self.size_of(progress.members[asked[node]])):
            name = asked[node]
            kept = {
                "snapshot": progress.snapshots.get(name),
                "durable": self.conditions.durable.get(name),
            }
            own = to_record(self.personal(self.state, name))
            sent = ArrayRecord({**arrays, **own}) if own else arrays
            content = pack(task.model_copy(update=kept), sent)
            content["config"] = ConfigRecord({**extra, **content.config_records["config"]})
            messages.append(Message(content, node, kind, group_id=str(task.round)))
        return messages
