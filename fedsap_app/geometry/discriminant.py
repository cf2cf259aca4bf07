"""Linear discriminant analysis from moments that add exactly across clients."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Self

import torch
from threadpoolctl import ThreadpoolController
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
    def of(cls, features: Tensor, labels: Tensor, num_classes: int) -> Self:
        features = features.double()
        sums, counts = class_sums(features, labels, num_classes)
        return cls(counts, sums, upper_triangle(features.T @ features))

    @classmethod
    def empty(cls, num_classes: int, dim: int) -> Self:
        return cls.of(torch.zeros(0, dim), torch.zeros(0, dtype=torch.int64), num_classes)

    @classmethod
    def around(cls, counts: Tensor, means: Tensor, within: Tensor) -> "Moments":
        """Those of classes with these means, and this scatter [dim, dim] within the classes."""
        sums = means * counts[:, None]
        return cls(counts, sums, upper_triangle(within + sums.T @ means))

    @staticmethod
    def explained(features: Tensor, labels: Tensor) -> Tensor:
        """The part of the scatter [dim, dim] that the labels account for."""
        sums, counts = class_sums(features.double(), labels, max(labels.tolist(), default=0) + 1)
        return sums.T @ (sums / counts.clamp(min=1)[:, None])

    def to(self, device: torch.device) -> Self:
        return self.read(moved(self.tensors(), device))

    def __add__(self, other: Self) -> Self:
        theirs = other.tensors()
        return self.read({name: ours + theirs[name] for name, ours in self.tensors().items()})

    def __mul__(self, weight: float) -> Self:
        return self.read({name: each.double() * weight for name, each in self.tensors().items()})

    @property
    def size(self) -> float:
        """The number of images."""
        return float(self.counts.sum())

    @property
    def means(self) -> Tensor:
        """Zero for a class without images."""
        return torch.where(self.counts[:, None] > 0, self.sums / self.counts[:, None], 0.0)

    def full_scatter(self) -> Tensor:
        dim = self.sums.shape[1]
        return self.scatter.index_select(0, _places(dim, self.scatter.device)[1]).view(dim, dim)

    def within(self) -> Tensor:
        """The scatter [dim, dim] of the features around their class means."""
        return self.full_scatter() - self.sums.T @ self.means

    def are_of_unit_vectors(self) -> bool:
        """Then the trace is the count, and the covariance is not negative."""
        slack = 1e-4 * max(self.size, 1)
        return not (
            abs(self.full_scatter().trace() - self.size) > slack
            or (self.sums.norm(dim=1) > 1.001 * self.counts).any()
            or torch.linalg.eigvalsh(self.within())[0] < -1e-4 * slack
        )

    def made_possible(self) -> "Moments":
        """The nearest that features of unit length could have, for what is left of noisy ones."""
        values, vectors = torch.linalg.eigh(self.within())
        means = self.means / self.means.norm(dim=1, keepdim=True).clamp(min=1)
        within = vectors * values.clamp(min=0) @ vectors.T
        return Moments.around(self.counts.clamp(min=0), means, within)


def upper_triangle(matrix: Tensor) -> Tensor:
    return matrix.flatten().index_select(0, _places(len(matrix), matrix.device)[0])


@lru_cache(maxsize=2)
def _places(dim: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Those of the upper triangle in a flat symmetric matrix, and those of the matrix in that."""
    with torch.inference_mode(False):
        rows, columns = torch.triu_indices(dim, dim)
        whole = torch.empty(dim, dim, dtype=torch.int64)
        whole[rows, columns] = whole[columns, rows] = torch.arange(len(rows))
        return (rows * dim + columns).to(device), whole.flatten().to(device)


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
    for shrinkage in shrinkages:
        gamma = oracle_shrinkage(covariance, images) if shrinkage is None else shrinkage
        shrunk = (1 - gamma) * covariance
        shrunk.diagonal().add_(gamma * variance)
        weights = means / variance if gamma == 1 else solve(shrunk, means.T).T
        biases = torch.where(counts > 0, -(weights * means).sum(1) / 2, RULED_OUT)
        matrices.append(torch.column_stack([weights, biases]).float())
    return matrices


def solve(symmetric: Tensor, columns: Tensor) -> Tensor:
    """Cholesky's way is the faster, but noise can make a covariance negative in some direction."""
    if symmetric.is_cpu:  # Choosing the trust solves hundreds, and SciPy's takes half as long.
        from scipy.linalg import LinAlgError, cho_factor, cho_solve

        with suppress(LinAlgError), _blas().limit(limits=1):
            factor = cho_factor(symmetric.numpy().T, lower=True, check_finite=False)
            return torch.from_numpy(cho_solve(factor, columns.numpy(), check_finite=False))
    solution: Tensor = torch.linalg.solve(symmetric, columns)
    return solution


@cache
def _blas() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")
