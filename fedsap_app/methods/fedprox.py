"""FedProx (Li et al. 2020): FedAvg, with local training held near the global model."""

from torch import Tensor, nn

from fedsap_app.common.tensors import Tensors
from fedsap_app.methods.fedavg import FedAvg, FedAvgLearner
from fedsap_app.methods.options import FedProxOptions
from fedsap_app.training.loop import Batch


def proximal_term(network: nn.Module, anchor: Tensors) -> Tensor:
    """½‖θ − θ_anchor‖², summed over the parameters."""
    squares = [(p - anchor[name]).square().sum() for name, p in network.named_parameters()]
    return sum(squares[1:], squares[0]) / 2


class FedProxLearner(FedAvgLearner):
    def receive(self, shared: Tensors) -> None:
        super().receive(shared)
        self.anchor = shared

    def losses(self, batch: Batch) -> Tensors:
        return {"proximal": proximal_term(self.network, self.anchor)}


class FedProx(FedAvg):
    """FedAvg, with a term that keeps each client near the global model.

    With `fedprox.mu=0`, this is FedAvg.
    """

    options: FedProxOptions
    learner = FedProxLearner

    shares_weights = True
    summable = True

    def loss_weights(self, server_round: int) -> dict[str, float]:
        return {"proximal": self.options.mu}
