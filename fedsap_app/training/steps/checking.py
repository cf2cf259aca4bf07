"""Holding a fast path against plain PyTorch, and giving it up if they differ."""

from collections.abc import Sequence

import torch
from torch import Tensor

TOLERANCE = 0.02  # Of the norm. A GPU's sums come in no fixed order, and bf16 rounds coarsely.

given_up: set[str] = set()  # For the rest of this process.
pending_warnings: list[str] = []  # What the client has yet to put in the log.


def agree(ours: Sequence[Tensor], plain: Sequence[Tensor]) -> bool:
    """NaN in the plain result is no fault of the fast path's."""
    if not plain:
        return True
    found, wanted = (torch.cat([part.flatten().float() for part in each]) for each in (ours, plain))
    limit = TOLERANCE * wanted.norm()
    return bool((found - wanted).norm() <= limit or not limit.isfinite())


def give_up(path: str, error: Exception | None = None) -> None:
    reason = str(error).strip().partition("\n")[0] if error else "it gave other numbers"
    given_up.add(path)
    pending_warnings.append(
        f"Training goes on in plain PyTorch, since {path} failed a check: {reason}."
    )
