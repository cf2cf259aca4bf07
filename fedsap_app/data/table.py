"""`ImageTable`: a row for each image, from the reading of a source to a client's splits."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from fedsap_app.data.cache import cache_root
from fedsap_app.data.window import Rendering, as_text

Marks = NDArray[np.int8]  # [images, labels]
PRESENT, ABSENT, NOT_KNOWN = 1, 0, -1
COLUMN_PREFIX = "label:"  # Of the columns in which a model's list of images has them.
Indices = NDArray[np.intp]
Flags = NDArray[np.bool_]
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
    "dev": VALIDATION,
}


def label_of_column(title: str) -> str:
    return title[len(COLUMN_PREFIX) :].strip() if title.lower().startswith(COLUMN_PREFIX) else title


def with_the_rest_absent(marks: Marks, sites: np.ndarray, rows: NDArray[np.bool_]) -> Marks:
    """Mark the other labels as absent, for `rows` that only list what is present.

    A label that a site never names is not known.
    """
    marks = marks.copy()
    for site in np.unique(sites[rows]):
        in_use = (marks[sites == site] == PRESENT).any(0)
        cells = np.ix_(rows & (sites == site), in_use)
        marks[cells] = np.maximum(marks[cells], ABSENT)
    return marks


def rarest_labels(marks: Marks) -> NDArray[np.intp]:
    """Return each image's rarest label, by which to spread them; the commonest if it has none."""
    is_present = marks == PRESENT
    if not marks.shape[1]:
        return np.zeros(len(marks), np.intp)
    counts = is_present.sum(0)
    rarest = np.where(is_present, counts, len(marks) + 1).argmin(1)
    return np.where(is_present.any(1), rarest, counts.argmax())


def frame_ref(digest: str, frame: int | None) -> str:
    """The name of an image by its content. `frame` is None in a file with only one."""
    return digest if frame is None else f"{digest}:{frame}"


def file_and_frame(ref: str) -> tuple[str, int | None]:
    digest, _, frame = ref.partition(":")
    return digest, int(frame) if frame else None


@dataclass(frozen=True, eq=False)
class ImageTable:
    """A row for each image.

    Each array is a column. A source without official splits has every row in TRAIN.
    """

    classes: dict[str, str]  # From the key that matches a class across sites to its spelling.
    origins: Texts  # A file's path, or the row's place in an array, such as `test:17`.
    refs: Texts  # A file's `frame_ref`, or the number of a row of `store`.
    labels: Indices  # Positions in `classes`, or NO_LABEL.
    splits: Indices
    sites: Texts  # Empty strings where the source has none.
    group_names: Texts  # Empty strings likewise.
    copies: Indices  # Rows with one number show one picture.
    units: Indices  # Rows with one number have one group name. No copy joins two of these.
    groups: Indices  # Rows with one number count as one: a patient's images, and copies.
    deep: Flags  # Whether the file has over 8 bits.
    marks: Marks | None = None  # With several labels, of which `labels` then holds the rarest.
    store: Path | None = None  # An array source's decoded pixels.
    rendering: Rendering = field(default_factory=Rendering)
    # How the source was read.
    layout: str = ""
    grouping: str = ""  # Where the group names are from.
    groups_are_inferred: bool = False  # From the file names, by comparing the images.
    skipped: tuple[str, ...] = ()  # Files that were left out, each with the reason.
    notes: tuple[str, ...] = ()
    # What a client's table keeps of the whole.
    copied_images: int = 0  # How many have a copy, here or at another simulated site.
    sites_per_group: float = 1.0  # The simulated sites that test one of its groups, on average.

    def __len__(self) -> int:
        return len(self.refs)

    def subset(self, rows: Sequence[int] | np.ndarray) -> Self:
        chosen = np.asarray(rows, np.intp)
        columns: dict[str, Any] = {
            name: column[chosen]
            for name, column in vars(self).items()
            if isinstance(column, np.ndarray)
        }
        return replace(self, **columns)

    def rows_in(self, *splits: int) -> Indices:
        return np.flatnonzero(np.isin(self.splits, splits))

    def targets(self, classes: Sequence[str]) -> np.ndarray:
        """Return each image's class, or its marks, by these class keys.

        Both are −1 where not known.
        """
        if self.marks is None:
            position = {key: number for number, key in enumerate(classes)}
            numbers = np.array([*(position.get(key, NO_LABEL) for key in self.classes), NO_LABEL])
            return numbers[self.labels].astype(np.int64)
        columns = dict(zip(self.classes, self.marks.T, strict=True))
        unknown = np.full(len(self), NOT_KNOWN)
        return np.array([columns.get(key, unknown) for key in classes], np.int64).T.copy()

    @property
    def has_labels(self) -> bool:
        return bool((self.splits != UNLABELLED).any())

    @property
    def has_sites(self) -> bool:
        return bool((self.sites != "").any())

    @property
    def native_shape(self) -> list[int] | None:
        """The shape of an array's images. It is None for files, which come in any size."""
        return list(np.load(self.store, mmap_mode="r").shape[1:]) if self.store else None

    @property
    def description(self) -> str:
        """Some sentences on how the source was read."""
        sentences = [self.layout, self.grouping]
        if window := self.rendering.window:
            sentences.append(f"Images of over 8 bits get data.window={as_text(window)}.")
        return " ".join(filter(None, sentences))

    def to_json(self) -> str:
        """The table as a client stores it, which is without the names of sites and groups."""
        keys = np.array([*self.classes, ""], object)
        marks = None
        if self.marks is not None:
            marks = dict(zip(self.classes, self.marks.T.tolist(), strict=True))
        stored = StoredTable(
            classes=self.classes,
            labels=keys[self.labels].tolist(),
            splits=self.splits.tolist(),
            origins=self.origins.tolist(),
            refs=self.refs.tolist(),
            store=self.store.name if self.store else None,
            skipped=self.skipped,
            deep=np.flatnonzero(self.deep).tolist(),
            rendering=self.rendering,
            groups=self.groups.tolist(),
            units=self.units.tolist(),
            marks=marks,
            copies=self.copied_images,
            sites_per_group=self.sites_per_group,
        )
        return json.dumps(stored, default=vars)


