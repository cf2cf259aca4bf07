"""Training on labels: cross-entropy, plus the terms that a method adds."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fedsap_app.common.tensors import Tensors
from fedsap_app.config.schema import TrainSettings
from fedsap_app.data.augment import DISTORTION_DRAWS, SHIFT_DRAWS, Distortion, augment
from fedsap_app.geometry.pseudo_labels import pseudo_label_loss
from fedsap_app.models.network import Network, as_input
from fedsap_app.training.descent import (
    Descent,
    Draw,
    at_least_two,
    forward,
    into_batches,
    minimise,
)
from fedsap_app.training.examples import Examples


@dataclass(frozen=True)
class Batch:
    inputs: Tensor
    labels: Tensor
    features: Tensor
    logits: Tensor


@dataclass(frozen=True)
class PseudoLabels:
    """Pseudo-labelled images, of which `ratio` accompany each labelled one."""

    examples: Examples
    ratio: int


@dataclass(frozen=True)
class Fit:
    """What training leaves behind, besides the weights."""

    metrics: dict[str, float]
    features: Tensor  # As they were produced during the last epoch.
    labels: Tensor


def fit(
    network: Network,
    examples: Examples,
    settings: TrainSettings,
    extra_losses: Callable[[Batch], Tensors] = lambda batch: {},
    weights: Mapping[str, float] | None = None,
    parameters: Iterable[nn.Parameter] | None = None,
    clip: float | None = None,
    guesses: PseudoLabels | None = None,
) -> Fit:
    """Minimise cross-entropy plus Σ weights[name] · extra_losses(batch)[name].

    Only `parameters` are trained, where given. `guesses` add the term `unlabelled`.
    """
    trained = list(network.parameters() if parameters is None else parameters)
    network.zero_grad()
    network.train()
    objective = Supervised(network, examples, settings, extra_losses, guesses)
    epochs = (
        into_batches(draw_epoch(len(examples), settings, guesses), settings, examples.labels.device)
        for _ in range(settings.epochs)
    )
    weights = {"cross_entropy": 1.0, **(weights or {})}
    descent = minimise(objective, epochs, trained, settings, weights, clip)
    metrics = {name: float(value) for name, value in descent.metrics.items()}
    return Fit(metrics, *objective.seen(descent))


def draw_epoch(
    count: int,
    settings: TrainSettings,
    guesses: PseudoLabels | None,
    generator: torch.Generator | None = None,
) -> list[Tensor]:
    """The order of the images and their shifts, then the same for the guesses that go with each."""
    shifts = 0 if settings.augment == "none" else SHIFT_DRAWS
    columns = [
        torch.randperm(count, generator=generator),
        torch.rand(count, shifts, generator=generator),
    ]
    if guesses:
        pool, shape = len(guesses.examples), (count, guesses.ratio)
        order = torch.randperm(pool, generator=generator)
        columns.append(order[torch.arange(count * guesses.ratio).view(shape) % pool])
        columns.append(torch.rand(*shape, DISTORTION_DRAWS, generator=generator))
    return columns


@dataclass(frozen=True)
class Supervised:
    """The objective. For a stack of clients `dim` is 1, and every tensor has them on its first."""

    network: Callable[[Tensor], Sequence[Tensor]]
    examples: Examples
    settings: TrainSettings
    extra_losses: Callable[[Batch], Tensors]
    guesses: PseudoLabels | None
    dim: int = 0

    def __call__(self, draw: Draw) -> tuple[Tensors, Tensor]:
        rows, shifts, *guessed = at_least_two(draw, self.dim)
        images = self.examples.inputs[rows.flatten()]
        images = augment(images, self.settings.augment, shifts.flatten(0, self.dim))
        inputs = as_input(images).unflatten(0, rows.shape)
        labels = [self.examples.labels[rows]]
        if self.guesses:
            pool, picks = self.guesses.examples, guessed[0].flatten(self.dim)
            mirror = self.settings.augment == "flip-shift"
            distort = Distortion(0.6, mirror, degrees=20, colour=0.4, cutout=0.3)
            strong = distort(as_input(pool.inputs[picks.flatten()]), guessed[1].flatten(0, -2))
            inputs = torch.cat([inputs, strong.unflatten(0, picks.shape)], self.dim)
            labels.append(pool.labels[picks])
        features, logits = forward(self.network, inputs, self.settings)
        terms = torch.vmap(self._terms) if self.dim else self._terms
        return terms(inputs, features, logits, *labels), features

    def _terms(
        self, inputs: Tensor, features: Tensor, logits: Tensor, labels: Tensor, *guessed: Tensor
    ) -> Tensors:
        terms = {}
        if guessed:
            size = len(labels)
            terms["unlabelled"] = pseudo_label_loss(logits[size:], guessed[0])
            inputs, features, logits = inputs[:size], features[:size], logits[:size]
        terms["cross_entropy"] = F.cross_entropy(logits, labels)
        return terms | self.extra_losses(Batch(inputs, labels, features, logits))

    def seen(self, descent: Descent) -> tuple[Tensor, Tensor]:
        """The last epoch's features and labels, of the labelled images alone."""
        rows = [draw[0] for draw in descent.draws]
        features = [
            batch.narrow(self.dim, 0, own.shape[self.dim])
            for batch, own in zip(descent.features, rows, strict=True)
        ]
        return torch.cat(features, self.dim), self.examples.labels[torch.cat(rows, self.dim)]
