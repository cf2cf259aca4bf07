"""MOON (Li et al. 2021): FedAvg, with a contrast between global and previous local features."""

from collections.abc import Mapping
from copy import deepcopy

import torch
import torch.nn.functional as F
from torch import Tensor

from fedsap_app.common.tensors import Tensors
from fedsap_app.methods.fedavg import FedAvg, FedAvgLearner
from fedsap_app.methods.options import MoonOptions
from fedsap_app.training.loop import Batch


def model_contrast(own: Tensor, towards: Tensor, away: Tensor, temperature: float) -> Tensor:
    """mean −log[e^(g/τ) / (e^(g/τ) + e^(o/τ))], for the cosines g and o to the two others."""
    margin = F.cosine_similarity(own, away) - F.cosine_similarity(own, towards)
    return F.softplus(margin / temperature).mean()


class MoonLearner(FedAvgLearner):
    options: MoonOptions
    saved: Tensors | None = None

    def restore(self, snapshot: Tensors) -> None:
        self.saved = snapshot

    def train(self, weights: Mapping[str, float]) -> dict[str, float]:
        self.received, self.previous = deepcopy(self.network).eval(), deepcopy(self.network).eval()
        if self.saved:
            self.previous.load_state_dict(self.saved)
        return super().train(weights)

    def losses(self, batch: Batch) -> Tensors:
        with torch.no_grad():
            towards = self.received.encoder(batch.inputs)
            away = self.previous.encoder(batch.inputs)
        temperature = self.options.temperature
        return {"contrast": model_contrast(batch.features, towards, away, temperature)}

    def snapshot(self) -> Tensors:
        return dict(self.network.state_dict())


class Moon(FedAvg):
    """FedAvg, with a contrastive term on the features.

    With `moon.mu=0`, this is FedAvg. There is no projection head.
    """

    options: MoonOptions
    learner = MoonLearner

    shares_weights = True
    summable = True

    def loss_weights(self, server_round: int) -> dict[str, float]:
        return {"contrast": self.options.mu}
