"""SSD, Soft Separation and Distillation: FedAlignUniform, with clients nudged into subspaces."""

import torch

from fedsap_app.common.seeds import derive
from fedsap_app.common.tensors import Tensors, under
from fedsap_app.geometry.views import distillation_loss, scaling_loss, squared_scaling_loss
from fedsap_app.methods.fedalignuniform import FedAlignUniform, TwoViewLearner, Views
from fedsap_app.protocol.events import warn


def owned_directions(slot: int, clients: int, dim: int) -> slice:
    """⌊dim / clients⌋ directions of its own for each client, or one shared where they run out."""
    width = max(1, dim // clients)
    start = slot * width % dim
    return slice(start, start + width)


class SSDLearner(TwoViewLearner):
    def receive(self, shared: Tensors) -> None:
        super().receive(shared)
        self.directions = shared["directions"]

    def view_losses(self, views: Views) -> Tensors:
        options = self.settings.ssd
        scale, sides = scaling_loss, (views.projected, views.features)
        if options.form == "paper":
            scale, sides = squared_scaling_loss, (views.features, views.projected)
        first, second = (scale(z, self.directions, options.factor) for z in views.unit.chunk(2))
        own = {"scaling": (first + second) / 2, "distillation": distillation_loss(*sides)}
        return super().view_losses(views) | own


class SSD(FedAlignUniform):
    """With `ssd.scaling=0` and `ssd.distillation=0`, this is FedAlignUniform."""

    name = "ssd"
    learner = SSDLearner

    def initial_state(self) -> Tensors:
        state, dim, names = super().initial_state(), self.feature_dim, self.progress.members
        if len(names) > dim:
            warn(
                f"{len(names)} clients have {dim} dimensions between them, so some scale the same "
                "one. Raise model.features to give each its own."
            )
        basis = torch.eye(dim)[torch.randperm(dim)]
        if self.settings.ssd.form == "code":
            basis = torch.nn.init.orthogonal_(basis)
        slots = {f"slots/{name}": torch.tensor(slot) for slot, name in enumerate(names)}
        return state | slots | {"basis": basis}

    def personal(self, state: Tensors, client: str) -> Tensors:
        """A client keeps its directions for the whole run. One that joins late shares another's."""
        slots = under("slots/", state)
        slot = int(slots[client]) if client in slots else derive(0, client) % len(slots)
        owned = owned_directions(slot, len(slots), self.feature_dim)
        return {"directions": state["basis"][:, owned]}

    def loss_weights(self, server_round: int) -> dict[str, float]:
        options = self.settings.ssd
        own = {"scaling": options.scaling, "distillation": options.distillation}
        return super().loss_weights(server_round) | own
