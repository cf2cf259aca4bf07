"""FedPer (Arivazhagan et al. 2019): the encoder is averaged, and the head stays personal."""

from typing import ClassVar

from fedsap_app.methods.fedavg import FedAvg, FedAvgLearner


class FedPerLearner(FedAvgLearner):
    @staticmethod
    def is_shared(name: str) -> bool:
        return name.startswith("encoder.")


class FedPer(FedAvg):
    learner: ClassVar[type[FedAvgLearner]] = FedPerLearner

    shares_weights = True
    summable = True
    stackable = True
