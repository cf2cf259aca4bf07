"""Repeating a training step as a CUDA graph.

A small network's step is a hundred tiny kernels, and launching them costs more than running them.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache

import torch
from torch import Tensor

Step = Callable[[Sequence[Tensor]], Sequence[Tensor]]

# A memory pool lives as long as a graph that uses it, so each device's newest graph is kept, and
# the next one is recorded into its pool.
_newest: dict[torch.device, torch.cuda.CUDAGraph] = {}


class Replay:
    """Runs `step` once as it is, records the next call of that shape, and replays it from then on.

    The step may change tensors in place, but whatever else it does is not repeated.
    """

    def __init__(self, step: Step) -> None:
        self.step = step
        self.shapes: list[torch.Size] | None = None
        self.graph: torch.cuda.CUDAGraph | None = None

    def __call__(self, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        shapes = [tensor.shape for tensor in inputs]
        if shapes != self.shapes:
            self.shapes = self.shapes or shapes
            return self.step(inputs)
        if self.graph is None:
            self.inputs = [tensor.clone() for tensor in inputs]
            self.graph = self._record(inputs[0].device)
        for place, tensor in zip(self.inputs, inputs, strict=True):
            place.copy_(tensor)
        self.graph.replay()
        return [tensor.clone() for tensor in self.outputs]

    def _record(self, device: torch.device) -> torch.cuda.CUDAGraph:
        # Not `torch.cuda.graph`, which waits for the device and empties its cache every time.
        graph = torch.cuda.CUDAGraph()
        pool = _newest[device].pool() if device in _newest else None
        graph.capture_begin(pool=pool, capture_error_mode="thread_local")
        try:
            self.outputs = self.step(self.inputs)
        except BaseException:
            with suppress(RuntimeError):  # The step's own error says more.
                graph.capture_end()
            raise
        graph.capture_end()
        _newest[device] = graph
        return graph


@contextmanager
def replaying(step: Step, device: torch.device) -> Iterator[Step]:
    """`step` itself, except on a GPU. There a graph cannot be recorded on the default stream."""
    if device.type != "cuda":
        yield step
        return
    main, side = torch.cuda.current_stream(device), _stream(device)
    side.wait_stream(main)
    try:
        with torch.cuda.device(device), torch.cuda.stream(side):
            yield Replay(step)
    finally:
        main.wait_stream(side)


@cache
def _stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
