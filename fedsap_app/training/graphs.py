"""Repeating a training step as a CUDA graph.

A small network's step is a hundred tiny kernels, and launching them costs more than running them.
A graph repeats them on the tensors that it was recorded with. To serve another client or round,
those tensors exchange their values with that client's for as long as it trains.

No graph is destroyed while another may still be replayed. All are recorded on one stream, and
destroying one frees the cuBLAS workspace that they share (pytorch#193402).
"""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cache

import torch
from torch import Tensor

from fedsap_app.training.step import BatchTensors, Output, Step, agree, give_up, given_up

GRAPHS = "the CUDA graph"
MOST_KEPT = 64  # Further kinds of step are taken plainly.
CHECKED_USES = 3  # The later ones show whether it serves other clients than its first.

Repeat = Callable[[], Output]
kept: dict[Hashable, "Graph"] = {}
# A memory pool lives as long as a graph that uses it, so each device's newest graph is kept, and
# the next one is recorded into its pool.
_newest: dict[torch.device, torch.cuda.CUDAGraph] = {}


def replay(step: Step, batches: Iterable[BatchTensors]) -> list[Output]:
    """Take a step on each batch, by a graph where there is one.

    The first batch is plain, which warms the libraries up and makes the optimiser's moments.
    """
    outputs: list[Output] = []
    graph = None
    with _beside_default_stream(step.objective.trained[0].device), ExitStack() as in_use:
        for batch in batches:
            if graph and _shapes(batch) == _shapes(graph.batch):
                outputs.append(graph(batch))
                continue
            in_use.close()
            graph = None
            if not step.names or GRAPHS in given_up:
                outputs.append(step(batch))
                continue
            key = step.kind, _shapes(batch)
            if key not in kept and len(kept) >= MOST_KEPT:
                outputs.append(step(batch))
                continue
            is_trusted = key in kept and kept[key].uses >= CHECKED_USES
            if not is_trusted:
                outputs.append(_checked(step, batch, key))
            if graph := kept.get(key):
                in_use.enter_context(graph.working_on(step.tensors()))
                if is_trusted:
                    outputs.append(graph(batch))
    return outputs


class Graph:
    """One recorded step.

    A step may change tensors in place, but whatever else it does is not repeated.
    """

    def __init__(self, step: Step, batch: BatchTensors) -> None:
        self.places = step.tensors()
        self.uses = 0
        self.objective = step.objective  # Its constants must stay where they are.
        self.batch = [part.clone() for part in batch]
        device = self.places[0].device
        self.repeat = RECORDERS[device.type](lambda: step(self.batch), device)

    def __call__(self, batch: BatchTensors) -> Output:
        _copy(self.batch, batch)
        terms, features = self.repeat()
        return terms.clone(), features.clone()

    @contextmanager
    def working_on(self, tensors: Sequence[Tensor]) -> Iterator[None]:
        """Lend the graph's places to these tensors. Parts of one stack may overlap the places."""
        pairs = zip(self.places, tensors, strict=True)
        apart = [pair for pair in pairs if pair[0].data_ptr() != pair[1].data_ptr()]
        ours = [pair[0] for pair in apart]
        theirs = [pair[1] for pair in apart]
        former = _clones(ours)
        _copy(ours, _clones(theirs))
        try:
            yield
        finally:
            results = _clones(ours)
            _copy(ours, former)
            _copy(theirs, results)


def _checked(step: Step, batch: BatchTensors, key: Hashable) -> Output:
    """Take the step by its graph, take that back, and take it plainly."""
    tensors = step.tensors()
    error = None
    before = _clones(tensors)
    device = tensors[0].device
    on_gpu = [device] if device.type == "cuda" else []
    try:
        with torch.random.fork_rng(on_gpu):
            graph = kept[key] = kept.get(key) or Graph(step, batch)
        _copy(tensors, before)
        with torch.random.fork_rng(on_gpu), graph.working_on(tensors):
            replayed = graph(batch)
        after = _clones(tensors)
        graph.uses = graph.uses + 1
    except RuntimeError as failure:
        error = failure
    _copy(tensors, before)
    for parameter in step.objective.trained:
        parameter.grad = None
    output = step(batch)
    count = len(step.objective.trained)

    def changes(now: Sequence[Tensor]) -> list[list[Tensor]]:
        each = [new.float() - old.float() for new, old in zip(now, before, strict=True)]
        return [each[:count], each[count:]]

    plain = [output[:1], output[1:], *changes(tensors)]
    if error or not all(map(agree, [replayed[:1], replayed[1:], *changes(after)], plain)):
        give_up(GRAPHS, error)
        kept.clear()
    return output


def _shapes(batch: BatchTensors) -> tuple[torch.Size, ...]:
    return tuple(part.shape for part in batch)


def _copy(places: Sequence[Tensor], values: Sequence[Tensor]) -> None:
    if places:
        torch._foreach_copy_(list(places), list(values))


def _clones(tensors: Sequence[Tensor]) -> list[Tensor]:
    clones = [torch.empty_like(tensor) for tensor in tensors]
    _copy(clones, tensors)
    return clones


def _record_on_cuda(work: Repeat, device: torch.device) -> Repeat:
    # Not `torch.cuda.graph`, which waits for the device and empties its cache every time.
    graph = torch.cuda.CUDAGraph()
    pool = _newest[device].pool() if device in _newest else None
    graph.capture_begin(pool=pool, capture_error_mode="thread_local")
    try:
        output = work()
    except BaseException:
        with suppress(RuntimeError):  # The step's own error says more.
            graph.capture_end()
        raise
    graph.capture_end()
    _newest[device] = graph

    def repeat() -> Output:
        graph.replay()
        return output

    return repeat


RECORDERS: dict[str, Callable[[Repeat, torch.device], Repeat]] = {"cuda": _record_on_cuda}


@contextmanager
def _beside_default_stream(device: torch.device) -> Iterator[None]:
    """Work on a second stream, since a graph cannot be recorded on the default one."""
    if device.type != "cuda":
        yield
        return
    main = torch.cuda.current_stream(device)
    side = _stream(device)
    side.wait_stream(main)
    try:
        with torch.cuda.device(device), torch.cuda.stream(side):
            yield
    finally:
        main.wait_stream(side)


@cache
def _stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
