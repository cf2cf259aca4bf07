"""Your own data sets, method and tracking, from a script or a notebook: python own_parts.py"""

import torch
from sklearn.datasets import load_digits
from torch.utils.data import Subset, TensorDataset

import fedsap_app


class ShrinkLearner(fedsap_app.FedSAP.learner):
    def losses(self, batch):
        too_long = (batch.features.norm(dim=1) - self.options.radius).clamp(min=0)
        return super().losses(batch) | {"length": too_long.mean()}


class ShrinkOptions(fedsap_app.FedSAP.Options):
    radius: float = 5.0
    weight: float = 0.1


class Shrink(fedsap_app.FedSAP):
    """FedSAP, with a penalty on features longer than custom.radius."""

    learner = ShrinkLearner
    Options = ShrinkOptions

    def loss_weights(self, server_round):
        return super().loss_weights(server_round) | {"length": self.options.weight}


digits = load_digits()
images = TensorDataset(torch.tensor(digits.images / 16), torch.tensor(digits.target))
train = {"north": Subset(images, range(900)), "south": Subset(images, range(900, 1797))}
data = fedsap_app.save_datasets("runs/two-sites.npz", train)

fedsap_app.run(
    overrides={**data, "method": Shrink, "custom.radius": 3, "rounds": 3},
    on_round=lambda number, metrics: print(number, metrics["validation/head"]),
)
