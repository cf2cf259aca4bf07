"""What a source holds, without the pixels."""

from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from fedsap_app.data.marks import Marks
from fedsap_app.data.window import Rendering, spelt

Indices = NDArray[np.intp]
Pixels = NDArray[np.uint8]  # [images, height, width, channels]
Texts = NDArray[np.str_]

SPLITS = ("train", "validation", "test", "unlabelled")
TRAIN, VALIDATION, TEST, UNLABELLED = range(4)
NO_LABEL = -1
UNLABELLED_WORDS = ("unlabelled", "unlabeled")
SPLIT_WORDS = {
    **dict.fromkeys(("train", "training"), TRAIN),
    **dict.fromkeys(("val", "valid", "validation"), VALIDATION),
    **dict.fromkeys(("test", "testing"), TEST),
}


def frame_ref(digest: str, frame: int | None) -> str:
    """What names an image by its content. `frame` is None in a file with only one."""
    return digest if frame is None else f"{digest}:{frame}"


def file_and_frame(ref: str) -> tuple[str, int | None]:
    digest, _, frame = ref.partition(":")
    return digest, int(frame) if frame else None


@dataclass(frozen=True)
class Dataset:
    """One row per image. A source without an official split puts every row in TRAIN."""

    classes: dict[str, str]  # From the key that matches a class across sites to its spelling.
    labels: Indices  # Positions in `classes`, or NO_LABEL in the split UNLABELLED.
    splits: Indices
    sites: Texts  # Empty strings where the source has none.
    origins: Texts  # A file's path, or the row's place in the source, such as `test:17`.
    copies: Indices  # Rows with one number show one picture.
    groups: Indices  # Rows with one number count as one: a patient's images, or copies.
    marks: Marks | None = None  # With several labels, of which `labels` then holds the rarest.
    store: Path | None = None  # Array sources: the decoded pixels, row for row.
    digests: Texts | None = None  # File sources: each file's SHA-256, as `frame_ref` writes it.
    group_names: Texts | None = None  # File sources: as the source has them, or empty.
    deep: NDArray[np.bool_] | None = None  # File sources: which have over 8 bits.
    rendering: Rendering = field(default_factory=Rendering)
    layout: str = ""  # One sentence on how the source was read.
    skipped: tuple[str, ...] = ()  # Files that were left out, each with the reason.
    notes: tuple[str, ...] = ()

    @property
    def description(self) -> str:
        window = self.rendering.window
        deep = f" Images of over 8 bits get data.window={spelt(window)}." if window else ""
        return (self.layout + deep).strip()

    @cached_property
    def named_groups(self) -> Indices:
        """Rows with one number have one group name, or are the same file and have none."""
        if self.group_names is None or self.digests is None:
            return np.arange(len(self.labels))
        names = np.where(self.group_names == "", self.digests, self.group_names + "\n" + self.sites)
        return np.unique(names, return_inverse=True)[1]

    @cached_property
    def has_copy(self) -> NDArray[np.bool_]:
        """Which rows have a copy, other than within their named group."""
        units = np.arange(len(self.copies))
        if self.group_names is not None:
            named = len(units) + np.unique(self.group_names, return_inverse=True)[1]
            units = np.where(self.group_names == "", units, named)
        distinct = np.unique(np.column_stack([self.copies, units]), axis=0)
        return np.bincount(distinct[:, 0])[self.copies] > 1

    @property
    def has_sites(self) -> bool:
        return bool((self.sites != "").any())
