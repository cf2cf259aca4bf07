"""FedRep (Collins et al. 2021): FedPer, training first the head and then the encoder."""

from collections.abc import Mapping

from fedsap_app.methods.fedper import FedPer, FedPerLearner
from fedsap_app.training.learner import Learner
from fedsap_app.training.loop import Fit, fit


def fit_head_then_encoder(learner: Learner, head_epochs: int, weights: Mapping[str, float]) -> Fit:
    network, examples, settings = learner.network, learner.data.train, learner.settings.train
    for_head = settings.model_copy(update={"epochs": head_epochs})
    fit(network, examples, for_head, parameters=network.head.parameters())
    return fit(network, examples, settings, learner.losses, weights, network.encoder.parameters())


class FedRepLearner(FedPerLearner):
    def train(self, weights: Mapping[str, float]) -> dict[str, float]:
        return fit_head_then_encoder(self, self.settings.fedrep.head_epochs, weights).metrics


class FedRep(FedPer):
    name = "fedrep"
    learner = FedRepLearner
