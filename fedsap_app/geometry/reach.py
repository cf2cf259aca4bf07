"""Naming the other sites' classes and styles, as far as a site's own images allow."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from fedsap_app.common.tensors import Record
from fedsap_app.geometry.groups import balanced_weights, even_weights

TOLERANCE = 0.005  # The accuracy on its own held-out images that a site gives up for the rest.
ADVANTAGES = (*(step / 2 for step in range(20)), *(10 * 1.25**step for step in range(20)))
# Where the others have no class to add, an image must clearly be in their style to go their way.
LEAST_FOR_STYLE_ALONE = 2.0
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
    alone: Tensor | None = None,
    least: float = 0,
) -> float:
    """The least advantage that keeps a site's accuracy, plain and balanced, on these images.

    `parts` are what `mixed` takes. Where the first is better than the scores `alone`, half of that
    lead may be given up as well.
    """
    home, general, odds = parts
    weights = torch.stack([even_weights(labels), balanced_weights(labels)])

    def accuracies(scores: Tensor) -> Tensor:
        return weights @ (scores.argmax(1) == labels).double()

    needed = accuracies(home)
    needed = needed if alone is None else torch.minimum(needed, (needed + accuracies(alone)) / 2)
    for advantage in (each for each in ADVANTAGES if each >= least):
        tried = (mixed(home, general, odds + each) for each in (advantage - MARGIN, advantage))
        if all((accuracies(shares) >= needed - TOLERANCE).all() for shares in tried):
            return advantage
    return CLOSED
