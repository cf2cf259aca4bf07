"""A site's moments as they may leave it: with only the outline of their matrix.

The scatter of fewer images than dimensions spans exactly their features, so whoever can isolate it
tests with certainty whether an image took part. The outline keeps the leading directions, as many
as the site has groups to spare, and spreads the rest evenly. It bounds nothing: only noise does.
"""

import torch

from fedsap_app.geometry.discriminant import Moments
from fedsap_app.models.embedding import embed
from fedsap_app.models.network import Network
from fedsap_app.privacy.noise import unit_moments
from fedsap_app.training.learner import Learner

GROUPS_PER_DIRECTION = 20


def outline(moments: Moments, groups: int) -> Moments:
    """The counts, the sums and the total variance stay as they are."""
    directions, within = groups // GROUPS_PER_DIRECTION, moments.within()
    if directions >= len(within):
        return moments
    values, vectors = torch.linalg.eigh(within)
    rest = len(values) - directions
    kept = torch.cat([values[:rest].mean().expand(rest), values[rest:]])
    outlined = Moments.around(moments.counts, moments.means, vectors * kept @ vectors.T)
    return Moments(moments.counts, moments.sums, outlined.scatter)


def shared_moments(learner: Learner, network: Network) -> Moments:
    """What this site adds to the pooled moments, before any noise."""
    data, privacy = learner.data, learner.settings.privacy
    features, labels = embed(network, data.train.inputs)[0], data.train.labels
    if privacy.epsilon:
        exact = unit_moments(features, labels, data.privacy_units, learner.num_classes)
        return exact.to(learner.device)
    shared = learner.shareable[labels]
    exact = Moments.of(features[shared], labels[shared], learner.num_classes)
    groups = len(data.train.groups[shared.cpu()].unique())
    return exact if privacy.whole_matrix else outline(exact, groups)
