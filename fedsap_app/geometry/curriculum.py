"""The schedule that postpones alignment until features are worth aligning."""

import math
from collections.abc import Callable

from fedsap_app.config.methods import Ramp, Schedule

_SHAPES: dict[Ramp, Callable[[float], float]] = {
    "linear": lambda u: u,
    "cosine": lambda u: (1 - math.cos(math.pi * u)) / 2,
    # σ(10(u − ½)), rescaled to run from 0 to 1.
    "sigmoid": lambda u: (1 + math.tanh(5 * (u - 0.5)) / math.tanh(2.5)) / 2,
    "step": lambda u: float(u > 0),
    "constant": lambda u: 1.0,
}


def ramp(shape: Ramp, server_round: int, start: int, end: int) -> float:
    """The share of full alignment in a round, counted from 1: 0 up to `start`, 1 from `end`."""
    progress = (server_round - start) / max(end - start, 1)
    return _SHAPES[shape](min(max(progress, 0.0), 1.0))


def share_of(schedule: Schedule, server_round: int, rounds: int) -> float:
    pinned = schedule.pinned(rounds)
    assert pinned.start is not None and pinned.end is not None
    return ramp(pinned.ramp, server_round, pinned.start, pinned.end)
