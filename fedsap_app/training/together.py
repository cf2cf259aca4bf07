"""One round's training for several clients at once, equal within rounding to each one's own."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import accumulate
from typing import cast

import torch
from torch import Tensor, nn

from fedsap_app.common.streams import Stream
from fedsap_app.models.blueprint import Blueprint
from fedsap_app.models.network import Network
from fedsap_app.training.batches import Draw, batch_sizes, into_batches
from fedsap_app.training.examples import Examples
from fedsap_app.training.learner import Learner
from fedsap_app.training.loop import Fit, PseudoLabels, Supervised, draw_epoch, gather
from fedsap_app.training.steps.checking import given_up
from fedsap_app.training.steps.stack import (
    STACKABLE,
    STACKING,
    Stack,
    check_stacking,
    execute_stacked,
)
from fedsap_app.training.steps.step import Objective, Step

_checked: set[tuple[Blueprint, torch.device]] = set()


def can_train_together(learners: Sequence[Learner]) -> bool:
    """For clients with one blueprint. A process tries each blueprint against plain PyTorch."""
    blueprint, device = learners[0].network.blueprint, learners[0].device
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
    """`Learner.train` for each. They must be alike in their network and losses.

    It is fastest if they come in the order of their sizes.
    """
    first = learners[0]
    settings, losses = first.training(), first.declared_losses()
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
    """All the examples as one set, and the row at which each part starts."""
    inputs, labels = (
        torch.cat([cast(Tensor, p.inputs) for p in parts]),
        torch.cat([p.labels for p in parts]),
    )
    return Examples(inputs, labels), [0, *accumulate(map(len, parts[:-1]))]
