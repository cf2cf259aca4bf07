"""After the last round: a client's full scores, its gain over training alone, and its model."""

from fedsap_app.client.restored import RestoredClient
from fedsap_app.client.site import Site
from fedsap_app.common.tensors import prefixed
from fedsap_app.evaluation.scores import Gain, Scores
from fedsap_app.evaluation.scoring import (
    calibrate,
    class_scores,
    evaluate,
    known_region,
    right_answers,
)
from fedsap_app.geometry.calibration import reliability
from fedsap_app.geometry.rules import Rules
from fedsap_app.inference.folder import ModelCard, save_encoder, write_model_folder
from fedsap_app.models.network import Network
from fedsap_app.protocol.messages import Task
from fedsap_app.training.alone import AloneLearner
from fedsap_app.training.examples import ClientData
from fedsap_app.training.learner import Learner


def close(client: RestoredClient) -> Scores:
    site, traits, learner = client.site, client.task.traits, client.learner
    site.before_closing()
    # Without labels there is no classifier to score.
    scores = _deliver_classifier(client) if len(learner.data.train) else Scores()
    if traits.label_free:
        dim, tensors = learner.network.head.in_features, learner.network.encoder.state_dict()
        save_encoder(site.model_folder, client.blueprint, dim, tensors)
    # An encoder that saw no labels is judged on all the simulation's images, if they have any.
    if site.pooled and site.images(site.pooled).refs:
        pooled = client.data(site.pooled)[0]
        client.seed("start")
        untrained = site.fresh_network(client.blueprint, len(client.task.classes))
        scores.representation = learner.assess(untrained.to(client.device), pooled)
    site.after_closing(learner, scores, client.task)
    return scores


def _deliver_classifier(client: RestoredClient) -> Scores:
    site, learner, data = client.site, client.learner, client.learner.data
    common = client.data(site.common)[0] if site.common else None
    client.seed("evaluate", client.task.round, site.name)
    network, rules = learner.classifier()
    scores = evaluate(network, rules, data, common, detailed=True)
    scores.choices, right = learner.choices, right_answers(network, rules, data.test).tolist()
    site.after_scoring(learner, network, rules)
    site.keep_answers(right)
    if alone := _finished_alone(client):
        solo, solo_rules = alone.classifier()
        scores.alone = evaluate(solo, solo_rules, data, common)
        theirs = right_answers(solo, solo_rules, data.test).tolist()
        scores.gain = Gain.of(right, theirs) if right else None
    _save_model(site, client.task, network, rules, scores, data)
    return scores


def _finished_alone(client: RestoredClient) -> Learner | None:
    """This client as `local` would leave it."""
    if not client.task.traits.closed_form:
        return client.alone if client.task.snapshot or client.blueprint.frozen else None
    alone = client.new_alone(fresh=True)
    if isinstance(alone, AloneLearner):
        alone.missed_rounds = True
    return alone


def _save_model(
    site: Site, task: Task, network: Network, rules: Rules, scores: Scores, data: ClientData
) -> None:
    images, settings, blueprint = (
        site.images(),
        site.settings,
        getattr(network, "blueprint", site.blueprint()),
    )
    # Behind one frozen encoder the sites share a feature space, and can name every class.
    rule = "all_classes" if blueprint.frozen else "head"
    temperatures = calibrate(network, rules, data.validation)
    tested = class_scores(network, rules, rule, data.test) / (temperatures[rule] or 1.0)
    confidence, named = tested.softmax(1).max(1)
    scores.calibration = reliability(confidence, named == data.test.labels.cpu())
    centres, limit = known_region(network, rules, data)
    card = ModelCard(
        method=settings.method,
        site=site.name,
        round=task.round - 1,
        classes=list(task.classes.values()),
        aliases=settings.data.aliases,
        match_case=settings.data.match_case or images.store is not None,
        blueprint=blueprint,
        white_level=images.white_level,
        rendering=images.rendering,
        default_rule=rule,
        temperatures=temperatures,
        unknown_beyond=limit,
        scores=scores,
    )
    tensors = prefixed("network/", network.state_dict()) | prefixed("rules/", rules.tensors())
    tensors["centres"] = centres
    write_model_folder(site.model_folder, card, tensors, site.weights(blueprint), images)
