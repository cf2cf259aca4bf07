"""What a client is left with after the last round, and what it tells of that."""

import time
from collections.abc import Sequence
from pathlib import Path

from fedsap_app.client.sites import Site
from fedsap_app.common.tensors import prefixed
from fedsap_app.evaluation.scores import Scores
from fedsap_app.evaluation.scoring import calibrate
from fedsap_app.geometry.rules import Rules
from fedsap_app.inference.folder import ModelCard, save_encoder, write_model_folder
from fedsap_app.models.network import Network
from fedsap_app.protocol.messages import Task
from fedsap_app.training.examples import Examples


def save_model(
    site: Site, task: Task, network: Network, rules: Rules, scores: Scores, validation: Examples
) -> None:
    images, settings, blueprint = site.images(), site.settings, site.blueprint()
    card = ModelCard(
        method=settings.method,
        site=site.name,
        round=task.round - 1,
        classes=list(task.classes.values()),
        aliases=settings.data.aliases,
        match_case=settings.data.match_case or images.store is not None,
        blueprint=blueprint,
        white_level=images.white_level,
        # Behind one frozen encoder the sites share a feature space, and can name every class.
        default_rule="all_classes" if blueprint.frozen else "head",
        temperatures=calibrate(network, rules, validation),
        scores=scores,
    )
    tensors = prefixed("network/", network.state_dict()) | prefixed("rules/", rules.tensors())
    write_model_folder(site.model_folder, card, tensors, site.weights(blueprint), images)


def finish_model_folder(site: Site, task: Task, network: Network) -> None:
    """Follows `save_model`, which a site without labels skips."""
    info = site.settings.info
    if info.label_free:
        dim, tensors = network.head.in_features, network.encoder.state_dict()
        save_encoder(site.model_folder, site.blueprint(), dim, tensors)
    is_random = task.snapshot is None and not (info.shares_weights or info.closed_form)
    if not (site.simulated or is_random):
        _point_latest_at(site.model_folder)


def withhold_rare_classes(scores: Scores, shared: Sequence[bool]) -> None:
    for result in scores.rules.values():
        result.confusion = [cell for cell in result.confusion if shared[cell[0]]]


def _point_latest_at(model_folder: Path) -> None:
    """STATE/latest always leads to the newest finished model."""
    state = model_folder.parent.parent
    link = state / f".latest-{time.time_ns()}"
    link.symlink_to(model_folder.relative_to(state))
    link.replace(state / "latest")
