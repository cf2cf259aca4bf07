"""FedMPS: contrast with prototypes at two depths, and soft labels from a head on the server."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fedsap_app.common.tensors import Record, Tensors, prefixed, stored_as, under
from fedsap_app.federation.messages import Update
from fedsap_app.methods.options import FedMPSOptions
from fedsap_app.methods.prototypes import PrototypeLearner, PrototypeMethod, Reports, reported
from fedsap_app.models.network import Network
from fedsap_app.prototypes.bank import Bank, class_sums, in_float32, shareable_means
from fedsap_app.training.loop import Batch

TEMPERATURE, BASE_TEMPERATURE, SOFTENING = 0.5, 0.07, 5.0
SERVER_LR, SERVER_EPOCHS, SERVER_BATCH = 0.001, 6, 4


@in_float32
def prototype_contrast(features: Tensor, labels: Tensor, bank: Bank) -> Tensor:
    """Supervised contrast over unit features [batch, dim] stacked with their prototypes."""
    rows = torch.cat([features, bank.prototypes[labels]])
    labels = labels.repeat(2)
    # Rows without a prototype are masked: selecting the others would make the host wait for a GPU.
    known = bank.present[labels]
    itself = torch.eye(len(rows), dtype=torch.bool, device=rows.device)
    counted = known[:, None] & known & ~itself
    log_shares = (rows @ rows.T / TEMPERATURE).masked_fill(~counted, -1e9).log_softmax(1)
    alike = (labels[:, None] == labels) & counted
    per_anchor = -(log_shares * alike).sum(1) / alike.sum(1).clamp(min=1)
    return per_anchor.sum() / known.sum().clamp(min=1) * (TEMPERATURE / BASE_TEMPERATURE)


def soft_label_loss(logits: Tensor, labels: Tensor, soft: Tensor, present: Tensor) -> Tensor:
    """mean KL(softmax(soft[y] / 5) ‖ softmax(logits / 5)) over the samples of present classes."""
    teacher, student = ((x / SOFTENING).log_softmax(1) for x in (soft[labels], logits))
    divergences = F.kl_div(student, teacher, log_target=True, reduction="none").sum(1)
    return (divergences * present[labels]).sum() / present[labels].sum().clamp(min=1)


def first_block(network: Network) -> nn.Module:
    """The module whose output is the shallow feature: the first ReLU, or else the whole encoder."""
    relus = (module for module in network.encoder.modules() if isinstance(module, nn.ReLU))
    return next(relus, network.encoder)


@dataclass(frozen=True)
class Guidance(Record):
    """What clients receive beside the bank of deep prototypes."""

    soft_labels: Tensor  # [classes, classes]
    shallow: Tensor = stored_as("shallow/prototypes")


class FedMPSLearner(PrototypeLearner):
    unit_features = True

    def receive(self, shared: Tensors) -> None:
        super().receive(shared)
        guidance = Guidance.read(shared)
        self.shallow_bank = Bank(guidance.shallow, self.bank.present)
        self.soft_labels = guidance.soft_labels

    def train(self, weights: Mapping[str, float]) -> dict[str, float]:
        self.outputs: list[Tensor] = []
        self.shallow_seen: list[tuple[Tensor, Tensor]] = []
        with first_block(self.network).register_forward_hook(
            lambda module, inputs, output: self.outputs.append(output)
        ):
            return super().train(weights)

    def losses(self, batch: Batch) -> Tensors:
        shallow = F.normalize(self.outputs[0].float().flatten(1), dim=1)
        labels = batch.labels
        self.outputs.clear()
        self.shallow_seen.append(class_sums(shallow.detach(), labels, self.num_classes))
        return {
            "deep": prototype_contrast(F.normalize(batch.features, dim=1), labels, self.bank),
            "shallow": prototype_contrast(shallow, labels, self.shallow_bank),
            "soft_labels": soft_label_loss(
                batch.logits, labels, self.soft_labels, self.bank.present
            ),
        }

    def upload(self) -> Tensors:
        deep = self.class_means(*self.last_epoch())
        last_epoch = self.shallow_seen[-len(self.shallow_seen) // self.training().epochs :]
        sums, counts = (torch.stack(column).sum(0) for column in zip(*last_epoch, strict=True))
        shallow = shareable_means(sums, counts, deep["counts"] > 0)[0]
        return deep | {"shallow": shallow}


class FedMPS(PrototypeMethod):
    options: FedMPSOptions
    learner = FedMPSLearner
    banks = "", "shallow/"

    shares_class_statistics = True
    two_depths = True
    replayable = False

    def loss_weights(self, server_round: int) -> dict[str, float]:
        options = self.options
        return {
            "deep": options.deep,
            "shallow": options.shallow,
            "soft_labels": options.soft_labels,
        }

    def initial_state(self) -> Tensors:
        network = self.fresh_network().eval()
        widths = []
        first_block(network).register_forward_hook(lambda _, __, out: widths.append(out.numel()))
        shape = self.blueprint.input_shape
        network(torch.zeros(1, *shape[-1:], *shape[:-1]))
        classes = self.num_classes
        head = prefixed("server-head/", network.head.state_dict())
        guidance = Guidance(torch.zeros(classes, classes), torch.zeros(classes, widths[0]))
        return super().initial_state() | guidance.tensors() | head

    def broadcast(self, state: Tensors) -> Tensors:
        return super().broadcast(state) | Guidance.read(state).tensors()

    def upload_template(self) -> Tensors:
        return super().upload_template() | {"shallow": Guidance.read(self.state).shallow}

    def aggregate(self, state: Tensors, updates: Sequence[Update]) -> Tensors:
        for prefix, name in ("", "prototypes"), ("shallow/", "shallow"):
            reports = Reports.read(under(prefix, state)).updated(updates, name)
            bank = self.pooled(reports)
            state = state | prefixed(prefix, reports.tensors() | bank.tensors())
        labels, uploaded = (
            torch.cat(column) for column in zip(*map(reported, updates), strict=True)
        )
        head = nn.Linear(self.feature_dim, self.num_classes)
        head.load_state_dict(under("server-head/", state))
        optimiser = torch.optim.Adam(head.parameters(), SERVER_LR)
        for _ in range(SERVER_EPOCHS if len(labels) else 0):
            for rows in torch.randperm(len(labels)).split(SERVER_BATCH):
                optimiser.zero_grad()
                F.cross_entropy(head(uploaded[rows]), labels[rows]).backward()
                optimiser.step()
        # The head is linear, so a class's mean logits are the logits of its mean prototype.
        soft_labels = head(Bank.read(state).prototypes).detach()
        return state | prefixed("server-head/", head.state_dict()) | {"soft_labels": soft_labels}
