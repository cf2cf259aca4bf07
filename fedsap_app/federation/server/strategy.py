"""The base Strategy: from the server's state to messages, and from replies to the next state."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from statistics import fmean
from typing import ClassVar

import numpy as np
import torch
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Strategy

from fedsap_app.common.errors import InputError
from fedsap_app.common.events import say, warn
from fedsap_app.common.seeds import derive
from fedsap_app.common.tensors import Tensors
from fedsap_app.config import plugins
from fedsap_app.config.registry import METHODS, Traits, load_method
from fedsap_app.config.schema import PART_ROUNDS, Configured, Settings
from fedsap_app.federation.messages import Request, Task, Update, to_record, to_tensors
from fedsap_app.federation.server.dispatcher import EVERYONE, Dispatcher, UploadForm, pooled_counts
from fedsap_app.federation.server.membership import removed_names, without_sites
from fedsap_app.federation.server.speed import SpeedPlan
from fedsap_app.models.blueprint import Blueprint
from fedsap_app.models.network import Network, build_network
from fedsap_app.models.tuning import blocks_for
from fedsap_app.models.weights import locate_weights
from fedsap_app.privacy.secure_sum import TOTAL, Totals
from fedsap_app.prototypes.parts import feature_count
from fedsap_app.results.folder import RunFolder, new_run_name
from fedsap_app.results.measures import Scores
from fedsap_app.results.progress import Profile, Progress
from fedsap_app.results.summary import mean_scores
from fedsap_app.training.learner import Learner
from fedsap_app.training.tasks import TASKS


class BaseStrategy(Configured, Traits, Strategy):
    """A method's server side.

    It never waits and writes no checkpoint: `Driver`, or Flower's own loop, calls it.
    """

    learner: ClassVar[type[Learner]] = Learner
    # The hooks can build on these, which are known once the clients have enrolled.
    num_classes: int  # The outputs of a network: with several labels, two for each.
    feature_dim: int
    blueprint: Blueprint
    dispatcher: Dispatcher

    def __init__(self, settings: Settings, folder: RunFolder) -> None:
        Traits.__init__(self, **vars(Traits.of(type(self))))
        self.settings = settings
        self.folder = folder
        self.task = TASKS[settings.data.task]
        self.progress = Progress(
            experiment=new_run_name(settings.method), method=settings.method, revision=self.revision
        )
        self.state: Tensors = {}  # All that the method remembers.
        self.scores: dict[str, Scores] = {}  # From the latest evaluation of everyone.
        self.sampled_scores: list[Scores] = []  # Of the clients that train next.

    # The hooks.

    def initial_state(self) -> Tensors:
        """All that the method remembers, as named tensors. They are checkpointed every round."""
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
        """Return what to add to `summary.json`, under `findings`, after the last round."""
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

    def fresh_network(self) -> Network:
        """The common starting point, for methods that share weights."""
        blueprint = self.blueprint
        local = self.settings.model.weights
        weights = None if blueprint.frozen else locate_weights(blueprint.name, local)
        torch.default_generator.manual_seed(derive(self.settings.seed, "start"))
        return build_network(blueprint, self.num_classes, weights)

    # Flower's interface.

    def summary(self) -> None:
        members = self.progress.members.values()
        models = ", ".join(self.settings.model.name)
        devices = " and ".join(sorted({member.device for member in members}))
        clients = "1 client" if len(members) == 1 else f"{len(members)} clients"
        held = f"{clients}, {len(self.progress.classes)} classes, {models} on {devices}"
        say(f"{self.settings.method}: {held if members else models}.")

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> list[Message]:
        """Send the round's cohort `arrays` and this round's loss weights."""
        weights = self.loss_weights(server_round)
        task = self.dispatcher.new_task(server_round, train=True, loss_weights=weights)
        arrays = arrays or to_record(self.broadcast(self.state))
        cohort = self.cohort(server_round)
        return self.dispatcher.ask_for_uploads(cohort, task, upload_form(self), arrays, config)

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord, MetricRecord]:
        """Move the state on, and return what clients receive next, and their mean metrics."""
        dispatcher = self.dispatcher
        progress = self.progress
        asked = len(dispatcher.uploading)
        form = dispatcher.form
        trained = dispatcher.usable(replies, dispatcher.uploading)
        if form.is_masked and len(trained) < asked:  # `Driver` asks again instead.
            warn(f"Round {server_round} is lost: without every site's reply, no masks cancel.")
            trained = []
        updates = [update for _, update in trained]
        torch.default_generator.manual_seed(derive(self.settings.seed, "server", server_round))
        if updates and form.totals:
            total, kept = dispatcher.total(updates, self.state)
            self.state = self.aggregate(self.state, [total]) | kept
        elif updates:
            self.state = self.aggregate(self.state, updates)
        if updates and form.is_masked:
            progress.note_exposure([update.client for update in updates], self)
        progress.round = server_round
        progress.score_counts = None
        progress.snapshots |= {u.client.name: o.snapshot for o, u in trained if o.snapshot}
        metrics = _combined([outcome.metrics for outcome, _ in trained])
        return to_record(self.broadcast(self.state)), metrics

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> list[Message]:
        """Ask for the round's result to be scored, if that is due. The last one writes models."""
        settings = self.settings
        progress = self.progress
        is_last = server_round >= settings.num_rounds
        names: Iterable[str] = ()
        if settings.evaluates(server_round):
            names = progress.members if is_last else progress.learners
        elif settings.evaluates_sampled(server_round):
            names = self.cohort(server_round + 1)
        task = self.dispatcher.new_task(server_round + 1, evaluate=True, closing=is_last)
        arrays = arrays or to_record(self.broadcast(self.state))
        if is_last:
            arrays = ArrayRecord({**arrays, **to_record(pooled_counts(progress))})
        if is_last and not progress.is_simulated:
            task.removed = sorted(removed_names())
            if not self.sends_nothing:
                task.sites = [*progress.learners, *progress.removed]
        return self.dispatcher.ask_for_scores(names, task, arrays, config)

    def aggregate_evaluate(self, server_round: int, replies: Iterable[Message]) -> MetricRecord:
        scored = self.dispatcher.usable(replies, self.dispatcher.evaluating)
        scores = {update.client.name: o.scores for o, update in scored if o.scores}
        self.scores = scores if self.settings.evaluates(server_round) else {}
        if self.settings.evaluates_sampled(server_round):
            self.sampled_scores = [scores[n] for n in self.cohort(server_round + 1) if n in scores]
        metrics = MetricRecord()
        for measure, by_rule in mean_scores(self.scores.values()).items():
            for rule, value in by_rule.items():
                if value is not None:
                    metrics[f"{measure}/{rule}"] = value
        return metrics

    # What a loop calls before the first round.

    def continue_from(self, saved: Progress, removed: Collection[str]) -> None:
        """Take over a checkpoint's progress. Raises `InputError` if another method made it."""
        ours = self.settings.method
        theirs = saved.method
        is_heir = theirs in METHODS and isinstance(self, load_method(theirs))
        if ours != theirs and not (saved.may_be_subclass and is_heir):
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
        if removed:
            self.progress, self.settings = without_sites(
                self.progress, self.settings, self, removed
            )

    def begin(
        self,
        nodes: Mapping[str, int],
        arrays: ArrayRecord,
        saved: Tensors | None = None,
        removed: Collection[str] = (),
        speed: SpeedPlan | None = None,
    ) -> None:
        """Settle what depends on the clients, once they have enrolled, and set the state."""
        progress = self.progress
        first = next(iter(self.progress.members.values()))
        self.settings = settings = _settled(self.settings, self, progress, speed)
        self.blueprint = first.blueprint.tuned_in(settings.model.tuned_blocks)
        self.num_classes = self.task.outputs(len(progress.classes))
        self.feature_dim = first.feature_dim
        if self.blueprint.has_parts:
            self.feature_dim = feature_count(self.blueprint.token_dim, self.num_classes)
            self.part_rounds = 0 if self.trains_alone else PART_ROUNDS
        blank = Task(
            **dict(request_of(self)),
            learner=plugins.register(self.learner),
            options=plugins.register(self.Options),
            classes=progress.classes,
            hold=bool(speed and speed.holds_snapshots),
            removals=progress.purged,
        )
        self.dispatcher = Dispatcher(
            blank, progress, nodes, self.size_of, lambda name: self.personal(self.state, name)
        )
        torch.set_num_threads(settings.num_threads)
        torch.default_generator.manual_seed(derive(settings.seed, "server", 0))
        if saved is None:
            self.state = self.initial_state() | to_tensors(arrays)
            return
        for name in removed:  # A total cannot be taken apart, so it goes as a whole.
            saved = {key: tensor for key, tensor in saved.items() if not key.startswith(TOTAL)}
            saved = self.forget(saved, EVERYONE if settings.privacy.is_on else name)
        self.state = saved


