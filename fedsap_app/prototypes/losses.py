"""Losses that tie features [batch, dim] with labels [batch] to the prototype bank."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fedsap_app.prototypes.bank import Bank, in_float32, widened

REJECTED = -1


@in_float32
def alignment_loss(features: Tensor, labels: Tensor, bank: Bank, on_sphere: bool = False) -> Tensor:
    """FedProto's term (Tan et al. 2022), as in its code: Σ‖h − P_y‖² / (batch · dim).

    `on_sphere` aligns directions alone: Σ‖ĥ − P̂_y‖² / batch. A sample whose class has no prototype
    adds zero and still counts in the batch.
    """
    prototypes = widened(bank.prototypes)
    if on_sphere:
        features = F.normalize(features, dim=1)
        prototypes = F.normalize(prototypes, dim=1)
    loss: Tensor = ((features - prototypes[labels]) * bank.present[labels, None]).square().mean()
    return loss * features.shape[1] if on_sphere else loss


@in_float32
def separation_loss(features: Tensor, labels: Tensor, bank: Bank, scale: float) -> Tensor:
    """Cross-entropy over `scale` × the cosines to the prototypes, which serve as proxies.

    The mean is over the samples that have a prototype. It is zero with fewer than two prototypes.
    """
    cosines = F.normalize(features, dim=1) @ F.normalize(widened(bank.prototypes), dim=1).T
    # A finite mask keeps the gradient clean for samples whose own class is masked.
    logits = (scale * cosines).masked_fill(~bank.present, -1e9)
    known = bank.present[labels]
    losses = torch.where(known, F.cross_entropy(logits, labels, reduction="none"), 0.0)
    return losses.sum() / known.sum().clamp(min=1)


# For several labels, with marks [batch, labels] and prototypes of each one's absence and presence.


@in_float32
def pair_alignment_loss(features: Tensor, marks: Tensor, bank: Bank, on_sphere: bool) -> Tensor:
    """`alignment_loss` for each mark, along the line through that label's two prototypes only.

    In the other directions, an image has its other labels to show.
    """
    prototypes = widened(bank.prototypes)
    if on_sphere:
        features = F.normalize(features, dim=1)
        prototypes = F.normalize(prototypes, dim=1)
    axes = F.normalize(prototypes[1::2] - prototypes[::2], dim=1)
    absent = (prototypes[::2] * axes).sum(1)
    present = (prototypes[1::2] * axes).sum(1)
    gaps = features @ axes.T - torch.where(marks == 1, present, absent)
    loss = (gaps * _has_pair(marks, bank)).square().sum(1).mean()
    return loss if on_sphere else loss / features.shape[1]


@in_float32
def pair_separation_loss(features: Tensor, marks: Tensor, bank: Bank, scale: float) -> Tensor:
    """`separation_loss` for each mark, between that label's two prototypes."""
    cosines = F.normalize(features, dim=1) @ F.normalize(widened(bank.prototypes), dim=1).T
    lead = scale * (cosines[:, 1::2] - cosines[:, ::2])
    known = _has_pair(marks, bank)
    losses = F.softplus(torch.where(marks == 1, -lead, lead))
    return (losses * known).sum() / known.sum().clamp(min=1)


def _has_pair(marks: Tensor, bank: Bank) -> Tensor:
    return (marks >= 0) & bank.present[::2] & bank.present[1::2]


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
