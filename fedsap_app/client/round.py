"""What a client does with a task: rebuild itself from disk, evaluate, train, save and reply."""

import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import torch
from flwr.app import Message, RecordDict
from torch import Tensor

from fedsap_app.client import resident
from fedsap_app.client.delivery import save_model
from fedsap_app.client.failures import Diverged
from fedsap_app.client.site import IMAGES
from fedsap_app.client.sites import NodeConfig, kind_of
from fedsap_app.client.snapshots import Snapshots
from fedsap_app.common.errors import InputError
from fedsap_app.common.hardware import keep_freed_memory
from fedsap_app.common.seeds import derive
from fedsap_app.common.tensors import CPU, all_finite, moved, prefixed, under
from fedsap_app.config import plugins
from fedsap_app.config.schema import DEFAULT_ROUNDS
from fedsap_app.evaluation.scores import Gain, Scores
from fedsap_app.evaluation.scoring import evaluate, right_answers
from fedsap_app.geometry.pseudo_labels import REJECTED
from fedsap_app.inference.folder import save_encoder
from fedsap_app.models.blueprint import Blueprint
from fedsap_app.models.network import Network
from fedsap_app.models.planning import plan_alone
from fedsap_app.protocol.messages import (
    Outcome,
    Task,
    arrays_of,
    pack,
    to_record,
    to_tensors,
    unpack,
)
from fedsap_app.training.alone import AloneLearner
from fedsap_app.training.devices import choose_device, seed_torch
from fedsap_app.training.examples import ClientData
from fedsap_app.training.learner import Learner


