"""What a client does with a task: restore itself, evaluate, train, save and reply."""

import hashlib
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
from flwr.app import ArrayRecord, RecordDict

from fedsap_app.common.errors import InputError, PublicError
from fedsap_app.common.events import warn
from fedsap_app.common.seeds import derive
from fedsap_app.common.tensors import CPU, Tensors, all_finite, moved, prefixed, under
from fedsap_app.federation.client.closing import FinalClassifiers, close, keep_features
from fedsap_app.federation.client.owner import NodeConfig
from fedsap_app.federation.client.restored import RestoredClient
from fedsap_app.federation.client.site import Diverged
from fedsap_app.federation.client.sites import kind_of
from fedsap_app.federation.messages import (
    CALL_COUNTS,
    SCORE_COUNTS,
    Outcome,
    Task,
    pack,
    to_record,
    to_tensors,
)
from fedsap_app.privacy.uploads import Protected, UploadRequest, Uploads
from fedsap_app.prototypes.losses import REJECTED
from fedsap_app.results.fitted_model import evaluate
from fedsap_app.results.measures import Scores
from fedsap_app.training.devices import seed_torch
from fedsap_app.training.step import pending_warnings


class ClientRound(RestoredClient):
    """A client's work on one task.

    Call `prepare`, then `train` if the task asks for it, and then `reply`.
    """

    def __init__(self, task: Task, arrays: ArrayRecord, node: NodeConfig, copy: int = 0) -> None:
        super().__init__(kind_of(node).of(node, task), task, copy)
        self.arrays = arrays
        self.outcome = Outcome()
        self.received: Tensors = {}
        self.pooled_counts: Tensors = {}
        self.seconds: dict[str, float] = defaultdict(float)

    def prepare(self) -> None:
        """Do all that comes before training, which several clients may then do together."""
        task = self.task
        self._restore()
        if task.evaluate:
            self.outcome.scores = Scores()
            with self._timed("evaluation_seconds"), self.site.keeping_failures():
                self.outcome.scores = (
                    close(self, self.pooled_counts) if task.closing else self._evaluate()
                )
        if task.train or task.closing:
            with self._timed("snapshot_seconds"):
                self.snapshots.prune((task.snapshot, task.durable), task.round)
        if task.train and self.alone:
            seed_torch(self.training_seed, self.device)
            with self._timed("seconds"), self.site.keeping_failures():
                self.alone.train({})

    def _restore(self) -> None:
        self.build_learners()
        with self._timed("snapshot_seconds"):
            self.load_snapshot()
        with self.site.keeping_failures():
            self.received = self.read_arrays()
            for name in self.received.keys() & {SCORE_COUNTS, CALL_COUNTS}:
                self.pooled_counts[name] = self.received.pop(name)
            self.learner.receive(moved(self.received, self.device))

    def read_arrays(self) -> Tensors:
        return to_tensors(self.arrays)

    @property
    def training_seed(self) -> int:
        return derive(self.site.settings.seed, "train", self.task.round, self.site.name)

    def train(self) -> Mapping[str, float]:
        seed_torch(self.training_seed, self.device)
        metrics: object = {}
        with self._timed("seconds"), self.site.keeping_failures():
            metrics = self.learner.train(self.task.loss_weights) or {}
        if not isinstance(metrics, Mapping):
            raise InputError("The learner's train must return its metrics, as {'name': number}.")
        return {name: torch.as_tensor(v, dtype=torch.float64).item() for name, v in metrics.items()}

    def reply(self, metrics: Mapping[str, float]) -> RecordDict:
        """Pack the reply. After training, this saves the snapshot and adds the upload."""
        while pending_warnings:
            warn(pending_warnings.pop(0))
        if self.task.count_scores:
            return self._score_counts()
        if not self.task.train:
            return self._packed({})
        with self._timed("seconds"):
            is_noisy = self.site.settings.privacy.is_noisy  # That release replaces the upload.
            upload = {} if is_noisy else self.learner.upload()
        upload = moved(upload, CPU)
        metrics = {**metrics, **self._count_pseudo_labels()}
        state: Tensors = {}
        for prefix, learner in self.learners.items():
            state |= prefixed(prefix, learner.snapshot())
        losses = {"losses": torch.tensor(list(metrics.values()))}
        with self.site.keeping_failures():
            if not all_finite(under("own/", state) | prefixed("up/", upload) | losses):
                raise Diverged(
                    "its training diverged (NaN or infinity). Start a new run with a lower "
                    "train.lr."
                )
        if self.site.settings.privacy.is_on:
            upload, running, self.outcome.seal = self._protected(upload)
            state |= prefixed(self.running_prefix, self.running | running)
        with self._timed("snapshot_seconds"):
            durable = not self.site.is_simulated
            self.outcome.snapshot = self.snapshots.save(
                self.task.round, state, durable, self.task.hold and not durable
            )
        self.outcome.metrics = metrics | self.seconds
        return self._packed(upload)

    def _packed(self, upload: Tensors) -> RecordDict:
        outcome = self.outcome
        if self.site.keeps_results:
            scores = outcome.scores and Scores()
            outcome = Outcome(scores=scores, snapshot=outcome.snapshot, seal=outcome.seal)
        return pack(outcome, to_record(upload))

    def _score_counts(self) -> RecordDict:
        if not len(self.learner.data.train):
            raise PublicError("it was asked for counts of scores, but has no labels to count by.")
        upload = FinalClassifiers(self, self.learner, {}).counts()
        if self.site.settings.privacy.is_on:
            sent = (self.received[name].numpy().tobytes() for name in sorted(self.received))
            source = f"{self.task.snapshot} {hashlib.sha256(b''.join(sent)).hexdigest()}"
            upload, _, self.outcome.seal = self._protected(upload, source)
        return self._packed(upload)

    def _protected(self, upload: Tensors, counted_from: str | None = None) -> Protected:
        site = self.site
        task = self.task
        request = UploadRequest(
            site.settings.model_copy(update={"data": task.settings.data}),  # Without its own paths.
            task.traits,
            task.round,
            list(task.classes),
            task.loss_weights,
            task.snapshot,
            task.cohort,
            counted_from,
        )
        return Uploads(site.sender(task.experiment), request, self.learner).protect(
            upload, self.running
        )

    def _evaluate(self) -> Scores:
        if not len(self.learner.data.train):  # Without labels there is no classifier to score.
            return Scores()
        self.seed("evaluate", self.task.round, self.site.name)
        network, rules = self.learner.classifier()
        keep_features(self.site, self.learner, network, rules)
        return evaluate(network, rules, self.learner.data)

    def _count_pseudo_labels(self) -> dict[str, float]:
        if self.learner.pseudo_labels is None:
            return {}
        guesses = self.learner.pseudo_labels.cpu()
        truth = self.hidden_labels
        counts = {"unlabelled": len(guesses), "accepted": int((guesses != REJECTED).sum())}
        if self.site.common and (truth >= 0).all():
            counts["right"] = int((guesses == truth).sum())
        return {f"count/{name}": count for name, count in counts.items()}

    @contextmanager
    def _timed(self, what: str) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self.seconds[what] += time.perf_counter() - started
