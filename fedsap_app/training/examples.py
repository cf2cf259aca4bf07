"""A client's images as what its network takes: pixels, or a frozen encoder's features."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from fedsap_app.common.streams import Inputs, selected
from fedsap_app.data.table import UNLABELLED, ImageTable
from fedsap_app.models.embedding import embed
from fedsap_app.models.network import Network
from fedsap_app.prototypes.adaptation import Samples
from fedsap_app.prototypes.stand_ins import StandIns
from fedsap_app.training.inputs import Patches, TunedPatches
from fedsap_app.training.tasks.kinds import task_of
from fedsap_app.training.tasks.task import LearningTask


@dataclass(frozen=True)
class Examples:
    """One split of a client's images as its network takes them, with their labels and groups."""

    inputs: Inputs
    labels: Tensor  # Class numbers [images], or with several labels, marks [images, labels].
    group_numbers: Tensor | None = None  # None makes each image a group of its own.
    unit_numbers: Tensor | None = None  # As `ImageTable.units`; None likewise.

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def groups(self) -> Tensor:
        """On the CPU, since only counting and scoring use them."""
        return torch.arange(len(self)) if self.group_numbers is None else self.group_numbers

    @property
    def units(self) -> Tensor:
        """The groups as the source names them, which copies do not join."""
        return torch.arange(len(self)) if self.unit_numbers is None else self.unit_numbers

    @property
    def task(self) -> LearningTask:
        return task_of(self.labels)

    def to(self, device: torch.device) -> "Examples":
        return replace(self, inputs=self.inputs.to(device), labels=self.labels.to(device))


@dataclass(frozen=True)
class ClientData:
    train: Examples
    validation: Examples
    test: Examples
    # Inputs alone. Labels that a benchmark has hidden are not here.
    unlabelled: Inputs = field(default_factory=lambda: torch.empty(0))
    group_counts: Tensor | None = None  # Of each class in `train`, where images have groups.
    stand_ins: StandIns = field(default_factory=StandIns)
    # With `Patches`, the inputs are empty until they are read from those.
    patches: Patches | TunedPatches | None = None

    @classmethod
    def of(
        cls,
        images: ImageTable,
        inputs: Inputs,
        classes: Sequence[str],
        stand_ins: StandIns | None = None,
        patches: Patches | None = None,
    ) -> "ClientData":
        """Label the inputs by the federation's order of class keys."""
        labels, splits = torch.from_numpy(images.targets(classes)), torch.tensor(images.splits)
        groups, units = (torch.tensor(n, dtype=torch.int64) for n in (images.groups, images.units))
        train, validation, test = (
            Examples(selected(inputs, rows), labels[rows], groups[rows], units[rows])
            for rows in (splits == split for split in range(3))
        )
        outputs = max(train.task.outputs(len(classes)), 1)
        counts = train.task.group_counts(train.labels, train.groups, outputs)
        unlabelled = selected(inputs, splits == UNLABELLED)
        return cls(train, validation, test, unlabelled, counts, stand_ins or StandIns(), patches)

    def storable_features(self, network: Network) -> Tensor:
        """The training images' features, as far as a model that is passed on may hold them."""
        train, minimum = self.train, self.stand_ins.minimum
        crowds = train.task.crowds(train.labels.cpu(), train.groups, minimum)
        return self.stand_ins.of(embed(network, train.inputs)[0], crowds, train.groups)

    def samples(self, network: Network) -> tuple[Samples, Samples]:
        """Those to fit a classifier to, and those to validate it on. They are on the CPU."""
        features = self.storable_features(network), embed(network, self.validation.inputs)[0]
        train, validation = (
            Samples(each.cpu(), part.labels.cpu(), part.groups)
            for each, part in zip(features, (self.train, self.validation), strict=True)
        )
        return train, validation

    @property
    def nbytes(self) -> int:
        labelled = self.train, self.validation, self.test
        return sum(part.inputs.nbytes for part in labelled) + self.unlabelled.nbytes

    def to(self, device: torch.device) -> "ClientData":
        parts = {k: part.to(device) for k, part in vars(self).items() if hasattr(part, "to")}
        return replace(self, **parts)


def hidden_labels(images: ImageTable, classes: Sequence[str]) -> Tensor:
    """The truth about the unlabelled images, for scoring guesses; −1 where nobody knows it."""
    return torch.from_numpy(images.targets(classes))[torch.tensor(images.splits) == UNLABELLED]
