"""Differential privacy for the moments of unit-length features.

One image adds hhᵀ to a matrix, h to its class's sum and 1 to its class's count. Scaled by a, b and
c, with a² + b² + c² = 1, they move by at most 1 together, so one Gaussian release covers all three.
The images of a unit, such as a patient's, weigh 1 together, so the same holds for a whole unit.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cache
from pathlib import Path

import numpy as np
import torch
from filelock import FileLock
from pydantic import BaseModel, Field, PositiveFloat
from torch import Tensor

from fedsap_app.common.files import FORMAT, read_stored, write_atomically
from fedsap_app.privacy.policy import Policy, Refusal
from fedsap_app.prototypes.bank import class_sums
from fedsap_app.prototypes.discriminant import Moments

# The sampler is exact on whole numbers, where one on floats can leak through rounding.
GRID = 2**30
ROUNDING = 1 + 1e-5  # What rounding to the grid can add to an image's effect, up to 8,192 features.
SLACK = 1 + 1e-6  # For the search by which ε and σ are found from each other.


@dataclass(frozen=True)
class NoisyMoments(Moments):
    """Moments with Gaussian noise.

    Counts are floats here, and `scatter` is empty if the matrix was not released.
    """

    variance: Tensor  # Of the noise, before a, b and c are undone. Like the rest, it adds.

    @classmethod
    def zeros(cls, num_classes: int, dim: int, with_matrix: bool) -> "NoisyMoments":
        shapes = (num_classes,), (num_classes, dim), (dim * (dim + 1) // 2 * with_matrix,), ()
        return cls(*(torch.zeros(shape, dtype=torch.float64) for shape in shapes))


def scales(with_matrix: bool) -> tuple[float, float, float]:
    """a, b and c."""
    a, b, c = map(math.sqrt, (0.3, 0.6, 0.1) if with_matrix else (0.0, 0.9, 0.1))
    return a, b, c


@cache
def noise_scale(epsilon: float, delta: float) -> float:
    """σ of the analytic Gaussian mechanism (Balle and Wang 2018), for a sensitivity of 1."""
    from dp_accounting import get_sigma_gaussian

    return float(get_sigma_gaussian(epsilon, delta))


def epsilon_of(sigmas: Sequence[float], delta: float) -> float:
    """Return the ε of some releases together.

    Several Gaussian releases amount to one whose 1/σ² is the sum of theirs.
    """
    from dp_accounting import get_epsilon_gaussian

    together = sum(sigma**-2 for sigma in sigmas)
    return float(get_epsilon_gaussian(together**-0.5, delta)) if together else 0.0


def unit_moments(features: Tensor, labels: Tensor, units: Tensor, num_classes: int) -> Moments:
    """Return moments in which each unit weighs 1. `units` [images] are equal within a unit."""
    features = features.cpu().double().nan_to_num(0, 0, 0)
    features = features / features.norm(dim=1, keepdim=True).clamp(min=1)
    _, places, sizes = units.cpu().unique(return_inverse=True, return_counts=True)
    weights = 1 / sizes[places].double()
    labels = labels.cpu()
    counts = weights.new_zeros(num_classes).index_add_(0, labels, weights)
    sums, _ = class_sums(features * weights[:, None], labels, num_classes)
    scaled = Moments.of(features * weights[:, None].sqrt(), labels, num_classes)
    return Moments(counts, sums, scaled.scatter)


def contribution(
    features: Tensor, labels: Tensor, units: Tensor, num_classes: int, with_matrix: bool
) -> Tensor:
    """Return one vector, which one unit more or less moves by at most 1, whatever its features."""
    exact = unit_moments(features, labels, units, num_classes)
    parts = exact.counts, exact.sums.flatten(), exact.scatter[: None if with_matrix else 0]
    return torch.cat(parts) * _weights(num_classes, features.shape[1], with_matrix)


def release(
    features: Tensor,
    labels: Tensor,
    units: Tensor,
    num_classes: int,
    with_matrix: bool,
    sigma: float,
) -> NoisyMoments:
    """Return the moments with noise of scale `sigma`.

    The noise comes from the operating system, through OpenDP. No seed repeats it.
    """
    from opendp import domains, measurements, metrics, mod

    mod.enable_features("contrib")
    dim = features.shape[1]
    exact = contribution(features, labels, units, num_classes, with_matrix)
    space = domains.vector_domain(domains.atom_domain(T="i64")), metrics.l2_distance(T=float)
    add_noise = measurements.make_gaussian(*space, sigma * ROUNDING * GRID)
    noisy = torch.from_numpy(np.array(add_noise((exact * GRID).round().long().numpy()), np.float64))
    noisy = noisy / GRID / _weights(num_classes, dim, with_matrix)
    counts, sums, scatter = noisy.tensor_split([num_classes, num_classes * (dim + 1)])
    return NoisyMoments(counts, sums.view(-1, dim), scatter, noisy.new_tensor(sigma**2))


def _weights(num_classes: int, dim: int, with_matrix: bool) -> Tensor:
    """An entry above the diagonal stands for two, and ‖hhᵀ‖ = ‖h‖²."""
    (a, b, c) = scales(with_matrix)
    (rows, columns) = torch.triu_indices(dim, dim)
    matrix = a * (1 + (rows != columns).double()).sqrt()[: None if with_matrix else 0]
    counts = matrix.new_full([num_classes], c)
    sums = matrix.new_full([num_classes * dim], b)
    return torch.cat([counts, sums, matrix])


def denoised(noisy: NoisyMoments) -> Moments:
    """Moments that some features could have. Only the release is used, so this costs no privacy.

    Means shrink as James and Stein's do. Of the covariance, only the eigenvalues that stand out
    from the noise's own are kept, so that under heavy noise the nearest mean is all that is left.
    """
    with_matrix = bool(len(noisy.scatter))
    dim = noisy.sums.shape[1]
    sigma = noisy.variance.sqrt()
    a, b, c = scales(with_matrix)
    counts = noisy.counts.clamp(min=max(1.0, float(sigma) / c)).round()
    signal = (1 - dim * (sigma / b) ** 2 / noisy.sums.square().sum(1)).clamp(min=0.05)
    means = noisy.sums / counts[:, None]
    within = torch.eye(dim, dtype=torch.float64) * counts.sum() / dim
    if with_matrix:
        values, vectors = torch.linalg.eigh(noisy.full_scatter() - noisy.sums.T @ means)
        typical = values.mean().clamp(min=1e-3 * counts.sum() / dim)
        edge = sigma / a * (2 * dim) ** 0.5
        apart = (values - typical).sign() * ((values - typical) ** 2 - edge**2).clamp(min=0).sqrt()
        values = (apart + (typical - apart.mean()).clamp(min=typical / 10)).clamp(min=edge / 50)
        within = vectors * values @ vectors.T
    return Moments.around(counts.long(), means * signal[:, None], within)


class Release(BaseModel):
    time: datetime
    experiment: str
    sigma: PositiveFloat


class Releases(BaseModel):
    format: int = FORMAT
    releases: list[Release] = Field(default_factory=list)


@dataclass(frozen=True)
class Ledger:
    folder: Path
    policy: Policy

    @property
    def path(self) -> Path:
        return self.folder / "ledger.json"

    def releases(self) -> list[Release]:
        remedy = "Restore it from a copy: without it, the site forgets what it has spent."
        return read_stored(self.path, Releases, remedy).releases if self.path.exists() else []

    def spent(self, *further: float) -> float:
        """The ε of all releases together, at the policy's δ; with those of `further` σ too."""
        sigmas = [*(release.sigma for release in self.releases()), *further]
        return epsilon_of(sigmas, self.policy.delta)

    @property
    def budget(self) -> float:
        return self.policy.total_epsilon

    def has_room(self, *sigmas: float) -> bool:
        return self.spent(*sigmas) <= self.budget * SLACK

    def check(self, sigma: float) -> None:
        if not self.has_room(sigma):
            spent = f"it spent ε = {self.spent():.3g} of {self.budget:g}"
            text = f"{spent}, and would reach {self.spent(sigma):.3g}. Its owner can raise that."
            raise Refusal("budget", text)

    def charge(self, experiment: str, sigma: float) -> None:
        """Record a release before it is made.

        A crash can then waste budget, but never hide spending.
        """
        self.folder.mkdir(parents=True, exist_ok=True)
        with FileLock(self.folder / ".ledger.lock"):
            self.check(sigma)
            new = Release(time=datetime.now(UTC), experiment=experiment, sigma=sigma)
            content = Releases(releases=[*self.releases(), new])
            write_atomically(self.path, content.model_dump_json(indent=1))
