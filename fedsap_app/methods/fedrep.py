"""FedRep (Collins et al. 2021): FedPer, training first the head and then the encoder."""

from collections.abc import Mapping

from fedsap_app.methods.fedper import FedPer, FedPerLearner
from fedsap_app.methods.options import FedRepOptions
from fedsap_app.training.learner import Learner
from fedsap_app.training.loop import Fit, fit


def fit_head_then_encoder(learner: Learner, weights: Mapping[str, float], **for_head: float) -> Fit:
    """`for_head` are the `train` settings that differ in the first phase."""
    network = learner.network
    examples = learner.data.train
    settings = learner.training()
    fit(network, examples, learner.training(**for_head), parameters=network.head.parameters())
    losses = learner.declared_losses()
    return fit(network, examples, settings, losses, weights, network.encoder.parameters())


class FedRepLearner(FedPerLearner):
    options: FedRepOptions

    def train(self, weights: Mapping[str, float]) -> dict[str, float]:
        return fit_head_then_encoder(self, weights, epochs=self.options.head_epochs).metrics


class FedRep(FedPer):
    options: FedRepOptions
    learner = FedRepLearner

    shares_weights = True
    summable = True
