"""What a client does with a task: rebuild itself from disk, evaluate, train and save."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import Tensor

from fedsap_app.client import resident
from fedsap_app.client.delivery import finish_model_folder, save_model, withhold_rare_classes
from fedsap_app.client.features import keep_features
from fedsap_app.client.sites import Site
from fedsap_app.client.snapshots import Snapshots
from fedsap_app.common.errors import RunError
from fedsap_app.common.seeds import derive
from fedsap_app.common.tensors import CPU, Tensors, all_finite, moved, prefixed, under
from fedsap_app.config import plugins
from fedsap_app.evaluation.probes import assess
from fedsap_app.evaluation.scores import ByRule, Representation, Scores
from fedsap_app.evaluation.scoring import evaluate
from fedsap_app.geometry.pseudo_labels import REJECTED
from fedsap_app.models.blueprint import Blueprint
from fedsap_app.models.network import Network
from fedsap_app.protocol.messages import Outcome, Task
from fedsap_app.training.devices import choose_device
from fedsap_app.training.examples import ClientData
from fedsap_app.training.learner import Learner


class Diverged(RunError):
    pass


class ClientRound:
    """`begin`, and for a task that trains, `train` and `finish`."""

    def __init__(self, site: Site, task: Task, copy: int = 0) -> None:
        self.site, self.task, self.copy, settings = site, task, copy, site.settings
        graphs = settings.train.graphs and settings.info.replayable
        train = settings.train.model_copy(update={"graphs": graphs})
        self.settings = settings.model_copy(update={"train": train})
        self.device = choose_device(site.device)
        self.blueprint = site.blueprint()
        self.snapshots = Snapshots(site.state / "snapshots")
        self.outcome = Outcome()
        data, self.hidden_labels = self._data(site.state / "share.json")
        network = self._network("own", self.blueprint)
        self.learner: Learner = plugins.load(task.learner)(network, data, self.settings)
        self.alone = None
        if settings.alone and len(data.train):
            plain = self.blueprint.model_copy(update={"cosine_head": False})
            self.alone = self.learner.alone(self._network("alone", plain))
        self.seconds: dict[str, float] = defaultdict(float)
        if task.snapshot:
            with self._timed("snapshot_seconds"):
                saved = moved(self.snapshots.load(task.snapshot), self.device)
                for prefix, learner in self._learners().items():
                    learner.restore(under(prefix, saved))

    @property
    def training_seed(self) -> int:
        return derive(self.settings.seed, "train", self.task.round, self.site.name)

    def begin(self, shared: Tensors) -> None:
        task = self.task
        self.learner.receive(moved(shared, self.device))
        if task.evaluate:
            with self._timed("evaluation_seconds"):
                self.outcome.scores = self._evaluate()
        if task.closing:
            finish_model_folder(self.site, task, self.learner.network)
            if self.site.pooled and self.outcome.scores:
                self.outcome.scores.representation = self._probe_encoder(self.site.pooled)
        if task.train or task.closing:
            with self._timed("snapshot_seconds"):
                self.snapshots.prune((task.snapshot, task.durable), task.round)
        if task.train and self.alone:
            seed_torch(self.training_seed, self.device)
            with self._timed("seconds"):
                self.alone.train({})

    def train(self) -> dict[str, float]:
        seed_torch(self.training_seed, self.device)
        with self._timed("seconds"):
            return self.learner.train(self.task.loss_weights)

    def finish(self, metrics: dict[str, float]) -> Tensors:
        """Save the snapshot, and return the upload."""
        with self._timed("seconds"):
            tensors = prefixed("up/", self.learner.upload())
        for prefix, learner in self._learners().items():
            tensors |= prefixed(f"kept/{prefix}", learner.snapshot())
        tensors = moved(tensors, CPU)
        metrics = metrics | self._count_guesses()
        upload, state = under("up/", tensors), under("kept/", tensors)
        losses = {"losses": torch.tensor(list(metrics.values()))}
        if not all_finite(under("own/", state) | prefixed("up/", upload) | losses):
            raise Diverged(
                "its training diverged (NaN or infinity). Start a new run with a lower train.lr."
            )
        durable = not self.site.simulated  # Else the server flushes it before its checkpoint.
        with self._timed("snapshot_seconds"):
            self.outcome.snapshot = self.snapshots.save(self.task.round, state, durable)
        self.outcome.metrics = metrics | self.seconds
        return upload

    @contextmanager
    def _timed(self, what: str) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self.seconds[what] += time.perf_counter() - started

    def _count_guesses(self) -> dict[str, float]:
        if self.learner.pseudo_labels is None:
            return {}
        guesses, truth = self.learner.pseudo_labels.cpu(), self.hidden_labels
        counts = {"unlabelled": len(guesses), "accepted": int((guesses != REJECTED).sum())}
        if self.site.simulated and (truth >= 0).all():
            counts["right"] = int((guesses == truth).sum())
        return {f"count/{name}": count for name, count in counts.items()}

    def _learners(self) -> dict[str, Learner]:
        return {"own/": self.learner} | ({"alone/": self.alone} if self.alone else {})

    def _seed(self, *purpose: str | int) -> None:
        seed_torch(derive(self.settings.seed, *purpose, self.site.name), self.device)

    def _network(self, role: str, blueprint: Blueprint) -> Network:
        """A fresh start, or for a client with a snapshot a spare network to load that into."""
        if self.task.snapshot:
            return resident.spare_network(
                self.site, self.task, role, blueprint, self.device, self.copy
            )
        if self.settings.model.common_start:
            seed_torch(derive(self.settings.seed, "start"), self.device)
        else:
            self._seed("start")
        return self.site.fresh_network(blueprint, len(self.task.classes)).to(self.device)

    def _data(self, path: Path) -> tuple[ClientData, Tensor]:
        return resident.client_data(self.site, self.task, path, self.blueprint, self.device)

    def _evaluate(self) -> Scores:
        closing, data = self.task.closing, self.learner.data
        if not len(data.train):  # Without labels there is no classifier to score.
            return Scores(
                accuracy=ByRule(), balanced_accuracy=ByRule(), validation=ByRule(), test_images=0
            )
        common = self._data(self.site.common)[0] if closing and self.site.common else None
        self._seed("evaluate", self.task.round)
        network, rules = self.learner.classifier()
        scores = evaluate(network, rules, data, common, detailed=closing)
        if self.site.simulated:
            keep_features(self.site.state, self.settings, self.task.round - 1, network, rules, data)
        if not closing:
            return scores
        trained, info = self.task.snapshot is not None, self.settings.info
        if self.alone and (trained or info.closed_form):
            if not trained:
                self.alone.train({})
            solo, solo_rules = self.alone.classifier()
            scores.alone = evaluate(solo, solo_rules, data, common)
        save_model(self.site, self.task, network, rules, scores, data.validation)
        if not self.site.simulated:
            withhold_rare_classes(scores, self.learner.shareable.tolist())
        return scores

    def _probe_encoder(self, path: Path) -> Representation | None:
        """Judge an encoder that saw no labels on all the simulation's images, if they have any."""
        if not self.site.images(path).refs or len((pooled := self._data(path)[0]).test) < 2:
            return None
        seed_torch(derive(self.settings.seed, "start"), self.device)
        untrained = self.site.fresh_network(self.blueprint, len(self.task.classes)).to(self.device)
        learner = self.learner
        return assess(learner.network, untrained, pooled, self.settings, learner.projector)


def seed_torch(seed: int, device: torch.device) -> None:
    # torch.manual_seed also queues work for every backend that is not in use, on each call.
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.manual_seed_all(seed)
