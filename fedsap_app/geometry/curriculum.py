"""The schedule that postpones alignment until features are worth aligning."""

import math
from collections.abc import Callable

from fedsap_app.common.errors import suggest

_SHAPES: dict[str, Callable[[float], float]] = {
    "linear": lambda u: u,
    "cosine": lambda u: (1 - math.cos(math.pi * u)) / 2,
    # σ(10(u − ½)), rescaled to run from 0 to 1.
    "sigmoid": lambda u: (1 + math.tanh(5 * (u - 0.5)) / math.tanh(2.5)) / 2,
    "step": lambda u: float(u > 0),
    "constant": lambda u: 1.0,
}


def ramp(shape: str, server_round: int, start: int, end: int) -> float:
    """The share of full alignment in a round, counted from 1: 0 up to `start`, 1 from `end`."""
    if shape not in _SHAPES:
        raise ValueError(f"Unknown ramp {shape!r}. {suggest(shape, _SHAPES)}")
    progress = (server_round - start) / max(end - start, 1)
    return _SHAPES[shape](min(max(progress, 0.0), 1.0))
