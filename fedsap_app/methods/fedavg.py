"""FedAvg (McMahan et al. 2017): one model, averaged over the round's participants."""

from collections.abc import Sequence
from typing import ClassVar

import torch

from fedsap_app.common.tensors import Tensors
from fedsap_app.federation.messages import Update
from fedsap_app.methods.method import Method
from fedsap_app.prototypes.bank import Pooled
from fedsap_app.training.learner import Learner


def weighted_average(states: Sequence[Tensors], weights: Sequence[float]) -> Tensors:
    """Average every tensor, batch-norm statistics included. Integer counters are rounded."""
    shares = [weight / sum(weights) for weight in weights]
    average = {}
    for name, first in states[0].items():
        total = torch.zeros_like(first, dtype=torch.float64)
        for state, share in zip(states, shares, strict=True):
            total.add_(state[name], alpha=share)
        average[name] = (total if first.is_floating_point() else total.round()).to(first.dtype)
    return average


class FedAvgLearner(Learner):
    @staticmethod
    def is_shared(name: str) -> bool:
        """Whether an entry of the network's state is averaged, or stays personal."""
        return True

    def receive(self, shared: Tensors) -> None:
        state = self.network.state_dict()
        self.network.load_state_dict(
            {k: shared[k] if self.is_shared(k) else state[k] for k in state}
        )

    def upload(self) -> Tensors:
        return {k: v for k, v in self.network.state_dict().items() if self.is_shared(k)}

    @staticmethod
    def pooling(name: str) -> Pooled:
        return Pooled.MEAN_BY_SIZE

    def snapshot(self) -> Tensors:
        return {k: v for k, v in self.network.state_dict().items() if not self.is_shared(k)}

    def restore(self, snapshot: Tensors) -> None:
        self.network.load_state_dict(snapshot, strict=False)


class FedAvg(Method):
    """One model, averaged over the clients in proportion to their training images."""

    learner: ClassVar[type[FedAvgLearner]] = FedAvgLearner

    shares_weights = True
    summable = True
    stackable = True

    def initial_state(self) -> Tensors:
        state = self.fresh_network().state_dict()
        return {name: tensor for name, tensor in state.items() if self.learner.is_shared(name)}

    def upload_template(self) -> Tensors:
        return self.state

    def aggregate(self, state: Tensors, updates: Sequence[Update]) -> Tensors:
        sizes = [self.size_of(update.client) for update in updates]
        return state | weighted_average([update.tensors for update in updates], sizes)
