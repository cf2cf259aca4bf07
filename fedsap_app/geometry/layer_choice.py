"""FedCMD's arithmetic: scoring layers, voting, and weighing clients by their likeness."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor


def layer_scores(
    inputs: Tensor, labels: Tensor, outputs: Sequence[Tensor], with_spread: bool = True
) -> Tensor:
    """| |a_l − a_(l−1)| − |b_l − b_(l−1)| | for each layer; the lowest is the most personal.

    `outputs` starts with what the first layer receives. a and b are an output's distances to the
    inputs and to the labels: the 2-Wasserstein distance between Gaussians fitted to each whole
    tensor, scaled to 0–1. Without `with_spread` only the means count, as in the authors' code.
    """
    fits = torch.stack([_gaussian(tensor) for tensor in (inputs, labels, *outputs)])
    ends, layers = fits[:2, None], fits[None, 2:]
    distances = (ends - layers)[..., : 1 + with_spread].norm(dim=2)
    distances = distances * (ends[..., 1] > 0) * (layers[..., 1] > 0)  # Zero for a constant tensor.
    to_inputs, to_labels = distances.diff(dim=1).abs()
    return (to_inputs - to_labels).abs()


def plurality(votes: Tensor) -> Tensor:
    """The largest of `votes` [layers], one-hot. A tie goes to the last hidden layer if it can."""
    places = torch.arange(len(votes), device=votes.device)
    rank = (places + 1) % len(votes)  # Deeper is better, and the classifier is last.
    return (places == torch.where(votes == votes.max(), rank, -1).argmax()).long()


def likeness(changes: Tensor) -> Tensor:
    """Φ [clients, clients] from each one's change [clients, rows, columns] to the personal layer.

    It is the mean over rows of the cosine, cut off at zero, and 1 between a client and itself.
    """
    rows = F.normalize(changes, dim=2).flatten(1)
    return (rows @ rows.T / changes.shape[1]).clamp(min=0).fill_diagonal_(1)


def _gaussian(values: Tensor) -> Tensor:
    values = values.detach().float()
    low, high = values.aminmax()
    spread, mean = torch.std_mean((values - low) / (high - low).clamp(min=1e-12), correction=0)
    return torch.stack([mean, spread])
