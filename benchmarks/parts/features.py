"""Reading a finished simulation's cached features."""

from typing import NamedTuple

import torch

from fedsap_app.common.tensors import CPU, load_tensors, under
from fedsap_app.federation.client.restored import Snapshots
from fedsap_app.models.blueprint import Blueprint
from fedsap_app.models.weights import locate_weights
from fedsap_app.prototypes.parts import Parts, PartSums
from fedsap_app.results.folder import RunFolder
from fedsap_app.results.migrations.images import read_images
from fedsap_app.training.examples import Patches, load_inputs


class Part(NamedTuple):
    features: torch.Tensor  # Or tokens, where the run read patches.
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
        source = images, blueprint, locate_weights(blueprint.name), CPU
        features = load_inputs(*source)[0]
        if blueprint.patches:
            batches = Patches(*source).batches(torch.arange(len(features)))
            features = torch.cat([tokens for _, tokens in batches])
        labels = torch.tensor(images.targets(sorted(images.classes)))
        whole = Part(features, labels, torch.tensor(images.groups))
        yield [whole.rows(torch.tensor(images.splits) == split) for split in range(3)]


def parts_of(run):
    """The final parts, and each site's sums by fold in them."""
    folder, each = RunFolder(run), []
    progress = folder.progress()
    for number, name in enumerate(progress.members):
        snapshot = Snapshots(folder.client_state(number)).load(progress.snapshots[name])
        each.append(PartSums.read(under("own/folds/", snapshot)))
    return Parts.read(under("parts/", load_tensors(folder.checkpoint))), each
