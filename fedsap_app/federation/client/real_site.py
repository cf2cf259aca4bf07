"""A client at a real site, under its owner's policy."""

import logging
import shutil
import traceback
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import torch

from fedsap_app.classifier.history import ModelHistory
from fedsap_app.classifier.training_images import IMAGES as IMAGE_LIST
from fedsap_app.common.errors import FedSAPError, InputError, PublicError
from fedsap_app.common.events import say, warn
from fedsap_app.common.files import WRITING, private_folder
from fedsap_app.common.names import folder_name, printable
from fedsap_app.common.tables import table
from fedsap_app.config.keys import PRETRAINED_PREFIXES
from fedsap_app.config.registry import methods_with
from fedsap_app.data.names import normal_class
from fedsap_app.data.partitioning.census import take_census
from fedsap_app.data.partitioning.partitions import Partition, whole
from fedsap_app.data.sources.listings import Reading
from fedsap_app.data.sources.opening import open_source
from fedsap_app.data.table import ImageTable
from fedsap_app.federation.client.owner import (
    NodeConfig,
    Owner,
    check_experiment,
    checked_settings,
    ignored_settings,
    own_data,
    pin_settings,
)
from fedsap_app.federation.client.promotion import offer
from fedsap_app.federation.client.site import Site, UnusableImages, describe, pin
from fedsap_app.federation.messages import Enrolment, Problem, Request, Task
from fedsap_app.privacy import classes as class_names
from fedsap_app.privacy.policy import NO_CLASS, Refusal
from fedsap_app.results.closing import site_sentence
from fedsap_app.results.folder import IMAGES
from fedsap_app.results.migrations.images import read_images
from fedsap_app.results.scores import Scores
from fedsap_app.results.site_tables import found_rows
from fedsap_app.results.warnings import site_warnings
from fedsap_app.training.learner import Learner


