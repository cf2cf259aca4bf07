"""Part prototypes: for each class, the kind of patch that its images have and others lack.

A vision transformer describes each small patch of an image. A scratch fills one or two of 256, so
it hardly moves a summary of the whole image, but it matches the prototype of scratches well.

`tokens` [images, SUMMARIES + patches, dim] hold summaries of the whole image, and then its patches.
All that is learned here comes from sums, which add across sites.
"""

from dataclasses import dataclass, replace
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from fedsap_app.common.tensors import Record

SUMMARIES = 3
BEST_PATCHES = 3  # An image's match to a prototype is that of its few best patches.
MOST_PARTS = 64  # With more classes than this, no parts are learned.
RIDGE = 0.1  # Of the patches' mean variance, added before they are whitened.
RIVAL_WEIGHT = 0.5  # Of the other classes' best patches, which a prototype moves away from.
USUAL_MATCH, MATCH_WEIGHT = 2.5, 0.1
LARGEST_VALUE = 200.0  # No token is near it, since they are layer-normalised.


def part_count(outputs: int) -> int:
    return outputs if outputs <= MOST_PARTS else 0


def feature_count(dim: int, outputs: int) -> int:
    """The width of `Parts.features`."""
    return 2 + SUMMARIES * dim + part_count(outputs)


@dataclass(frozen=True)
class TokenSums(Record):
    """Sums over images, in which an image's patches weigh 1 together."""

    images: Tensor  # [1]
    summaries: Tensor  # [SUMMARIES · dim]
    squares: Tensor  # Likewise.
    patches: Tensor  # [dim]
    scatter: Tensor  # [dim, dim], of the patches.

    @classmethod
    def of(cls, tokens: Tensor) -> Self:
        summaries = tokens[:, :SUMMARIES].flatten(1).double()
        patches = tokens[:, SUMMARIES:]
        flat = patches.flatten(0, 1)
        return cls(
            images=summaries.new_tensor([len(tokens)]),
            summaries=summaries.sum(0),
            squares=summaries.square().sum(0),
            patches=patches.mean(1).double().sum(0),
            scatter=(flat.T @ flat).double() / patches.shape[1],
        )

    @classmethod
    def of_means(cls, tokens: Tensor) -> Self:
        """Return the sums as if each image had one patch, the mean of those that it has."""
        means = tokens[:, SUMMARIES:].mean(1, keepdim=True)
        return cls.of(torch.cat([tokens[:, :SUMMARIES], means], 1))

    def around_mean(self) -> Tensor:
        """The scatter of the patches around their mean."""
        return self.scatter - self.patches.outer(self.patches) / self.images.clamp(min=1)

    def are_of_at_most(self, images: int) -> bool:
        squares = torch.cat([self.squares, self.scatter.diagonal()])
        sums = torch.cat([self.summaries, self.patches])
        count = self.images
        return bool(
            0 <= count <= images
            and (sums.square() <= 1.01 * count * squares + 1).all()
            and (squares <= count * LARGEST_VALUE**2).all()
        )


@dataclass(frozen=True)
class PartSums(Record):
    """Each part's sums over the images of its class, and over those of the other classes."""

    counts: Tensor  # [..., 2, parts]
    sums: Tensor  # [..., 2, parts, dim], of each image's mean chosen patch.

    @classmethod
    def of(cls, chosen: Tensor, sides: Tensor) -> Self:
        """Sum the `chosen` patches [images, parts, dim] by `sides` [images, ..., 2, parts]."""
        return cls(sides.sum(0), torch.einsum("i...p,ipd->...pd", sides, chosen.double()))

    def are_of_at_most(self, images: int) -> bool:
        is_within = self.sums.abs() <= LARGEST_VALUE * self.counts[..., None]
        return bool(is_within.all() and (self.counts <= images).all())


