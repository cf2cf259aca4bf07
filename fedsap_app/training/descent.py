"""The one local loop: gradient descent on whatever objective a method gives it."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from fedsap_app.common.errors import InputError
from fedsap_app.common.tensors import CPU, Tensors, moved
from fedsap_app.config.schema import TrainSettings
from fedsap_app.models.front import has_bf16
from fedsap_app.training.graphs import replaying
from fedsap_app.training.optimizers import OPTIMIZERS

Draw = Sequence[Tensor]  # All that is random about one batch: its rows, and their augmentation.
Objective = Callable[[Draw], tuple[Tensors, Tensor]]  # The unweighted terms, and the features.


@dataclass(frozen=True)
class Descent:
    metrics: Tensors  # On the CPU. Scalars, or one value per client of a stack.
    features: list[Tensor]  # For each batch of the last epoch.
    draws: list[Draw]


def minimise(
    objective: Objective,
    epochs: Iterable[list[Draw]],
    trained: Sequence[Tensor],
    settings: TrainSettings,
    weights: Mapping[str, float],
    clip: float | None = None,
) -> Descent:
    """Minimise Σ weights[name] · term, with momentum from zero and gradients clipped to `clip`.

    A term of weight zero is measured but takes no part in the gradient. The metrics are each term's
    mean, and its gradient norm with respect to the features of the first batch. Nothing here waits
    for a GPU until the last epoch is over.
    """
    optimizer = OPTIMIZERS[settings.optimizer](settings)
    names: list[str] = []
    metrics: Tensors = {}

    def step(draw: Draw) -> Sequence[Tensor]:
        terms, features = objective(draw)
        if not names:
            _check_weighted(terms, weights)
            names.extend(terms)
            metrics.update(_gradient_norms(terms, features))
        active = [weights[name] * term for name, term in terms.items() if weights[name]]
        if trained:  # A frozen encoder without an adapter has no parameters.
            sum(active[1:], active[0]).sum().backward(inputs=trained)
            if clip:
                nn.utils.clip_grad_norm_(trained, clip)
            optimizer.step(trained)
        return torch.stack([term.detach() for term in terms.values()]), features.detach()

    values: list[Tensor] = []
    with (
        replaying(step, trained[0].device)
        if settings.graphs and trained
        else nullcontext(step) as run
    ):
        for draws in epochs:
            results = [run(draw) for draw in draws]
            values += [terms for terms, _ in results]
    means = torch.stack(values).mean(0)
    metrics |= {f"loss/{name}": mean for name, mean in zip(names, means, strict=True)}
    return Descent(moved(metrics, CPU), [features for _, features in results], draws)


def batch_sizes(count: int, settings: TrainSettings) -> list[int]:
    """One epoch's batches. A last batch of one image joins the batch before it."""
    full, rest = divmod(count, settings.batch_size)
    sizes = [settings.batch_size] * full
    if rest and not (full and settings.drop_last):
        sizes += [rest + sizes.pop()] if full and rest == 1 else [rest]
    return sizes


def into_batches(
    columns: Sequence[Tensor], settings: TrainSettings, device: torch.device, dim: int = 0
) -> list[Draw]:
    """Cut an epoch's draws, which have an entry per image along `dim`, into those of each batch."""
    sizes = batch_sizes(columns[0].shape[dim], settings)
    parts = (
        column.to(device, non_blocking=True).narrow(dim, 0, sum(sizes)).split(sizes, dim)
        for column in columns
    )
    return list(zip(*parts, strict=True))


def at_least_two(draw: Draw, dim: int = 0) -> Draw:
    """Batch norm cannot train on a single image, so a lone one is shown twice."""
    return [torch.cat([part, part], dim) for part in draw] if draw[0].shape[dim] == 1 else draw


def forward(
    network: Callable[[Tensor], Sequence[Tensor]], inputs: Tensor, settings: TrainSettings
) -> Sequence[Tensor]:
    """Under `train.precision=bf16`, layers use it if the device can. Weights and losses never."""
    if settings.precision == "float32" or not has_bf16(inputs.device):
        return network(inputs)
    with torch.autocast(inputs.device.type, torch.bfloat16, cache_enabled=False):
        return [output.float() for output in network(inputs)]


def _check_weighted(terms: Tensors, weights: Mapping[str, float]) -> None:
    for name in terms:
        if name not in weights:
            raise InputError(
                f"The loss term {name!r} has no weight. Return one from the method's loss_weights."
            )


def _gradient_norms(terms: Tensors, features: Tensor) -> Tensors:
    norms = {}
    for name, term in terms.items() if features.requires_grad else ():
        if not term.requires_grad:
            continue
        (slope,) = torch.autograd.grad(term.sum(), features, retain_graph=True, allow_unused=True)
        if slope is not None:
            norms[f"gradient/{name}"] = slope.flatten(-2).norm(dim=-1)
    return norms