class RealSite(Site):
    """Takes its name and paths from its own config. It tells the server no file name, and nothing
    about a class that it withholds."""

    is_simulated = False

    @classmethod
    def of(cls, node: NodeConfig, request: Request) -> "RealSite":
        owner = Owner(node)
        owner.check_keys()
        policy, source, state = owner.policy, owner.source, owner.state
        model_name = request.settings.model.name_of(int(node.get("number", 0)))
        settings = checked_settings(
            policy, request, model_name, lambda: _has_labels(owner, request)
        )
        bundled = Path(str(node.get("weights", ""))) / folder_name(model_name)
        wants_weights = settings.model.weights or model_name.startswith(PRETRAINED_PREFIXES)
        has_bundle = bool(wants_weights and node.get("weights")) and bundled.is_dir()
        if settings.model.weights and not has_bundle:
            raise InputError(
                f"model.weights is a path on the server. Put this site's copy in {bundled}, or "
                "bundle it with `fedsap deploy init --weights`."
            )
        check_experiment(state, request, settings)
        if settings.privacy.epsilon:
            owner.check_has_ledger()
            listed = request.classes if isinstance(request, Task) else None
            class_names.check_public_classes(settings.data, listed)
        private_folder(state)
        data = own_data(owner, settings).model_copy(update={"source": str(source)})
        return cls(
            name=owner.name,
            settings=settings.model_copy(update={"data": data}),
            traits=request.traits,
            state=state / request.experiment,
            model_folder=state / request.experiment / "model",
            model_name=model_name,
            local_weights=str(bundled) if has_bundle else None,
            device=str(node.get("device", "auto")),
            threads=int(node.get("threads") or settings.num_threads),
            cores=int(node.get("threads") or 0) or None,
            policy=policy,
            records=owner.records,
            identity=owner.path("identity"),
            peers=owner.path("peers"),
        )

    @staticmethod
    def headcount(node: NodeConfig, request: Request) -> Enrolment:
        return Enrolment(profile=None)

    @staticmethod
    def explain(error: Exception, node: NodeConfig, enrolling: bool, is_noisy: bool) -> Problem:
        if isinstance(error, Refusal) and not Owner(node).has_site_yaml:
            error = PublicError(error.for_plain_node())
        expected = isinstance(error, FedSAPError | OSError)
        say(str(error) if expected else traceback.format_exc(), logging.ERROR)
        if isinstance(error, UnusableImages):
            error = InputError("its images cannot be used. Its own log says why.")
        elif isinstance(error, OSError):
            error = OSError(error.strerror)
        unknown = Problem(f"it raised {type(error).__name__}. Its own log says more.")
        problem = describe(error) or unknown
        if is_noisy and not isinstance(error, PublicError):
            problem = Problem("it failed. Its own log says why.")
        problem = replace(problem, text=Owner(node).without_paths(problem.text))
        if enrolling:  # The server has no name for it yet.
            name = "unnamed"
            with suppress(FedSAPError, OSError):
                name = Owner(node).name
            return replace(problem, text=f"{name}: {problem.text}")
        return problem

    def pin_images(self, node: NodeConfig, request: Request) -> list[str]:
        """Returns warnings for the server."""
        settings, label_free = self.settings, self.traits.label_free
        noisy = settings.privacy.is_noisy
        pin_settings(self.state, request, bool(settings.privacy.secure_sum))
        notes = []
        if not (self.state / IMAGES).exists():
            own = whole(open_source(settings.data, one_site=True), self.name, settings, label_free)
            listed, others = self._listed_images(own)
            pin(self.state / IMAGES, listed.to_json)
            if others and not label_free:
                notes.append(
                    f"{self.name} leaves out {len(others)} of its classes, which data.classes does "
                    "not list; its own log names them."
                )
            say(printable(own.images.description or f"Read {settings.data.source}."))
            for note in take_census(own, settings, label_free).notes():
                warn(note)
        images = self.images()
        if images.has_labels and self.policy:
            self.policy.check_run(settings, self.traits)
        if skipped := len(images.skipped):
            notes.append(
                f"{self.name} left out {skipped} unreadable files; its own log names them."
            )
        if noisy:  # The notes so far depend on the images.
            notes.clear()
        if ignored := ignored_settings(request.settings):
            notes.append(f"{self.name} ignores {ignored}, which a site sets for itself.")
        return notes

    def _listed_images(self, own: Partition) -> tuple[ImageTable, list[str]]:
        """Those under names that may leave, and the other names."""
        data, is_noisy = self.settings.data, self.settings.privacy.is_noisy
        assert self.policy is not None
        if is_noisy:
            classes = class_names.spelt_by_key(data.classes, data)
            if separate := class_names.scaled_one_by_one(own, data):
                warn("Without a set window, each image of over 8 bits is scaled by itself.")
                own = separate
        else:
            classes = class_names.allowed_classes(own.images, data, self.policy)
        images, others = class_names.under_classes(own, classes, data, self.traits.label_free)
        if others:
            warn(printable(class_names.left_out_note(others)))
        if own.images.classes and not (classes or self.traits.label_free):
            raise Refusal("classes", NO_CLASS)
        return images, others

    @property
    def image_list(self) -> Path:
        """Beside the model and not in it, since that may be passed on."""
        return self.state / IMAGE_LIST

    def before_closing(self) -> None:
        """The history is opened now, since this run's model is about to be replaced."""
        with ModelHistory.opened(self.state.parent):
            for left_by_a_kill in self.state.parent.glob(f"*/.*{WRITING}"):
                shutil.rmtree(left_by_a_kill, ignore_errors=True)

    def after_closing(self, learner: Learner, scores: Scores, task: Task) -> Scores:
        """Tell the owner, and return what the server is told."""
        classes = list(task.classes.values())
        if model := scores.model:
            normal = normal_class(self.settings.target, self.settings.data, task.classes)
            spelt = None if normal is None else classes[normal]
            say(printable(site_sentence(self.name, model, len(classes), spelt)))
            say("\n".join(table(found_rows({self.name: model}, classes))))
        if scores.gain:
            say(f"Against training alone, on this site's test images: {scores.gain} points.")
        if scores.unseen and scores.unseen.balanced_accuracy is not None:
            figure = scores.unseen.text("balanced_accuracy")
            say(f"A classifier from the other sites alone gives {figure}.")
        for problem in site_warnings(self.name, scores, classes):
            warn(problem.text)
        learned = task.snapshot or task.traits.shares_classifier
        if learned and self.model_folder.exists():
            with ModelHistory.opened(self.state.parent) as history:
                if not offer(self, history, task):
                    scores.choices = scores.choices | {"latest": "kept"}
        if self.model_folder.exists():
            say(f"This site's model is in {self.model_folder}")
        else:
            warn(
                "This site has no model: none of its training images is of a listed class. These "
                f"methods serve such a site: {methods_with('serves_unlabelled')}."
            )
        data, kind = learner.data, learner.task
        held = kind.decisions(torch.cat([data.train.labels, data.test.labels])).outputs
        withheld = kind.classes_of(held[~learner.shareable[held]])
        return scores.withholding(set(withheld.tolist()), classes)


def _has_labels(owner: Owner, request: Request) -> bool:
    """Without opening an image, so that a refusal stays quick."""
    with suppress(InputError, OSError):
        if (pinned := owner.state / request.experiment / IMAGES).exists():
            return read_images(pinned).has_labels
        found = Reading.of(owner.source, own_data(owner, request.settings)).listing()
        return not found.entries or any(entry.is_labelled for entry in found.entries)
    return True
