"""Linear discriminant analysis from moments that add exactly across clients."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fedsap_app.common.tensors import Record, moved
from fedsap_app.geometry.bank import class_sums
from fedsap_app.geometry.rules import RULED_OUT


@dataclass(frozen=True)
class Moments(Record):
    counts: Tensor  # [classes]
    sums: Tensor  # [classes, dim], float64
    scatter: Tensor  # The upper triangle of Σ hhᵀ, row by row, float64

    @classmethod
    def of(cls, features: Tensor, labels: Tensor, num_classes: int) -> "Moments":
        features = features.double()
        sums, counts = class_sums(features, labels, num_classes)
        rows, columns = torch.triu_indices(features.shape[1], features.shape[1])
        return cls(counts, sums, (features.T @ features)[rows, columns])

    @classmethod
    def empty(cls, num_classes: int, dim: int) -> "Moments":
        return cls.of(torch.zeros(0, dim), torch.zeros(0, dtype=torch.int64), num_classes)

    @classmethod
    def around(cls, counts: Tensor, means: Tensor, within: Tensor) -> "Moments":
        """Those of classes with these means, and this scatter [dim, dim] within the classes."""
        sums, (rows, columns) = means * counts[:, None], torch.triu_indices(*within.shape)
        return cls(counts, sums, (within + sums.T @ means)[rows, columns])

    def to(self, device: torch.device) -> "Moments":
        return Moments.read(moved(self.tensors(), device))

    def __add__(self, other: "Moments") -> "Moments":
        return Moments(
            self.counts + other.counts, self.sums + other.sums, self.scatter + other.scatter
        )

    def __mul__(self, weight: float) -> "Moments":
        return Moments(self.counts.double() * weight, self.sums * weight, self.scatter * weight)

    @property
    def means(self) -> Tensor:
        """Zero for a class without images."""
        return torch.where(self.counts[:, None] > 0, self.sums / self.counts[:, None], 0.0)

    def full_scatter(self) -> Tensor:
        dim = self.sums.shape[1]
        rows, columns = torch.triu_indices(dim, dim)
        full = self.scatter.new_zeros(dim, dim)
        full[rows, columns] = self.scatter
        full[columns, rows] = self.scatter
        return full

    def within(self) -> Tensor:
        """The scatter [dim, dim] of the features around their class means."""
        return self.full_scatter() - self.sums.T @ self.means

    def made_possible(self) -> "Moments":
        """The nearest that features of unit length could have, for what is left of noisy ones."""
        values, vectors = torch.linalg.eigh(self.within())
        means = self.means / self.means.norm(dim=1, keepdim=True).clamp(min=1)
        within = vectors * values.clamp(min=0) @ vectors.T
        return Moments.around(self.counts.clamp(min=0), means, within)


def oracle_shrinkage(covariance: Tensor, images: float) -> float:
    """The oracle-approximating shrinkage of Chen et al. 2010, without its 2/dim terms."""
    dim = len(covariance)
    mean_square, mean_variance = covariance.square().mean(), covariance.trace() / dim
    spread = (images + 1) * (mean_square - mean_variance**2 / dim)
    return min(float((mean_square + mean_variance**2) / spread), 1.0) if spread > 0 else 1.0


def fit_discriminant(moments: Moments, shrinkage: float | None) -> tuple[Tensor, Tensor]:
    """Weights [classes, dim] and biases [classes] of the scores hᵀS⁻¹μ − ½μᵀS⁻¹μ, without priors.

    S is the pooled within-class covariance, moved towards a sphere by `shrinkage`; None derives
    that from the moments. Classes without images are ruled out.
    """
    (matrix,) = fit_discriminants(moments, [shrinkage])
    return matrix[:, :-1].contiguous(), matrix[:, -1].contiguous()


def fit_discriminants(moments: Moments, shrinkages: Sequence[float | None]) -> list[Tensor]:
    """The same for each shrinkage, as a matrix [classes, dim + 1]: weights, then the bias."""
    return fit_to_means(moments.counts, moments.means, moments.within(), shrinkages)


def fit_to_means(
    counts: Tensor, means: Tensor, within: Tensor, shrinkages: Sequence[float | None]
) -> list[Tensor]:
    images, dim, matrices = float(counts.sum()), len(within), []
    covariance = within / max(images, 1)
    variance = float(covariance.trace()) / dim
    if variance < 1e-10:  # One image per class: all that is left is the nearest mean.
        shrinkages, variance = [1.0] * len(shrinkages), 1 / dim
    sphere = variance * torch.eye(dim, dtype=within.dtype, device=within.device)
    for shrinkage in shrinkages:
        gamma = oracle_shrinkage(covariance, images) if shrinkage is None else shrinkage
        weights = torch.linalg.solve((1 - gamma) * covariance + gamma * sphere, means.T).T
        biases = torch.where(counts > 0, -(weights * means).sum(1) / 2, RULED_OUT)
        matrices.append(torch.column_stack([weights, biases]).float())
    return matrices
