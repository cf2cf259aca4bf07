"""Class prototypes: computing a client's, and pooling several clients' into the bank."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum
from functools import wraps
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from fedsap_app.common.errors import suggest
from fedsap_app.common.tensors import Record

Function = TypeVar("Function", bound=Callable[..., Any])
POOLINGS = ("mean", "median", "trimmed-mean")
NORM_LIMIT = 3.0
Report = tuple[Tensor, Tensor]  # One client's classes [held], and their prototypes [held, dim].


def widened(value: Any) -> Any:
    is_half = isinstance(value, Tensor) and value.dtype in (torch.float16, torch.bfloat16)
    return value.float() if is_half else value


def in_float32(function: Function) -> Function:
    """Squares, sums and masks overflow float16, so autocast is off inside `function`."""

    @wraps(function)
    def wrapper(*args: Any, **named: Any) -> Any:
        device = next(value.device for value in (*args, *named.values()) if torch.is_tensor(value))
        with torch.autocast(device.type, enabled=False):
            return function(*map(widened, args), **{k: widened(v) for k, v in named.items()})

    return cast(Function, wrapper)


class Pooled(Enum):
    SUM = "sum"
    MEAN = "mean"
    MEAN_BY_SIZE = "by-size"  # Sites count by their training images.
    MEAN_BY_COUNT = "by-count"  # A row for each class; sites count by their images of it.
    LATEST_MEAN = "latest"  # A row for each class; each holder's latest counts, whenever it came.


Pooling = Callable[[str], Pooled]  # By the tensor's name.


@dataclass(frozen=True)
class Bank(Record):
    """The `prototypes` [classes, dim], and the mask `present` of those that a client has sent."""

    prototypes: Tensor  # [classes, dim]; zero where a class is absent
    present: Tensor  # [classes], bool

    @staticmethod
    def empty(num_classes: int, dim: int) -> "Bank":
        """A bank in which no class is present yet."""
        return Bank(torch.zeros(num_classes, dim), torch.zeros(num_classes, dtype=torch.bool))

    def to(self, device: torch.device | str) -> "Bank":
        return Bank(self.prototypes.to(device), self.present.to(device))


def class_counts(labels: Tensor, num_classes: int) -> Tensor:
    """Count each class. On a GPU, `bincount` would make the host wait for the largest label."""
    return labels.new_zeros(num_classes).index_add_(0, labels, torch.ones_like(labels))


@in_float32
def class_sums(features: Tensor, labels: Tensor, num_classes: int) -> tuple[Tensor, Tensor]:
    """Per-class sums [classes, dim] and counts [classes] of features [images, dim]."""
    sums = features.new_zeros(num_classes, features.shape[1]).index_add_(0, labels, features)
    return sums, class_counts(labels, num_classes)


def class_prototypes(features: Tensor, labels: Tensor) -> Report:
    """The classes among `labels` [images], and the mean of `features` [images, dim] in each."""
    classes, places = labels.unique(return_inverse=True)
    sums, counts = class_sums(features.detach(), places, len(classes))
    return classes, sums / counts[:, None]


def shareable_means(sums: Tensor, counts: Tensor, shared: Tensor) -> tuple[Tensor, Tensor]:
    """Return class means and counts, both zero for the classes that are not `shared` [classes]."""
    means = sums / counts.clamp(min=1)[:, None]
    return torch.where(shared[:, None], means, 0.0), counts * shared


def report_of(prototypes: Tensor, counts: Tensor) -> Report:
    """Make a report from a row for every class, leaving out those without images."""
    held = counts.nonzero().flatten()
    return held, prototypes[held]


def pool(reports: Sequence[Report], num_classes: int, how: str = "mean", trim: float = 0.2) -> Bank:
    """Combine the clients' prototypes, class by class; clients count equally.

    The median and the trimmed mean work per coordinate, and need three holders of a class to
    outvote one. To bound a class with fewer holders too, they first shorten every prototype to
    `NORM_LIMIT` times the typical client's longest.
    """
    if how not in POOLINGS:
        raise ValueError(f"Unknown pooling {how!r}. {suggest(how, POOLINGS)}")
    if not 0 < trim < 0.5:
        raise ValueError(f"trim={trim} is cut from each end. Give a share between 0 and 0.5.")
    classes = torch.cat([held for held, _ in reports])
    rows = torch.cat([prototypes for _, prototypes in reports])
    if how != "mean" and len(rows):
        longest = torch.stack([own.norm(dim=1).max() for _, own in reports if len(own)])
        lengths = rows.norm(dim=1, keepdim=True).clamp(min=1e-12)
        rows = rows * (NORM_LIMIT * longest.median() / lengths).clamp(max=1)
    prototypes = rows.new_zeros(num_classes, rows.shape[1])
    for label in classes.unique():
        prototypes[label] = _centre(rows[classes == label], how, trim)
    return Bank(prototypes, torch.bincount(classes, minlength=num_classes) > 0)


def _centre(rows: Tensor, how: str, trim: float) -> Tensor:
    holders = len(rows)
    if how == "mean" or holders < 3:
        return rows.mean(0)
    cut = (holders - 1) // 2 if how == "median" else max(1, int(trim * holders))
    return rows.sort(0).values[cut : holders - cut].mean(0)
