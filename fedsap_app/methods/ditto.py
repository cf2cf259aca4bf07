"""Ditto (Li et al. 2021): beside FedAvg, a private model that is drawn towards the global one."""

from collections.abc import Mapping
from copy import deepcopy

from fedsap_app.common.tensors import Tensors
from fedsap_app.methods.fedavg import FedAvg, FedAvgLearner
from fedsap_app.methods.fedprox import proximal_term
from fedsap_app.methods.options import DittoOptions
from fedsap_app.models.network import Network
from fedsap_app.prototypes.rules import Rules
from fedsap_app.training.loop import Losses, fit


class DittoLearner(FedAvgLearner):
    options: DittoOptions
    saved: Tensors | None = None

    def restore(self, snapshot: Tensors) -> None:
        self.saved = snapshot

    def receive(self, shared: Tensors) -> None:
        super().receive(shared)
        self.anchor, self.private = shared, deepcopy(self.network)
        if self.saved:
            self.private.load_state_dict(self.saved)

    def train(self, weights: Mapping[str, float]) -> dict[str, float]:
        super().train({})
        return fit(
            self.private,
            self.data.train,
            self.training(epochs=self.options.epochs),
            Losses(lambda batch: {"proximal": proximal_term(self.private, self.anchor)}),
            weights,
        ).metrics

    def classifier(self) -> tuple[Network, Rules]:
        return self.private, super().classifier()[1]

    def snapshot(self) -> Tensors:
        return dict(self.private.state_dict())


class Ditto(FedAvg):
    """FedAvg, with a private model beside the global one.

    The global model is exactly FedAvg's. Clients predict with the private one.
    """

    options: DittoOptions
    learner = DittoLearner

    shares_weights = True
    summable = True

    def loss_weights(self, server_round: int) -> dict[str, float]:
        return {"proximal": self.options.mu}
