"""FedAvg, after which each client fine-tunes its own copy of the global model."""

from copy import deepcopy

from fedsap_app.geometry.rules import Rules
from fedsap_app.methods.fedavg import FedAvg, FedAvgLearner
from fedsap_app.models.network import Network
from fedsap_app.training.loop import fit


class FineTuningLearner(FedAvgLearner):
    def classifier(self) -> tuple[Network, Rules]:
        network, rules = super().classifier()
        tuned, epochs = deepcopy(network), self.settings.fedavg_ft.epochs
        fit(tuned, self.data.train, self.settings.train.model_copy(update={"epochs": epochs}))
        return tuned, rules


class FedAvgFT(FedAvg):
    """The copy is made for each evaluation, so the global model is exactly FedAvg's."""

    name = "fedavg-ft"
    learner = FineTuningLearner
