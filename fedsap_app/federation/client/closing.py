"""After the last round: a client's classifier, its scores, and its gain over training alone."""

import json
import math
from contextlib import suppress
from dataclasses import replace
from functools import cached_property

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fedsap_app.classifier.drift import keep_reference, one_of_each
from fedsap_app.classifier.folder import (
    ModelCard,
    save_encoder,
    write_image_list,
    write_model_folder,
)
from fedsap_app.common.errors import InputError
from fedsap_app.common.events import ProgressMeter
from fedsap_app.common.files import write_atomically
from fedsap_app.common.names import site_label
from fedsap_app.common.tensors import Tensors, joined, prefixed, save_tensors, selected
from fedsap_app.data.name_groups import part_that_gives
from fedsap_app.data.table import TEST, UNLABELLED, VALIDATION, ImageTable
from fedsap_app.federation.client.real_site import RealSite
from fedsap_app.federation.client.restored import RestoredClient
from fedsap_app.federation.client.site import Site
from fedsap_app.federation.messages import CALL_COUNTS, SCORE_COUNTS
from fedsap_app.models.front import embed, settled
from fedsap_app.models.network import Network, parts_inside
from fedsap_app.prototypes.metrics import confusion
from fedsap_app.prototypes.parts import Parts
from fedsap_app.prototypes.rules import Rules
from fedsap_app.results.fitted_model import FittedModel, evaluate, evenly_spaced, known_region
from fedsap_app.results.folder import ANSWERS, OTHERS_SCORES
from fedsap_app.results.held_out import ThresholdFitter, count_calls, no_calls, with_naming
from fedsap_app.results.measures import Measures, OperatingPoint, Scores
from fedsap_app.results.predictions import (
    Predictions,
    histograms,
    measure,
    measure_gain,
    reliability,
)
from fedsap_app.training.closed_form import AloneLearner, common_classifier
from fedsap_app.training.examples import ClientData
from fedsap_app.training.learner import Learner
from fedsap_app.training.patches import with_features
from fedsap_app.training.site_classifier import Readout

Points = dict[int, OperatingPoint]
STEPS = 4  # Fitting, scoring, comparing and saving.
CLIENTS, IMAGES = 20, 600
STAGES = [tenth / 10 for tenth in range(1, 11)]  # The shares of a run at which features are kept.


