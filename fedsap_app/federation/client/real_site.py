"""A client at a real site: what it tells under its owner's policy, and which model it uses."""

import logging
import shutil
import traceback
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from fedsap_app.classifier import folder as model_files
from fedsap_app.classifier.folder import IMAGES as IMAGE_LIST
from fedsap_app.classifier.folder import TrainingImages
from fedsap_app.classifier.history import LATEST, ModelHistory, NumberedModel
from fedsap_app.classifier.stored_model import StoredModel
from fedsap_app.common.errors import FedSAPError, InputError, PublicError, listing
from fedsap_app.common.events import say, warn
from fedsap_app.common.files import WRITING, private_folder
from fedsap_app.common.names import fold, folder_name, percent, printable, table
from fedsap_app.config.keys import PRETRAINED_PREFIXES, TargetSettings
from fedsap_app.config.registry import methods_with
from fedsap_app.data.census import take_census
from fedsap_app.data.names import aimed_classes, normal_class
from fedsap_app.data.partitions import Partition, whole
from fedsap_app.data.sources.listings import Reading
from fedsap_app.data.sources.opening import open_source
from fedsap_app.data.table import TEST, TRAIN, UNLABELLED, VALIDATION, ImageTable
from fedsap_app.federation.client.owner import (
    NodeConfig,
    Owner,
    check_experiment,
    checked_settings,
    ignored_settings,
    own_data,
    pin_settings,
)
from fedsap_app.federation.client.site import Site, UnusableImages, describe, pin
from fedsap_app.federation.messages import Enrolment, Problem, Request, Task
from fedsap_app.privacy import classes as class_names
from fedsap_app.privacy.policy import NO_CLASS, Refusal
from fedsap_app.prototypes.metrics import clearly_better
from fedsap_app.results.folder import IMAGES
from fedsap_app.results.measures import Measures, Scores
from fedsap_app.results.migrations.images import read_images
from fedsap_app.results.predictions import Predictions
from fedsap_app.results.tables import found_rows, site_sentence
from fedsap_app.results.warnings import site_warnings
from fedsap_app.training.learner import Learner

OTHER = "\n"  # The key of no class.


def offer(site: Site, history: ModelHistory, task: Task) -> bool:
    """Add the run's model, and put it in use unless the present one names classes that it does
    not, or is clearly better. Neither keeps one that has learned from a removed site.

    Returns whether it is in use. A closing that is repeated leaves the owner's choice alone.
    """
    present = history.in_use
    if not (new := history.find(site.model_folder)):
        comparison = ""
        keep = False
        if present and (gone := present.may_hold(task.removed)):
            comparison = (
                f"Model {present.number} may hold what {listing(gone)} sent before leaving."
            )
        elif present:
            comparison, keep = _compare(site, history, present, task.classes)
        new = history.add(site.model_folder, comparison, not keep, task.sites)
    elif not present:
        history.promote(new.number)
    if present and history.in_use != new:
        warn(
            f"Model {present.number} stays in use, and not the new model {new.number}. "
            f"{new.comparison} To change that: fedsap deploy models FOLDER --promote {new.number}"
        )
    else:
        say(f"Model {new.number} is in use, as {history.state / LATEST}. {new.comparison}".rstrip())
    return history.in_use == new


def _compare(
    site: Site, history: ModelHistory, present: NumberedModel, classes: dict[str, str]
) -> tuple[str, bool]:
    """Return a sentence for the owner, and whether to keep the present model."""
    old = history.folder(present.number)
    new = site.model_folder
    if not (new / model_files.CARD).exists():
        return "It is an encoder without a classifier.", (old / model_files.CARD).exists()
    try:
        if lost := _lost_classes(old, new):
            return f"It cannot name {listing(lost)}, and model {present.number} can.", True
        if _purpose(old) != _purpose(new):
            return f"Model {present.number} has another task or target.", False
        if gained := _gained_classes(old, new):
            return f"It names {listing(gained)}, and model {present.number} is not shown to.", False
        if not site.images().has_labels:
            return f"Without labels it cannot be compared with model {present.number}.", False
        images = _unseen(site.images(), old, history.state / present.experiment / IMAGES)
        if not len(images):
            return f"Model {present.number} trained on all of its held-out images.", False
        ours, theirs = (_predictions(site, folder, images, classes) for folder in (new, old))
    except Exception as error:  # An earlier model, whatever its state, must not hold up the new.
        return f"It could not be compared with model {present.number}: {error}", False
    what = "groups" if ours.images else "images"
    what = what if ours.task.is_exclusive else f"labels of {what}"
    text = (
        f"Of {len(ours.right)} held-out {what} it names {int(ours.right.sum())} rightly, and model "
        f"{present.number} names {int(theirs.right.sum())}."
    )
    is_worse = clearly_better(theirs.right, ours.right, ours.truth, ours.decision_groups)
    if not (target := site.settings.target).level:
        return text, is_worse
    aimed = aimed_classes(target, site.settings.data, classes)
    reached = [_reached(each, aimed, target) for each in (ours, theirs)]
    text += " Their {} is {} and {}.".format(target.measure, *map(percent, reached))
    # Whichever misses the target names more cases rightly, so that must not count for it.
    return text, is_worse and reached[1] >= min(reached[0], target.level)


