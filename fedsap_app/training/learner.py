"""A method's client side. The base class trains alone; a method overrides what differs."""

from collections.abc import Mapping

import torch

from fedsap_app.config.schema import Settings
from fedsap_app.geometry.rules import Rules
from fedsap_app.models.network import Network
from fedsap_app.tensors import Tensors
from fedsap_app.training.examples import ClientData
from fedsap_app.training.loop import Batch, Fit, fit


class Learner:
    """Lives for one message: `restore`, `receive`, perhaps an evaluation, `train`, `upload`."""

    def __init__(self, network: Network, data: ClientData, settings: Settings) -> None:
        self.network = network
        self.data = data
        self.settings = settings
        self.num_classes = network.head.out_features
        self.class_counts = data.train.labels.bincount(minlength=self.num_classes)
        self.last_fit: Fit | None = None

    def receive(self, shared: Tensors) -> None:
        """Take in what the server sent."""

    def losses(self, batch: Batch) -> Tensors:
        """Unweighted terms beside cross-entropy. The server sends a weight for each name."""
        return {}

    def train(self, weights: Mapping[str, float]) -> dict[str, float]:
        """Do one round's training and return its metrics."""
        self.last_fit = fit(
            self.network, self.data.train, self.settings.train, self.losses, weights
        )
        return self.last_fit.metrics

    def upload(self) -> Tensors:
        """What to send after training."""
        return {}

    def classifier(self) -> tuple[Network, Rules]:
        """The network and the rules with which this client predicts."""
        return self.network, Rules(own=self.class_counts > 0)

    def snapshot(self) -> Tensors:
        """What must survive until this client next trains."""
        return dict(self.network.state_dict())

    def restore(self, snapshot: Tensors) -> None:
        self.network.load_state_dict(snapshot)

    def alone(self, network: Network) -> "Learner":
        """The baseline that shows what this client would score without the federation."""
        return Learner(network, self.data, self.settings)

    @property
    def device(self) -> torch.device:
        return self.class_counts.device