class FinalClassifiers:
    """The classifiers that one of a client's learners ends with.

    `pooled` are all sites' `counts`, if there are any.
    """

    def __init__(self, client: RestoredClient, learner: Learner, pooled: Tensors) -> None:
        self.client = client
        self.learner = learner
        self.pooled = pooled
        self.settings = settings = client.site.settings
        self.fitter = ThresholdFitter.of(
            settings.target, settings.data, client.task.classes, learner.data.train
        )

    @property
    def data(self) -> ClientData:
        return self.learner.data

    @cached_property
    def own(self) -> FittedModel:
        """The site's own classifier. Like `unseen`, it has no thresholds yet."""
        client = self.client
        if self.learner is client.learner:
            client.seed("evaluate", client.task.round, client.site.name)
        network, rules = self.learner.classifier()
        # The threshold for a class that the site lacks comes from the others' scores of such a one.
        lacks_target = self.learner.task.is_exclusive and not all(
            map(self.fitter.is_own, self.fitter.classes)
        )
        if lacks_target and (common := common_classifier(self.learner, with_own=True)):
            return self._as_given(common.network, common.rules)
        with settled(network):
            return self._as_given(network, rules).fitted_to(self.data, client.blueprint.frozen)

    @cached_property
    def unseen(self) -> FittedModel | None:
        common = common_classifier(self.learner)
        return self._as_given(common.network, common.rules) if common else None

    @cached_property
    def common_data(self) -> ClientData | None:
        """In a simulation, a sample of all clients' held-out images."""
        if self.client.site.common is None:
            return None
        data = self.client.data(self.client.site.common)[0]
        parts = self.learner.parts
        return with_features(data, parts) if parts else data

    def _as_given(self, network: Network, rules: Rules) -> FittedModel:
        return FittedModel.as_given(network, rules, self.settings, self.client.task.classes)

    def _fitter_for(self, model: FittedModel) -> ThresholdFitter:
        return replace(self.fitter, has_prior=not model.is_balanced)

    def counts(self) -> Tensors:
        """Count held-out scores for a target, and the pooled classifier's answers, to be sent."""
        data = self.data
        unseen = None
        calls = no_calls(len(self.client.task.classes))
        if self.fitter.classes and self.unseen:
            is_shaped = parts_inside(self.unseen.network) is not None  # By the training labels.
            held_out = [data.validation] if is_shaped else [data.train, data.validation]
            unseen = self.unseen.predict(*held_out)
        if self.client.task.traits.serves_unlabelled:
            answered = self.own.before_adapting().held_out(data, with_test=True)
            calls = count_calls(answered, self.settings.data.share_minimum)
        scores = self._fitter_for(self.own).counts(self.own.held_out(data), unseen)
        return {SCORE_COUNTS: scores, CALL_COUNTS: calls}

    def calls_elsewhere(self, model: FittedModel) -> Tensor | None:
        """Return the other sites' counts for the pooled classifier, or those on `common_data`."""
        if (calls := self.pooled.get(CALL_COUNTS)) is not None and calls.any():
            return calls
        if self.common_data is None or model.readout.pooling:  # It has images, and not groups.
            return None
        return count_calls(model.predict(self.common_data.validation, self.common_data.test))

    def aimed(self, model: FittedModel) -> tuple[FittedModel, Points]:
        """Return the model with its thresholds, and what they rest on."""
        if not self.fitter.classes:
            return model, {}
        pooled = self.pooled.get(SCORE_COUNTS)
        is_unseen = model is self.unseen
        points = self._fitter_for(model).points(model.held_out(self.data), pooled, is_unseen)
        found = {n: point.threshold for n, point in points.items() if point.threshold is not None}
        return model.with_thresholds(found), points


def close(client: RestoredClient, pooled_counts: Tensors) -> Scores:
    site = client.site
    traits = client.task.traits
    learner = client.learner
    if isinstance(site, RealSite):
        site.before_closing()
    finals = FinalClassifiers(client, learner, pooled_counts)
    scores = _deliver_own(finals) if len(learner.data.train) else _deliver_common(finals)
    if traits.label_free:
        dim = learner.network.head.in_features
        tensors = learner.network.encoder.state_dict()
        save_encoder(site.model_folder, client.blueprint, dim, tensors)
    # An encoder that saw no labels is judged on all the simulation's images, if they have any.
    if site.pooled and len(site.images(site.pooled)):
        pooled = client.data(site.pooled)[0]
        client.seed("start")
        untrained = site.fresh_network(client.blueprint, client.task.outputs)
        scores.representation = learner.assess(untrained.to(client.device), pooled)
    if isinstance(site, RealSite):
        return site.after_closing(learner, scores, client.task)
    return scores


def _deliver_common(finals: FinalClassifiers) -> Scores:
    """Give the others' classifier to a site without labels, which cannot score it."""
    if finals.unseen is None:
        return Scores()
    model, points = finals.aimed(finals.unseen)
    nothing = no_calls(len(finals.client.task.classes))
    scores = Scores(model=_named(finals, model, Measures(), nothing), operating_points=points)
    _save_model(finals, model, scores)
    return scores


