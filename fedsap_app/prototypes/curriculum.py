"""The schedule that postpones alignment until features are worth aligning."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from fedsap_app.common.errors import suggest

USUAL_SHARES = (0.2, 1.0)  # Of the run, between which alignment rises.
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


def usual_span(rounds: int) -> tuple[int, int]:
    return round(USUAL_SHARES[0] * rounds), round(USUAL_SHARES[1] * rounds)


@dataclass(frozen=True)
class Curriculum:
    """The weights of FedSAP's two losses. Alignment rises to its own along a ramp of `shape`."""

    alignment: float
    separation: float
    shape: str

    def __post_init__(self) -> None:
        ramp(self.shape, 0, 0, 0)  # It refuses an unknown shape.

    def weights(self, server_round: int, start: int, end: int) -> dict[str, float]:
        alignment = self.alignment * ramp(self.shape, server_round, start, end)
        return {"alignment": alignment, "separation": float(self.separation)}
