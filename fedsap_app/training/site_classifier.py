"""The classifier that a site ends with, and how its scores become answers."""

from functools import cached_property
from typing import NamedTuple, Self

import torch
import torch.nn.functional as F
from pydantic import BaseModel, Field
from torch import Tensor, nn

from fedsap_app.config.keys import TargetSettings, TaskName
from fedsap_app.prototypes.metrics import balanced_weights, even_weights, group_sums
from fedsap_app.prototypes.rules import RULED_OUT, Rules
from fedsap_app.training.tasks import TASKS, LearningTask

MEAN = -1  # In place of a background.
LOWEST = -30.0  # Of an image's log probability, so that one image has no veto.
MOST_BACKGROUNDS = 4  # The commonest options are tried as one.
HEAD_START = 1.0  # Of the mean, in log likelihood.
SLOPE_SPREAD, OFFSET_SPREAD = 2.0, 5.0  # Of the normal priors on the log slope, and on an offset.


class GroupPooling(BaseModel):
    """Combines the scores of a group's images.

    Each list has an entry for each of the task's questions.
    """

    backgrounds: list[int]
    slopes: list[float]
    offsets: list[list[float]]

    @classmethod
    def plain(cls, questions: int, options: int) -> Self:
        offsets = [[0.0] * options] * questions
        return cls(backgrounds=[MEAN] * questions, slopes=[1.0] * questions, offsets=offsets)

    @classmethod
    def fit(
        cls, scores: Tensor, answers: Tensor, places: Tensor, is_balanced: bool = False
    ) -> Self:
        """Choose the pooling on held-out scores [images, questions, options].

        `answers` are the groups' [groups, questions], and `places` give each image's group. If it
        `is_balanced`, every option counts the same.
        """
        found = cls.plain(*scores.shape[1:])
        logs = _logs(scores).double()
        for question, column in enumerate(answers.T):
            known = column >= 0
            counts = column[known].bincount(minlength=scores.shape[2])
            if (counts > 1).sum() < 2:
                continue
            common = counts.argsort(descending=True, stable=True)[:MOST_BACKGROUNDS].tolist()
            fits = []
            weights = balanced_weights if is_balanced else even_weights
            for way in MEAN, *(option for option in common if counts[option] > 1):
                evidence = _pooled(logs[:, question], places, way)[known]
                loss, slope, offsets = _calibration(
                    evidence, column[known], weights(column[known]), counts > 0
                )
                fits.append((loss + HEAD_START * (way != MEAN), way, slope, offsets))
            best = min(fits)[1:]
            found.backgrounds[question], found.slopes[question], found.offsets[question] = best
        return found

    @cached_property
    def _tensors(self) -> tuple[Tensor, Tensor, Tensor]:
        offsets = torch.tensor(self.offsets)
        is_background = torch.tensor(self.backgrounds)[:, None] == torch.arange(offsets.shape[1])
        return is_background, torch.tensor(self.slopes)[:, None], offsets

    def of(self, scores: Tensor) -> tuple[Tensor, Tensor]:
        """Return one group's scores [questions, options], and the image that decided each.

        That is the one that speaks most for the option, or most against a background.
        """
        is_background, slopes, offsets = (each.to(scores.device) for each in self._tensors)
        logs = _logs(scores)
        evidence = logs - (logs * is_background).sum(2, keepdim=True)
        pooled = torch.where(is_background.any(1, keepdim=True), evidence.amax(0), evidence.mean(0))
        against = evidence.masked_fill(is_background, 2 * LOWEST).amax(2, keepdim=True)
        return slopes * pooled + offsets, torch.where(is_background, against, evidence).argmax(0)


def _logs(scores: Tensor) -> Tensor:
    return scores.log_softmax(2).clamp(min=LOWEST)


def _pooled(logs: Tensor, places: Tensor, background: int) -> Tensor:
    if background == MEAN:
        return group_sums(logs, places) / places.bincount()[:, None]
    largest = logs.new_full((int(places.max()) + 1, logs.shape[1]), -torch.inf)
    index = places[:, None].expand_as(logs)
    return largest.scatter_reduce(0, index, logs - logs[:, background, None], "amax")


def _calibration(
    evidence: Tensor, answers: Tensor, weights: Tensor, is_held: Tensor
) -> tuple[float, float, list[float]]:
    """The least penalised log loss, with its slope and offsets. Platt's doubt keeps them finite."""
    doubt = 1 / (len(answers) + 2)
    wanted = (1 - doubt) * F.one_hot(answers, len(is_held)) + doubt * is_held / is_held.sum()
    values = torch.zeros(1 + len(is_held), dtype=torch.float64, requires_grad=True)
    optimizer = torch.optim.LBFGS([values], max_iter=50, line_search_fn="strong_wolfe")

    def parts() -> tuple[Tensor, Tensor]:
        """Classes that the site lacks must not lose to its own by their offsets alone."""
        return values[0].exp(), (values[1:] - values[1:][is_held].mean()) * is_held

    def loss() -> Tensor:
        slope, offsets = parts()
        each = F.cross_entropy(slope * evidence + offsets, wanted.double(), reduction="none")
        fit = len(answers) * weights @ each
        prior = (values[0] / SLOPE_SPREAD) ** 2 + (values[1:] / OFFSET_SPREAD).square().sum()
        total = fit + prior / 2
        (values.grad,) = torch.autograd.grad(total, values)
        return total.detach()

    with torch.enable_grad():
        optimizer.step(loss)
        return float(loss()), parts()[0].item(), parts()[1].tolist()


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
        """Turn calibrated scores [images, outputs] into answers.

        Groups come in the order of their numbers.
        """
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


class SiteClassifier(nn.Module):
    """Turns a network's features and logits into calibrated scores, and those into answers.

    It never names an output that is not among the `allowed` [outputs], where those are given.
    """

    def __init__(
        self,
        rules: Rules,
        rule: str,
        temperature: float | None,
        readout: Readout,
        allowed: Tensor | None = None,
    ) -> None:
        super().__init__()
        self.rules = rules
        self.rule = rule
        self.temperature = temperature or 1.0
        self.readout = readout
        self.allowed = allowed

    def forward(self, features: Tensor, logits: Tensor) -> Tensor:
        """Scores [images, outputs], whose softmax gives the probabilities."""
        scores = self.rules.scores(self.rule, features, logits) / self.temperature
        return scores if self.allowed is None else scores.masked_fill(~self.allowed, RULED_OUT)

    def answers(self, features: Tensor, logits: Tensor) -> dict[str, Tensor]:
        """Return the answers by their names in the ONNX file.

        Where answers are for groups, the batch is one group.
        """
        readout = self.readout
        scores = self(features, logits)
        found = {"probabilities": readout.learning_task.probabilities(scores)}
        if readout.pooling:
            found["probabilities"], found["deciding"] = readout.of_group(scores)
        if readout.thresholds or not readout.learning_task.is_exclusive:
            found["decision"] = readout.calls(found["probabilities"])
        return found