def _purpose(folder: Path) -> tuple[object, ...]:
    readout = model_files.read_card(folder).readout
    return readout.task, readout.pooling is None, readout.target.model_dump(exclude={"normal"})


def _reached(predictions: Predictions, aimed: list[int], target: TargetSettings) -> float:
    mark = int(bool(target.sensitivity))
    cases = predictions.marks[:, aimed] == mark
    return int((predictions.calls[:, aimed][cases] == mark).sum()) / max(int(cases.sum()), 1)


def _gained_classes(old: Path, new: Path) -> list[str]:
    """Return the newly named classes that only other sites have, which no image here can test."""
    earlier, later = (model_files.read_card(each).scores.model or Measures() for each in (old, new))
    known = set(map(fold, earlier.named or ()))
    return [
        name
        for name in later.named or ()
        if later.found[name].where == "elsewhere" and fold(name) not in known
    ]


def _lost_classes(old: Path, new: Path) -> list[str]:
    spell = str if all(model_files.read_card(each).match_case for each in (old, new)) else fold
    kept = set(map(spell, model_files.nameable_classes(new)))
    return [name for name in model_files.nameable_classes(old) if spell(name) not in kept]


def _unseen(images: ImageTable, model: Path, its_list: Path) -> ImageTable:
    """The held-out images, without the groups that `model` trained on an image of."""
    seen = TrainingImages.of(model, model_files.read_card(model))
    contents = set()
    if its_list.exists():
        earlier = read_images(its_list)
        contents = set(earlier.refs[earlier.rows_in(TRAIN, UNLABELLED)])
    pairs = zip(images.origins, images.refs, strict=True)
    is_trained = [ref in contents or bool(seen and seen.has(Path(at), ref)) for at, ref in pairs]
    rows = images.rows_in(VALIDATION, TEST)
    return images.subset(rows[~np.isin(images.groups[rows], images.groups[is_trained])])


def _predictions(
    site: Site, folder: Path, images: ImageTable, classes: dict[str, str]
) -> Predictions:
    """The model's answers as probabilities of 0 and 1, for this run's classes and one further."""
    trust = site.model_name if site.model_name in site.settings.plugins else None
    model = StoredModel(folder, None, site.device, trust)
    card = model.card
    as_it_knows = replace(images, rendering=card.rendering)
    facts = images.targets([*classes, OTHER]), images.groups, images.units
    found = Predictions.of(
        card.readout, model.of_listed(as_it_knows).scores, *map(torch.tensor, facts)
    )
    spell = str if card.match_case else fold
    place = {
        spell(n): i for i, k in enumerate(classes) for n in (classes[k], images.classes.get(k, k))
    }
    columns = torch.tensor([place.get(spell(name), len(classes)) for name in card.classes])
    calls = card.readout.calls(found.probabilities).float()
    ours = torch.zeros(len(found), len(classes) + 1).index_add_(1, columns, calls)
    return replace(found, probabilities=ours, thresholds={})


class RealSite(Site):
    """Takes its name and paths from its own config. It tells the server no file name, and nothing
    about a class that it withholds."""

    is_simulated = False

    @classmethod
    def of(cls, node: NodeConfig, request: Request) -> "RealSite":
        owner = Owner(node)
        owner.check_keys()
        policy = owner.policy
        source = owner.source
        state = owner.state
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
        if settings.privacy.is_noisy:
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
        """Fix the site's images for this run, and return warnings for the server."""
        settings = self.settings
        label_free = self.traits.label_free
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
        """Return the images whose class names may leave, and the other names."""
        data = self.settings.data
        is_noisy = self.settings.privacy.is_noisy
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
        """The list's path. It is beside the model and not in it, since that may be passed on."""
        return self.state / IMAGE_LIST

    def before_closing(self) -> None:
        """Open the history, since this run's model is about to be replaced."""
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
        data = learner.data
        kind = learner.task
        held = kind.decisions(torch.cat([data.train.labels, data.test.labels])).outputs
        withheld = kind.classes_of(held[~learner.shareable[held]])
        return scores.withholding(set(withheld.tolist()), classes)


def _has_labels(owner: Owner, request: Request) -> bool:
    """Whether the site has labels. It opens no image, so that a refusal stays quick."""
    with suppress(InputError, OSError):
        if (pinned := owner.state / request.experiment / IMAGES).exists():
            return read_images(pinned).has_labels
        found = Reading.of(owner.source, own_data(owner, request.settings)).listing()
        return not found.entries or any(entry.is_labelled for entry in found.entries)
    return True
