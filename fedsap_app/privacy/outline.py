"""A site's moments as they may leave it: with only the outline of their matrix.

The scatter of fewer images than dimensions spans exactly their features, so whoever can isolate it
tests with certainty whether an image took part. The outline keeps the leading directions, as many
as the site has groups to spare, and spreads the rest evenly. It bounds nothing: only noise does.
"""

from dataclasses import replace

import torch
from torch import Tensor

from fedsap_app.geometry.discriminant import Moments, upper_triangle
from fedsap_app.models.embedding import embed
from fedsap_app.models.network import Network
from fedsap_app.privacy.noise import unit_moments
from fedsap_app.training.learner import Learner

GROUPS_PER_DIRECTION = 20


def outline(moments: Moments, groups: int, explained: Tensor | None = None) -> Moments:
    """The counts, the sums and the total variance stay as they are.

    So does the part of the scatter that the labels have `explained`: by default, the class means'.
    """
    explained = moments.sums.T @ moments.means if explained is None else explained
    if (directions := groups // GROUPS_PER_DIRECTION) >= len(explained):
        return moments
    values, vectors = torch.linalg.eigh(moments.full_scatter() - explained)
    rest = len(values) - directions
    kept = torch.cat([values[:rest].mean().expand(rest), values[rest:]])
    return replace(moments, scatter=upper_triangle(vectors * kept @ vectors.T + explained))


def shared_moments(learner: Learner, network: Network) -> Moments:
    """What this site adds to the pooled moments, before any noise."""
    train, privacy, kind = learner.data.train, learner.settings.privacy, learner.task.moments
    features, labels = embed(network, train.inputs)[0], train.labels
    if privacy.epsilon:
        return unit_moments(features, labels, train.units, learner.num_classes).to(learner.device)
    features, labels = features[learner.shared_rows], labels[learner.shared_rows]
    exact = kind.of(features, labels, learner.num_classes)
    groups = len(train.groups[learner.shared_rows.cpu()].unique())
    return (
        exact if privacy.whole_matrix else outline(exact, groups, kind.explained(features, labels))
    )
