"""FedSimCLR: FedAvg without labels, on the contrastive loss of Chen et al. 2020."""

from fedsap_app.common.tensors import Tensors
from fedsap_app.methods.fedalignuniform import FedAlignUniform, TwoViewLearner, Views
from fedsap_app.methods.options import FedSimCLROptions
from fedsap_app.prototypes.views import view_contrast_loss


class SimCLRLearner(TwoViewLearner):
    options: FedSimCLROptions

    def view_losses(self, views: Views) -> Tensors:
        first, second = views.unit.chunk(2)
        temperature = self.options.temperature
        return {"view_contrast": view_contrast_loss(first, second, temperature)}


class FedSimCLR(FedAlignUniform):
    options: FedSimCLROptions
    learner = SimCLRLearner

    shares_weights = True
    label_free = True
    summable = True

    def loss_weights(self, server_round: int) -> dict[str, float]:
        return {"view_contrast": 1.0}
