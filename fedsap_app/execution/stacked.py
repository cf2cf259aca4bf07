"""Running one step for a stack of clients, whose numbers and sizes of batches may differ."""

from collections.abc import Callable, Iterator, Sequence
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from fedsap_app.common.tensors import Tensors
from fedsap_app.execution.executor import Descent, run
from fedsap_app.execution.stack import Stack
from fedsap_app.execution.step import Parts, Step


def schedule(sizes: Sequence[Sequence[int]]) -> list[tuple[range, range]]:
    """From each client's batch sizes to runs of neighbouring clients, each with its steps.

    The clients of a run have batches of one size at each step, so nothing is padded or masked.
    """
    runs: list[tuple[range, range]] = []
    latest: dict[range, int] = {}
    for step in range(max(map(len, sizes))):
        first = 0
        for size, members in groupby([each[step : step + 1] for each in sizes]):
            clients = range(first, first := first + len(list(members)))
            if size and clients in latest and (steps := runs[latest[clients]][1]).stop == step:
                runs[latest[clients]] = clients, range(steps.start, step + 1)
            elif size:
                latest[clients] = len(runs)
                runs.append((clients, range(step, step + 1)))
    return runs


def execute_stacked(
    stack: Stack,
    step_of: Callable[[Stack], Step],
    gather: Callable[[Parts], Parts],
    draws: Sequence[Iterator[Parts]],
    sizes: Sequence[Sequence[int]],
) -> list[Descent]:
    """`gather` makes a batch from the clients' stacked `draws`, whose `sizes` are known ahead."""
    norms: list[Tensors] = [{} for _ in draws]
    terms: list[list[Tensor]] = [[] for _ in draws]
    features: list[list[Tensor]] = [[] for _ in draws]
    whole = step_of(stack).optimizer

    def batches(clients: range, steps: range) -> Iterator[Parts]:
        for _ in steps:
            columns = zip(*(next(draws[client]) for client in clients), strict=True)
            yield gather([torch.stack(column) for column in columns])

    for clients, steps in schedule(sizes):
        step = step_of(part := stack.part(clients))
        for joined, own_part in zip(stack.parameters(), part.parameters(), strict=True):
            moments = _moments_of_part(whole.moments_of(joined), stack, clients, steps.start)
            step.optimizer.moments[own_part] = moments
        for values, embedded in run(step, batches(clients, steps)):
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
