"""A site's part in an operating point: its counts of held-out scores, and its thresholds.

Sites count the scores of two classifiers. Those of their own serve the sites that have learned a
class from their own images. Those of the classifier that was fitted without them serve the rest.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from fedsap_app.config.schema import DataSettings
from fedsap_app.config.target import TargetSettings
from fedsap_app.data.names import aimed_classes
from fedsap_app.evaluation.predictions import Predictions
from fedsap_app.tasks.operating_point import OperatingPoint
from fedsap_app.tasks.task import group_targets
from fedsap_app.tasks.thresholds import BINS, operating_point, score_counts
from fedsap_app.training.examples import Examples

OWN, UNSEEN = range(2)


def no_counts(aimed: int) -> Tensor:
    """[`OWN` and `UNSEEN`, aimed classes, absent and present, bins]"""
    return torch.zeros(2, aimed, 2, BINS, dtype=torch.float64)


@dataclass(frozen=True)
class ThresholdFitter:
    target: TargetSettings
    share_minimum: int
    classes: list[int]
    held: Tensor  # [absent and present, all classes]: the site's training cases.
    has_prior: bool = True  # Whether the scores hold the site's class frequencies.

    @classmethod
    def of(
        cls, target: TargetSettings, data: DataSettings, classes: Mapping[str, str], train: Examples
    ) -> "ThresholdFitter":
        targets = train.labels.cpu()
        if data.unit == "group":
            targets = group_targets(targets, train.units.unique(return_inverse=True)[1])
        marks = train.task.marks(targets, len(classes))
        held = torch.stack([(marks == mark).sum(0) for mark in (0, 1)])
        return cls(target, data.share_minimum, aimed_classes(target, data, classes), held)

    def is_own(self, label: int) -> bool:
        """Whether the site has trained on cases with the class, and without."""
        return bool(self.held[:, label].all())

    def counts(self, own: Predictions, unseen: Predictions | None) -> Tensor:
        """To be sent. Too few groups to hide among are not counted."""
        counts = no_counts(len(self.classes))
        for place, label in enumerate(self.classes):
            if self.is_own(label):
                counts[OWN, place] = _counts(own, label, self._prior(label))
            if unseen:
                counts[UNSEEN, place] = _counts(unseen, label, 0)
        return counts * (counts.sum(3, keepdim=True) > self.share_minimum - 0.5)

    def points(
        self, held_out: Predictions, pooled: Tensor | None, is_unseen: bool = False
    ) -> dict[int, OperatingPoint]:
        """For the site's own classifier, or for one that `is_unseen`."""
        found = {}
        for place, label in enumerate(self.classes):
            has_unseen = pooled is not None and pooled[UNSEEN, place].any()
            kind = UNSEEN if is_unseen or (has_unseen and not self.is_own(label)) else OWN
            offset = 0 if kind == UNSEEN else self._prior(label)
            own = _counts(held_out, label, offset) * (not is_unseen)
            everyone = None if pooled is None else pooled[kind, place]
            found[label] = operating_point(own, everyone, offset, self.target)
        return found

    def _prior(self, label: int) -> float:
        """Scores are counted without it, since a class is commoner at some sites than at others."""
        if not self.has_prior:
            return 0.0
        absent, present = self.held[:, label] + 0.5
        return float((present / absent).log())


def _counts(predictions: Predictions, label: int, offset: float) -> Tensor:
    odds = predictions.probabilities[:, label].double().logit(1e-12) - offset
    return score_counts(odds, predictions.marks[:, label], predictions.groups)
