"""Temperature scaling (Guo et al. 2017) that stays modest on small validation sets."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

BINS = 10


def fit_temperature(scores: Tensor, labels: Tensor) -> float | None:
    """The temperature at which top-class confidence best predicts being right.

    A correct prediction has Platt's target (n + 1) / (n + 2) instead of 1, so that ten right
    answers out of ten do not become certainty. Returns None without images.
    """
    if not len(labels):
        return None
    scores = scores.double().cpu()
    right = scores.argmax(1) == labels.cpu()
    targets = right.double() * (right.sum() + 1) / (right.sum() + 2)
    candidates = torch.logspace(-3, 4, 211).tolist()

    def loss(temperature: float) -> float:
        confidence = (scores / temperature).softmax(1).amax(1).nan_to_num()
        return float(F.binary_cross_entropy(confidence.clamp(1e-12, 1 - 1e-12), targets))

    return float(min(candidates, key=loss))


def reliability(confidence: Tensor, right: Tensor) -> list[tuple[int, float, int]]:
    """For each tenth of confidence: the images in it, their summed confidence, and how many of
    them were right."""
    bins = (confidence * BINS).long().clamp(max=BINS - 1)
    return [
        (int(inside.sum()), float(confidence[inside].sum()), int(right[inside].sum()))
        for inside in (bins == number for number in range(BINS))
    ]


def calibration_error(bins: Sequence[Sequence[float]]) -> float:
    """The mean gap between confidence and accuracy, over the images in `reliability`'s bins."""
    return sum(abs(confidence - right) for _, confidence, right in bins) / sum(b[0] for b in bins)