def _deliver_own(finals: FinalClassifiers) -> Scores:
    client = finals.client
    learner = finals.learner
    site = client.site
    images = client.site.images()
    task = learner.task
    meter = ProgressMeter("Closing", "steps", site_label(site.name, site.settings.clients, lone=""))
    meter(0, STEPS)
    with settled(finals.own.network):
        meter(1, STEPS)
        (model, points) = finals.aimed(finals.own)
        data = finals.data
        tested, scores = _scored(finals, model)
        keep_features(site, learner, model.network, model.rules)
        if site.is_simulated:  # With these, a comparison can pair two runs image by image.
            write_atomically(site.state / ANSWERS, json.dumps(tested.right.tolist()), durable=False)
        scores.choices = learner.choices
        scores.operating_points = points
        scores.histograms = histograms(tested)
        scores.calibration = reliability(tested, is_coarse=True)
        held = task.of_classes(learner.class_counts).nonzero().flatten().tolist()
        scores.untested = sorted(set(held) - set(tested.classes))
        scores.copies = round(images.copied_images / len(images), 2)
        scores.sites_per_group = images.sites_per_group
        if task.is_exclusive:
            scores.confusion = confusion(tested.named, tested.truth, learner.num_classes)
        if task.is_exclusive and not site.settings.privacy.is_noisy:  # Noise can reverse means.
            scores.exchanged = model.exchanged_classes(data.train)
        meter(2, STEPS)
        if finals.unseen:
            elsewhere = finals.aimed(finals.unseen)[0].predict(data.test)
            scores.unseen = measure(elsewhere, list(client.task.classes.values()))
            theirs = finals.unseen.scores(data.train, data.validation, data.test)
            save_tensors(site.state / OTHERS_SCORES, {"scores": theirs}, durable=False)
        if alone := _finished_alone(client):
            _compare_with_alone(FinalClassifiers(client, alone, {}), tested, scores)
        meter(3, STEPS)
        _save_model(finals, model, scores)
    meter(STEPS, STEPS)
    return scores


def _compare_with_alone(alone: FinalClassifiers, ours: Predictions, scores: Scores) -> None:
    with settled(alone.own.network):
        theirs, scores.alone = _scored(alone, alone.aimed(alone.own)[0])
    scores.alone.sites_per_group = scores.sites_per_group
    if len(ours):
        scores.gain = measure_gain(ours.right, theirs.right, ours.decision_groups, ours.truth)
        is_new = alone.learner.class_counts.cpu()[ours.named] == 0
        loss = scores.gain.only_alone - scores.gain.only_federated
        scores.gain.names_more = 0 < loss <= 2 * int((is_new & theirs.right).sum())


def _scored(finals: FinalClassifiers, model: FittedModel) -> tuple[Predictions, Scores]:
    """The client's own classifier, or the one that it would have alone."""
    client = finals.client
    data = finals.data
    common = finals.common_data
    tested = model.predict(data.test)
    scores = evaluate(model.network, model.rules, data, common, finals.learner is client.learner)
    measures = model.measures(tested, list(client.task.classes.values()), data, common)
    here = count_calls(model.held_out(data, with_test=True))
    scores.model = _named(finals, model, measures, here)
    return tested, scores


def _named(
    finals: FinalClassifiers, model: FittedModel, measures: Measures, here: Tensor
) -> Measures:
    """Add what the classifier can name, and what it is shown to name."""
    client = finals.client
    task = finals.learner.task
    is_shared = finals.learner is client.learner and client.task.traits.shares_classifier
    bias = None if model.network.head.bias is None else model.network.head.bias.cpu()
    nameable = task.of_classes(model.rules.nameable(model.default, bias, is_shared))
    measures.classes_named = int(nameable.sum())
    takes_likeliest = task.is_exclusive and not model.readout.thresholds
    classes = list(client.task.classes.values())
    elsewhere = finals.calls_elsewhere(model)
    return with_naming(measures, classes, nameable, here, elsewhere, takes_likeliest)


def _finished_alone(client: RestoredClient) -> Learner | None:
    """Return this client as `local` would leave it."""
    if not client.task.traits.closed_form:
        return client.alone if client.task.snapshot or client.blueprint.frozen else None
    alone = client.new_alone(fresh=True)
    if isinstance(alone, AloneLearner):
        alone.missed_rounds = True
    return alone


