"""SSD, Soft Separation and Distillation: FedAlignUniform, with clients nudged into subspaces."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fedsap_app.common.events import warn
from fedsap_app.common.seeds import derive
from fedsap_app.common.tensors import Record, Tensors, stored_as
from fedsap_app.methods.fedalignuniform import FedAlignUniform, TwoViewLearner, Views
from fedsap_app.methods.options import SSDOptions
from fedsap_app.prototypes.views import distillation_loss, scaling_loss, squared_scaling_loss


def owned_directions(slot: int, clients: int, dim: int) -> slice:
    """⌊dim / clients⌋ directions of its own for each client, or one shared where they run out."""
    width = max(1, dim // clients)
    start = slot * width % dim
    return slice(start, start + width)


@dataclass(frozen=True)
class SSDState(Record):
    basis: Tensor  # [dim, dim], orthonormal
    slots: Tensors = stored_as("slots/")  # Which of its columns each client owns.


class SSDLearner(TwoViewLearner):
    options: SSDOptions

    def receive(self, shared: Tensors) -> None:
        super().receive(shared)
        self.directions = shared["directions"]

    def view_losses(self, views: Views) -> Tensors:
        options = self.options
        scale = scaling_loss
        sides = (views.projected, views.features)
        if options.form == "paper":
            scale = squared_scaling_loss
            sides = (views.features, views.projected)
        first, second = (scale(z, self.directions, options.factor) for z in views.unit.chunk(2))
        own = {"scaling": (first + second) / 2, "distillation": distillation_loss(*sides)}
        return super().view_losses(views) | own


class SSD(FedAlignUniform):
    """FedAlignUniform, with dimension scaling and distillation.

    With `ssd.scaling=0` and `ssd.distillation=0`, this is FedAlignUniform.
    """

    options: SSDOptions
    learner = SSDLearner

    shares_weights = True
    label_free = True
    summable = True

    def initial_state(self) -> Tensors:
        state = super().initial_state()
        dim = self.feature_dim
        names = self.progress.members
        if len(names) > dim:
            warn(
                f"{len(names)} clients have {dim} dimensions between them, so some scale the same "
                "one. Raise model.features to give each its own."
            )
        basis = torch.eye(dim)[torch.randperm(dim)]
        if self.options.form == "code":
            basis = torch.nn.init.orthogonal_(basis)
        slots = {name: torch.tensor(slot) for slot, name in enumerate(names)}
        return state | SSDState(basis, slots).tensors()

    def personal(self, state: Tensors, client: str) -> Tensors:
        """Send a client its directions.

        A client keeps its directions for the whole run. One that joins late shares another's.
        """
        own = SSDState.read(state)
        slot = int(own.slots.get(client, derive(0, client) % len(own.slots)))
        return {
            "directions": own.basis[:, owned_directions(slot, len(own.slots), self.feature_dim)]
        }

    def loss_weights(self, server_round: int) -> dict[str, float]:
        options = self.options
        own = {"scaling": options.scaling, "distillation": options.distillation}
        return super().loss_weights(server_round) | own