@dataclass(frozen=True)
class StoredTable:
    """An `ImageTable` as JSON holds it."""

    classes: dict[str, str]
    labels: list[str]  # Keys of `classes`; empty where there is none.
    splits: list[int]
    origins: list[str]
    refs: list[str]
    store: str | None
    skipped: tuple[str, ...]
    deep: list[int]  # Positions.
    rendering: Rendering
    groups: list[int] = field(default_factory=list)  # If none are given, each image is its own.
    units: list[int] = field(default_factory=list)
    marks: dict[str, list[int]] | None = None  # By class.
    copies: int = 0
    sites_per_group: float = 1.0

    def __post_init__(self) -> None:
        columns: list[Sequence[object]] = [self.labels, self.splits, self.origins]
        columns += [*filter(None, (self.groups, self.units)), *(self.marks or {}).values()]
        has_one_length = all(len(column) == len(self.refs) for column in columns)
        if not (has_one_length and set(self.labels) <= {"", *self.classes}):
            raise ValueError("its lists do not fit together")

    def as_table(self) -> ImageTable:
        rows = np.arange(len(self.refs))
        position = {k: n for n, k in enumerate(self.classes)}
        marks = None
        if self.marks is not None:
            columns = [self.marks.get(key, [NOT_KNOWN] * len(rows)) for key in self.classes]
            marks = np.array(columns, np.int8).reshape(len(columns), len(rows)).T
        return ImageTable(
            classes=self.classes,
            origins=np.array(self.origins, str),
            refs=np.array(self.refs, str),
            labels=np.array([position.get(key, NO_LABEL) for key in self.labels], np.intp),
            splits=np.array(self.splits, np.intp),
            sites=np.full(len(rows), ""),
            group_names=np.full(len(rows), ""),
            copies=rows,
            units=np.array(self.units or rows, np.intp),
            groups=np.array(self.groups or rows, np.intp),
            deep=np.isin(rows, self.deep),
            marks=marks,
            store=cache_root() / "arrays" / self.store if self.store else None,
            rendering=self.rendering,
            skipped=self.skipped,
            copied_images=self.copies,
            sites_per_group=self.sites_per_group,
        )
