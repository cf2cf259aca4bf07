"""A few of a simulated client's features, kept at a few rounds for the report's t-SNE."""

import math
from pathlib import Path

import torch.nn.functional as F

from fedsap_app.common.tensors import save_tensors
from fedsap_app.config.schema import Settings
from fedsap_app.evaluation.scoring import evenly_spaced
from fedsap_app.geometry.rules import Rules
from fedsap_app.models.embedding import embed
from fedsap_app.models.network import Network
from fedsap_app.training.examples import ClientData

CLIENTS, IMAGES = 20, 600
STAGES = (0.1, 0.4, 1.0)


def keep_features(
    state: Path, settings: Settings, done: int, network: Network, rules: Rules, data: ClientData
) -> None:
    """`state` is the client's folder, whose name is its number."""
    rounds, every = settings.num_rounds, settings.eval_every
    stages = {min(rounds, every * math.ceil(stage * rounds / every)) for stage in STAGES}
    if done not in stages or int(state.name) >= CLIENTS or not data.test.task.is_exclusive:
        return
    rows = evenly_spaced(len(data.test), IMAGES // min(settings.clients or 1, CLIENTS))
    features, _ = embed(network, data.test.inputs[rows])
    features = F.normalize(features, dim=1) if rules.unit_features else features
    sample = {"features": features, "labels": data.test.labels[rows], **rules.tensors()}
    save_tensors(state / "features" / f"{done}.safetensors", sample)
