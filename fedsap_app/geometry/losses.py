"""Losses that tie features [batch, dim] with labels [batch] to the prototype bank."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fedsap_app.geometry.bank import Bank


def alignment_loss(features: Tensor, labels: Tensor, bank: Bank) -> Tensor:
    """FedProto's term (Tan et al. 2022), as in its code: Σ‖h − P_y‖² / (batch · dim).

    A sample whose class has no prototype adds zero and still counts in the batch.
    """
    return ((features - bank.prototypes[labels]) * bank.present[labels, None]).square().mean()


def sphere_alignment_loss(features: Tensor, labels: Tensor, bank: Bank) -> Tensor:
    """Alignment of directions alone: Σ‖ĥ − P̂_y‖² / batch."""
    unit = Bank(F.normalize(bank.prototypes, dim=1), bank.present)
    return alignment_loss(F.normalize(features, dim=1), labels, unit) * features.shape[1]


def separation_loss(features: Tensor, labels: Tensor, bank: Bank, scale: float) -> Tensor:
    """Cross-entropy over `scale` × the cosines to the prototypes, which serve as proxies.

    The mean is over the samples that have a prototype. It is zero with fewer than two prototypes.
    """
    cosines = F.normalize(features, dim=1) @ F.normalize(bank.prototypes, dim=1).T
    # A finite mask keeps the gradient clean for samples whose own class is masked.
    logits = (scale * cosines).masked_fill(~bank.present, -1e9)
    known = bank.present[labels]
    losses = torch.where(known, F.cross_entropy(logits, labels, reduction="none"), 0.0)
    return losses.sum() / known.sum().clamp(min=1)
