"""After the last round: a client's classifier, its scores, and its gain over training alone."""

from torch import Tensor

from fedsap_app.client.final_classifiers import FinalClassifiers
from fedsap_app.client.restored import RestoredClient
from fedsap_app.client.sites import AnySite
from fedsap_app.common.tensors import prefixed, save_tensors
from fedsap_app.evaluation.counts import histograms, reliability
from fedsap_app.evaluation.delivery import Delivered
from fedsap_app.evaluation.measures import Measures
from fedsap_app.evaluation.measuring import measure, measure_gain
from fedsap_app.evaluation.predictions import Predictions
from fedsap_app.evaluation.scores import Scores
from fedsap_app.evaluation.scoring import evaluate, known_region
from fedsap_app.geometry.metrics import confusion
from fedsap_app.inference.folder import ModelCard, save_encoder, write_model_folder
from fedsap_app.inference.training_images import write_image_list
from fedsap_app.models.embedding import settled
from fedsap_app.protocol.messages import Task
from fedsap_app.runs.folder import OTHERS_SCORES
from fedsap_app.training.alone import AloneLearner
from fedsap_app.training.examples import ClientData
from fedsap_app.training.learner import Learner


def close(client: RestoredClient, pooled_counts: Tensor | None) -> Scores:
    site, traits, learner = client.site, client.task.traits, client.learner
    site.before_closing()
    if len(learner.data.train):
        scores = _deliver_own(FinalClassifiers(client, pooled_counts))
    else:
        scores = (
            _deliver_common(FinalClassifiers(client, pooled_counts))
            if learner.others()
            else Scores()
        )
    if traits.label_free:
        dim, tensors = learner.network.head.in_features, learner.network.encoder.state_dict()
        save_encoder(site.model_folder, client.blueprint, dim, tensors)
    # An encoder that saw no labels is judged on all the simulation's images, if they have any.
    if site.pooled and site.images(site.pooled).refs:
        pooled = client.data(site.pooled)[0]
        client.seed("start")
        untrained = site.fresh_network(client.blueprint, client.task.outputs)
        scores.representation = learner.assess(untrained.to(client.device), pooled)
    return site.after_closing(learner, scores, client.task)


def _deliver_common(finals: FinalClassifiers) -> Scores:
    """For a site without labels, which has nothing to score it on."""
    if finals.unseen is None:
        return Scores()
    model, points = finals.aimed(finals.unseen)
    scores = Scores(model=Measures(classes_named=_nameable(model, True)), operating_points=points)
    _save_model(finals.client.site, finals.client.task, model, scores, finals.data)
    return scores


def _deliver_own(finals: FinalClassifiers) -> Scores:
    client, learner, data = finals.client, finals.learner, finals.data
    site, images, task = client.site, client.site.images(), learner.task
    with settled(finals.own.network):
        model, points = finals.aimed(finals.own)
        tested, scores = _scored(client, model, is_own=True)
        site.after_scoring(learner, model.network, model.rules)
        site.keep_answers(tested.right.tolist())
        scores.choices, scores.operating_points = learner.choices, points
        scores.histograms = histograms(tested)
        scores.calibration = reliability(tested, is_coarse=True)
        held = task.of_classes(learner.class_counts).nonzero().flatten().tolist()
        scores.untested = sorted(set(held) - set(tested.classes))
        scores.copies = round(images.copies / len(images.refs), 2)
        scores.sites_per_group = images.sites_per_group
        if task.is_exclusive:
            scores.confusion = confusion(tested.named, tested.truth, learner.num_classes)
        if task.is_exclusive and not site.settings.privacy.epsilon:  # Noise can reverse means.
            scores.exchanged = model.exchanged_classes(data.train)
        if finals.unseen:
            elsewhere = finals.aimed(finals.unseen)[0].predict(data.test)
            scores.unseen = measure(elsewhere, list(client.task.classes.values()))
            theirs = finals.unseen.scores(data.train, data.validation, data.test)
            save_tensors(site.state / OTHERS_SCORES, {"scores": theirs}, durable=False)
        if alone := _finished_alone(client):
            _compare_with_alone(finals, alone, tested, scores)
        _save_model(site, client.task, model, scores, data)
    return scores


def _compare_with_alone(
    finals: FinalClassifiers, alone: Learner, ours: Predictions, scores: Scores
) -> None:
    model = finals.delivered(*alone.classifier())
    with settled(model.network):
        theirs, scores.alone = _scored(finals.client, finals.aimed(model, True)[0], is_own=False)
    scores.alone.sites_per_group = scores.sites_per_group
    if len(ours):
        strata = ours.truth if finals.fitter.classes else None
        scores.gain = measure_gain(ours.right, theirs.right, ours.decision_groups, strata)


def _scored(client: RestoredClient, model: Delivered, is_own: bool) -> tuple[Predictions, Scores]:
    """The client's own classifier, or the one that it would have alone."""
    data = client.learner.data
    common = client.data(client.site.common)[0] if client.site.common else None
    tested = model.predict(data.test)
    scores = evaluate(model.network, model.rules, data, common, is_own)
    scores.model = model.measures(tested, list(client.task.classes.values()), data, common)
    scores.model.classes_named = _nameable(model, is_own and client.task.traits.shares_classifier)
    return tested, scores


def _nameable(model: Delivered, is_shared: bool) -> int:
    bias = None if model.network.head.bias is None else model.network.head.bias.cpu()
    outputs = model.rules.nameable(model.default, bias, is_shared)
    return int(model.readout.learning_task.of_classes(outputs).sum())


def _finished_alone(client: RestoredClient) -> Learner | None:
    """This client as `local` would leave it."""
    if not client.task.traits.closed_form:
        return client.alone if client.task.snapshot or client.blueprint.frozen else None
    alone = client.new_alone(fresh=True)
    if isinstance(alone, AloneLearner):
        alone.missed_rounds = True
    return alone


def _save_model(
    site: AnySite, task: Task, model: Delivered, scores: Scores, data: ClientData
) -> None:
    images, settings, network = site.images(), site.settings, model.network
    blueprint = getattr(network, "blueprint", site.blueprint())
    centres, limit = known_region(network, model.rules, data)
    card = ModelCard(
        method=settings.method,
        site=site.name,
        experiment=None if site.mode.clients_in_run_folder else task.experiment,
        round=task.round - 1,
        classes=list(task.classes.values()),
        aliases=settings.data.aliases,
        match_case=settings.data.match_case or images.store is not None,
        blueprint=blueprint,
        rendering=images.rendering,
        default_rule=model.default,
        temperatures=model.temperatures,
        unknown_beyond=limit,
        readout=model.readout,
        scores=scores,
    )
    tensors = prefixed("network/", network.state_dict()) | prefixed("rules/", model.rules.tensors())
    tensors["centres"] = centres
    write_model_folder(site.model_folder, card, tensors, site.weights(blueprint))
    write_image_list(site.image_list, images, by_unit=bool(model.readout.pooling))
