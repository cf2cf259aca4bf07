"""What held-out results show: the classes that a site's classifier names, and its thresholds."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fedsap_app.config.keys import DataSettings, TargetSettings
from fedsap_app.data.names import aimed_classes
from fedsap_app.prototypes.groups import effective_groups, even_weights
from fedsap_app.results.measures import Estimate, Found, Measures
from fedsap_app.results.predictions import Predictions
from fedsap_app.training.examples import Examples
from fedsap_app.training.tasks.operating_point import OperatingPoint
from fedsap_app.training.tasks.task import group_targets
from fedsap_app.training.tasks.thresholds import BINS, operating_point, score_counts

ENOUGH_HERE = 5  # Groups. With fewer of a class, a site goes by the other sites' results.
OWN, UNSEEN = range(2)


def no_calls(classes: int) -> Tensor:
    """[classes, cases without the class and with it, those named so and all of them]"""
    return torch.zeros(classes, 2, 2, dtype=torch.float64)


def count_calls(predictions: Predictions, minimum: int = 0) -> Tensor:
    """As `no_calls`. A group counts as one, and fewer than `minimum` groups are not counted."""
    counts = no_calls(predictions.probabilities.shape[1])
    for label in range(len(counts)):
        marks, calls = predictions.marks[:, label], predictions.calls[:, label]
        for side in 0, 1:
            if len(groups := predictions.groups[marks == side]):
                size = effective_groups(even_weights(groups), groups)
                share = float(calls[marks == side].double().mean())
                if size > minimum - 0.5:
                    counts[label, side] = torch.tensor([share * size, size])
    return counts


def with_naming(
    measures: Measures,
    classes: Sequence[str],
    nameable: Tensor,
    here: Tensor,
    elsewhere: Tensor | None,
    takes_likeliest: bool,
) -> Measures:
    """Add `found`, `named` and `overall`, from counts of calls.

    A class is named if it is found more often than its name is given to other images, and than a
    guess among the `nameable` [classes] would find it, with 95% confidence.
    """
    found, named = {}, []
    guess = 1 / max(int(nameable.sum()), 1) if takes_likeliest else 0
    elsewhere = no_calls(len(classes)) if elsewhere is None else elsewhere
    for name, ours, theirs in zip(classes, here.tolist(), elsewhere.tolist(), strict=True):
        (wrongly, _), (found_share, is_here) = map(_better_known, ours, theirs)
        if found_share is None:
            continue
        found[name] = Found(
            share=found_share.value,
            groups=round(found_share.groups, 6),
            where="here" if is_here else "elsewhere",
            wrongly=wrongly and wrongly.value,
        )
        if found_share.interval[0] > max(guess, wrongly.value if wrongly else 0):
            named.append(name)
    measures = measures.model_copy(update={"found": found, "named": named}, deep=True)
    is_known = [name in found or not can for name, can in zip(classes, nameable, strict=True)]
    if found and all(is_known) and takes_likeliest:
        mean = Estimate.mean([Estimate(each.share, each.groups) for each in found.values()])
        measured = len(found) / len(classes)  # The other classes are never named.
        measures.overall = mean.value * measured
        measures.intervals["overall"] = mean.interval[0] * measured, mean.interval[1] * measured
        measures.effective_groups["overall"] = round(mean.groups, 6)
    return measures


def _better_known(ours: list[float], theirs: list[float]) -> tuple[Estimate | None, bool]:
    """The share that is named so, and whether it is this site's."""
    is_here = ours[1] >= min(ENOUGH_HERE, theirs[1] - 0.5)
    called, groups = ours if is_here else theirs
    return Estimate(min(called / groups, 1.0), groups) if groups > 0 else None, is_here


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
