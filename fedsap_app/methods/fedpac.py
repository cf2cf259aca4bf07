"""FedPAC (Xu et al. 2023): an averaged encoder aligned to prototypes, and blended heads."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fedsap_app.common.tensors import Record, Tensors, selected, stored_as
from fedsap_app.federation.messages import Rejected, Update
from fedsap_app.methods.fedavg import weighted_average
from fedsap_app.methods.fedrep import fit_head_then_encoder
from fedsap_app.methods.options import FedPACOptions
from fedsap_app.methods.prototypes import PrototypeLearner, PrototypeMethod, Reports
from fedsap_app.models.front import embed
from fedsap_app.prototypes.bank import Bank, class_sums
from fedsap_app.prototypes.losses import alignment_loss
from fedsap_app.training.loop import Batch


def feature_statistics(features: Tensor, labels: Tensor, num_classes: int) -> Tensors:
    """H, whose rows are class frequency × class mean, and V = (E‖h‖² − ‖H‖²) / n."""
    images = max(len(labels), 1)
    profile = class_sums(features, labels, num_classes)[0] / images
    variance = (features.square().sum() / images - profile.square().sum()) / images
    return {"profile": profile, "variance": variance.clamp(min=0)}


def head_shares(client: int, profiles: Tensor, variances: Tensor) -> list[float]:
    """The α on the simplex that minimises αᵀ(diag(V) + D)α, or the client alone on a failure."""
    from scipy.optimize import minimize

    gaps = (profiles[client] - profiles).flatten(1).double()
    cost = (torch.diag(variances.double()) + gaps @ gaps.T).numpy()
    cost /= max(cost[client, client], 1e-12)  # The solver's tolerance is absolute.
    alone = np.eye(len(cost))[client]
    solution = minimize(
        lambda shares: (shares @ cost @ shares, 2 * cost @ shares),
        alone,
        jac=True,
        method="SLSQP",
        bounds=[(0, 1)] * len(cost),
        constraints={"type": "eq", "fun": lambda shares: shares.sum() - 1},
    )
    return [float(share) for share in (solution.x if solution.success else alone)]


@dataclass(frozen=True)
class Model(Record):
    encoder: Tensors = stored_as("encoder/")
    head: Tensors = stored_as("head/")


@dataclass(frozen=True)
class BlendedHeads(Record):
    """Each client's blend of the heads."""

    weights: Tensors = stored_as("blend-weight/")
    biases: Tensors = stored_as("blend-bias/")


class FedPACLearner(PrototypeLearner):
    options: FedPACOptions

    def receive(self, shared: Tensors) -> None:
        super().receive(shared)
        model = Model.read(shared)
        self.network.encoder.load_state_dict(model.encoder)
        self.network.head.load_state_dict(model.head)

    def losses(self, batch: Batch) -> Tensors:
        return {"alignment": alignment_loss(batch.features, batch.labels, self.bank)}

    def train(self, weights: Mapping[str, float]) -> dict[str, float]:
        train = self.data.train
        shared = self.shareable[train.labels]
        features, _ = embed(self.network, selected(train.inputs, shared))
        self.statistics = feature_statistics(features, train.labels[shared], self.num_classes)
        return fit_head_then_encoder(self, weights, epochs=1, lr=self.options.head_lr).metrics

    def upload(self) -> Tensors:
        model = Model(self.network.encoder.state_dict(), self.network.head.state_dict())
        return self.class_means(*self.fresh_features()) | self.statistics | model.tensors()

    def snapshot(self) -> Tensors:
        return {}

    def restore(self, snapshot: Tensors) -> None:
        """Restore nothing, since the server holds the whole model."""


class FedPAC(PrototypeMethod):
    options: FedPACOptions
    learner = FedPACLearner

    shares_weights = True
    shares_class_statistics = True
    revision = 2

    def loss_weights(self, server_round: int) -> dict[str, float]:
        return {"alignment": self.options.alignment}

    def initial_state(self) -> Tensors:
        network = self.fresh_network()
        model = Model(network.encoder.state_dict(), network.head.state_dict())
        return super().initial_state() | model.tensors()

    def broadcast(self, state: Tensors) -> Tensors:
        return super().broadcast(state) | Model.read(state).tensors()

    def personal(self, state: Tensors, client: str) -> Tensors:
        heads = BlendedHeads.read(state)
        if client not in heads.weights:
            return {}
        return Model({}, {"weight": heads.weights[client], "bias": heads.biases[client]}).tensors()

    def upload_template(self) -> Tensors:
        template = super().upload_template() | Model.read(self.state).tensors()
        return template | {"profile": template["prototypes"], "variance": torch.zeros(())}

    def check_upload(self, update: Update) -> None:
        super().check_upload(update)
        if update.tensors["variance"] < 0:
            raise Rejected("it sent a negative variance")

    def aggregate(self, state: Tensors, updates: Sequence[Update]) -> Tensors:
        models = [Model.read(update.tensors) for update in updates]
        heads = BlendedHeads({}, {})
        sizes = [self.size_of(update.client) for update in updates]
        averaged = Model(weighted_average([model.encoder for model in models], sizes), {})
        statistics = [torch.stack([u.tensors[k] for u in updates]) for k in ("profile", "variance")]
        for index, name in enumerate(update.client.name for update in updates):
            blend = weighted_average([m.head for m in models], head_shares(index, *statistics))
            heads.weights[name] = blend["weight"]
            heads.biases[name] = blend["bias"]
        reports = Reports.read(state).updated(updates)
        for part in averaged, heads, reports, self.pooled(reports):
            state = state | part.tensors()
        return state

    def pooled(self, reports: Reports) -> Bank:
        sums = torch.zeros(self.num_classes, self.feature_dim)
        counts = torch.zeros(self.num_classes)
        for name, (classes, means) in zip(reports.clients, reports.each(), strict=True):
            own = torch.tensor(self.progress.members[name].counts_of(self.progress.classes))[
                classes
            ]
            sums[classes] += own[:, None] * means
            counts[classes] += own
        return Bank(sums / counts.clamp(min=1)[:, None], counts > 0)
