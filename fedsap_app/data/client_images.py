"""One client's images: the list that is fixed at enrolment, and the pixels behind it."""

import hashlib
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from fedsap_app.common.errors import InputError
from fedsap_app.common.files import file_digest
from fedsap_app.data.cache import BlobCache, cache_root
from fedsap_app.data.dataset import NO_LABEL, Indices, Pixels
from fedsap_app.data.partitioning.partitions import Partition
from fedsap_app.data.pixels import Shape, conform, decode, from_array

CHUNK = 32


@dataclass(frozen=True)
class ClientImages:
    """Plain lists with one item per image, so that it can be stored as JSON."""

    classes: dict[str, str]  # Every class of the source, held or not.
    labels: list[str]  # Keys of `classes`; empty where there is none.
    splits: list[int]
    origins: list[str]
    refs: list[str]  # A file's digest, or a row of `store`.
    store: str | None
    native_shape: list[int] | None  # Arrays have one; files come in any size.
    skipped: list[str]
    deep: list[int]  # Positions of the files that `white_level` scales.
    white_level: int | None

    @classmethod
    def of(cls, partition: Partition, rows: Indices) -> "ClientImages":
        dataset = partition.dataset
        keys, store = list(dataset.classes), dataset.store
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
            white_level=dataset.white_level,
        )

    def to_json(self) -> str:
        return json.dumps(vars(self))

    @property
    def store_path(self) -> Path | None:
        return cache_root() / "arrays" / self.store if self.store else None

    def pixels(self, shape: Shape) -> Pixels:
        """All images at `shape`. Files are decoded once and then come from the cache."""
        if self.store:
            return self.decode(range(len(self.refs)), shape)
        name = "pixels-{}x{}x{}".format(*shape)
        return self.cached(name, shape, np.uint8, lambda chunk: self.decode(chunk, shape))

    def decode(self, positions: Sequence[int], shape: Shape) -> Pixels:
        if self.store_path is None:
            return np.stack([self._decode_file(position, shape) for position in positions])
        pixels = np.load(self.store_path, mmap_mode="r")[[int(self.refs[p]) for p in positions]]
        if pixels.shape[1:] == shape:
            return np.asarray(pixels)
        resized = [conform(from_array(image), shape) for image in pixels]
        return np.array(resized, np.uint8).reshape(-1, *shape)

    def cached(
        self,
        name: str,
        shape: tuple[int, ...],
        dtype: type,
        compute: Callable[[Sequence[int]], np.ndarray],
    ) -> np.ndarray:
        """One array per image from the cache `name`, computing only those that it lacks."""
        cache = BlobCache(name)
        places: dict[str, list[int]] = {}
        for position, digest in enumerate(self._digests()):
            places.setdefault(digest, []).append(position)
        result: np.ndarray = np.empty((len(self.refs), *shape), dtype)
        for digest, value in cache.find(list(places)):
            result[places.pop(digest)] = np.frombuffer(value, dtype).reshape(shape)
        missing = list(places)
        for start in range(0, len(missing), CHUNK):
            chunk = missing[start : start + CHUNK]
            values = dict(zip(chunk, compute([places[key][0] for key in chunk]), strict=True))
            cache.store({digest: value.tobytes() for digest, value in values.items()})
            for digest, value in values.items():
                result[places[digest]] = value
        return result

    def _digests(self) -> list[str]:
        if self.store_path is None:
            deep = set(self.deep)
            return [f"{d} {self.white_level}" if i in deep else d for i, d in enumerate(self.refs)]
        pixels, prefix = np.load(self.store_path, mmap_mode="r"), repr(self.native_shape).encode()
        return [hashlib.sha256(prefix + pixels[int(r)].tobytes()).hexdigest() for r in self.refs]

    def _decode_file(self, position: int, shape: Shape) -> Pixels:
        path = Path(self.origins[position])
        if not path.is_file() or file_digest(path) != self.refs[position]:
            raise InputError(
                f"{path} has changed or gone since the run began. Restore it, or start a new run."
            )
        return decode(path, shape, self.white_level)
