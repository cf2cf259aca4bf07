"""Linear discriminant analysis from moments that add exactly across clients."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Self

import torch
from threadpoolctl import ThreadpoolController
from torch import Tensor

from fedsap_app.common.tensors import Record, moved, total
from fedsap_app.prototypes.bank import class_sums
from fedsap_app.prototypes.rules import RULED_OUT

PROBES = 16
PRIOR_IMAGES_PER_FEATURE = 3  # What the sphere that a covariance is shrunk to counts for.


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
        """Return the moments of classes with these means, and this scatter within them."""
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
        return total([self, other])

    def __mul__(self, weight: float) -> Self:
        return self.read({name: each.double() * weight for name, each in self.tensors().items()})

    @property
    def size(self) -> float:
        """The number of images."""
        return float(self.counts.sum())

    @property
    def means(self) -> Tensor:
        """The class means, which are zero for a class without images."""
        return torch.where(self.counts[:, None] > 0, self.sums / self.counts[:, None], 0.0)

    def full_scatter(self) -> Tensor:
        dim = self.sums.shape[1]
        return self.scatter.index_select(0, _places(dim, self.scatter.device)[1]).view(dim, dim)

    def within(self) -> Tensor:
        """The scatter [dim, dim] of the features around their class means."""
        return self.full_scatter() - self.sums.T @ self.means

    def are_of_unit_vectors(self) -> bool:
        """Whether vectors of length 1 can give these moments: the trace is the count, for one."""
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
    """Return the places of the upper triangle in a flat symmetric matrix, and the reverse."""
    with torch.inference_mode(False):
        rows, columns = torch.triu_indices(dim, dim)
        whole = torch.empty(dim, dim, dtype=torch.int64)
        whole[rows, columns] = whole[columns, rows] = torch.arange(len(rows))
        return (rows * dim + columns).to(device), whole.flatten().to(device)


def oracle_shrinkage(covariance: Tensor, images: float) -> float:
    """The oracle-approximating shrinkage of Chen et al. 2010, without its 2/dim terms."""
    dim = len(covariance)
    mean_square = covariance.square().mean()
    mean_variance = covariance.trace() / dim
    spread = (images + 1) * (mean_square - mean_variance**2 / dim)
    return min(float((mean_square + mean_variance**2) / spread), 1.0) if spread > 0 else 1.0


def usual_shrinkage(covariance: Tensor, images: float) -> float:
    """More than the oracle's, which aims at the covariance and not at telling classes apart."""
    prior = PRIOR_IMAGES_PER_FEATURE * len(covariance)
    return max(oracle_shrinkage(covariance, images), prior / (prior + images))


def fit_discriminants(moments: Moments, shrinkages: Sequence[float | None]) -> list[Tensor]:
    """Fit the scores hᵀS⁻¹μ − ½μᵀS⁻¹μ for each shrinkage, as a matrix [classes, dim + 1].

    S is the covariance within classes, moved towards a sphere by the shrinkage; None derives that
    from the moments. Every class counts the same, and those without images are ruled out. The
    noise in a mean of n images adds tr(S⁻¹Σ) / n to μᵀS⁻¹μ, which would count against rare classes,
    so that is taken off.
    """
    counts = moments.counts
    means = moments.means
    matrices = []
    images = float(counts.sum())
    covariance = moments.within() / max(images, 1)
    dim = means.shape[1]
    variance = float(covariance.trace()) / dim
    if variance < 1e-10:  # One image per class: all that is left is the nearest mean.
        shrinkages = [1.0] * len(shrinkages)
        variance = 1 / dim
    signs = torch.randint(2, (dim, PROBES), generator=torch.Generator().manual_seed(0))
    probes = (2 * signs - 1).to(covariance)  # Hutchinson's, which estimate a trace.
    for shrinkage in shrinkages:
        gamma = shrinkage or usual_shrinkage(covariance, images)
        shrunk = (1 - gamma) * covariance
        shrunk.diagonal().add_(gamma * variance)
        columns = torch.cat([means.T, probes], 1)
        solved = columns / variance if gamma == 1 else solve(shrunk, columns)
        weights = solved[:, :-PROBES].T
        probed = solved[:, -PROBES:]
        noise = (probed * (covariance @ probes)).sum() / PROBES / counts.clamp(min=1)
        biases = (noise - (weights * means).sum(1)) / 2
        matrices.append(torch.column_stack([weights, biases.where(counts > 0, RULED_OUT)]).float())
    return matrices


def solve(symmetric: Tensor, columns: Tensor) -> Tensor:
    """Solve a symmetric system.

    Cholesky's way is the faster, but noise can make a covariance negative in some direction.
    """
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
