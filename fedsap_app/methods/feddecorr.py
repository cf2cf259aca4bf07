"""FedDecorr (Shi et al. 2023) without labels: FedAlignUniform, with decorrelated features."""

from fedsap_app.common.tensors import Tensors
from fedsap_app.methods.fedalignuniform import FedAlignUniform, TwoViewLearner, Views
from fedsap_app.methods.options import FedDecorrOptions
from fedsap_app.prototypes.views import decorrelation_loss


class DecorrelationLearner(TwoViewLearner):
    def view_losses(self, views: Views) -> Tensors:
        first, second = map(decorrelation_loss, views.features.chunk(2))
        return super().view_losses(views) | {"decorrelation": (first + second) / 2}


class FedDecorr(FedAlignUniform):
    """FedAlignUniform, with a term that decorrelates the features.

    With `feddecorr.beta=0`, this is FedAlignUniform.
    """

    options: FedDecorrOptions
    learner = DecorrelationLearner

    shares_weights = True
    label_free = True
    summable = True

    def loss_weights(self, server_round: int) -> dict[str, float]:
        return super().loss_weights(server_round) | {"decorrelation": self.options.beta}