class ClientRound:
    """Making one does all that the task asks up to training. Then come `train` and `reply`.

    Clients that are at work in one process at the same time each need another `copy`.
    """

    def __init__(self, message: Message, node: NodeConfig, copy: int = 0) -> None:
        self.task = task = unpack(message, Task)
        self.site, self.copy = kind_of(node).of(node, task), copy
        torch.set_num_threads(self.site.threads)
        keep_freed_memory()
        self.device = choose_device(self.site.device)
        self.blueprint = self.site.blueprint().tuned_in(task.settings.model.tuned_blocks)
        self.snapshots, self.outcome = Snapshots(self.site.state), Outcome()
        self.seconds: dict[str, float] = defaultdict(float)
        self._rebuild()
        self.learner.receive(moved(to_tensors(arrays_of(message)), self.device))
        if task.evaluate:
            with self._timed("evaluation_seconds"):
                self.outcome.scores = self._evaluate()
        if task.closing and self.outcome.scores:
            self._close(self.outcome.scores)
        if task.train or task.closing:
            with self._timed("snapshot_seconds"):
                self.snapshots.prune((task.snapshot, task.durable), task.round)
        if task.train and self.alone:
            seed_torch(self.training_seed, self.device)
            with self._timed("seconds"):
                self.alone.train({})

    @property
    def training_seed(self) -> int:
        return derive(self.site.settings.seed, "train", self.task.round, self.site.name)

    def train(self) -> Mapping[str, float]:
        seed_torch(self.training_seed, self.device)
        with self._timed("seconds"):
            metrics = self.learner.train(self.task.loss_weights) or {}
        if not isinstance(metrics, Mapping):
            raise InputError("The learner's train must return its metrics, as {'name': number}.")
        return {name: torch.as_tensor(v, dtype=torch.float64).item() for name, v in metrics.items()}

    def reply(self, metrics: Mapping[str, float]) -> RecordDict:
        """After training, this saves the snapshot and carries the upload."""
        if not self.task.train:
            return pack(self.outcome)
        with self._timed("seconds"):
            tensors = prefixed("up/", self.learner.upload())
        for prefix, learner in self._learners().items():
            tensors |= prefixed(f"kept/{prefix}", learner.snapshot())
        tensors, metrics = moved(tensors, CPU), {**metrics, **self._count_pseudo_labels()}
        upload, state = under("up/", tensors), under("kept/", tensors)
        losses = {"losses": torch.tensor(list(metrics.values()))}
        if not all_finite(under("own/", state) | prefixed("up/", upload) | losses):
            raise Diverged(
                "its training diverged (NaN or infinity). Start a new run with a lower train.lr."
            )
        with self._timed("snapshot_seconds"):
            durable = not self.site.venue.clients_in_run_folder
            self.outcome.snapshot = self.snapshots.save(self.task.round, state, durable)
        self.outcome.metrics = metrics | self.seconds
        return pack(self.outcome, to_record(upload))

    def _rebuild(self) -> None:
        task, settings = self.task, self.site.settings
        graphs = settings.train.graphs and task.traits.replayable
        train = settings.train.model_copy(update={"graphs": graphs})
        settings = settings.model_copy(update={"train": train})
        data, self.hidden_labels = self._data(self.site.state / IMAGES)
        network, options = (
            self._network("own", self.blueprint, not task.snapshot),
            plugins.load(task.options),
        )
        self.learner: Learner = plugins.load(task.learner)(network, data, settings)
        if options.typed_custom and issubclass(options, self.learner.Options):
            self.learner.options = settings.options(options)
        # A closed form has no rounds to train alone in, so `_finished_alone` makes up for them.
        self.alone = None if task.traits.closed_form else self._alone(fresh=not task.snapshot)
        for learner in self._learners().values():
            learner.round, learner.client = task.round, self.site.name
        if task.snapshot:
            with self._timed("snapshot_seconds"):
                saved = moved(self.snapshots.load(task.snapshot), self.device)
                for prefix, learner in self._learners().items():
                    learner.restore(under(prefix, saved))

    def _evaluate(self) -> Scores:
        task, site, data = self.task, self.site, self.learner.data
        if not len(data.train):  # Without labels there is no classifier to score.
            return Scores()
        common = self._data(site.common)[0] if task.closing and site.common else None
        self._seed("evaluate", task.round, site.name)
        network, rules = self.learner.classifier()
        scores = evaluate(network, rules, data, common, detailed=task.closing)
        site.after_scoring(self.learner, network, rules)
        if not task.closing:
            return scores
        scores.choices, right = self.learner.choices, right_answers(network, rules, data.test)
        site.keep_answers(right.tolist())
        if alone := self._finished_alone():
            self._seed("evaluate", task.round, site.name)
            solo, solo_rules = alone.classifier()
            scores.alone = evaluate(solo, solo_rules, data, common)
            theirs = right_answers(solo, solo_rules, data.test)
            scores.gain = Gain.of(right.tolist(), theirs.tolist()) if len(right) else None
        save_model(site, task, network, rules, scores, data)
        return scores

    def _alone(self, fresh: bool) -> Learner | None:
        data, settings = self.learner.data, self.learner.settings
        if not (settings.alone and len(data.train)):
            return None
        network = self._network("alone", plan_alone(self.blueprint, settings), fresh)
        return self.learner.alone(network) or AloneLearner(network, data, settings)

    def _finished_alone(self) -> Learner | None:
        """This client as `local` would leave it."""
        settings = self.site.settings
        if not self.task.traits.closed_form:
            return self.alone if self.task.snapshot or settings.model.is_frozen else None
        alone, rounds = self._alone(fresh=True), settings.num_rounds
        for number in range(1, (rounds if rounds > 1 else DEFAULT_ROUNDS) + 1):
            self._seed("train", number, self.site.name)
            if alone:
                alone.round = number
                alone.train({})
        return alone

    def _close(self, scores: Scores) -> None:
        site, traits, network = self.site, self.task.traits, self.learner.network
        if traits.label_free:
            dim, tensors = network.head.in_features, network.encoder.state_dict()
            save_encoder(site.model_folder, self.blueprint, dim, tensors)
        # An encoder that saw no labels is judged on all the simulation's images, if they have any.
        if site.pooled and site.images(site.pooled).refs:
            pooled = self._data(site.pooled)[0]
            self._seed("start")
            untrained = site.fresh_network(self.blueprint, len(self.task.classes)).to(self.device)
            scores.representation = self.learner.assess(untrained, pooled)
        learned = bool(self.task.snapshot) or traits.shares_weights or traits.closed_form
        site.after_closing(self.learner, scores, learned)

    def _count_pseudo_labels(self) -> dict[str, float]:
        if self.learner.pseudo_labels is None:
            return {}
        guesses, truth = self.learner.pseudo_labels.cpu(), self.hidden_labels
        counts = {"unlabelled": len(guesses), "accepted": int((guesses != REJECTED).sum())}
        if self.site.common and (truth >= 0).all():
            counts["right"] = int((guesses == truth).sum())
        return {f"count/{name}": count for name, count in counts.items()}

    def _learners(self) -> dict[str, Learner]:
        return {"own/": self.learner} | ({"alone/": self.alone} if self.alone else {})

    def _network(self, role: str, blueprint: Blueprint, fresh: bool) -> Network:
        """A fresh start, or a spare network to load a snapshot into."""
        site, task = self.site, self.task
        if not fresh:
            return resident.spare_network(site, task, role, blueprint, self.device, self.copy)
        self._seed("start", *([] if site.settings.model.common_start else [site.name]))
        return site.fresh_network(blueprint, len(task.classes)).to(self.device)

    def _data(self, path: Path) -> tuple[ClientData, Tensor]:
        return resident.client_data(self.site, self.task, path, self.blueprint, self.device)

    def _seed(self, *purpose: str | int) -> None:
        seed_torch(derive(self.site.settings.seed, *purpose), self.device)

    @contextmanager
    def _timed(self, what: str) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self.seconds[what] += time.perf_counter() - started
