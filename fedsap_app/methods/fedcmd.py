"""FedCMD: clients vote for the layer that stays personal, then blend the layers after it."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fedsap_app.common.errors import InputError, listing
from fedsap_app.common.events import say
from fedsap_app.common.tensors import Record, Tensors, prefixed, stored_as
from fedsap_app.federation.messages import Rejected, Update
from fedsap_app.methods.fedavg import FedAvg, FedAvgLearner, weighted_average
from fedsap_app.methods.options import FedCMDOptions
from fedsap_app.models.network import Network
from fedsap_app.training.loop import Batch

UNDECIDED = -1
STATISTICS = ("running_mean", "running_var", "num_batches_tracked")


def layer_scores(
    inputs: Tensor, labels: Tensor, outputs: Sequence[Tensor], with_spread: bool = True
) -> Tensor:
    """| |a_l − a_(l−1)| − |b_l − b_(l−1)| | for each layer; the lowest is the most personal.

    `outputs` starts with what the first layer receives. a and b are an output's distances to the
    inputs and to the labels: the 2-Wasserstein distance between Gaussians fitted to each whole
    tensor, scaled to 0–1. Without `with_spread` only the means count, as in the authors' code.
    """
    fits = torch.stack([_gaussian(tensor) for tensor in (inputs, labels, *outputs)])
    ends = fits[:2, None]
    layers = fits[None, 2:]
    distances = (ends - layers)[..., : 1 + with_spread].norm(dim=2)
    distances = distances * (ends[..., 1] > 0) * (layers[..., 1] > 0)  # Zero for a constant tensor.
    to_inputs, to_labels = distances.diff(dim=1).abs()
    return (to_inputs - to_labels).abs()


def plurality(votes: Tensor) -> Tensor:
    """The largest of `votes` [layers], one-hot. A tie goes to the last hidden layer if it can."""
    places = torch.arange(len(votes), device=votes.device)
    rank = (places + 1) % len(votes)  # Deeper is better, and the classifier is last.
    return (places == torch.where(votes == votes.max(), rank, -1).argmax()).long()


def likeness(changes: Tensor) -> Tensor:
    """Φ [clients, clients] from each one's change [clients, rows, columns] to the personal layer.

    It is the mean over rows of the cosine, cut off at zero, and 1 between a client and itself.
    """
    rows = F.normalize(changes, dim=2).flatten(1)
    return (rows @ rows.T / changes.shape[1]).clamp(min=0).fill_diagonal_(1)


def _gaussian(values: Tensor) -> Tensor:
    values = values.detach().float()
    low, high = values.aminmax()
    spread, mean = torch.std_mean((values - low) / (high - low).clamp(min=1e-12), correction=0)
    return torch.stack([mean, spread])


def candidates(network: Network) -> dict[str, str]:
    """The linear layers in order, from fc1, fc2, … and classifier to their place in the network."""
    *hidden, head = (name for name, m in network.named_modules() if isinstance(m, nn.Linear))
    return {f"fc{number}": name for number, name in enumerate(hidden, 1)} | {"classifier": head}


@dataclass(frozen=True)
class FedCMDState(Record):
    wins: Tensor  # [layers]: the rounds in which each had most votes.
    layer: Tensor  # The personal one's place among the candidates, or UNDECIDED.
    model: Tensors = stored_as("model/")
    blends: Tensors = stored_as("blend/")  # By parameter, then by client.
    blended_for: Tensors = stored_as("member/")


class FedCMDLearner(FedAvgLearner):
    options: FedCMDOptions

    @staticmethod
    def is_shared(name: str) -> bool:
        return not name.endswith(STATISTICS)

    def receive(self, shared: Tensors) -> None:
        """Load the shared layers. The personal layer comes only until this client has its own."""
        self.layers = candidates(self.network)
        self.chosen = int(shared["layer"])
        self.network.load_state_dict(shared, strict=False)
        self.votes = torch.zeros(len(self.layers), dtype=torch.int64, device=self.device)
        self.voting = self.chosen == UNDECIDED and not self.options.layer

    def train(self, weights: Mapping[str, float]) -> dict[str, float]:
        self.before = {k: v.clone() for k, v in self._personal_layer().items()}
        self.entering: dict[nn.Module, Tensor] = {}
        with ExitStack() as hooks:
            for path in self.layers.values() if self.voting else ():
                layer = self.network.get_submodule(path)
                hooks.enter_context(layer.register_forward_pre_hook(self._note_input))
            metrics = super().train(weights)
        if not self.voting:
            return metrics
        self.votes = plurality(self.votes)
        votes = zip(self.layers, self.votes.tolist(), strict=True)
        return metrics | {f"count/votes/{name}": vote for name, vote in votes if vote}

    def _note_input(self, layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        self.entering[layer] = inputs[0].detach()

    def losses(self, batch: Batch) -> Tensors:
        """Adds no term, but casts the batch's vote. A layer's output is what the next receives."""
        if self.voting:
            hidden = [self.network.get_submodule(path) for path in self.layers.values()][:-1]
            outputs = [*(self.entering[layer] for layer in hidden), batch.features, batch.logits]
            gaussian = self.options.distance == "gaussian"
            self.votes += plurality(-layer_scores(batch.inputs, batch.labels, outputs, gaussian))
        return {}

    def upload(self) -> Tensors:
        """Send the weights.

        In the personal layer's place goes this round's change to it, which is only compared.
        """
        change = {k: v - self.before[k] for k, v in self._personal_layer().items()}
        return super().upload() | change | {"vote": self.votes}

    def snapshot(self) -> Tensors:
        return super().snapshot() | self._personal_layer()

    def _personal_layer(self) -> Tensors:
        if self.chosen == UNDECIDED:
            return {}
        path = list(self.layers.values())[self.chosen]
        return prefixed(f"{path}.", self.network.get_submodule(path).state_dict())


class FedCMD(FedAvg):
    """While the layer is being chosen, this is FedAvg with local batch-norm statistics.

    Afterwards, layers before it are averaged by size. Each participant gets its own blend of the
    layers after it, over the round's participants; a client without one gets their average.
    """

    options: FedCMDOptions
    learner = FedCMDLearner

    shares_weights = True

    @cached_property
    def layers(self) -> dict[str, str]:
        return candidates(self.fresh_network())

    def initial_state(self) -> Tensors:
        wanted = self.options.layer
        if wanted and wanted not in self.layers:
            raise InputError(
                f"fedcmd.layer={wanted} is not in this model. Choose from {listing(self.layers)}."
            )
        wins = torch.zeros(len(self.layers), dtype=torch.int64)
        return FedCMDState(wins, self._decide(wins, 0), super().initial_state(), {}, {}).tensors()

    def broadcast(self, state: Tensors) -> Tensors:
        own = FedCMDState.read(state)
        personal, _ = self._split(own)
        return {k: v for k, v in own.model.items() if k not in personal} | {"layer": own.layer}

    def personal(self, state: Tensors, client: str) -> Tensors:
        own = FedCMDState.read(state)
        personal, after = self._split(own)
        if client in own.blended_for:
            return {name: own.blends[f"{name}/{client}"] for name in after}
        return {name: own.model[name] for name in personal}

    def upload_template(self) -> Tensors:
        own = FedCMDState.read(self.state)
        return own.model | {"vote": own.wins}

    def check_upload(self, update: Update) -> None:
        vote = update.tensors["vote"]
        if (vote < 0).any() or (vote > 1).any() or vote.sum() > 1:
            raise Rejected("it cast more than one vote")

    def aggregate(self, state: Tensors, updates: Sequence[Update]) -> Tensors:
        own = FedCMDState.read(state)
        uploads = [update.tensors for update in updates]
        personal, after = self._split(own)
        common = [{k: upload[k] for k in own.model if k not in personal} for upload in uploads]
        own.model.update(weighted_average(common, [self.size_of(u.client) for u in updates]))
        if not personal:
            wins = own.wins + plurality(torch.stack([u["vote"] for u in uploads]).sum(0))
            layer = self._decide(wins, self.progress.round + 1)
            return state | replace(own, wins=wins, layer=layer).tensors()
        likenesses = likeness(torch.stack([upload[personal[0]] for upload in uploads])).tolist()
        later = [{name: upload[name] for name in after} for upload in uploads]
        for update, shares in zip(updates, likenesses, strict=True):
            client = update.client.name
            blend = weighted_average(later, shares)
            own.blends.update({f"{name}/{client}": tensor for name, tensor in blend.items()})
            own.blended_for[client] = torch.tensor(True)
        return state | own.tensors()

    def conclude(self, state: Tensors) -> dict[str, object]:
        own = FedCMDState.read(state)
        names = list(self.layers)
        wins = dict(zip(names, own.wins.tolist(), strict=True))
        return {
            "personal_layer": None if own.layer == UNDECIDED else names[int(own.layer)],
            "rounds_won": None if self.options.layer else wins,
        }

    def _decide(self, wins: Tensor, rounds_done: int) -> Tensor:
        options = self.options
        names = list(self.layers)
        if rounds_done < (options.selection_rounds or 0):
            return torch.tensor(UNDECIDED)
        name = options.layer or names[int(plurality(wins).argmax())]
        say(f"The personal layer is {name}, {'as set' if options.layer else 'by vote'}.")
        return torch.tensor(names.index(name))

    def _split(self, state: FedCMDState) -> tuple[list[str], list[str]]:
        """The names of the personal layer's tensors, its weight first, and of those after it."""
        if (chosen := int(state.layer)) == UNDECIDED:
            return [], []
        path = list(self.layers.values())[chosen]
        names = self._parameter_names
        personal = [name for name in names if name.rpartition(".")[0] == path]
        return personal, names[names.index(personal[-1]) + 1 :]

    @cached_property
    def _parameter_names(self) -> list[str]:
        """Return the parameters' names in the network's order, which a checkpoint does not keep."""
        return [name for name in self.fresh_network().state_dict() if self.learner.is_shared(name)]
