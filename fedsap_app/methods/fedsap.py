"""FedSAP: FedProto with alignment on a curriculum and a separation loss.

This is a reconstruction from the paper's abstract and captions, not a reproduction.
"""

from functools import cached_property

from fedsap_app.common.tensors import Tensors
from fedsap_app.config.methods import FedSAPOptions
from fedsap_app.geometry.curriculum import share_of
from fedsap_app.geometry.losses import separation_loss
from fedsap_app.methods.fedproto import FedProto, FedProtoLearner
from fedsap_app.training.loop import Batch


class FedSAPLearner(FedProtoLearner):
    @cached_property
    def on_sphere(self) -> bool:
        return self.settings.fedsap.sphere

    def losses(self, batch: Batch) -> Tensors:
        scale = self.settings.fedsap.scale
        separation = separation_loss(batch.features, batch.labels, self.bank, scale)
        return super().losses(batch) | {"separation": separation}


class FedSAP(FedProto):
    """With `fedsap.ramp=constant` and `fedsap.separation=0`, this is FedProto exactly."""

    name = "fedsap"
    learner = FedSAPLearner

    @property
    def options(self) -> FedSAPOptions:
        return self.settings.fedsap.pinned(self.settings.num_rounds)

    def loss_weights(self, server_round: int) -> dict[str, float]:
        options = self.options
        share = share_of(options, server_round, self.settings.num_rounds)
        own = {"alignment": share * options.alignment, "separation": options.separation}
        return super().loss_weights(server_round) | own
