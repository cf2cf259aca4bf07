"""FedPAC (Xu et al. 2023): an averaged encoder aligned to prototypes, and blended heads."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from fedsap_app.common.tensors import Tensors, prefixed, under
from fedsap_app.evaluation.scoring import embed
from fedsap_app.geometry.bank import class_sums
from fedsap_app.methods.fedavg import weighted_average
from fedsap_app.methods.fedproto import FedProto, FedProtoLearner
from fedsap_app.methods.fedrep import fit_head_then_encoder
from fedsap_app.protocol.checks import Rejected, Update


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


class FedPACLearner(FedProtoLearner):
    def receive(self, shared: Tensors) -> None:
        super().receive(shared)
        self.network.encoder.load_state_dict(under("encoder/", shared))
        self.network.head.load_state_dict(under("head/", shared))

    def train(self, weights: Mapping[str, float]) -> dict[str, float]:
        train = self.data.train
        shared = self.shareable[train.labels]
        features, _ = embed(self.network, train.inputs[shared])
        self.statistics = feature_statistics(features, train.labels[shared], self.num_classes)
        self.last_fit = fit_head_then_encoder(self, 1, weights)
        return self.last_fit.metrics

    def upload(self) -> Tensors:
        encoder = prefixed("encoder/", self.network.encoder.state_dict())
        head = prefixed("head/", self.network.head.state_dict())
        return super().upload() | self.statistics | encoder | head

    def snapshot(self) -> Tensors:
        return {}

    def restore(self, snapshot: Tensors) -> None:
        """The server holds the whole model."""


class FedPAC(FedProto):
    name = "fedpac"
    learner = FedPACLearner

    def loss_weights(self, server_round: int) -> dict[str, float]:
        return {"alignment": self.settings.fedpac.alignment}

    def initial_state(self) -> Tensors:
        network = self.fresh_network()
        encoder = prefixed("encoder/", network.encoder.state_dict())
        return super().initial_state() | encoder | prefixed("head/", network.head.state_dict())

    def broadcast(self, state: Tensors) -> Tensors:
        model = {k: v for k, v in state.items() if k.startswith(("encoder/", "head/"))}
        return super().broadcast(state) | model

    def personal(self, state: Tensors, client: str) -> Tensors:
        blend = {f"head/{part}": state.get(f"blend-{part}/{client}") for part in ("weight", "bias")}
        return {name: tensor for name, tensor in blend.items() if tensor is not None}

    def upload_template(self) -> Tensors:
        template = self.broadcast(self.state) | super().upload_template()
        del template["present"]
        return template | {"profile": template["prototypes"], "variance": torch.zeros(())}

    def check_upload(self, update: Update) -> None:
        super().check_upload(update)
        if update.tensors["variance"] < 0:
            raise Rejected("it sent a negative variance")

    def aggregate(self, state: Tensors, updates: Sequence[Update]) -> Tensors:
        uploads = [update.tensors for update in updates]
        sizes = [self.size_of(update.client) for update in updates]
        encoder = weighted_average([under("encoder/", upload) for upload in uploads], sizes)
        state = super().aggregate(state, updates) | prefixed("encoder/", encoder)
        heads = [under("head/", upload) for upload in uploads]
        profiles, variances = (
            torch.stack([u[k] for u in uploads]) for k in ("profile", "variance")
        )
        for index, update in enumerate(updates):
            blend = weighted_average(heads, head_shares(index, profiles, variances))
            state |= {f"blend-{part}/{update.client.name}": blend[part] for part in blend}
        return state