def _with_how_groups_came(readout: Readout, images: ImageTable) -> Readout:
    """Note how the groups were found, so that `predict` can find them among new images."""
    if not (readout.pooling and images.has_labels):
        return readout
    largest = int(np.bincount(images.units).max())
    learned = {
        "group_in_name": part_that_gives(images.origins.tolist(), images.units),
        "largest_group": 2 ** math.ceil(math.log2(largest)),
    }
    return readout.model_copy(update=learned)


def _keep_for_drift(finals: FinalClassifiers, model: FittedModel, centres: Tensor | None) -> None:
    """What `drift` compares new images with, so that it need not find the old ones again."""
    images = finals.client.site.images()
    data = finals.data
    if images.store:  # An array's pixels are in the cache.
        return
    rows = np.concatenate([images.rows_in(split) for split in (VALIDATION, TEST)])
    inputs = joined(data.validation.inputs, data.test.inputs)
    if not images.has_labels:
        rows = images.rows_in(UNLABELLED)
        inputs = data.unlabelled
    with suppress(InputError):  # There are too few, or they have gone already.
        chosen = one_of_each(images.groups[rows], "")
        outputs = model.outputs(
            selected(inputs, torch.tensor(chosen)), centres, _parts_of(finals, model)
        )
        keep_reference(
            finals.client.site.state, images, rows[chosen], outputs, finals.client.blueprint.shape
        )


def _parts_of(finals: FinalClassifiers, model: FittedModel) -> Parts | None:
    return finals.learner.parts or parts_inside(model.network)


def _save_model(finals: FinalClassifiers, model: FittedModel, scores: Scores) -> None:
    site = finals.client.site
    task = finals.client.task
    parts = finals.learner.parts
    images = site.images()
    settings = site.settings
    network = model.network
    blueprint = getattr(network, "blueprint", site.blueprint())
    centres, limit = known_region(network, model.rules, finals.data, _parts_of(finals, model))
    card = ModelCard(
        method=settings.method,
        site=site.name,
        experiment=None if site.is_simulated else task.experiment,
        round=task.round - 1,
        classes=list(task.classes.values()),
        aliases=settings.data.aliases,
        match_case=settings.data.match_case or images.store is not None,
        blueprint=blueprint,
        rendering=images.rendering,
        default_rule=model.default,
        temperatures=model.temperatures,
        unknown_beyond=limit,
        readout=_with_how_groups_came(model.readout, images),
        scores=scores,
    )
    tensors = prefixed("network/", network.state_dict()) | prefixed("rules/", model.rules.tensors())
    tensors |= {"centres": centres} | prefixed("parts/", parts.tensors() if parts else {})
    write_model_folder(site.model_folder, card, tensors, site.weights(blueprint))
    write_image_list(site.image_list, images, by_unit=bool(model.readout.pooling))
    _keep_for_drift(finals, model, centres)


def keep_features(site: Site, learner: Learner, network: Network, rules: Rules) -> None:
    if not site.is_simulated:
        return
    state = site.state
    settings = site.settings
    done = learner.round - 1
    data = learner.data
    rounds = settings.num_rounds
    every = settings.eval_every
    stages = {min(rounds, every * math.ceil(round(stage * rounds / every, 6))) for stage in STAGES}
    if done not in stages or int(state.name) >= CLIENTS or not data.test.task.is_exclusive:
        return
    rows = evenly_spaced(len(data.test), IMAGES // min(settings.clients or 1, CLIENTS))
    features, _ = embed(network, data.test.inputs[rows])
    features = F.normalize(features, dim=1) if rules.unit_features else features
    sample = {"features": features, "labels": data.test.labels[rows], **rules.tensors()}
    save_tensors(state / "features" / f"{done}.safetensors", sample)
