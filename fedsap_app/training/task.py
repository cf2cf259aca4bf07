"""A learning task: all that differs between one label for an image and several.

A task asks each image some questions, and each question has options. One label is one question,
whose options are the classes. Several labels are a question each, with the options absent and
present. A network has an output, and the bank a prototype, for every option of every question.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from fedsap_app.prototypes.adaptation import Samples
from fedsap_app.prototypes.bank import Bank, class_counts, class_sums
from fedsap_app.prototypes.discriminant import Moments
from fedsap_app.prototypes.metrics import group_counts
from fedsap_app.prototypes.rules import Rules

Thresholds = Mapping[int, float]  # By class, the least probability at which it is named.


class Decisions(NamedTuple):
    """One entry for each question whose answer is known."""

    rows: Tensor
    questions: Tensor
    answers: Tensor  # The right option.
    outputs: Tensor  # The same, numbered through all questions.


class Others(NamedTuple):
    """The other sites' moments, and how a site is to use them."""

    moments: Moments
    is_trusted: bool = False  # Then the site takes the pooled classifier as it is.
    has_whole_matrix: bool = False
    is_noisy: bool = False


class SiteFit(NamedTuple):
    head: Tensor  # [outputs, dim + 1]: weights, then the bias.
    rules: Rules
    facts: dict[str, float]


class LearningTask(ABC):
    """All that differs between one label for an image and several.

    `targets` are class numbers [images], or marks [images, labels]; −1 is not known.
    """

    is_exclusive: ClassVar[bool]  # Whether an image is of exactly one class.
    moments: ClassVar[type[Moments]]

    # Outputs, questions and classes.

    @abstractmethod
    def output_names(self, classes: Sequence[str]) -> list[str]: ...

    def outputs(self, classes: int) -> int:
        return len(self.output_names([""] * classes))

    @abstractmethod
    def options(self, scores: Tensor) -> Tensor:
        """Reshape [..., outputs] as [..., questions, options]."""

    @abstractmethod
    def of_classes(self, values: Tensor) -> Tensor:
        """Select from [..., outputs] those [..., classes] that stand for a class's presence."""

    @abstractmethod
    def classes_of(self, outputs: Tensor) -> Tensor:
        """The class that each of these outputs is about."""

    @abstractmethod
    def answers(self, targets: Tensor) -> Tensor:
        """Return the right option of each question [images, questions]."""

    @abstractmethod
    def marks(self, targets: Tensor, classes: int) -> Tensor:
        """Mark [images, classes] with 1 for present, 0 for absent, and −1 for not known."""

    @abstractmethod
    def decisions(self, targets: Tensor) -> Decisions: ...

    @abstractmethod
    def folds(self, targets: Tensor, groups: Tensor) -> Tensor:
        """Return each image's fold in a cross-validation."""

    def sides(self, targets: Tensor, outputs: int) -> Tensor:
        """Mark the outputs that are right, and those known to be wrong, as [images, 2, outputs]."""
        known = self.decisions(targets)
        right = torch.zeros(len(targets), outputs, dtype=torch.float64, device=targets.device)
        right[known.rows, known.outputs] = 1
        wrong = self.options(right).sum(2, keepdim=True) - self.options(right)
        return torch.stack([right, wrong.flatten(1)], 1)

    def counts(self, targets: Tensor, outputs: int) -> Tensor:
        return class_counts(self.decisions(targets).outputs, outputs)

    def group_counts(self, targets: Tensor, groups: Tensor, outputs: int) -> Tensor:
        known = self.decisions(targets)
        return group_counts(known.outputs, groups[known.rows], outputs)

    def sums(self, features: Tensor, targets: Tensor, outputs: int) -> tuple[Tensor, Tensor]:
        """Return the features' sums [outputs, dim], and the counts."""
        known = self.decisions(targets)
        return class_sums(features[known.rows], known.outputs, outputs)

    # From scores to answers.

    def probabilities(self, scores: Tensor) -> Tensor:
        return self.of_classes(self.options(scores).softmax(-1).flatten(-2))

    def choices(self, scores: Tensor, targets: Tensor) -> tuple[Tensor, Decisions]:
        """The scores [decisions, options] between which each decision lies."""
        known = self.decisions(targets)
        return self.options(scores)[known.rows, known.questions], known

    def best(self, scores: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Return the output with the best score for each decision, and the right one."""
        choices, known = self.choices(scores, targets)
        return known.outputs - known.answers + choices.argmax(1), known.outputs

    @abstractmethod
    def calls(self, probabilities: Tensor, thresholds: Thresholds) -> Tensor:
        """Which classes are named [images, classes]."""

    @abstractmethod
    def by_option(self, values: Tensor) -> Tensor:
        """Shares [images, classes] as shares [images, outputs]."""

    # Training.

    @abstractmethod
    def loss(self, logits: Tensor, targets: Tensor) -> Tensor: ...

    @abstractmethod
    def alignment(self, features: Tensor, targets: Tensor, bank: Bank, sphere: bool) -> Tensor: ...

    @abstractmethod
    def separation(self, features: Tensor, targets: Tensor, bank: Bank, scale: float) -> Tensor: ...

    # What may leave a site.

    @abstractmethod
    def crowds(self, targets: Tensor, groups: Tensor, minimum: int) -> Tensor:
        """Numbers [images] that are equal where sums cannot tell the images apart."""

    def shared_rows(self, targets: Tensor, groups: Tensor, minimum: int) -> Tensor:
        """The images [images] that a sum hides among `minimum` groups."""
        crowds = self.crowds(targets.cpu(), groups, minimum)
        sizes = group_counts(crowds, groups, max(crowds.tolist(), default=0) + 1)
        return (sizes[crowds] >= minimum).to(targets.device)

    def without_withheld(self, targets: Tensor, withheld: Tensor, minimum: int) -> Tensor:
        """Targets for sums over some of a site's images, whose `withheld` targets are given."""
        return targets

    # Closed forms.

    @abstractmethod
    def fit_common(self, moments: Moments, shrinkage: float | None) -> Tensor:
        """Fit one classifier [outputs, dim + 1] for every site."""

    def softened(self, common: Tensor, moments: Moments) -> Tensor:
        """The same with probabilities that are usable where no image can calibrate them."""
        return common

    @abstractmethod
    def fit_site(
        self,
        train: Samples,
        validation: Samples,
        outputs: int,
        others: Others | None,
        shrinkage: float | None,
    ) -> SiteFit:
        """A site's classifier: from its own images, and from the others' where they help."""

    @abstractmethod
    def settle(
        self,
        rules: Rules,
        samples: Callable[[], tuple[Samples, Samples]],
        head: Callable[[Tensor], Tensor],
        is_frozen: bool,
    ) -> Rules:
        """Make one classifier of a trained head and of what the federation has sent.

        `samples` gives the training and the validation ones.
        """


def group_targets(targets: Tensor, places: Tensor) -> Tensor:
    """Return each group's target.

    `places` [images] number the groups from 0. A group has what any of its images has.
    """
    found = targets.new_full((len(places.unique()), *targets.shape[1:]), -1)
    index = places.view(-1, *[1] * (targets.ndim - 1)).expand_as(targets)
    return torch.scatter_reduce(found, 0, index, targets, "amax")
