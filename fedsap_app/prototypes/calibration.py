"""Temperature scaling (Guo et al. 2017) that stays modest on small validation sets."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fedsap_app.prototypes.groups import balanced_weights, effective_groups
from fedsap_app.prototypes.rules import is_possible

FLOOR = 1e-3  # On a label's probability, so that one wrong label cannot decide.
VALUES_AT_ONCE = 10**6


def fit_temperature(scores: Tensor, labels: Tensor, groups: Tensor) -> float | None:
    """The temperature at which top-class confidence best predicts being right.

    A correct prediction has Platt's target (n + 1) / (n + 2) instead of 1, so that ten groups
    right out of ten do not become certainty. Returns None without images.
    """
    if not len(labels):
        return None
    scores = scores.double().cpu()
    right = scores.argmax(1) == labels.cpu()
    evidence = len(groups[right].unique())
    targets = right.double() * (evidence + 1) / (evidence + 2)
    candidates, gaps = torch.logspace(-3, 4, 211).double(), scores - scores.amax(1, keepdim=True)

    def losses(temperatures: Tensor) -> Tensor:
        totals = (gaps / temperatures[:, None, None]).clamp(min=-100).exp().sum(2)
        confidence = (1 / totals).nan_to_num().clamp(1e-12, 1 - 1e-12)
        wanted = targets.expand_as(confidence)
        return F.binary_cross_entropy(confidence, wanted, reduction="none").mean(1)

    parts = candidates.split(max(1, VALUES_AT_ONCE // scores.numel()))
    # Small tensors that outlive the large ones would keep the allocator from using those again.
    found = [loss for part in parts for loss in losses(part).tolist()]
    return float(candidates[found.index(min(found))])


def softened_temperature(scores: Tensor, labels: Tensor, groups: Tensor) -> float:
    """For a discriminant: the temperature of least log loss, with every class weighing the same.

    Platt's share of doubt, 1 / (n + 2), is spread over the classes that are not ruled out.
    """
    candidates = torch.logspace(-0.5, 2.5, 13)
    if not len(labels):
        return float(candidates.median())
    rows = slice(None, None, 1 + scores.numel() // VALUES_AT_ONCE)
    scores, labels, groups = scores[rows], labels[rows], groups[rows]
    weights, possible = balanced_weights(labels), is_possible(scores).double()
    doubt = 1 / (effective_groups(weights, groups) + 2)
    targets = (1 - doubt) * F.one_hot(labels, scores.shape[1])
    targets = targets + doubt * possible / possible.sum(1, keepdim=True)
    fits = [
        weights @ (targets * ((scores / t).softmax(1) + FLOOR).log()).sum(1) for t in candidates
    ]
    return float(candidates[torch.stack(fits).argmax()])
