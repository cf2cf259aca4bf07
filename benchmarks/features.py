"""Reading a finished simulation's cached features."""

from typing import NamedTuple

import torch

from fedsap_app.migrations.images import read_images
from fedsap_app.models.blueprint import Blueprint
from fedsap_app.models.weights import locate_weights
from fedsap_app.training.inputs import load_inputs


class Part(NamedTuple):
    features: torch.Tensor
    labels: torch.Tensor
    groups: torch.Tensor

    def rows(self, chosen):
        return Part(*(column[chosen] for column in self))


def joined(parts):
    return Part(*map(torch.cat, zip(*parts, strict=True)))


def sites_of(run):
    """For each site, its training, validation and test images."""
    for path in sorted(run.glob("state/*/share.json"), key=lambda path: int(path.parent.name)):
        images = read_images(path)
        blueprint = Blueprint.model_validate_json(path.with_name("blueprint.json").read_text())
        weights = locate_weights(blueprint.name)
        features = load_inputs(images, blueprint, weights, torch.device("cpu"))[0]
        labels = torch.tensor([sorted(images.classes).index(label) for label in images.labels])
        whole = Part(features, labels, torch.tensor(images.groups))
        yield [whole.rows(torch.tensor(images.splits) == split) for split in range(3)]
