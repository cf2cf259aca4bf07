"""Telling when an image belongs to no known class."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from fedsap_app.geometry.bank import class_sums

KEPT = 0.95  # The share of known images that a threshold is meant to keep.


def distance(features: Tensor, centres: Tensor) -> Tensor:
    """1 − the cosine from each of `features` [images, dim] to the nearest of `centres`."""
    return 1 - (F.normalize(features, dim=1) @ F.normalize(centres, dim=1).T).amax(1)


def left_out_distance(features: Tensor, labels: Tensor) -> Tensor:
    """Each image's distance to the mean of the rest of its class, where there is a rest."""
    sums, counts = class_sums(features, labels, int(labels.max()) + 1)
    return (1 - F.cosine_similarity(features, sums[labels] - features))[counts[labels] > 1]


def threshold(held_out: Tensor) -> float | None:
    """The least of these distances that a new known image stays within with probability `KEPT`.

    That takes 19 images. With fewer it is the largest, and keeps n / (n + 1).
    """
    if not len(held_out):
        return None
    place = min(math.ceil(round((len(held_out) + 1) * KEPT, 6)), len(held_out))
    return torch.kthvalue(held_out, place).values.item()
