"""Losses that tie features [batch, dim] with labels [batch] to the prototype bank."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fedsap_app.geometry.bank import Bank
from fedsap_app.geometry.precision import in_float32, widened


@in_float32
def alignment_loss(features: Tensor, labels: Tensor, bank: Bank, on_sphere: bool = False) -> Tensor:
    """FedProto's term (Tan et al. 2022), as in its code: Σ‖h − P_y‖² / (batch · dim).

    `on_sphere` aligns directions alone: Σ‖ĥ − P̂_y‖² / batch. A sample whose class has no prototype
    adds zero and still counts in the batch.
    """
    prototypes = widened(bank.prototypes)
    if on_sphere:
        features, prototypes = F.normalize(features, dim=1), F.normalize(prototypes, dim=1)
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
