"""FedTGP (Zhang et al. 2024): FedProto's clients, with prototypes that the server trains apart."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fedsap_app.common.tensors import Tensors, prefixed, under
from fedsap_app.evaluation.scoring import embed
from fedsap_app.geometry.bank import pool
from fedsap_app.methods.fedproto import FedProto, FedProtoLearner, reported
from fedsap_app.protocol.checks import Update

SERVER_LR, SERVER_BATCH = 0.01, 10


def adaptive_margin(prototypes: Tensor, limit: float) -> float:
    """The largest distance from a prototype [classes, dim] to its nearest other, up to `limit`."""
    distances = torch.cdist(prototypes, prototypes).fill_diagonal_(torch.inf)
    return min(limit, float(distances.amin(1).amax())) if len(prototypes) > 1 else 0.0


def margin_loss(uploaded: Tensor, labels: Tensor, prototypes: Tensor, margin: float) -> Tensor:
    """Cross-entropy on the logits −(‖q − P_c‖ + margin · 1[c = y])."""
    distances = torch.cdist(uploaded, prototypes)
    return F.cross_entropy(-(distances + margin * F.one_hot(labels, len(prototypes))), labels)


class FedTGPLearner(FedProtoLearner):
    def upload(self) -> Tensors:
        """Class means from a pass in evaluation mode."""
        features, _ = embed(self.network, self.data.train.inputs)
        return self.class_means(features, self.data.train.labels)


class FedTGP(FedProto):
    name = "fedtgp"
    learner = FedTGPLearner

    def loss_weights(self, server_round: int) -> dict[str, float]:
        return {"alignment": self.settings.fedtgp.alignment}

    def initial_state(self) -> Tensors:
        return super().initial_state() | prefixed("generator/", self._generator().state_dict())

    def aggregate(self, state: Tensors, updates: Sequence[Update]) -> Tensors:
        options, reports = self.settings.fedtgp, [reported(update) for update in updates]
        labels, uploaded = (torch.cat(column) for column in zip(*reports, strict=True))
        if not len(labels):
            return state
        averaged = pool(reports, self.num_classes, "mean")
        margin = adaptive_margin(averaged.prototypes[averaged.present], options.margin_limit)
        generator, every_class = self._generator(), torch.arange(self.num_classes)
        generator.load_state_dict(under("generator/", state))
        optimiser = torch.optim.SGD(generator.parameters(), SERVER_LR)
        for _ in range(options.server_epochs):
            for rows in torch.randperm(len(labels)).split(SERVER_BATCH):
                optimiser.zero_grad()
                margin_loss(uploaded[rows], labels[rows], generator(every_class), margin).backward()
                optimiser.step()
        present = state["present"] | averaged.present
        bank = {
            "prototypes": generator(every_class).detach() * present[:, None],
            "present": present,
        }
        return bank | prefixed("generator/", generator.state_dict())

    def _generator(self) -> nn.Module:
        dim = self.feature_dim
        layers = nn.Linear(dim, dim), nn.ReLU(), nn.Linear(dim, dim)
        return nn.Sequential(nn.Embedding(self.num_classes, dim), *layers)
