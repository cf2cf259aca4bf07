"""Training several clients' networks of one shape as a single network.

The result equals, within rounding, what each client would get by itself.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from copy import copy, deepcopy
from functools import partial
from itertools import accumulate, groupby
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fedsap_app.common.tensors import Stream, Tensors
from fedsap_app.models.blueprint import Blueprint
from fedsap_app.models.network import Network
from fedsap_app.training.batches import Draw, batch_sizes, into_batches
from fedsap_app.training.examples import Examples
from fedsap_app.training.learner import Learner
from fedsap_app.training.loop import (
    Descent,
    Fit,
    PseudoLabels,
    Supervised,
    draw_epoch,
    gather,
    take_steps,
)
from fedsap_app.training.step import BatchTensors, Objective, Step, agree, give_up, given_up

# `Stack` rewrites each layer as these architectures use it. Any other could differ unnoticed.
STACKABLE = ("cnn-bn", "cnn", "cnn-wide", "lenet")
STACKING = "training clients together"
Layers = Sequence[nn.Module]  # One client's, in order. The last two are dropout and the head.
_checked: set[tuple[Blueprint, torch.device]] = set()


class Stack:
    """Several clients' networks as one, for images [clients, batch, channels, height, width].

    In the convolutions each client has its own run of channels. On the CPU, dropout masks come
    from each client's generator, so they are those that it would have drawn alone.
    """

    def __init__(self, networks: Sequence[Layers], generators: Sequence[torch.Generator]) -> None:
        self.clients = len(networks)
        self.generators = generators
        self.columns = list(zip(*networks, strict=True))
        self.tensors = [_stacked(column) for column in self.columns]

    def parameters(self) -> list[Tensor]:
        return [t for layer in self.tensors for t in layer.values() if t.requires_grad]

    def buffers(self) -> list[Tensor]:
        return [t for layer in self.tensors for t in layer.values() if not t.requires_grad]

    def rows(self, joined: Tensor, clients: range) -> Tensor:
        """A view of these clients' part of a tensor that has the form of one of ours."""
        each = len(joined) // self.clients
        view = joined.detach()[clients.start * each : clients.stop * each]
        return view.requires_grad_(joined.requires_grad)

    def part(self, clients: range) -> "Stack":
        """Return the stack of these clients alone. Training them trains them here too."""
        part = copy(self)
        part.clients = len(clients)
        part.generators = [self.generators[each] for each in clients]
        part.tensors = [
            {name: self.rows(joined, clients) for name, joined in layer.items()}
            for layer in self.tensors
        ]
        return part

    def __call__(self, images: Tensor) -> tuple[Tensor, Tensor]:
        x = images.permute(1, 3, 4, 0, 2).flatten(3).permute(0, 3, 1, 2)
        x = x.contiguous(memory_format=torch.channels_last)
        outputs = []
        for (layer, *_), tensors in zip(self.columns, self.tensors, strict=True):
            x = self._apply(layer, tensors, x)
            outputs.append(x)
        return outputs[-3], x

    @torch.no_grad()
    def unstack(self, steps: Sequence[int]) -> None:
        """Hand each network its weights, after that many batches."""
        for column, tensors in zip(self.columns, self.tensors, strict=True):
            for name, joined in tensors.items():
                for layer, part in zip(column, joined.chunk(self.clients), strict=True):
                    getattr(layer, name).copy_(part)
            for layer, count in zip(column, steps, strict=True):
                if isinstance(layer, nn.BatchNorm2d) and layer.num_batches_tracked is not None:
                    layer.num_batches_tracked.add_(count)

    def _apply(self, layer: nn.Module, tensors: Tensors, x: Tensor) -> Tensor:
        clients = self.clients
        weight = tensors.get("weight")
        bias = tensors.get("bias")
        if isinstance(layer, nn.Conv2d):
            return F.conv2d(x, tensors["weight"], bias, layer.stride, layer.padding, 1, clients)
        if isinstance(layer, nn.BatchNorm2d):
            running = tensors["running_mean"], tensors["running_var"]
            return F.batch_norm(x, *running, weight, bias, True, layer.momentum or 0, layer.eps)
        if isinstance(layer, nn.Flatten):
            return x.unflatten(1, (clients, -1)).transpose(0, 1).flatten(2)
        if isinstance(layer, nn.Linear):
            # Transposed like this, the gradient comes out in the weight's own layout.
            weights = tensors["weight"].unflatten(0, (clients, -1))
            return torch.baddbmm(tensors["bias"].view(clients, -1, 1), weights, x.mT).mT
        if isinstance(layer, nn.Dropout | nn.Dropout2d):
            return x * self._mask(x, 1 - layer.p) if layer.p else x
        shared: Tensor = layer(x)
        return shared

    def _mask(self, x: Tensor, kept: float) -> Tensor:
        size = (len(x), x.shape[1] // self.clients, 1, 1) if x.ndim == 4 else (1, *x.shape[1:])
        masks = [
            x.new_empty(size).bernoulli_(kept, generator=None if x.is_cuda else generator)
            for generator in self.generators
        ]
        return torch.cat(masks, int(x.ndim == 4)) / kept


def check_stacking(networks: Sequence[Layers], images: Tensor) -> None:
    """Give stacking up unless copies of the networks, without dropout, get the same gradients."""
    copies = [nn.Sequential(*deepcopy(list(layers))).train() for layers in networks]
    for layer in (layer for network in copies for layer in network):
        if isinstance(layer, nn.Dropout | nn.Dropout2d):
            layer.p = 0.0
    plain = torch.stack([network(own) for network, own in zip(copies, images, strict=True)])
    by_client = [
        torch.autograd.grad(plain.sin().sum(), list(network.parameters()), retain_graph=True)
        for network in copies
    ]
    try:
        stack = Stack([list(network) for network in copies], [])
        ours = stack(images)[1]
        slopes = torch.autograd.grad(ours.sin().sum(), stack.parameters())
    except RuntimeError as error:
        return give_up(STACKING, error)
    wanted = [torch.cat(column) for column in zip(*by_client, strict=True)]
    if not (agree([ours], [plain]) and agree(slopes, wanted)):
        give_up(STACKING)


def _stacked(column: Sequence[nn.Module]) -> Tensors:
    tensors = {}
    for name, first in column[0].state_dict(keep_vars=True).items():
        if first.is_floating_point():
            joined = torch.cat([getattr(layer, name).detach() for layer in column])
            if joined.ndim == 4:
                joined = joined.contiguous(memory_format=torch.channels_last)
            tensors[name] = joined.requires_grad_(first.requires_grad)
    return tensors


def schedule(sizes: Sequence[Sequence[int]]) -> list[tuple[range, range]]:
    """Turn each client's batch sizes into runs of neighbouring clients, each with its steps.

    The clients of a run have batches of one size at each step, so nothing is padded or masked.
    """
    runs: list[tuple[range, range]] = []
    latest: dict[range, int] = {}
    for step in range(max(map(len, sizes))):
        first = 0
        for size, members in groupby([each[step : step + 1] for each in sizes]):
            clients = range(first, first + len(list(members)))
            first = clients.stop
            if size and clients in latest and (steps := runs[latest[clients]][1]).stop == step:
                runs[latest[clients]] = clients, range(steps.start, step + 1)
            elif size:
                latest[clients] = len(runs)
                runs.append((clients, range(step, step + 1)))
    return runs


def execute_stacked(
    stack: Stack,
    step_of: Callable[[Stack], Step],
    gather: Callable[[BatchTensors], BatchTensors],
    draws: Sequence[Iterator[BatchTensors]],
    sizes: Sequence[Sequence[int]],
) -> list[Descent]:
    """Train a stack.

    `gather` makes a batch from the clients' stacked `draws`, whose `sizes` are known ahead.
    """
    norms: list[Tensors] = [{} for _ in draws]
    terms: list[list[Tensor]] = [[] for _ in draws]
    features: list[list[Tensor]] = [[] for _ in draws]
    whole = step_of(stack).optimizer

    def batches(clients: range, steps: range) -> Iterator[BatchTensors]:
        for _ in steps:
            columns = zip(*(next(draws[client]) for client in clients), strict=True)
            yield gather([torch.stack(column) for column in columns])

    for clients, steps in schedule(sizes):
        step = step_of(part := stack.part(clients))
        for joined, own_part in zip(stack.parameters(), part.parameters(), strict=True):
            moments = _moments_of_part(whole.moments_of(joined), stack, clients, steps.start)
            step.optimizer.moments[own_part] = moments
        for values, embedded in take_steps(step, batches(clients, steps)):
            for client, *own in zip(clients, values.unbind(1), embedded.unbind(), strict=True):
                terms[client].append(own[0])
                features[client].append(own[1])
        for place, client in enumerate(() if steps.start else clients):
            norms[client] = {name: norm[place] for name, norm in step.gradient_norms.items()}
    stack.unstack([len(each) for each in sizes])
    return [Descent.of(step.names, *own) for own in zip(norms, terms, features, strict=True)]


def _moments_of_part(moments: list[Any], stack: Stack, clients: range, done: int) -> list[Any]:
    """Views of them, but for one without dimensions, which counts the steps."""
    if moments[0] is None:
        return moments
    return [stack.rows(moment, clients) if moment.ndim else moment + done for moment in moments]


def can_train_together(learners: Sequence[Learner]) -> bool:
    """Whether these clients, which have one blueprint, can be stacked.

    A process tries each blueprint against plain PyTorch.
    """
    blueprint = learners[0].network.blueprint
    device = learners[0].device
    if len(learners) < 2 or blueprint.name not in STACKABLE or blueprint.frozen:
        return False
    if any(isinstance(learner.data.train.inputs, Stream) for learner in learners):
        return False
    if STACKING not in given_up and (blueprint, device) not in _checked:
        _checked.add((blueprint, device))
        images = torch.rand(2, 4, *blueprint.shape, generator=torch.Generator().manual_seed(0))
        networks = [_layers(learner.network) for learner in learners[:2]]
        check_stacking(networks, images.movedim(-1, 2).to(device))
    return STACKING not in given_up


def train_together(
    learners: Sequence[Learner], weights: Mapping[str, float], seeds: Sequence[int]
) -> list[dict[str, float]]:
    """Do what `Learner.train` does, for all of them at once.

    They must be alike in their network and losses. It is fastest if they come in the order of their
    sizes.
    """
    first = learners[0]
    settings = first.training()
    losses = first.declared_losses()
    generators = [torch.Generator().manual_seed(seed) for seed in seeds]
    guesses = [learner.guess(weights) for learner in learners]
    examples, starts = _joined([learner.data.train for learner in learners])
    pooled = None
    if guesses[0]:
        pool, pool_starts = _joined([each.examples for each in guesses if each])
        pooled = PseudoLabels(pool, guesses[0].ratio)
    counts = [len(learner.data.train) for learner in learners]
    last_epoch: dict[int, list[Draw]] = {}

    def draws_of(client: int) -> Iterator[Draw]:
        for _ in range(settings.epochs):
            columns = draw_epoch(counts[client], settings, guesses[client], generators[client])
            columns[0] += starts[client]
            if pooled:
                columns[2] += pool_starts[client]
            last_epoch[client] = into_batches(columns, settings, first.device)
            yield from last_epoch[client]

    def step_of(stack: Stack) -> Step:
        function = Supervised(stack, settings, losses.of, dim=1)
        kind = losses.kind and (losses.kind, first.network.blueprint, STACKING)
        others = [*stack.buffers(), *losses.inputs]
        objective = Objective(function, stack.parameters(), others, kind)
        return Step(objective, settings, {"cross_entropy": 1.0, **weights})

    descents = execute_stacked(
        Stack([_layers(learner.network) for learner in learners], generators),
        step_of,
        partial(gather, examples=examples, guesses=pooled, dim=1),
        [draws_of(client) for client in range(len(learners))],
        [batch_sizes(count, settings) * settings.epochs for count in counts],
    )
    for client, (learner, descent) in enumerate(zip(learners, descents, strict=True)):
        draws = last_epoch[client]
        learner.last_fit = Fit.of(descent.metrics, descent.features[-len(draws) :], draws, examples)
    return [descent.metrics for descent in descents]


def _layers(network: Network) -> list[nn.Module]:
    encoder = [layer for layer in network.encoder.modules() if type(layer) is not nn.Sequential]
    return [*encoder, network.dropout, network.head]


def _joined(parts: Sequence[Examples]) -> tuple[Examples, list[int]]:
    """Return all the examples as one set, and the row at which each part starts."""
    inputs = torch.cat([cast(Tensor, p.inputs) for p in parts])
    labels = torch.cat([p.labels for p in parts])
    return Examples(inputs, labels), [0, *accumulate(map(len, parts[:-1]))]