@dataclass(frozen=True)
class Parts(Record):
    """Turns tokens into features of unit length."""

    summary_mean: Tensor
    summary_scale: Tensor
    centre: Tensor  # [dim], the mean patch.
    whitening: Tensor  # [dim, dim], symmetric.
    counts: Tensor  # As in `PartSums`.
    sums: Tensor

    @classmethod
    def blank(cls, dim: int, outputs: int) -> Self:
        """Zeros of the right shapes."""
        summaries = (SUMMARIES * dim,)
        parts = (2, part_count(outputs))
        shapes = summaries, summaries, (dim,), (dim, dim), parts, (*parts, dim)
        return cls(*(torch.zeros(shape) for shape in shapes))

    @classmethod
    def start(cls, tokens: TokenSums, patches: PartSums) -> Self:
        """Make the first parts. `patches` are sums of whole images' mean patches."""
        images = tokens.images.clamp(min=1)
        mean = tokens.summaries / images
        variances = _floored(tokens.squares / images - mean.square(), 0.01)
        values, vectors = torch.linalg.eigh(tokens.around_mean() / images)
        whitening = vectors * _floored(values, RIDGE).rsqrt() @ vectors.T
        scale = (variances * len(variances)).rsqrt()
        centre = tokens.patches / images
        fields = mean, scale, centre, whitening, patches.counts, patches.sums
        return cls(*(each.float() for each in fields))

    def refined(self, best: PartSums) -> Self:
        """Move the prototypes to the sums of `best_patches`.

        A class whose sites did not answer keeps its prototype.
        """
        is_new = best.counts[0] > 0
        counts = torch.where(is_new, best.counts.float(), self.counts)
        sums = torch.where(is_new[:, None], best.sums.float(), self.sums)
        return replace(self, counts=counts, sums=sums)

    def without(self, own: PartSums) -> Self:
        """Return parts that these sums have no share in. Each image can have its own."""
        counts = self.counts - own.counts.float()
        sums = self.sums - own.sums.float()
        return replace(self, counts=counts, sums=sums)

    def matches(self, tokens: Tensor) -> Tensor:
        """Return the matches [images, patches, parts], in standard deviations of a patch."""
        counts = self.counts[..., None]
        means = (self.sums / counts.clamp(min=1) - self.centre) * (counts > 0)
        prototypes = means[..., 0, :, :] - RIVAL_WEIGHT * means[..., 1, :, :]
        prototypes = F.normalize(prototypes @ self.whitening, dim=-1) * (counts[..., 0, :, :] > 0)
        return (tokens[:, SUMMARIES:] - self.centre) @ (prototypes @ self.whitening).mT

    def best_patches(self, tokens: Tensor) -> Tensor:
        """Return the mean [images, parts, dim] of each image's patches that match a part best."""
        matches = self.matches(tokens)
        places = _best(matches).indices
        shares = torch.zeros_like(matches).scatter(1, places, 1 / places.shape[1])
        return shares.mT @ tokens[:, SUMMARIES:]

    def features(self, tokens: Tensor) -> Tensor:
        """Join a constant, how far out the furthest patches lie, the summaries and the matches.

        The constant keeps the length of the rest from being lost when all is scaled to length 1.
        """
        whitened = (tokens[:, SUMMARIES:] - self.centre) @ self.whitening
        furthest = (_best(whitened.square().mean(2, keepdim=True)).values.mean(1) + 0.1).sqrt()
        columns = [
            torch.ones_like(furthest),
            furthest.log(),
            (tokens[:, :SUMMARIES].flatten(1) - self.summary_mean) * self.summary_scale,
        ]
        if self.counts.shape[-1]:
            best = _best(self.matches(tokens)).values.mean(1)
            columns.append(MATCH_WEIGHT * (best - USUAL_MATCH))
        return F.normalize(torch.cat(columns, 1), dim=1)

    def class_token_and_furthest(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Recover the two values that `features` were made from.

        A sum of features gives those of a typical one.
        """
        dim = len(self.centre)
        unscaled = features / features[:, :1].clamp(min=0.01)
        tokens = unscaled[:, 2 : 2 + dim] / self.summary_scale[:dim] + self.summary_mean[:dim]
        return tokens, unscaled[:, 1].exp()

    def without_matches(self, features: Tensor) -> Tensor:
        """The part of `features` that no label has shaped."""
        return F.normalize(features[:, : 2 + len(self.summary_mean)], dim=1)


def _best(values: Tensor) -> torch.return_types.topk:
    return values.topk(min(BEST_PATCHES, values.shape[1]), dim=1)


def _floored(variances: Tensor, share: float) -> Tensor:
    variances = variances.clamp(min=0)
    return variances + (share * variances.mean()).clamp(min=1e-4)
