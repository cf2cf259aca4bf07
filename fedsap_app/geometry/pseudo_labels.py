"""Labelling images from the prototype bank, and learning from those labels."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fedsap_app.geometry.precision import in_float32

REJECTED = -1


@in_float32
def pseudo_labels(
    features: Tensor, prototypes: Tensor, candidates: Tensor, scale: float, threshold: float
) -> Tensor:
    """The likeliest of `candidates` [classes] under softmax(scale · cosine), or `REJECTED`.

    With a single candidate every image would be certain, so none is accepted.
    """
    cosines = F.normalize(features, dim=1) @ F.normalize(prototypes, dim=1).T
    confidence, labels = (scale * cosines).masked_fill(~candidates, -1e9).softmax(1).max(1)
    return torch.where((confidence >= threshold) & (candidates.sum() > 1), labels, REJECTED)


def pseudo_label_loss(logits: Tensor, labels: Tensor) -> Tensor:
    """FixMatch's term (Sohn et al. 2020): a rejected image adds zero and counts in the batch."""
    losses = F.cross_entropy(logits, labels.clamp(min=0), reduction="none")
    return (losses * (labels != REJECTED)).mean()
