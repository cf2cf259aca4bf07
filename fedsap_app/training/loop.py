"""The local training loop, on cross-entropy plus the terms that a method adds."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from fedsap_app.common.tensors import CPU, Stream, Tensors, moved
from fedsap_app.config.keys import TrainSettings
from fedsap_app.models.network import Network, as_input
from fedsap_app.prototypes.losses import pseudo_label_loss
from fedsap_app.training.batches import (
    DISTORTION_DRAWS,
    SHIFT_DRAWS,
    Distortion,
    Draw,
    at_least_two,
    augment,
    forward,
    into_batches,
    start_training,
)
from fedsap_app.training.examples import Examples
from fedsap_app.training.graphs import RECORDERS, replay
from fedsap_app.training.step import BatchTensors, Objective, Output, Step
from fedsap_app.training.tasks import task_of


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

    @classmethod
    def of(
        cls,
        metrics: dict[str, float],
        features: Sequence[Tensor],
        draws: Sequence[Draw],
        examples: Examples,
    ) -> "Fit":
        """Keep the features of the last epoch's labelled images."""
        rows = [draw[0] for draw in draws]
        labelled = [batch[: len(own)] for batch, own in zip(features, rows, strict=True)]
        return cls(metrics, torch.cat(labelled), examples.labels[torch.cat(rows)])


@dataclass(frozen=True)
class Losses:
    """A method's terms. Those of one `kind` are the same function of a batch and of `inputs`."""

    of: Callable[[Batch], Tensors]
    inputs: Sequence[Tensor] = ()
    kind: Hashable | None = None


NO_LOSSES = Losses(lambda batch: {}, kind="none")


def fit(
    network: Network,
    examples: Examples,
    settings: TrainSettings,
    losses: Losses = NO_LOSSES,
    weights: Mapping[str, float] | None = None,
    parameters: Iterable[nn.Parameter] | None = None,
    clip: float | None = None,
    guesses: PseudoLabels | None = None,
) -> Fit:
    """Minimise cross-entropy plus Σ weights[name] · losses.of(batch)[name].

    Only `parameters` are trained, where given. `guesses` add the term `unlabelled`.
    """
    trained = dict.fromkeys(network.parameters() if parameters is None else parameters)
    others = [each for each in (*network.parameters(), *network.buffers()) if each not in trained]
    network.zero_grad()
    start_training(network, settings)
    blueprint = getattr(network, "blueprint", None)
    kind = None
    if blueprint and losses.kind:
        kind = losses.kind, blueprint, tuple(each in trained for each in network.parameters())
    function = Supervised(network, settings, losses.of)
    objective = Objective(function, list(trained), [*others, *losses.inputs], kind)
    draws: list[Draw] = []

    def epochs() -> Iterator[Iterator[BatchTensors]]:
        for _ in range(settings.epochs):
            columns = draw_epoch(len(examples), settings, guesses)
            draws[:] = into_batches(columns, settings, examples.labels.device)
            yield _gathered(draws, columns[0], examples, guesses)

    step = Step(objective, settings, {"cross_entropy": 1.0, **(weights or {})}, clip)
    descent = execute(step, epochs())
    return Fit.of(descent.metrics, descent.features, draws, examples)


def _gathered(
    draws: Sequence[Draw], order: Tensor, examples: Examples, guesses: PseudoLabels | None
) -> Iterator[BatchTensors]:
    """An epoch's batches. `order` has their rows on the CPU, so that a stream can read ahead."""
    if not isinstance(examples.inputs, Stream):
        yield from (gather(draw, examples, guesses) for draw in draws)
        return
    sizes = [len(draw[0]) for draw in draws]
    batches = examples.inputs.batches(order[: sum(sizes)].split(sizes))
    for (rows, *rest), inputs in zip(draws, batches, strict=True):
        places = torch.arange(len(rows), device=rows.device)
        yield gather([places, *rest], Examples(inputs, examples.labels[rows]), guesses)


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
        pool = len(guesses.examples)
        shape = (count, guesses.ratio)
        order = torch.randperm(pool, generator=generator)
        columns.append(order[torch.arange(count * guesses.ratio).view(shape) % pool])
        columns.append(torch.rand(*shape, DISTORTION_DRAWS, generator=generator))
    return columns


def gather(
    draw: Draw, examples: Examples, guesses: PseudoLabels | None, dim: int = 0
) -> BatchTensors:
    """The batch that was drawn: inputs, labels and shifts, then the same for the guesses."""
    rows, shifts, *guessed = at_least_two(draw, dim)
    batch = [examples.inputs[rows], examples.labels[rows], shifts]
    if guesses:
        pool = guesses.examples
        picks = guessed[0].flatten(dim)
        batch += [pool.inputs[picks], pool.labels[picks], guessed[1]]
    return batch


@dataclass(frozen=True)
class Supervised:
    """The objective. For a stack of clients `dim` is 1, and every tensor has them on its first."""

    network: Callable[[Tensor], Sequence[Tensor]]
    settings: TrainSettings
    extra_losses: Callable[[Batch], Tensors]
    dim: int = 0

    def __call__(self, batch: BatchTensors) -> tuple[Tensors, Tensor]:
        images = batch[0].flatten(0, self.dim)
        labels = batch[1::3]
        dim = self.dim
        images = augment(images, self.settings.augment, batch[2].flatten(0, dim))
        inputs = as_input(images).unflatten(0, labels[0].shape[: dim + 1])
        if guessed := batch[3:]:
            mirror = self.settings.augment == "flip-shift"
            distort = Distortion(0.6, mirror, degrees=20, colour=0.4, cutout=0.3)
            strong = distort(as_input(guessed[0].flatten(0, dim)), guessed[2].flatten(0, -2))
            inputs = torch.cat([inputs, strong.unflatten(0, labels[1].shape)], dim)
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
            inputs = inputs[:size]
            features = features[:size]
            logits = logits[:size]
        terms["cross_entropy"] = task_of(labels).loss(logits, labels)
        return terms | self.extra_losses(Batch(inputs, labels, features, logits))


@dataclass(frozen=True)
class Descent:
    metrics: dict[str, float]  # Each term's mean, and its gradient norm at the first batch.
    features: list[Tensor]  # For each batch.

    @classmethod
    def of(
        cls, names: Sequence[str], norms: Tensors, terms: Sequence[Tensor], features: list[Tensor]
    ) -> "Descent":
        means = torch.stack(list(terms)).mean(0)
        metrics = {f"gradient/{name}": norm for name, norm in norms.items()}
        metrics |= {f"loss/{name}": mean for name, mean in zip(names, means, strict=True)}
        numbers = {name: float(value) for name, value in moved(metrics, CPU).items()}
        return cls(numbers, features)


def execute(step: Step, epochs: Iterable[Iterable[BatchTensors]]) -> Descent:
    """Train for some epochs, and return the metrics and the last epoch's features.

    A GPU is waited for at the end, and to check a new graph.
    """
    terms: list[Tensor] = []
    for batches in epochs:
        outputs = take_steps(step, batches)
        terms += [values for values, _ in outputs]
    return Descent.of(step.names, step.gradient_norms, terms, [each for _, each in outputs])


def take_steps(step: Step, batches: Iterable[BatchTensors]) -> list[Output]:
    """Take a step on each batch.

    A step without a kind gets no graph, since that could serve only one client and round.
    """
    trained = step.objective.trained
    is_shared = step.objective.kind is not None
    can_record = bool(trained) and trained[0].device.type in RECORDERS
    if step.settings.graphs and is_shared and can_record:
        return replay(step, batches)
    return [step(batch) for batch in batches]
