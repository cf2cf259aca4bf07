"""A client's images as tensors that stay in memory: pixels, or a frozen encoder's features."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from fedsap_app.common.errors import InputError
from fedsap_app.common.seeds import derive
from fedsap_app.data.client_images import ClientImages
from fedsap_app.data.dataset import TRAIN, UNLABELLED
from fedsap_app.geometry.groups import group_counts
from fedsap_app.geometry.stand_ins import StandIns
from fedsap_app.models.blueprint import Blueprint
from fedsap_app.models.embedding import embed
from fedsap_app.models.network import Network


@dataclass(frozen=True)
class Examples:
    inputs: Tensor
    labels: Tensor
    group_numbers: Tensor | None = None  # None makes each image a group of its own.

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def groups(self) -> Tensor:
        """On the CPU, since only counting and scoring use them."""
        return torch.arange(len(self)) if self.group_numbers is None else self.group_numbers

    def to(self, device: torch.device) -> "Examples":
        return Examples(self.inputs.to(device), self.labels.to(device), self.group_numbers)


@dataclass(frozen=True)
class ClientData:
    train: Examples
    validation: Examples
    test: Examples
    # Inputs alone. Labels that a benchmark has hidden are not here.
    unlabelled: Tensor = field(default_factory=lambda: torch.empty(0))
    group_counts: Tensor | None = None  # Of each class in `train`, where images have groups.
    train_units: Tensor | None = None  # As `ClientImages.units`.
    stand_ins: StandIns = field(default_factory=StandIns)

    @classmethod
    def of(
        cls, images: ClientImages, inputs: Tensor, classes: Sequence[str], share_minimum: int = 1
    ) -> "ClientData":
        """Label the inputs by the federation's order of class keys."""
        labels, splits = _labels(images, classes), torch.tensor(images.splits)
        groups = torch.tensor(images.groups, dtype=torch.int64)
        train, validation, test = (
            Examples(inputs[rows], labels[rows], groups[rows])
            for rows in (splits == split for split in range(3))
        )
        counts = group_counts(train.labels, train.groups, max(len(classes), 1))
        units = torch.tensor(images.units, dtype=torch.int64)[splits == TRAIN]
        # Only whoever has all of these images can work out the seed.
        stand_ins = StandIns(share_minimum, derive(0, "stand-ins", *sorted(images.refs)))
        return cls(train, validation, test, inputs[splits == UNLABELLED], counts, units, stand_ins)

    def storable_features(self, network: Network) -> Tensor:
        """The training images' features, as far as a model that is passed on may hold them."""
        features = embed(network, self.train.inputs)[0]
        return self.stand_ins.of(features, self.train.labels, self.train.groups)

    @property
    def privacy_units(self) -> Tensor:
        return torch.arange(len(self.train)) if self.train_units is None else self.train_units

    @property
    def nbytes(self) -> int:
        labelled = self.train, self.validation, self.test
        return sum(part.inputs.nbytes for part in labelled) + self.unlabelled.nbytes

    def to(self, device: torch.device) -> "ClientData":
        parts = {k: part.to(device) for k, part in vars(self).items() if hasattr(part, "to")}
        return replace(self, **parts)


def hidden_labels(images: ClientImages, classes: Sequence[str]) -> Tensor:
    """The truth about the unlabelled images, for scoring guesses; −1 where nobody knows it."""
    return _labels(images, classes)[torch.tensor(images.splits) == UNLABELLED]


def _labels(images: ClientImages, classes: Sequence[str]) -> Tensor:
    position = {"": -1} | {key: index for index, key in enumerate(classes)}
    return torch.tensor([position[key] for key in images.labels], dtype=torch.int64)


def check_fits(images: ClientImages, blueprint: Blueprint, limit_gb: float) -> None:
    size = (
        len(images.refs)
        * math.prod(blueprint.input_shape)
        * (4 if blueprint.is_precomputed else 1)
        / 1e9
    )
    if size > limit_gb:
        raise InputError(
            f"{len(images.refs)} images need {size:.1f} GB of memory, over data.resident-gb="
            f"{limit_gb}. Lower data.image-size, raise data.resident-gb, or use a frozen encoder "
            "with model.rank=0."
        )
