"""FedSAP: FedProto with alignment on a curriculum and a separation loss.

This is a reconstruction from the paper's abstract and captions, not a reproduction.
"""

from fedsap_app.config.methods import FedSAPOptions
from fedsap_app.geometry.curriculum import ramp
from fedsap_app.geometry.losses import separation_loss
from fedsap_app.methods.fedproto import FedProto, FedProtoLearner
from fedsap_app.tensors import Tensors
from fedsap_app.training.loop import Batch


class FedSAPLearner(FedProtoLearner):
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
        assert options.start is not None and options.end is not None
        share = ramp(options.ramp, server_round, options.start, options.end)
        return {"alignment": share * options.alignment, "separation": options.separation}
