"""The one local training loop."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim.sgd import sgd

from fedsap_app.config.schema import TrainSettings
from fedsap_app.data.augment import augment
from fedsap_app.models.network import Network, as_input
from fedsap_app.tensors import Tensors
from fedsap_app.training.examples import Examples


@dataclass(frozen=True)
class Batch:
    inputs: Tensor
    labels: Tensor
    features: Tensor
    logits: Tensor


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
) -> Fit:
    """Minimise cross-entropy plus Σ weights[name] · extra_losses(batch)[name] by SGD.

    Momentum starts from zero. A term of weight zero is measured but takes no part in the gradient.
    The metrics are each term's mean, unweighted, and its gradient norm with respect to the features
    of the first batch. Only `parameters` are trained, where given, and their gradient is
    shortened to the norm `clip`.
    """
    weights = {"cross_entropy": 1.0, **(weights or {})}
    trained = list(network.parameters() if parameters is None else parameters)
    velocity: dict[Tensor, Tensor] = {}
    network.zero_grad()
    network.train()
    losses: dict[str, list[Tensor]] = defaultdict(list)
    gradient_norms: Tensors = {}
    for _ in range(settings.epochs):
        seen: list[tuple[Tensor, Tensor]] = []
        for rows in batches(len(examples), settings, examples.labels.device):
            # Batch norm cannot train on a single image, so a lone one is shown twice.
            shown = rows.repeat(2) if len(rows) == 1 else rows
            inputs = as_input(augment(examples.inputs[shown], settings.augment))
            batch = Batch(inputs, examples.labels[shown], *network(inputs))
            terms = {"cross_entropy": F.cross_entropy(batch.logits, batch.labels)}
            terms |= extra_losses(batch)
            if not losses:
                gradient_norms = _gradient_norms(terms, batch.features)
            active = [weights[name] * term for name, term in terms.items() if weights[name]]
            if trained:  # A frozen encoder without an adapter has no parameters.
                sum(active[1:], active[0]).backward(inputs=trained)
                if clip:
                    nn.utils.clip_grad_norm_(trained, clip)
                _step(trained, velocity, settings)
            for name, term in terms.items():
                losses[name].append(term.detach())
            seen.append((batch.features.detach()[: len(rows)], batch.labels[: len(rows)]))
    metrics = {f"loss/{name}": float(torch.stack(terms).mean()) for name, terms in losses.items()}
    metrics |= {f"gradient/{name}": float(norm) for name, norm in gradient_norms.items()}
    return Fit(metrics, torch.cat([h for h, _ in seen]), torch.cat([y for _, y in seen]))


def batches(count: int, settings: TrainSettings, device: torch.device) -> list[Tensor]:
    """One epoch's shuffled batches. A last batch of one image joins the batch before it."""
    order = torch.randperm(count).to(device)
    rows = list(order.split(settings.batch_size))
    if len(rows) > 1 and len(rows[-1]) < settings.batch_size:
        if settings.drop_last:
            rows.pop()
        elif len(rows[-1]) == 1:
            rows[-2:] = [torch.cat(rows[-2:])]
    return rows


@torch.no_grad()
def _step(
    trained: list[nn.Parameter], velocity: dict[Tensor, Tensor], settings: TrainSettings
) -> None:
    """`torch.optim.SGD` in its functional form.

    The class imports torch's compiler on first use, which costs a SuperNode seconds per message.
    """
    moving: list[Tensor] = [parameter for parameter in trained if parameter.grad is not None]
    for parameter in moving if settings.momentum else ():
        if parameter not in velocity:
            velocity[parameter] = torch.zeros_like(parameter)
    sgd(
        moving,
        [parameter.grad for parameter in trained if parameter.grad is not None],
        [velocity.get(parameter) for parameter in moving],
        fused=True,
        lr=settings.lr,
        momentum=settings.momentum,
        weight_decay=settings.weight_decay,
        dampening=0.0,
        nesterov=False,
        maximize=False,
    )
    for parameter in moving:
        parameter.grad = None


def _gradient_norms(terms: Tensors, features: Tensor) -> Tensors:
    if not features.requires_grad:
        return {}
    norms = {}
    for name, term in terms.items():
        (gradient,) = torch.autograd.grad(term, features, retain_graph=True, allow_unused=True)
        if gradient is not None:
            norms[name] = gradient.norm()
    return norms
