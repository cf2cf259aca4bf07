"""Telling when an image belongs to no known class.

An image's distance to a class is 1 − the cosine to the class's mean. With part prototypes that is
the cosine of the class tokens, and it grows with how far out the image's furthest patches lie.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from fedsap_app.geometry.bank import class_sums
from fedsap_app.geometry.parts import Parts

KEPT = 0.95  # The share of known images that a threshold is meant to keep.


def distance(features: Tensor, centres: Tensor, parts: Parts | None = None) -> Tensor:
    """From each of `features` [images, dim] to the nearest of `centres`."""
    (ours, furthest), (theirs, usual) = _compared(features, parts), _compared(centres, parts)
    return ((1 - ours @ theirs.T) * furthest[:, None] / usual).amin(1)


def left_out_distance(features: Tensor, labels: Tensor, parts: Parts | None = None) -> Tensor:
    """Each image's distance to the mean of the rest of its class, where there is a rest."""
    sums, counts = class_sums(features, labels, int(labels.max()) + 1)
    rest = sums[labels] - features
    (ours, furthest), (theirs, usual) = _compared(features, parts), _compared(rest, parts)
    return ((1 - (ours * theirs).sum(1)) * furthest / usual)[counts[labels] > 1]


def threshold(held_out: Tensor) -> float | None:
    """The least of these distances that a new known image stays within with probability `KEPT`.

    That takes 19 images. With fewer it is the largest, and keeps n / (n + 1).
    """
    if not len(held_out):
        return None
    place = min(math.ceil(round((len(held_out) + 1) * KEPT, 6)), len(held_out))
    return torch.kthvalue(held_out, place).values.item()


def _compared(features: Tensor, parts: Parts | None) -> tuple[Tensor, Tensor]:
    """Directions [images, any], and how far out the furthest patches lie [images]."""
    if parts is None:
        return F.normalize(features, dim=1), torch.ones_like(features[:, 0])
    tokens, furthest = parts.class_token_and_furthest(features)
    return F.normalize(tokens, dim=1), furthest
