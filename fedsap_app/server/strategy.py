"""The base Strategy: the hooks that a method fills in, and Flower's interface on top of them."""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from statistics import fmean
from typing import ClassVar

import numpy as np
import torch
from flwr.app import ArrayRecord, ConfigRecord, Message, MessageType, MetricRecord
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Result, Strategy

from fedsap_app.common.seeds import derive
from fedsap_app.common.tensors import Tensors
from fedsap_app.config.loading import override
from fedsap_app.config.methods import METHODS
from fedsap_app.config.schema import Settings
from fedsap_app.evaluation.scores import Scores
from fedsap_app.models.blueprint import Blueprint
from fedsap_app.models.network import Network, build_network
from fedsap_app.models.weights import locate_weights
from fedsap_app.protocol.checks import Update, check_outcome, read_body, read_upload
from fedsap_app.protocol.events import say
from fedsap_app.protocol.messages import Outcome, Request, Task, pack, to_record
from fedsap_app.runs.folder import RunFolder, new_run_name
from fedsap_app.runs.progress import Profile, Progress
from fedsap_app.runs.resolving import resolve
from fedsap_app.runs.summary import mean_scores
from fedsap_app.server.driver import Rounds
from fedsap_app.training.learner import Learner


class Method(Strategy):
    """A federated method. With no hook overridden, clients train alone.

    `out` is the run folder, new by default. With `resume`, it is an existing one to continue.
    All of a method's memory is in `state`, which is checkpointed after every round.
    """

    name: ClassVar[str] = "local"
    learner: ClassVar[type[Learner]] = Learner

    def __init__(
        self, settings: Settings | None = None, out: str | Path | None = None, resume: bool = False
    ) -> None:
        settings = settings or Settings(method=self.name)
        if settings.method in METHODS:
            settings = override(settings, {"method": self.name})
        self.settings = resolve(settings)
        self.resume = resume
        self.folder = RunFolder.at(out or "") if resume else RunFolder.fresh(out, settings.method)
        self.progress = Progress(experiment=new_run_name(settings.method))
        self.state: Tensors = {}
        self.nodes: dict[str, int] = {}
        self.scores: dict[str, Scores] = {}  # From the latest exchange.
        self.sampled_scores: list[Scores] = []  # Of the clients that went on to train in it.
        self.durable: dict[str, str] = {}  # The snapshots that the checkpoint on disk needs.
        self._asked: dict[int, tuple[str, Task]] = {}
        self._accepted: dict[int, tuple[Outcome, Update]] = {}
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

    def conclude(self, state: Tensors) -> dict[str, object]:
        """After the last round: what to add to `summary.json`, under `findings`."""
        return {}

    def cohort(self, server_round: int) -> list[str]:
        """The clients that train in a round. Seed and round decide, so a resume draws the same."""
        names = list(self.progress.members)
        random = np.random.default_rng(derive(self.settings.seed, "cohort", server_round))
        chosen = random.permutation(len(names))[: self.settings.cohort_size(len(names))]
        return [names[index] for index in sorted(chosen)]

    # What the hooks can build on.

    @property
    def num_classes(self) -> int:
        return len(self.progress.classes)

    @property
    def feature_dim(self) -> int:
        return self._any_member().feature_dim

    @property
    def blueprint(self) -> Blueprint:
        return self._any_member().blueprint

    def size_of(self, client: Profile) -> int:
        """The images that a client trains on, and so its weight in an average."""
        return max(client.train_images, 1)

    def fresh_network(self) -> Network:
        """The common starting point, for methods that share weights."""
        blueprint = self.blueprint
        weights = (
            None
            if blueprint.frozen
            else locate_weights(blueprint.name, self.settings.model.weights)
        )
        torch.default_generator.manual_seed(derive(self.settings.seed, "start"))
        return build_network(blueprint, self.num_classes, weights)

    def request(self) -> Request:
        experiment, folder = self.progress.experiment, str(self.folder.path)
        return Request(settings=self.settings, experiment=experiment, run_folder=folder)

    # Flower's interface. The messages of `configure_train` and `configure_evaluate` travel in one
    # exchange: message t evaluates the result of round t − 1 when that is due, then trains.

    def start(
        self,
        grid: Grid,
        initial_arrays: ArrayRecord | None = None,
        num_rounds: int | None = None,
        timeout: float | None = None,
        train_config: ConfigRecord | None = None,
        evaluate_config: ConfigRecord | None = None,
        evaluate_fn: Callable[[int, ArrayRecord], MetricRecord | None] | None = None,
    ) -> Result:
        """Run to the end. `num_rounds` and `timeout` replace the settings `rounds` and `deadline`.

        `initial_arrays` replace the like-named parts of the initial state. The two configs reach
        the ClientApp as the record `extra`, for mods to read.
        """
        given = {"rounds": num_rounds, "deadline": timeout}
        self.settings = override(self.settings, {k: v for k, v in given.items() if v}).pinned()
        extras = (train_config or ConfigRecord(), evaluate_config or ConfigRecord())
        return Rounds(self, grid, *extras, evaluate_fn).run(initial_arrays or ArrayRecord())

    def summary(self) -> None:
        settings, progress = self.settings, self.progress
        say(
            f"{settings.method}: {len(progress.members)} clients, {self.num_classes} classes, "
            f"{', '.join(settings.model.name)} on "
            f"{' and '.join(sorted({member.device for member in progress.members.values()}))}."
        )

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        """Messages for the round's cohort."""
        self._asked, self._accepted = {}, {}
        closing = server_round > self.settings.num_rounds
        names = [] if closing else self.cohort(server_round)
        return self._messages(names, server_round, arrays, config, train=True)

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        """Messages for the clients that sit the round out, when an evaluation is due."""
        due = self.settings.evaluates(server_round - 1)
        names = [name for name, node in self.nodes.items() if due and node not in self._asked]
        return self._messages(names, server_round, arrays, config, train=False)

    def accept(self, node: int, reply: Message) -> Message:
        """Admit a reply to the aggregation, or raise `Rejected`."""
        name, task = self._asked[node]
        outcome = read_body(reply, Outcome)
        check_outcome(outcome, task.train, task.evaluate, self.num_classes)
        if self._template is None:
            self._template = self.upload_template()
        tensors = read_upload(reply, self._template if task.train else {})
        update = Update(self.progress.members[name], tensors)
        if task.train:
            self.check_upload(update)
        self._accepted[node] = outcome, update
        return reply

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord, MetricRecord]:
        trained = [pair for pair in self._in_order(replies) if pair[0].snapshot]
        if trained:
            torch.default_generator.manual_seed(derive(self.settings.seed, "server", server_round))
            self.state = self.aggregate(self.state, [update for _, update in trained])
        self.progress.snapshots |= {u.client.name: o.snapshot for o, u in trained if o.snapshot}
        metrics = [outcome.metrics for outcome, _ in trained]
        names = sorted({name for each in metrics for name in each})
        combined = MetricRecord()
        for name in names:
            combine = sum if name.startswith("count/") else fmean
            combined[name] = combine([each[name] for each in metrics if name in each])
        return to_record(self.broadcast(self.state)), combined

    def aggregate_evaluate(self, server_round: int, replies: Iterable[Message]) -> MetricRecord:
        scored = [(u.client.name, o.scores, o) for o, u in self._in_order(replies) if o.scores]
        self.sampled_scores = [scores for _, scores, outcome in scored if outcome.snapshot]
        everyone = self.settings.evaluates(server_round)
        self.scores = {name: scores for name, scores, _ in scored if everyone}
        return MetricRecord(
            {
                f"{measure}/{rule}": value
                for measure, by_rule in mean_scores(self.scores.values()).items()
                for rule, value in by_rule.items()
                if value is not None
            }
        )

    def _in_order(self, replies: Iterable[Message]) -> list[tuple[Outcome, Update]]:
        senders = {reply.metadata.src_node_id for reply in replies} & set(self._accepted)
        nodes = (self.nodes.get(name) for name in self.progress.members)
        return [self._accepted[node] for node in nodes if node in senders]

    def _messages(
        self,
        names: list[str],
        server_round: int,
        arrays: ArrayRecord,
        extra: ConfigRecord,
        train: bool,
    ) -> list[Message]:
        common = Task(
            **dict(self.request()),
            round=server_round,
            learner=f"{self.learner.__module__}:{self.learner.__qualname__}",
            classes=self.progress.classes,
            snapshot=None,
            evaluate=self.settings.evaluates(server_round - 1)
            or (train and self.settings.evaluates_sampled(server_round - 1)),
            train=train,
            closing=server_round > self.settings.num_rounds,
            loss_weights=self.loss_weights(server_round) if train else {},
        )
        messages = []
        members, snapshots = self.progress.members, self.progress.snapshots
        # The largest first, so that no worker is left with a long task at the end of a round.
        for name in sorted(names, key=lambda name: -self.size_of(members[name])):
            if (node := self.nodes.get(name)) is None:
                continue
            kept = {"snapshot": snapshots.get(name), "durable": self.durable.get(name)}
            task = common.model_copy(update=kept)
            self._asked[node] = name, task
            own = to_record(self.personal(self.state, name))
            content = pack(task, ArrayRecord({**arrays, **own}) if own else arrays)
            if extra:
                content["extra"] = extra
            kind = MessageType.TRAIN if train else MessageType.EVALUATE
            messages.append(Message(content, node, kind, group_id=str(server_round)))
        return messages

    def _any_member(self) -> Profile:
        return next(iter(self.progress.members.values()))
