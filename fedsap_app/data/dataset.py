"""What a source holds, without the pixels."""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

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


@dataclass(frozen=True)
class Dataset:
    """One row per image. A source without an official split puts every row in TRAIN."""

    classes: dict[str, str]  # From the key that matches a class across sites to its spelling.
    labels: Indices  # Positions in `classes`, or NO_LABEL in the split UNLABELLED.
    splits: Indices
    sites: Texts  # Empty strings where the source has none.
    origins: Texts  # A file's path, or the row's place in the source, such as `test:17`.
    store: Path | None = None  # Array sources: the decoded pixels, row for row.
    digests: Texts | None = None  # File sources: each file's SHA-256.
    groups: Texts | None = None  # File sources: images with one value stay in one split.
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

    @property
    def has_sites(self) -> bool:
        return bool((self.sites != "").any())
