"""A method's client side. The base class trains alone; a method overrides what differs."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fedsap_app.common.tensors import Tensors
from fedsap_app.config.keys import TrainSettings
from fedsap_app.config.schema import PART_ROUNDS, Configured, Settings
from fedsap_app.models.network import Network, as_input, parts_inside
from fedsap_app.prototypes.bank import Pooled
from fedsap_app.prototypes.discriminant import Moments
from fedsap_app.prototypes.parts import Parts
from fedsap_app.prototypes.rules import Rules
from fedsap_app.training.batches import at_least_two, augment, into_batches
from fedsap_app.training.examples import ClientData
from fedsap_app.training.loop import Batch, Fit, Losses, PseudoLabels, draw_epoch, fit


class OtherSites(NamedTuple):
    network: Network  # Gives the features that the moments are of. Its head is free to be set.
    moments: Moments
    shrinkage: float | None = None


class Learner(Configured):
    """A method's client side. The base class trains alone.

    It lives for one message: `restore`, `receive`, perhaps an evaluation, `train`, `upload`.
    """

    round = 1  # The round that it trains in next.
    client = ""
    parts: Parts | None = None  # What its features are read with, where they come from patches.

    def __init__(self, network: Network, data: ClientData, settings: Settings) -> None:
        self.network = network
        self.data = data
        self.settings = settings
        self.num_classes = network.head.out_features
        self.task = data.train.task
        self.part_rounds = PART_ROUNDS if data.patches or parts_inside(network) else 0
        self.class_counts = self.task.counts(data.train.labels, self.num_classes)
        self.last_fit: Fit | None = None
        self.pseudo_labels: Tensor | None = None  # This round's, for `data.unlabelled`.
        self.choices: dict[str, str | float] = {}  # What `classifier` decided, for the summary.

    # The hooks.

    def restore(self, snapshot: Tensors) -> None:
        """Rebuild the client from its `snapshot`. This and `receive` must set every weight."""
        self.network.load_state_dict(snapshot)

    def receive(self, shared: Tensors) -> None:
        """Take in what the server sent."""

    def losses(self, batch: Batch) -> Tensors:
        """Unweighted terms beside cross-entropy. The server sends a weight for each name."""
        return {}

    def loss_inputs(self) -> Sequence[Tensor]:
        """A promise that this class's `losses` read only these, the batch and `options`."""
        return ()

    def guess(self, weights: Mapping[str, float]) -> PseudoLabels | None:
        """Pseudo-labelled images to train on in this round, under the weight `unlabelled`."""
        return None

    def train(self, weights: Mapping[str, float]) -> dict[str, float]:
        """Do one round's training and return its metrics."""
        examples = self.data.train
        settings = self.training()
        guesses = self.guess(weights)
        losses = self.declared_losses()
        self.last_fit = fit(self.network, examples, settings, losses, weights, guesses=guesses)
        return self.last_fit.metrics

    def upload(self) -> Tensors:
        """What to send after training."""
        return {}

    @staticmethod
    def pooling(name: str) -> Pooled:
        """Say how a secure sum combines this tensor of the upload."""
        return Pooled.SUM

    def snapshot(self) -> Tensors:
        """What must survive until this client next trains."""
        return dict(self.network.state_dict())

    def classifier(self) -> tuple[Network, Rules]:
        """The network and the rules with which this client predicts."""
        return self.network, Rules(own=self.class_counts > 0)

    def others(self) -> OtherSites | None:
        """Return the moments of every site but this one, under a closed form."""

    def alone(self, network: Network) -> "Learner | None":
        """What to compare this client with, if not with `local`."""

    def assess(self, untrained: Network, pooled: ClientData) -> Any:
        """Measure the encoder on all clients' images, under a method without labels."""

    # What the hooks can build on.

    def training(self, **changes: Any) -> TrainSettings:
        """The `train` settings, with this round's learning rate."""
        return self.settings.train.model_copy(update=changes).in_round(self.round)

    def declared_losses(self) -> Losses:
        """Return the losses.

        They have a kind if the class that defines them gives `loss_inputs` too.
        """
        hooks = {"losses", "loss_inputs"}
        latest = next(base for base in type(self).__mro__ if hooks & vars(base).keys())
        if not hooks <= vars(latest).keys():
            return Losses(self.losses)
        return Losses(self.losses, self.loss_inputs(), (latest, repr(self.options)))

    def batches(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield one shuffled and augmented epoch of inputs and labels, for your own `train`."""
        examples = self.data.train
        settings = self.training()
        for draw in into_batches(draw_epoch(len(examples), settings, None), settings, self.device):
            rows, shifts = at_least_two(draw)
            images = augment(examples.inputs[rows], settings.augment, shifts)
            yield as_input(images), examples.labels[rows]

    @property
    def is_learning_parts(self) -> bool:
        return self.round <= self.part_rounds

    @property
    def size(self) -> int:
        """This client's weight in an average by size."""
        return max(len(self.data.train), 1)

    @property
    def share_minimum(self) -> int:
        return self.settings.share_minimum

    @property
    def shareable(self) -> Tensor:
        """The classes [classes] with enough groups here for their statistics to leave the site."""
        groups = self.data.group_counts
        return (self.class_counts if groups is None else groups) >= self.share_minimum

    @property
    def has_special_task(self) -> bool:
        return self.settings.has_special_task

    @property
    def has_target(self) -> bool:
        return self.settings.target.level is not None

    @cached_property
    def shared_rows(self) -> Tensor:
        """The training images [images] that may be in such statistics."""
        train = self.data.train
        return self.task.shared_rows(train.labels, train.groups, self.share_minimum)

    @property
    def device(self) -> torch.device:
        return self.class_counts.device
