"""Moments for several labels, and the least-squares classifier that follows from them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from fedsap_app.geometry.discriminant import Moments, solve, upper_triangle
from fedsap_app.geometry.rules import RULED_OUT

COMMON_SHRINKAGE = 0.6


@dataclass(frozen=True)
class LabelMoments(Moments):
    """Rows 2l and 2l + 1 are of the images marked as without label l, and as with it."""

    images: Tensor  # [1]: all of them, whatever their marks.
    total: Tensor  # [dim]: their sum.

    @classmethod
    def of(cls, features: Tensor, labels: Tensor, num_classes: int) -> Self:
        features, members = features.double(), membership(labels)
        counts, scatter = members.sum(0).long(), upper_triangle(features.T @ features)
        images = counts.new_tensor([len(features)])
        return cls(counts, members.T @ features, scatter, images, features.sum(0))

    @classmethod
    def empty(cls, num_classes: int, dim: int) -> Self:
        return cls.of(torch.zeros(0, dim), torch.zeros(0, num_classes // 2), num_classes)

    @staticmethod
    def explained(features: Tensor, labels: Tensor) -> Tensor:
        """The part of the scatter [dim, dim] that the marks account for. The sums span it."""
        design = F.pad(membership(labels), (0, 1), value=1.0)
        sums = design.T @ features.double()
        part: Tensor = sums.T @ torch.linalg.pinv(design.T @ design, hermitian=True) @ sums
        return part

    @property
    def size(self) -> float:
        return float(self.images.sum())

    def within(self) -> Tensor:
        """Around the mean of all images, so that one matrix serves every label."""
        return self.full_scatter() - self.total.outer(self.total) / max(self.size, 1)

    def are_of_unit_vectors(self) -> bool:
        fits = (self.counts.view(-1, 2).sum(1) <= self.size).all()
        return bool(fits) and super().are_of_unit_vectors()

    @property
    def evidence(self) -> Tensor:
        """[labels]: one over the variance of `differences`. Zero unless both marks occur."""
        pairs = self.counts.double().view(-1, 2)
        return pairs.prod(1) / pairs.sum(1).clamp(min=1)

    @property
    def differences(self) -> Tensor:
        """[labels, dim]: from each label's absence to its presence."""
        return self.means[1::2] - self.means[::2]

    def classifier(self, shrinkage: float | None) -> Tensor:
        """The log odds of each label, as rows [labels, dim + 1]: weights, then the bias."""
        covariance, shrinkages = self.within() / max(self.size, 1), [shrinkage or COMMON_SHRINKAGE]
        (ratios,) = likelihood_ratios(self, self.differences, self.evidence, covariance, shrinkages)
        return with_prior(ratios, self.counts)


def membership(marks: Tensor) -> Tensor:
    """[images, 2 · labels]: 1 for each row of the moments that an image adds to."""
    return torch.stack([marks == 0, marks == 1], 2).flatten(1).double()


def likelihood_ratios(
    at: LabelMoments,
    differences: Tensor,
    evidence: Tensor,
    covariance: Tensor,
    shrinkages: Sequence[float],
) -> list[Tensor]:
    """Log likelihood ratios [labels, dim + 1] for each shrinkage, centred on the images `at`.

    They are scaled as if a score were normal with and without the label, less the part of the
    gap between the two that the noise in `differences` would give by itself.
    """
    dim, pairs, found = len(covariance), at.counts.double().view(-1, 2), []
    share = pairs[:, 1] / pairs.sum(1).clamp(min=1)
    marked = at.sums.view(-1, 2, dim).sum(1) / pairs.sum(1, keepdim=True).clamp(min=1)
    middle = marked + (0.5 - share)[:, None] * differences
    variances = torch.linalg.eigvalsh(covariance).clamp(min=0)
    sphere = max(float(variances.mean()), 1e-10)
    for gamma in shrinkages:
        shrunk = (1 - gamma) * covariance
        shrunk.diagonal().add_(gamma * sphere)
        weights = solve(shrunk, differences.T).T
        gap, spread = (weights * differences).sum(1), (weights @ covariance * weights).sum(1)
        chance = (variances / ((1 - gamma) * variances + gamma * sphere)).sum()
        real = (gap - chance / evidence.clamp(min=1e-9)).maximum(gap / 10)
        noise = (spread - share * (1 - share) * real**2).maximum(spread / 10).clamp(min=1e-12)
        weights = weights * (real / noise * (evidence > 0))[:, None]
        found.append(torch.column_stack([weights, -(weights * middle).sum(1)]).float())
    return found


def prior_odds(counts: Tensor) -> Tensor:
    """Log odds [labels], from counts [2 · labels]."""
    return ((counts[1::2] + 0.5) / (counts[::2] + 0.5)).log().float()


def with_prior(ratios: Tensor, counts: Tensor) -> Tensor:
    """A label that was never seen is ruled out."""
    biases = torch.where(counts[1::2] > 0, ratios[:, -1] + prior_odds(counts), RULED_OUT)
    return torch.column_stack([ratios[:, :-1], biases])


def as_pairs(odds: Tensor, dim: int = 0) -> Tensor:
    """Log odds for each label, as a zero for its absence and a score for its presence."""
    return torch.stack([torch.zeros_like(odds), odds], dim + 1).flatten(dim, dim + 1)
