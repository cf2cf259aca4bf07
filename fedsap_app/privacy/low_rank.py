"""A site's moments as they may leave it: with a low-rank matrix in place of the whole one.

The scatter of fewer images than dimensions spans exactly their features, so whoever can isolate it
tests with certainty whether an image took part. This keeps the leading directions, as many
as the site has groups to spare, and spreads the rest evenly. It bounds nothing: only noise does.
"""

from dataclasses import replace

import torch
from torch import Tensor

from fedsap_app.common.tensors import remembered
from fedsap_app.models.front import embed
from fedsap_app.models.network import Network
from fedsap_app.privacy.noise import unit_moments
from fedsap_app.prototypes.discriminant import Moments, upper_triangle
from fedsap_app.prototypes.parts import TokenSums
from fedsap_app.training.learner import Learner

GROUPS_PER_DIRECTION = 20
GROUPS_PER_PATCH_DIRECTION = 2


def low_rank(moments: Moments, groups: int, explained: Tensor | None = None) -> Moments:
    """Approximate the moments' matrix. The counts, the sums and the total variance stay.

    So does the part of the scatter that the labels have `explained`: by default, the class means'.
    """
    explained = moments.sums.T @ moments.means if explained is None else explained
    if (directions := groups // GROUPS_PER_DIRECTION) >= len(explained):
        return moments
    rest = leading(moments.full_scatter() - explained, directions)
    return replace(moments, scatter=upper_triangle(rest + explained))


@remembered
def leading(scatter: Tensor, directions: int) -> Tensor:
    """Keep `scatter` in that many leading directions, and its mean variance in all the others."""
    if directions >= len(scatter):
        return scatter
    values, vectors = torch.linalg.eigh(scatter)
    rest = len(values) - directions
    kept = torch.cat([values[:rest].mean().expand(rest), values[rest:]])
    approximation: Tensor = vectors * kept @ vectors.T
    return approximation


def low_rank_patches(exact: TokenSums, of_means: TokenSums, groups: int) -> TokenSums:
    """Return the sums with a low-rank approximation of the patches' scatter.

    `of_means` are the sums of the same images, each with its mean patch as its only one.
    The spread between images gives them away as that of features does. The spread within images
    comes from hundreds of patches each, and can keep more directions.
    """
    spread = exact.around_mean()
    between = of_means.around_mean()
    within = leading(spread - between, groups // GROUPS_PER_PATCH_DIRECTION)
    between = leading(between, groups // GROUPS_PER_DIRECTION)
    return replace(exact, scatter=exact.scatter - spread + within + between)


def shared_token_sums(learner: Learner, exact: TokenSums, of_means: TokenSums) -> TokenSums:
    """What this site adds to the sums from which the part prototypes start."""
    if learner.settings.privacy.whole_matrix:
        return exact
    return low_rank_patches(exact, of_means, _shared_groups(learner))


def shared_moments(learner: Learner, network: Network) -> Moments:
    """What this site adds to the pooled moments, before any noise."""
    train = learner.data.train
    privacy = learner.settings.privacy
    kind = learner.task.moments
    features = embed(network, train.inputs)[0]
    labels = train.labels
    if privacy.is_noisy:
        return unit_moments(features, labels, train.units, learner.num_classes).to(learner.device)
    features = features[learner.shared_rows]
    labels = labels[learner.shared_rows]
    exact = kind.of(features, labels, learner.num_classes)
    if privacy.whole_matrix:
        return exact
    return low_rank(exact, _shared_groups(learner), kind.explained(features, labels))


def _shared_groups(learner: Learner) -> int:
    return len(learner.data.train.groups[learner.shared_rows.cpu()].unique())
