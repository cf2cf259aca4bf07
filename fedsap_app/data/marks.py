"""Several labels for an image: a mark for each, which says present, absent or not known."""

import numpy as np
from numpy.typing import NDArray

Marks = NDArray[np.int8]  # [images, labels]
PRESENT, ABSENT, NOT_KNOWN = 1, 0, -1
COLUMN_PREFIX = "label:"  # Of the columns in which a model's list of images has them.


def label_of_column(title: str) -> str:
    return title[len(COLUMN_PREFIX) :].strip() if title.lower().startswith(COLUMN_PREFIX) else title


def with_the_rest_absent(marks: Marks, sites: np.ndarray, rows: NDArray[np.bool_]) -> Marks:
    """For `rows` that only list what is present. A label that a site never names is not known."""
    marks = marks.copy()
    for site in np.unique(sites[rows]):
        in_use = (marks[sites == site] == PRESENT).any(0)
        cells = np.ix_(rows & (sites == site), in_use)
        marks[cells] = np.maximum(marks[cells], ABSENT)
    return marks


def rarest_labels(marks: Marks) -> NDArray[np.intp]:
    """One label for each image, by which to spread them evenly; the commonest if it has none."""
    is_present = marks == PRESENT
    if not marks.shape[1]:
        return np.zeros(len(marks), np.intp)
    counts = is_present.sum(0)
    rarest = np.where(is_present, counts, len(marks) + 1).argmin(1)
    return np.where(is_present.any(1), rarest, counts.argmax())