def request_of(strategy: BaseStrategy) -> Request:
    """What asks a node to enrol in the strategy's run."""
    return Request(
        settings=strategy.settings,
        traits=Traits.of(type(strategy)),
        experiment=strategy.progress.experiment,
        run_folder=str(strategy.folder.path),
    )


def upload_form(strategy: BaseStrategy) -> UploadForm:
    """The form of the uploads that the strategy expects next."""
    settings = strategy.settings
    template = strategy.upload_template()
    totals = None
    if settings.privacy.is_on and template:
        shape = list(strategy.progress.classes), strategy.feature_dim, settings.releases_matrix
        totals = Totals(settings.privacy, template, strategy.learner.pooling, *shape)
    return UploadForm(template, strategy.check_upload, totals)


def _settled(
    settings: Settings, traits: Traits, progress: Progress, speed: SpeedPlan | None
) -> Settings:
    """The settings with a value for each default that depends on the clients."""
    members = progress.members.values()
    defaults: dict[str, object] = {}
    if progress.is_simulated:
        defaults["clients"] = len(members)
    if speed and settings.together is None:  # Rounding depends on it, so a resume keeps it.
        defaults["together"] = speed.together
    if settings.alone is None:
        is_wanted = progress.has_named_sites(settings) or settings.model.is_frozen
        is_same = traits.trains_alone or (traits.closed_form and len(members) == 1)
        defaults["alone"] = is_wanted and not (is_same or traits.label_free)
    if settings.model.rank and not settings.model.tuned_blocks:
        blocks = blocks_for(member.device for member in members)
        defaults["model"] = settings.model.model_copy(update={"tuned_blocks": blocks})
    is_masked = any(member.mask_key for member in members)
    return settings.model_copy(update=defaults).with_secure_sum(is_masked)


def _combined(metrics: Sequence[Mapping[str, float]]) -> MetricRecord:
    """The clients' mean of each metric, or their sum if its name begins with count/."""
    combined = MetricRecord()
    for name in sorted({name for each in metrics for name in each}):
        combine = sum if name.startswith("count/") else fmean
        combined[name] = combine([each[name] for each in metrics if name in each])
    return combined
