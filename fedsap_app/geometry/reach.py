"""Naming the other sites' classes and styles, as far as a site's own images allow."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from fedsap_app.common.tensors import Record
from fedsap_app.geometry.groups import balanced_weights, even_weights

# The accuracy on its own held-out images that a site gives up for the others' styles, and classes.
TOLERANCE, TOLERANCE_FOR_CLASSES = 0.005, 0.015
ADVANTAGES = (*(step / 2 for step in range(20)), *(10 * 1.25**step for step in range(20)))
# An image of the site's own classes must clearly be in the others' style to go their way.
LEAST_FOR_STYLE = 2.0
MARGIN = 1.0  # New images will lie a little further out than the furthest held-out one.
CLOSED = 1e6  # An advantage under which every image counts as the site's own kind.


@dataclass(frozen=True)
class Reach(Record):
    """Mixes a site's classifier of its own classes with the federation's of all classes."""

    temperatures: Tensor  # [2], of those two.
    advantage: Tensor  # Added to the log odds that an image is of the site's own kind.
    # [2, classes, dim + 1]: linear scores for the site's class means, and for the others'. If it is
    # empty, the odds are those of the site's classes against the rest.
    gate: Tensor = field(default_factory=lambda: torch.zeros(0))
    # [classes, dim + 1]: linear scores for the site's own classes. If it is empty, the head's.
    home: Tensor = field(default_factory=lambda: torch.zeros(0))


def mixed(home: Tensor, general: Tensor, odds: Tensor) -> Tensor:
    """Probabilities, from two sets of scores [images, classes] and log odds [images] for `home`."""
    share = odds[:, None].sigmoid()
    return share * home.softmax(1) + (-odds[:, None]).sigmoid() * general.softmax(1)


def choose_advantage(
    parts: tuple[Tensor, Tensor, Tensor],
    labels: Tensor,
    for_classes: bool,
    alone: Tensor | None = None,
    settled: Tensor | None = None,
) -> float:
    """The least advantage that keeps a site's accuracy, plain and balanced, on these images.

    `parts` are what `mixed` takes. Where the first is better than the scores `alone`, half of that
    lead may be given up as well. `settled` are the log odds against further rivals.
    """
    home, general, odds = parts
    weights = torch.stack([even_weights(labels), balanced_weights(labels)])

    def accuracies(scores: Tensor) -> Tensor:
        return weights @ (scores.argmax(1) == labels).double()

    needed = accuracies(home)
    needed = needed if alone is None else torch.minimum(needed, (needed + accuracies(alone)) / 2)
    needed = needed - (TOLERANCE_FOR_CLASSES if for_classes else TOLERANCE)

    def keeps_up(advantage: float) -> bool:
        total = odds + advantage
        total = total if settled is None else -torch.logaddexp(-total, -settled)
        return bool((accuracies(mixed(home, general, total)) >= needed).all())

    tried = (each for each in ADVANTAGES if for_classes or each >= LEAST_FOR_STYLE)
    return next((each for each in tried if keeps_up(each - MARGIN) and keeps_up(each)), CLOSED)
