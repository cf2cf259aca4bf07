"""From this folder: fedsap run method=my_method:SmallFeatures model.name=my_method:mlp"""

import math

from torch import nn

from fedsap_app import FedProto


class SmallFeaturesLearner(FedProto.learner):
    """The client side: FedProto's, with one more loss term."""

    def losses(self, batch):
        return super().losses(batch) | {"size": batch.features.square().mean()}


class SmallFeatures(FedProto):
    """The server side, which weighs that term. Set it with custom.size=0.1."""

    learner = SmallFeaturesLearner

    def loss_weights(self, server_round):
        size = float(self.settings.custom.get("size", 0.01))
        return super().loss_weights(server_round) | {"size": size}


def mlp(shape, features):
    """An encoder from images of `shape` (height, width, channels) to `features` numbers."""
    return nn.Sequential(nn.Flatten(), nn.Linear(math.prod(shape), features or 64), nn.ReLU())
