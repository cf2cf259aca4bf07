"""Losses and measures that need no labels. `z` is always of unit length, [batch, dim]."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from fedsap_app.prototypes.bank import in_float32

DISTILLATION_TEMPERATURE = 0.5


def view_alignment_loss(z: Tensor, other: Tensor) -> Tensor:
    """mean ‖z − other‖² over two views of the same images (Wang and Isola 2020)."""
    return (z - other).square().sum(1).mean()


@in_float32
def uniformity_loss(z: Tensor) -> Tensor:
    """log mean exp(−2‖z_i − z_j‖²) over all pairs (Wang and Isola 2020); zero without a pair."""
    if len(z) < 2:
        return z.sum() * 0
    lengths = z.square().sum(1)
    exponents = -2 * (lengths[:, None] + lengths - 2 * z @ z.T)
    return _without_diagonal(exponents).logsumexp((0, 1)) - math.log(len(z) * (len(z) - 1))


@in_float32
def view_contrast_loss(z: Tensor, other: Tensor, temperature: float) -> Tensor:
    """SimCLR's loss (Chen et al. 2020): each view picks its partner from all other views."""
    views = torch.cat([z, other])
    partners = torch.arange(len(views), device=z.device).roll(len(z))
    return F.cross_entropy(_without_diagonal(views @ views.T / temperature), partners)


@in_float32
def decorrelation_loss(features: Tensor) -> Tensor:
    """FedDecorr's term: mean (XᵀX)_ab² / batch over a ≠ b, for X standardised over the batch."""
    batch, dim = features.shape
    x = (features - features.mean(0)) / (features.var(0) + 1e-8).sqrt()
    squares = (x.T @ x).square()
    return (squares.sum() - squares.diagonal().sum()) / (dim * (dim - 1) * batch)


def stretched(z: Tensor, directions: Tensor, factor: float) -> Tensor:
    """z, lengthened `factor` times along the orthonormal columns of `directions` [dim, owned]."""
    return z + (factor - 1) * (z @ directions) @ directions.T


def scaling_loss(z: Tensor, directions: Tensor, factor: float) -> Tensor:
    """SSD's dimension scaling as in its code: √Σ‖z − u‖² / batch, for u the stretched unit z."""
    target = F.normalize(stretched(z.detach(), directions, factor), dim=1)
    distance: Tensor = (z - target).norm()
    return distance / len(z)


def squared_scaling_loss(z: Tensor, directions: Tensor, factor: float) -> Tensor:
    """The same as in SSD's paper: mean ‖z − u‖², with u stretched and not normalised."""
    return view_alignment_loss(z, stretched(z.detach(), directions, factor))


def distillation_loss(first: Tensor, second: Tensor) -> Tensor:
    """mean KL(softmax(first / 0.5) ‖ softmax(second / 0.5)). Both sides get a gradient."""
    p, q = ((x / DISTILLATION_TEMPERATURE).log_softmax(1) for x in (first, second))
    return (p.exp() * (p - q)).sum(1).mean()


def effective_rank(features: Tensor) -> float:
    """exp of the entropy of the singular values, scaled to sum to 1 (Roy and Vetterli 2007)."""
    values = torch.linalg.svdvals(features.double())
    return float(torch.special.entr(values / values.sum()).sum().exp()) if values.any() else 0.0


def _without_diagonal(logits: Tensor) -> Tensor:
    return logits.masked_fill(torch.eye(len(logits), dtype=torch.bool, device=logits.device), -1e9)
