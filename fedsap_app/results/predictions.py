"""The table of predictions, of which every figure about a classifier is a function."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple, Self

import torch
from torch import Tensor

from fedsap_app.prototypes.parts import Parts
from fedsap_app.prototypes.rules import distance
from fedsap_app.training.tasks.kinds import task_of
from fedsap_app.training.tasks.readout import Readout
from fedsap_app.training.tasks.task import Decisions, LearningTask, Thresholds, group_targets


@dataclass(frozen=True)
class Predictions:
    """A row for each case, on the CPU. A case is an image, or a group that gets one answer.

    `named`, `truth`, `right` and `confidence` have an entry for each of the task's `decisions`,
    which with one label is one for each row.
    """

    probabilities: Tensor  # [cases, classes]
    targets: Tensor
    groups: Tensor  # Equal numbers mark the images of one patient, say, or copies.
    thresholds: Thresholds = field(default_factory=dict)
    images: int | None = None  # Where the cases are groups, the images in them.

    @classmethod
    def of(
        cls, readout: Readout, scores: Tensor, targets: Tensor, groups: Tensor, units: Tensor
    ) -> Self:
        """From each image's calibrated scores. `units` are the groups that get an answer."""
        shares, _, places = readout.answers(scores, units)
        if readout.pooling is None:
            return cls(shares, targets, groups, readout.thresholds)
        targets, groups = group_targets(targets, places), group_targets(groups, places)
        return cls(shares, targets, groups, readout.thresholds, len(scores))

    def __len__(self) -> int:
        return len(self.targets)

    @property
    def task(self) -> LearningTask:
        return task_of(self.targets)

    @cached_property
    def marks(self) -> Tensor:
        return self.task.marks(self.targets, self.probabilities.shape[1])

    @cached_property
    def calls(self) -> Tensor:
        return self.task.calls(self.probabilities, self.thresholds)

    @cached_property
    def decisions(self) -> Decisions:
        return self.task.decisions(self.targets)

    @cached_property
    def named(self) -> Tensor:
        return self.task.best(self.task.by_option(self.calls.float()), self.targets)[0]

    @property
    def truth(self) -> Tensor:
        return self.decisions.outputs

    @property
    def right(self) -> Tensor:
        return self.named == self.truth

    @property
    def confidence(self) -> Tensor:
        return self.task.by_option(self.probabilities)[self.decisions.rows, self.named]

    @property
    def decision_groups(self) -> Tensor:
        return self.groups[self.decisions.rows]

    @property
    def classes(self) -> list[int]:
        """Those that have a case here."""
        return (self.marks == 1).any(0).nonzero().flatten().tolist()


class Outputs(NamedTuple):
    """A row for each image, on the CPU."""

    features: Tensor
    scores: Tensor  # Calibrated.
    distances: Tensor  # To the nearest known class. Zero if the model does not know them.

    @classmethod
    def of(
        cls, features: Tensor, scores: Tensor, centres: Tensor | None, parts: Parts | None
    ) -> "Outputs":
        distances = torch.zeros(len(scores))
        if centres is not None:
            distances = distance(features, centres.to(features.device), parts)
        return cls(features.cpu(), scores.cpu(), distances.cpu())
