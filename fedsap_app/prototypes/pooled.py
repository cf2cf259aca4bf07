"""The ways in which one tensor of the sites' uploads is combined."""

from collections.abc import Callable
from enum import Enum


class Pooled(Enum):
    SUM = "sum"
    MEAN = "mean"
    MEAN_BY_SIZE = "by-size"  # Sites count by their training images.
    MEAN_BY_COUNT = "by-count"  # A row for each class; sites count by their images of it.
    LATEST_MEAN = "latest"  # A row for each class; each holder's latest counts, whenever it came.


Pooling = Callable[[str], Pooled]  # By the tensor's name.
