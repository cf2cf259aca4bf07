"""How a classifier's scores become its answers. A model folder stores it."""

from typing import NamedTuple

import torch
from pydantic import BaseModel, Field
from torch import Tensor

from fedsap_app.config.schema import TaskName
from fedsap_app.config.target import TargetSettings
from fedsap_app.tasks.group_pooling import GroupPooling
from fedsap_app.tasks.kinds import TASKS
from fedsap_app.tasks.task import LearningTask


class Answers(NamedTuple):
    """A row for each case: an image, or a group where the answers are for groups."""

    probabilities: Tensor  # [cases, classes]
    deciding: Tensor  # [cases]: the image that decided.
    places: Tensor  # [images]: each one's case.


class Readout(BaseModel):
    task: TaskName = "single-label"
    pooling: GroupPooling | None = None  # Under `data.unit=group`.
    group_column: str | None = None  # What named the groups in the training table.
    group_in_name: tuple[int, int | None, bool] | None = None  # The `NamePart` that did so.
    largest_group: int | None = None  # In training, rounded up to a power of two.
    target: TargetSettings = TargetSettings()
    normal: int | None = None  # The number of the class that means "nothing found".
    thresholds: dict[int, float] = Field(default_factory=dict)  # By class number.

    @property
    def learning_task(self) -> LearningTask:
        return TASKS[self.task]

    def answers(self, scores: Tensor, groups: Tensor) -> Answers:
        """From calibrated scores [images, outputs]. Groups come in the order of their numbers."""
        if self.pooling is None or not len(scores):
            rows = torch.arange(len(scores))
            return Answers(self.learning_task.probabilities(scores), rows, rows)
        places = groups.unique(return_inverse=True)[1]
        members = places.argsort(stable=True).split(places.bincount().tolist())
        each = [self.of_group(scores[rows]) for rows in members]
        deciding = [rows[image] for rows, (_, image) in zip(members, each, strict=True)]
        return Answers(torch.cat([shares for shares, _ in each]), torch.cat(deciding), places)

    def of_group(self, scores: Tensor) -> tuple[Tensor, Tensor]:
        """Probabilities [1, classes], and the image [1] that decided the leading class."""
        assert self.pooling is not None
        task = self.learning_task
        pooled, telling = self.pooling.of(task.options(scores))
        shares = task.probabilities(pooled.flatten()[None])
        leading = (shares + self.calls(shares)).argmax(1)
        return shares, task.of_classes(telling.flatten()).gather(0, leading)

    def calls(self, probabilities: Tensor) -> Tensor:
        return self.learning_task.calls(probabilities, self.thresholds)
