"""Features that stand in for those of a class with too few groups to hide in its mean.

A model holds its classes' means, and the mean of one image is that image's features. So such a
class is moved at random, until its mean lies as far from its images as a shared class's does.
"""

import secrets
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from fedsap_app.prototypes.discriminant import Moments, oracle_shrinkage
from fedsap_app.prototypes.metrics import group_counts

LEAST_SPREAD = 0.05  # Of the features' squared length, where a site's classes show none.


@dataclass(frozen=True)
class StandIns:
    minimum: int = 1  # A class with that many groups keeps its features.
    # Whoever knows the seed can undo the move.
    seed: int = field(default_factory=lambda: secrets.randbits(128), repr=False)

    def of(self, features: Tensor, labels: Tensor, groups: Tensor) -> Tensor:
        """Return `features` [images, dim] with the rare classes moved. Each keeps its length."""
        classes = labels.cpu()
        counts = group_counts(classes, groups, max(classes.tolist(), default=0) + 1)
        if not (is_rare := counts[classes] < self.minimum).any():
            return features
        # PyTorch's generator would use only 32 bits of the seed.
        on_cpu = features.cpu()
        random = np.random.default_rng(self.seed)
        covariance = _spread(on_cpu, classes, len(counts))
        # A class's draw follows from its place among the rare ones, which other sites leave alone.
        rare, places = classes[is_rare].unique(return_inverse=True)
        draws = torch.from_numpy(random.standard_normal((len(rare), on_cpu.shape[1])))
        missing = (1 / counts[rare] - 1 / self.minimum).sqrt()[:, None]
        exact = on_cpu[is_rare].double()
        moved = exact + (missing * draws @ torch.linalg.cholesky(covariance).T)[places]
        moved = moved * exact.norm(dim=1, keepdim=True) / moved.norm(dim=1, keepdim=True)
        return on_cpu.index_put((is_rare,), moved.to(on_cpu)).to(features)


def _spread(features: Tensor, labels: Tensor, num_classes: int) -> Tensor:
    """The covariance within classes, with some variance in every direction."""
    freedom = max(len(labels) - len(labels.unique()), 1)
    dim = features.shape[1]
    covariance = Moments.of(features, labels, num_classes).within() / freedom
    least = LEAST_SPREAD * float(features.norm(dim=1).double().square().mean()) + 1e-12
    shown = float(covariance.trace())
    gamma = max(oracle_shrinkage(covariance, freedom), 0.01) if shown > least else 1.0
    sphere = max(shown, least) / dim * torch.eye(dim, dtype=covariance.dtype)
    return (1 - gamma) * covariance + gamma * sphere
