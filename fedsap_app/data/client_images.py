"""One client's images: the list that is fixed at enrolment, and the pixels behind it."""

import hashlib
import json
import math
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from itertools import accumulate, groupby
from pathlib import Path
from typing import Any

import numpy as np

from fedsap_app.common.errors import InputError
from fedsap_app.common.files import file_digest
from fedsap_app.data.cache import BlobCache, cache_root
from fedsap_app.data.dataset import NO_LABEL, UNLABELLED, Indices, Pixels, file_and_frame
from fedsap_app.data.marks import NOT_KNOWN
from fedsap_app.data.partitioning.partitions import Partition
from fedsap_app.data.pixels import Shape, conform, decode_frames
from fedsap_app.data.window import Rendering

CHUNK = 32


@dataclass(frozen=True)
class ClientImages:
    """Plain lists with one item per image, so that it can be stored as JSON."""

    classes: dict[str, str]  # Every class of the source, held or not.
    labels: list[str]  # Keys of `classes`; empty where there is none.
    splits: list[int]
    origins: list[str]
    refs: list[str]  # A `frame_ref`, or a row of `store`.
    store: str | None
    native_shape: list[int] | None  # Arrays have one; files come in any size.
    skipped: list[str]
    deep: list[int]  # Positions of the files with over 8 bits.
    rendering: Rendering
    groups: list[int] = field(default_factory=list)  # If none are given, each image is its own.
    # What `privacy.epsilon` protects. Unlike `groups`, no image can join two of them.
    units: list[int] = field(default_factory=list)
    marks: dict[str, list[int]] | None = None  # With several labels: by class, one for each image.
    copies: int = 0  # How many of the images have a copy, here or at another simulated site.
    sites_per_group: float = 1.0  # The simulated sites that test one of its groups, on average.

    def __post_init__(self) -> None:
        for numbers in self.groups, self.units:
            numbers.extend(() if numbers else range(len(self.refs)))
        lists = self.labels, self.splits, self.origins, self.refs, self.groups, self.units
        lengths = {len(each) for each in lists} | {len(m) for m in (self.marks or {}).values()}
        if len(lengths) > 1 or not set(self.labels) <= {"", *self.classes}:
            raise ValueError("its lists do not fit together")

    @classmethod
    def of(cls, partition: Partition, rows: Indices) -> "ClientImages":
        dataset = partition.dataset
        keys, store, marks = list(dataset.classes), dataset.store, dataset.marks
        return cls(
            classes=dataset.classes,
            labels=["" if label == NO_LABEL else keys[label] for label in dataset.labels[rows]],
            splits=partition.splits[rows].tolist(),
            origins=dataset.origins[rows].tolist(),
            refs=(rows.astype(str) if dataset.digests is None else dataset.digests[rows]).tolist(),
            store=store.name if store else None,
            native_shape=list(np.load(store, mmap_mode="r").shape[1:]) if store else None,
            skipped=list(dataset.skipped),
            deep=[] if dataset.deep is None else np.flatnonzero(dataset.deep[rows]).tolist(),
            rendering=dataset.rendering,
            groups=dataset.groups[rows].tolist(),
            units=dataset.named_groups[rows].tolist(),
            marks=None if marks is None else dict(zip(keys, marks[rows].T.tolist(), strict=True)),
            sites_per_group=partition.sites_per_group(rows),
            copies=int(dataset.has_copy[rows].sum()),
        )

    def subset(self, positions: Iterable[int]) -> "ClientImages":
        chosen, deep = list(positions), set(self.deep)
        lists: dict[str, Any] = {
            name: [getattr(self, name)[position] for position in chosen]
            for name in ("labels", "splits", "origins", "refs", "groups", "units")
        }
        lists["marks"] = self.marks and {k: [m[p] for p in chosen] for k, m in self.marks.items()}
        return replace(self, **lists, deep=[i for i, p in enumerate(chosen) if p in deep])

    @property
    def has_labels(self) -> bool:
        return any(split != UNLABELLED for split in self.splits)

    def targets(self, classes: Sequence[str]) -> np.ndarray:
        """By these class keys: each image's class, or its marks. Both are −1 where not known."""
        if self.marks is None:
            position = {"": NO_LABEL} | {key: index for index, key in enumerate(classes)}
            return np.array([position[key] for key in self.labels], np.int64)
        unknown = [NOT_KNOWN] * len(self.refs)
        return np.array([self.marks.get(key, unknown) for key in classes], np.int64).T.copy()

    def to_json(self) -> str:
        return json.dumps(vars(self), default=vars)

    @property
    def store_path(self) -> Path | None:
        return cache_root() / "arrays" / self.store if self.store else None

    def pixels(self, shape: Shape, threads: int = 1) -> Pixels:
        """All images at `shape`. Files are decoded once and then come from the cache."""
        if self.store:
            return self.decode(range(len(self.refs)), shape)
        name = "pixels-{}x{}x{}".format(*shape)
        return self.cached(name, shape, np.uint8, lambda chunk: self.decode(chunk, shape), threads)

    def decode(self, positions: Sequence[int], shape: Shape) -> Pixels:
        if self.store_path is None:
            files = groupby(positions, self.origins.__getitem__)
            return np.stack(
                [image for _, run in files for image in self._decode_file([*run], shape)]
            )
        pixels = np.load(self.store_path, mmap_mode="r")[[int(self.refs[p]) for p in positions]]
        if pixels.shape[1:] == shape and not self.rendering.crop:
            return np.asarray(pixels)
        resized = [conform(image, shape, self.rendering) for image in pixels]
        return np.array(resized, np.uint8).reshape(-1, *shape)

    def cached(
        self,
        name: str,
        shape: tuple[int, ...],
        dtype: type,
        compute: Callable[[Sequence[int]], np.ndarray],
        threads: int = 1,
        turn: AbstractContextManager[None] | None = None,
        progress: Callable[[int, int], None] = lambda done, total: None,
        keep: bool = True,
    ) -> np.ndarray:
        """One array per image from the cache `name`. Those that it lacks are computed in `turn`.

        Without `keep` it only fills the cache, and the result is empty.
        """
        cache = BlobCache(name)
        places: dict[str, list[int]] = {}
        for position, digest in enumerate(self._digests()):
            places.setdefault(digest, []).append(position)
        result: np.ndarray = np.empty((len(self.refs) if keep else 0, *shape), dtype)
        size = math.prod(shape) * result.itemsize

        def look_up() -> list[str]:
            for digest, value in cache.find(list(places)):
                if len(value) == size:
                    positions = places.pop(digest)
                    if keep:
                        result[positions] = np.frombuffer(value, dtype).reshape(shape)
            return list(places)

        def fill(chunk: Sequence[str]) -> int:
            values = dict(zip(chunk, compute([places[key][0] for key in chunk]), strict=True))
            cache.store({digest: value.tobytes() for digest, value in values.items()})
            for digest, value in values.items() if keep else ():
                result[places[digest]] = value
            return len(chunk)

        if look_up():
            with turn or nullcontext(), ThreadPoolExecutor(threads) as pool:
                missing = look_up()  # Another process may have had them in its turn.
                chunks = [missing[start : start + CHUNK] for start in range(0, len(missing), CHUNK)]
                try:
                    for done in accumulate(pool.map(fill, chunks), initial=0):
                        progress(done, len(missing))
                finally:
                    pool.shutdown(cancel_futures=True)
        return result

    def _digests(self) -> list[str]:
        """The cache's keys: each image's content, and whatever changes how it is decoded."""
        if self.store_path is None:
            how, deep = self.rendering, set(self.deep)
            reading = f"{how.channels} {how.full_depth} {how.whole_file}"
            keys = [
                f"{ref} {reading} {(how.window, how.is_set) if position in deep else ''}"
                for position, ref in enumerate(self.refs)
            ]
        else:
            pixels = np.load(self.store_path, mmap_mode="r")
            prefix = repr(self.native_shape).encode()
            keys = [
                hashlib.sha256(prefix + pixels[int(r)].tobytes()).hexdigest() for r in self.refs
            ]
        return [f"{key} cropped" for key in keys] if self.rendering.crop else keys

    def _decode_file(self, positions: list[int], shape: Shape) -> list[Pixels]:
        """`positions` are frames of one file."""
        path, refs = (
            Path(self.origins[positions[0]]),
            [file_and_frame(self.refs[p]) for p in positions],
        )
        if not path.is_file() or file_digest(path) != refs[0][0]:
            raise InputError(
                f"{path} has changed or gone since the run began. Restore it, or start a new run."
            )
        frames = decode_frames(path, shape, self.rendering, [frame or 0 for _, frame in refs])
        return [pixels for pixels, _ in frames]
