"""The model folder that a client is left with after the last round."""

from fedsap_app.client.site import Site
from fedsap_app.common.tensors import prefixed
from fedsap_app.evaluation.scores import Scores
from fedsap_app.evaluation.scoring import calibrate, class_scores, known_region
from fedsap_app.geometry.calibration import reliability
from fedsap_app.geometry.rules import Rules
from fedsap_app.inference.folder import ModelCard, write_model_folder
from fedsap_app.models.network import Network
from fedsap_app.protocol.messages import Task
from fedsap_app.training.examples import ClientData


def save_model(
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
        default_rule=rule,
        temperatures=temperatures,
        unknown_beyond=limit,
        scores=scores,
    )
    tensors = prefixed("network/", network.state_dict()) | prefixed("rules/", rules.tensors())
    tensors["centres"] = centres
    write_model_folder(site.model_folder, card, tensors, site.weights(blueprint), images)
