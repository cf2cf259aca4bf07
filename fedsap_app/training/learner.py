"""A method's client side. The base class trains alone; a method overrides what differs."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from fedsap_app.common.tensors import Tensors
from fedsap_app.config.schema import Settings
from fedsap_app.geometry.bank import class_counts
from fedsap_app.geometry.rules import Rules
from fedsap_app.models.network import Network
from fedsap_app.training.examples import ClientData
from fedsap_app.training.loop import Batch, Fit, PseudoLabels, fit


class Learner:
    """Lives for one message: `restore`, `receive`, perhaps an evaluation, `train`, `upload`."""

    projector: nn.Module | None = None  # What a method without labels puts after the encoder.

    def __init__(self, network: Network, data: ClientData, settings: Settings) -> None:
        self.network = network
        self.data = data
        self.settings = settings
        self.num_classes = network.head.out_features
        self.class_counts = class_counts(data.train.labels, self.num_classes)
        self.last_fit: Fit | None = None
        self.pseudo_labels: Tensor | None = None  # This round's, for `data.unlabelled`.

    def receive(self, shared: Tensors) -> None:
        """Take in what the server sent."""

    def losses(self, batch: Batch) -> Tensors:
        """Unweighted terms beside cross-entropy. The server sends a weight for each name."""
        return {}

    def guess(self, weights: Mapping[str, float]) -> PseudoLabels | None:
        """Pseudo-labelled images to train on in this round, under the weight `unlabelled`."""
        return None

    def train(self, weights: Mapping[str, float]) -> dict[str, float]:
        """Do one round's training and return its metrics."""
        examples, settings, guesses = self.data.train, self.settings.train, self.guess(weights)
        self.last_fit = fit(self.network, examples, settings, self.losses, weights, guesses=guesses)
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
    def shareable(self) -> Tensor:
        """The classes [classes] with enough images here for their statistics to leave the site."""
        return self.class_counts >= self.settings.data.share_minimum

    @property
    def device(self) -> torch.device:
        return self.class_counts.device
