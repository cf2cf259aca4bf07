"""After the last round: a client's classifier, its scores, and its gain over training alone."""

from fedsap_app.client.restored import RestoredClient
from fedsap_app.client.sites import AnySite
from fedsap_app.common.tensors import prefixed
from fedsap_app.evaluation.counts import histograms, reliability
from fedsap_app.evaluation.delivery import Delivered
from fedsap_app.evaluation.measuring import measure_gain
from fedsap_app.evaluation.predictions import Predictions
from fedsap_app.evaluation.scores import Scores
from fedsap_app.evaluation.scoring import evaluate, known_region
from fedsap_app.geometry.metrics import confusion
from fedsap_app.geometry.rules import Rules
from fedsap_app.inference.folder import ModelCard, save_encoder, write_model_folder
from fedsap_app.inference.training_images import write_image_list
from fedsap_app.models.embedding import settled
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
    return site.after_closing(learner, scores, client.task)


def _deliver_classifier(client: RestoredClient) -> Scores:
    client.seed("evaluate", client.task.round, client.site.name)
    network, rules = client.learner.classifier()
    with settled(network):
        return _deliver(client, network, rules)


def _deliver(client: RestoredClient, network: Network, rules: Rules) -> Scores:
    site, learner, data = client.site, client.learner, client.learner.data
    model, tested, scores = _scored(client, network, rules, is_own=True)
    site.after_scoring(learner, model.network, model.rules)
    site.keep_answers(tested.right.tolist())
    images, held = site.images(), learner.class_counts.nonzero().flatten().tolist()
    scores.choices = learner.choices
    scores.confusion = confusion(tested.named, tested.targets, learner.num_classes)
    scores.histograms, scores.calibration = histograms(tested), reliability(tested, is_coarse=True)
    scores.untested = sorted(set(held) - set(tested.classes))
    if not site.settings.privacy.epsilon:  # Noise can reverse the others' means.
        scores.exchanged = model.exchanged_classes(data.train)
    scores.copies = round(images.copies / len(images.refs), 2)
    scores.sites_per_group = images.sites_per_group
    if alone := _finished_alone(client):
        network, rules = alone.classifier()
        with settled(network):
            _, theirs, scores.alone = _scored(client, network, rules, is_own=False)
        scores.alone.sites_per_group = images.sites_per_group
        scores.gain = (
            measure_gain(tested.right, theirs.right, tested.groups) if len(tested) else None
        )
    _save_model(site, client.task, model, scores, data)
    return scores


def _scored(
    client: RestoredClient, network: Network, rules: Rules, is_own: bool
) -> tuple[Delivered, Predictions, Scores]:
    """The client's own classifier, or the one that it would have alone."""
    data = client.learner.data
    common = client.data(client.site.common)[0] if client.site.common else None
    model = Delivered.of(network, rules, data, client.blueprint.frozen)
    tested, scores = model.predict(data.test), evaluate(network, rules, data, common, is_own)
    scores.model = model.measures(tested, list(client.task.classes.values()), data, common)
    is_shared = is_own and client.task.traits.shares_classifier
    bias = None if network.head.bias is None else network.head.bias.cpu()
    scores.model.classes_named = int(model.rules.nameable(model.default, bias, is_shared).sum())
    return model, tested, scores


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
        experiment=None if site.venue.clients_in_run_folder else task.experiment,
        round=task.round - 1,
        classes=list(task.classes.values()),
        aliases=settings.data.aliases,
        match_case=settings.data.match_case or images.store is not None,
        blueprint=blueprint,
        white_level=images.white_level,
        rendering=images.rendering,
        default_rule=model.default,
        temperatures=model.temperatures,
        unknown_beyond=limit,
        scores=scores,
    )
    tensors = prefixed("network/", network.state_dict()) | prefixed("rules/", model.rules.tensors())
    tensors["centres"] = centres
    write_model_folder(site.model_folder, card, tensors, site.weights(blueprint))
    write_image_list(site.image_list, images)
