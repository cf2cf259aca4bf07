"""The task in which each label of an image is present, absent or not known."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from fedsap_app.common.names import MODEL
from fedsap_app.prototypes.adaptation import Samples
from fedsap_app.prototypes.bank import Bank
from fedsap_app.prototypes.discriminant import Moments
from fedsap_app.prototypes.labels import (
    LabelMoments,
    as_pairs,
    fit_labels,
    head_or_bank,
    label_folds,
    membership,
)
from fedsap_app.prototypes.losses import pair_alignment_loss, pair_separation_loss
from fedsap_app.prototypes.rules import Rules
from fedsap_app.training.task import Decisions, LearningTask, Others, SiteFit, Thresholds


class MultiLabel(LearningTask):
    """Output 2l is label l's absence, and output 2l + 1 its presence."""

    is_exclusive = False
    moments = LabelMoments

    def output_names(self, classes: Sequence[str]) -> list[str]:
        return [output for name in classes for output in (f"no {name}", name)]

    def options(self, scores: Tensor) -> Tensor:
        return scores.unflatten(-1, (scores.shape[-1] // 2, 2))

    def of_classes(self, values: Tensor) -> Tensor:
        return values[..., 1::2]

    def classes_of(self, outputs: Tensor) -> Tensor:
        return outputs // 2

    def answers(self, targets: Tensor) -> Tensor:
        return targets

    def marks(self, targets: Tensor, classes: int) -> Tensor:
        return targets

    def decisions(self, targets: Tensor) -> Decisions:
        rows, labels = (targets >= 0).nonzero().T
        return Decisions(rows, labels, targets[rows, labels], 2 * labels + targets[rows, labels])

    def folds(self, targets: Tensor, groups: Tensor) -> Tensor:
        return label_folds(targets, groups)

    def calls(self, probabilities: Tensor, thresholds: Thresholds) -> Tensor:
        least = [thresholds.get(label, 0.5) for label in range(probabilities.shape[1])]
        return probabilities >= probabilities.new_tensor(least)

    def by_option(self, values: Tensor) -> Tensor:
        return torch.stack([1 - values, values], 2).flatten(1)

    def loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        pairs = self.options(logits).flatten(0, 1)
        marks = targets.flatten()
        total = F.cross_entropy(pairs, marks, ignore_index=-1, reduction="sum")
        return total / (marks >= 0).sum().clamp(min=1)

    def alignment(self, features: Tensor, targets: Tensor, bank: Bank, sphere: bool) -> Tensor:
        return pair_alignment_loss(features, targets, bank, sphere)

    def separation(self, features: Tensor, targets: Tensor, bank: Bank, scale: float) -> Tensor:
        return pair_separation_loss(features, targets, bank, scale)

    def crowds(self, targets: Tensor, groups: Tensor, minimum: int) -> Tensor:
        """Crowd 0 is safe. The others are sets of images with the same marks.

        The sums overlap, so their differences can single images out: all images, less those with
        a mark for some label, leaves the one without. A group's leverage is its largest share in
        any such combination. In a plain mean of n groups that is 1/n.
        """
        if not targets.numel():
            return torch.zeros(len(targets), dtype=torch.int64)
        patterns, places = targets.unique(dim=0, return_inverse=True)
        sizes = ((groups * len(patterns) + places).unique() % len(patterns)).bincount().double()
        design = F.pad(membership(patterns), (0, 1), value=1.0)
        is_safe = torch.ones(len(patterns), dtype=torch.bool)
        while True:
            inverse = torch.linalg.pinv(design.T * (sizes * is_safe) @ design, hermitian=True)
            is_exposed = is_safe & ((design @ inverse * design).sum(1) >= 1 / (minimum - 0.5))
            if not is_exposed.any():
                return torch.where(is_safe, 0, torch.arange(len(patterns)) + 1)[places]
            is_safe &= ~is_exposed

    def without_withheld(self, targets: Tensor, withheld: Tensor, minimum: int) -> Tensor:
        _, patterns = torch.cat([targets, withheld]).unique(dim=0, return_inverse=True)
        is_withheld = torch.isin(*patterns.split([len(targets), len(withheld)]))
        rest = targets.masked_fill(is_withheld[:, None], -1)
        is_hidden = self.shared_rows(rest, torch.arange(len(rest)), minimum)
        return rest.masked_fill(~is_hidden[:, None], -1)

    def fit_common(self, moments: Moments, shrinkage: float | None) -> Tensor:
        assert isinstance(moments, LabelMoments)
        return as_pairs(moments.classifier(shrinkage))

    def fit_site(
        self,
        train: Samples,
        validation: Samples,
        outputs: int,
        others: Others | None,
        shrinkage: float | None,
    ) -> SiteFit:
        theirs, is_trusted, is_whole = others[:3] if others else (None, False, False)
        assert theirs is None or isinstance(theirs, LabelMoments)
        fit = fit_labels(train, validation, theirs, is_trusted, is_whole, shrinkage)
        rules = Rules(
            self.counts(train.labels, outputs) > 0,
            others=theirs.means if theirs else None,
            default="head",
            is_calibrated=True,
            held_out=fit.held_out,
        )
        return SiteFit(fit.matrix, rules, fit.facts)

    def settle(
        self,
        rules: Rules,
        samples: Callable[[], tuple[Samples, Samples]],
        head: Callable[[Tensor], Tensor],
        is_frozen: bool,
    ) -> Rules:
        blend = head_or_bank(rules, *samples(), head)
        return replace(rules, blend=blend, default=MODEL, is_calibrated=True)
