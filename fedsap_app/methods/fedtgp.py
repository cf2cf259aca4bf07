"""FedTGP (Zhang et al. 2024): FedProto's clients, with prototypes that the server trains apart."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fedsap_app.common.tensors import Tensors, stored_as
from fedsap_app.federation.messages import Update
from fedsap_app.methods.options import FedTGPOptions
from fedsap_app.methods.prototypes import PrototypeLearner, PrototypeMethod, reported
from fedsap_app.prototypes.bank import Bank, pool
from fedsap_app.prototypes.losses import alignment_loss
from fedsap_app.training.loop import Batch

SERVER_LR, SERVER_BATCH = 0.01, 10


def adaptive_margin(prototypes: Tensor, limit: float) -> float:
    """The largest distance from a prototype [classes, dim] to its nearest other, up to `limit`."""
    distances = torch.cdist(prototypes, prototypes).fill_diagonal_(torch.inf)
    return min(limit, float(distances.amin(1).amax())) if len(prototypes) > 1 else 0.0


def margin_loss(uploaded: Tensor, labels: Tensor, prototypes: Tensor, margin: float) -> Tensor:
    """Cross-entropy on the logits −(‖q − P_c‖ + margin · 1[c = y])."""
    distances = torch.cdist(uploaded, prototypes)
    return F.cross_entropy(-(distances + margin * F.one_hot(labels, len(prototypes))), labels)


@dataclass(frozen=True)
class FedTGPState(Bank):
    generator: Tensors = stored_as("generator/")  # From a class's number to its prototype.


class FedTGPLearner(PrototypeLearner):
    def losses(self, batch: Batch) -> Tensors:
        return {"alignment": alignment_loss(batch.features, batch.labels, self.bank)}

    def loss_inputs(self) -> Sequence[Tensor]:
        return self.bank.prototypes, self.bank.present

    def upload(self) -> Tensors:
        return self.class_means(*self.fresh_features())


class FedTGP(PrototypeMethod):
    options: FedTGPOptions
    learner = FedTGPLearner

    banks = ()  # Its prototypes are trained, as weights are.

    shares_class_statistics = True
    stackable = True

    def loss_weights(self, server_round: int) -> dict[str, float]:
        return {"alignment": self.options.alignment}

    def initial_state(self) -> Tensors:
        return FedTGPState(
            **super().initial_state(), generator=self._generator().state_dict()
        ).tensors()

    def aggregate(self, state: Tensors, updates: Sequence[Update]) -> Tensors:
        options = self.options
        reports = [reported(update) for update in updates]
        labels, uploaded = (torch.cat(column) for column in zip(*reports, strict=True))
        if not len(labels):
            return state
        old = FedTGPState.read(state)
        averaged = pool(reports, self.num_classes)
        margin = adaptive_margin(averaged.prototypes[averaged.present], options.margin_limit)
        generator = self._generator()
        every_class = torch.arange(self.num_classes)
        generator.load_state_dict(old.generator)
        optimiser = torch.optim.SGD(generator.parameters(), SERVER_LR)
        for _ in range(options.server_epochs):
            for rows in torch.randperm(len(labels)).split(SERVER_BATCH):
                optimiser.zero_grad()
                margin_loss(uploaded[rows], labels[rows], generator(every_class), margin).backward()
                optimiser.step()
        present = old.present | averaged.present
        prototypes = generator(every_class).detach() * present[:, None]
        return state | FedTGPState(prototypes, present, generator.state_dict()).tensors()

    def _generator(self) -> nn.Module:
        dim = self.feature_dim
        layers = nn.Linear(dim, dim), nn.ReLU(), nn.Linear(dim, dim)
        return nn.Sequential(nn.Embedding(self.num_classes, dim), *layers)
