"""FedAvg, after which each client fine-tunes its own copy of the global model."""

from copy import deepcopy

from fedsap_app.methods.fedavg import FedAvg, FedAvgLearner
from fedsap_app.methods.options import FineTuningOptions
from fedsap_app.models.network import Network
from fedsap_app.prototypes.rules import Rules
from fedsap_app.training.loop import fit


class FineTuningLearner(FedAvgLearner):
    options: FineTuningOptions

    def classifier(self) -> tuple[Network, Rules]:
        network, rules = super().classifier()
        tuned = deepcopy(network)
        epochs = self.options.epochs
        fit(tuned, self.data.train, self.training(epochs=epochs, schedule="constant"))
        return tuned, rules


class FedAvgFT(FedAvg):
    """FedAvg, with a copy that each client fine-tunes.

    The copy is made for each evaluation, so the global model is exactly FedAvg's.
    """

    options: FineTuningOptions
    learner = FineTuningLearner

    shares_weights = True
    summable = True
    stackable = True
