"""Running a step over a client's batches, in the way that suits the device."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fedsap_app.common.tensors import CPU, Tensors, moved
from fedsap_app.training.steps import graphs
from fedsap_app.training.steps.step import BatchTensors, Output, Step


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
    """With the last epoch's features. A GPU is waited for at the end, and to check a new graph."""
    terms: list[Tensor] = []
    for batches in epochs:
        outputs = run(step, batches)
        terms += [values for values, _ in outputs]
    return Descent.of(step.names, step.gradient_norms, terms, [each for _, each in outputs])


def run(step: Step, batches: Iterable[BatchTensors]) -> list[Output]:
    """A step without a kind gets no graph, since that could serve only one client and round."""
    trained, is_shared = step.objective.trained, step.objective.kind is not None
    can_record = bool(trained) and trained[0].device.type in graphs.RECORDERS
    if step.settings.graphs and is_shared and can_record:
        return graphs.replay(step, batches)
    return [step(batch) for batch in batches]
