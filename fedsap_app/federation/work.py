"""What a client does with a task: rebuild itself from disk, evaluate, train and save."""

import time
from collections.abc import Sequence
from pathlib import Path

import torch

from fedsap_app import plugins
from fedsap_app.errors import RunError
from fedsap_app.federation import resident
from fedsap_app.federation.records import Outcome, Task
from fedsap_app.federation.site import Site
from fedsap_app.geometry.rules import Rules
from fedsap_app.inference.folder import ModelCard, write_model_folder
from fedsap_app.models.network import Network
from fedsap_app.runs.features import keep_features
from fedsap_app.runs.snapshots import Snapshots
from fedsap_app.seeds import derive
from fedsap_app.tensors import Tensors, all_finite, moved, prefixed, under
from fedsap_app.training.devices import choose_device
from fedsap_app.training.evaluation import calibrate, evaluate
from fedsap_app.training.examples import ClientData
from fedsap_app.training.learner import Learner
from fedsap_app.training.scores import Scores


class Diverged(RunError):
    pass


class Work:
    def __init__(self, site: Site, task: Task) -> None:
        self.site, self.task, self.settings = site, task, site.settings
        self.device = choose_device(site.device)
        self.blueprint = site.blueprint()
        self.snapshots = Snapshots(site.state / "snapshots")
        data = self._data(site.state / "share.json")
        self.learner: Learner = plugins.load(task.learner)(
            self._network("own"), data, self.settings
        )
        self.alone = self.learner.alone(self._network("alone")) if self.settings.alone else None
        if task.snapshot:
            saved = moved(self.snapshots.load(task.snapshot), self.device)
            for prefix, learner in self._learners().items():
                learner.restore(under(prefix, saved))

    def perform(self, shared: Tensors) -> tuple[Outcome, Tensors]:
        task, outcome = self.task, Outcome()
        self.learner.receive(moved(shared, self.device))
        if task.evaluate:
            outcome.scores = self._evaluate()
        if not task.train:
            return outcome, {}
        started = time.perf_counter()
        if self.alone:
            self._seed("train", task.round)
            self.alone.train({})
        self._seed("train", task.round)
        metrics = self.learner.train(task.loss_weights)
        upload = self.learner.upload()
        metrics["seconds"] = time.perf_counter() - started
        state: Tensors = {}
        for prefix, learner in self._learners().items():
            state |= prefixed(prefix, learner.snapshot())
        losses = {"losses": torch.tensor(list(metrics.values()))}
        if not all_finite(under("own/", state) | prefixed("up/", upload) | losses):
            raise Diverged(
                "its training diverged (NaN or infinity). Start a new run with a lower train.lr."
            )
        self.snapshots.prune(task.snapshot, task.round)
        outcome.snapshot, outcome.metrics = self.snapshots.save(task.round, state), metrics
        return outcome, upload

    def _learners(self) -> dict[str, Learner]:
        return {"own/": self.learner} | ({"alone/": self.alone} if self.alone else {})

    def _seed(self, *purpose: str | int) -> None:
        seed_torch(derive(self.settings.seed, *purpose, self.site.name), self.device)

    def _network(self, role: str) -> Network:
        """A fresh start, or for a client with a snapshot a spare network to load that into."""
        blueprint = self.blueprint
        if role == "alone":
            blueprint = blueprint.model_copy(update={"cosine_head": False})
        if self.task.snapshot:
            return resident.spare_network(self.site, self.task, role, blueprint, self.device)
        if self.settings.model.common_start:
            seed_torch(derive(self.settings.seed, "start"), self.device)
        else:
            self._seed("start")
        return self.site.fresh_network(blueprint, len(self.task.classes)).to(self.device)

    def _data(self, path: Path) -> ClientData:
        return resident.client_data(self.site, self.task, path, self.blueprint, self.device)

    def _evaluate(self) -> Scores:
        closing, data = self.task.closing, self.learner.data
        common = self._data(self.site.common) if closing and self.site.common else None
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
        self._save_model(network, rules, scores)
        if not self.site.simulated:
            if trained or info.shares_weights or info.closed_form:  # Else it is a random network.
                _point_latest_at(self.site.model_folder)
            shared = self.learner.class_counts >= self.settings.data.share_minimum
            _withhold_rare_classes(scores, shared.tolist())
        return scores

    def _save_model(self, network: Network, rules: Rules, scores: Scores) -> None:
        share = self.site.share()
        card = ModelCard(
            method=self.settings.method,
            site=self.site.name,
            round=self.task.round - 1,
            classes=list(self.task.classes.values()),
            aliases=self.settings.data.aliases,
            match_case=self.settings.data.match_case or share.store is not None,
            blueprint=self.blueprint,
            white_level=share.white_level,
            # Behind one frozen encoder the sites share a feature space, and can name every class.
            default_rule="all_classes" if self.blueprint.frozen else "head",
            temperatures=calibrate(network, rules, self.learner.data.validation),
            scores=scores,
        )
        tensors = prefixed("network/", network.state_dict()) | prefixed("rules/", rules.tensors())
        encoder = self.site.weights(self.blueprint)
        write_model_folder(self.site.model_folder, card, tensors, encoder, share)


def seed_torch(seed: int, device: torch.device) -> None:
    # torch.manual_seed also queues work for every backend that is not in use, on each call.
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.manual_seed_all(seed)


def _withhold_rare_classes(scores: Scores, shared: Sequence[bool]) -> None:
    for result in scores.rules.values():
        result.confusion = [cell for cell in result.confusion if shared[cell[0]]]


def _point_latest_at(model_folder: Path) -> None:
    """STATE/latest always leads to the newest finished model."""
    state = model_folder.parent.parent
    link = state / f".latest-{time.time_ns()}"
    link.symlink_to(model_folder.relative_to(state))
    link.replace(state / "latest")
