"""An array source in the cache: its pixels in one file, and an index beside it."""

import hashlib
import json
import re
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import Image
from pydantic import TypeAdapter

from fedsap_app.common.errors import InputError, listing
from fedsap_app.common.files import file_digest, private_folder, replacing
from fedsap_app.data.cache import cache_root, mark_used
from fedsap_app.data.groups import copy_sets, thumbnail
from fedsap_app.data.sources.arrays import Contents, Part, as_pixels, channels_last
from fedsap_app.data.table import (
    ABSENT,
    NO_LABEL,
    NOT_KNOWN,
    PRESENT,
    SPLITS,
    TEST,
    UNLABELLED,
    ImageTable,
    Indices,
    Pixels,
    rarest_labels,
)
from fedsap_app.data.window import FLAT, Range, Rendering, to_8_bits, value_range

SAMPLED_IMAGES = 2000
READING_ERRORS = (OSError, EOFError, ValueError, LookupError, TypeError, zipfile.BadZipFile)


def stored(key: str, origin: str, read: Callable[[], Contents], window: Range | None) -> ImageTable:
    """The source known as `key`, decoded into the cache on first use, or if that is damaged."""
    store = cache_root() / "arrays" / f"{key}.npy"
    if (index := read_index(store)) is None:
        index = _decode_into(store, origin, read, window)
    facts = json.loads(str(index["facts"]))
    rows = np.arange(len(index["labels"]))
    # A published set has its official test images, and no turned copies among them.
    copies = _copies(store, turned=TEST not in index["splits"])
    return ImageTable(
        classes={name: name for name in index["classes"].tolist()},
        origins=index["origins"],
        refs=rows.astype(str),
        labels=index["labels"],
        marks=index.get("marks"),
        splits=index["splits"],
        sites=index["sites"],
        group_names=np.full(len(rows), ""),
        copies=copies,
        units=rows,
        groups=copies,
        deep=np.zeros(len(rows), bool),
        store=store,
        rendering=TypeAdapter(Rendering).validate_python(facts["rendering"]),
        notes=tuple(note.format(origin) for note in facts["notes"]),
    )


def _decode_into(
    store: Path, origin: str, read: Callable[[], Contents], window: Range | None
) -> dict[str, np.ndarray]:
    """Write the pixels and their index, and return that."""
    with _naming(origin):
        contents = read()
        parts = [part for part in contents.parts if len(part.images)]
        index = _columns(parts, contents.class_names)
        pixels, rendering = _pixels([channels_last(part.images) for part in parts], window)
    private_folder(store.parent)
    with replacing(store) as scratch:
        np.save(scratch, pixels, allow_pickle=False)
    notes = []
    if np.median(np.ptp(_sample(pixels), axis=(1, 2, 3))) < FLAT:
        notes.append("The images of {} are nearly flat. Scale them to 0–255, or set data.window.")
    if unused := re.sub("[{}]", "", listing(contents.unused)):
        notes.append(f"The labelled images of these splits of {{}} are not used: {unused}.")
    facts = {"rendering": vars(rendering), "notes": notes, "digest": file_digest(store)}
    index["facts"] = np.array(json.dumps(facts))
    with replacing(store.with_suffix(".npz")) as scratch:
        np.savez(scratch, allow_pickle=False, **index)
    return index


def _copies(store: Path, turned: bool) -> Indices:
    pixels = np.asarray(np.load(store, mmap_mode="r"))

    def thumbnails(rows: Indices) -> Pixels:
        images = pixels[..., 0] if pixels.shape[3] == 1 else pixels
        return np.stack([thumbnail(Image.fromarray(images[row])) for row in rows])

    digests = [hashlib.sha256(image.tobytes()).hexdigest()[:16] for image in pixels]
    return copy_sets(digests, thumbnails, turned)


def read_index(store: Path) -> dict[str, np.ndarray] | None:
    """Read a store's index, or return None unless the store is there and whole.

    The index, a zip file, has checksums of its own.
    """
    path = store.with_suffix(".npz")
    mark_used(path)
    with suppress(*READING_ERRORS, NotImplementedError), np.load(path, allow_pickle=False) as saved:
        index = dict(saved)
        facts = json.loads(str(index["facts"]))
        if "notes" in facts and facts["digest"] == file_digest(store):
            return index
    return None


_whole: dict[Path, object] = {}


def is_whole(store: Path) -> bool:
    """Whether a store is undamaged. Its files are read again only if they have changed."""

    def stamp() -> object:
        return [
            (s.st_size, s.st_ctime_ns) for s in map(Path.stat, (store, store.with_suffix(".npz")))
        ]

    with suppress(OSError):
        if _whole.get(store) == stamp() or read_index(store) is not None:
            _whole[store] = stamp()
            return True
    return False


@contextmanager
def _naming(origin: str) -> Iterator[None]:
    try:
        yield
    except (*READING_ERRORS, zlib.error) as error:
        raise InputError(
            f"Cannot read {origin}: {error}. Copy it again if it is damaged; docs/how-to/data.md "
            "describes the formats."
        ) from None


def _sample(images: np.ndarray) -> np.ndarray:
    return images[:: -(-len(images) // SAMPLED_IMAGES)]


def _pixels(parts: list[np.ndarray], window: Range | None) -> tuple[Pixels, Rendering]:
    """Whole numbers in 0–255 and floats in 0–1 are as good as 8-bit. The rest get a window."""

    def is_plain(images: np.ndarray) -> bool:
        most = 1 if images.dtype.kind == "f" else 255
        return not window and bool(0 <= images.min() <= images.max() <= most)

    channels = max(images.shape[3] for images in parts)
    parts = [np.broadcast_to(images, (*images.shape[:3], channels)) for images in parts]
    if all(map(is_plain, parts)):
        return np.concatenate([as_pixels(images) for images in parts]), Rendering()
    ranges = [value_range(image) for images in parts for image in _sample(images)]
    rendering = Rendering.of(ranges, window, crop=False)
    assert rendering.window is not None
    return np.concatenate([to_8_bits(images, rendering.window) for images in parts]), rendering


def _marked_columns(parts: list[Part], names: Sequence[str] | None) -> dict[str, np.ndarray]:
    marks = np.concatenate([part.labels for part in parts])
    names = names or [str(number) for number in range(marks.shape[1])]
    if len(names) != marks.shape[1] or not np.isin(marks, (PRESENT, ABSENT, NOT_KNOWN)).all():
        raise ValueError(f"labels of shape {marks.shape} must be 0, 1 or −1, for each class name")
    index = _columns([replace(part, labels=np.zeros(len(part.labels))) for part in parts], None)
    marks = marks.astype(np.int8)
    return index | {"classes": np.array(names), "labels": rarest_labels(marks), "marks": marks}


def _named(labels: list[np.ndarray], names: Sequence[str] | None) -> np.ndarray:
    given = np.concatenate(labels)
    if given.dtype.kind == "f":
        if (given % 1 != 0).any():
            raise ValueError("labels must be whole numbers or names")
        given = given.astype(np.int64)
    if names is None or given.dtype.kind not in "iu":
        return given
    if given.min() < 0 or given.max() >= len(names):
        raise ValueError(f"labels must lie in 0–{len(names) - 1}, one for each class name")
    named: np.ndarray = np.asarray(names)[given]
    return named


def _columns(parts: list[Part], names: Sequence[str] | None) -> dict[str, np.ndarray]:
    if all(part.split == UNLABELLED for part in parts):
        raise ValueError("it holds no labelled images")
    if all(part.labels.ndim == 2 and part.labels.shape[1] > 1 for part in parts):
        return _marked_columns(parts, names)
    for part in parts:
        if part.labels.size != len(part.images) or (
            part.sites is not None and part.sites.shape != (len(part.images),)
        ):
            raise ValueError(
                f"{len(part.images)} {SPLITS[part.split]} images need one label each, and one site "
                f"each if any; the labels have shape {part.labels.shape}"
            )
    given = _named([part.labels.ravel() for part in parts if part.split != UNLABELLED], names)
    splits = np.concatenate([np.full(len(part.images), part.split) for part in parts])
    labels = np.full(len(splits), NO_LABEL)
    places = np.zeros(len(splits), np.intp)
    classes, labels[splits != UNLABELLED] = np.unique(given.astype(str), return_inverse=True)
    for split in np.unique(splits):
        places[splits == split] = np.arange((splits == split).sum())
    sites = [np.full(len(p.images), "") if p.sites is None else p.sites.astype(str) for p in parts]
    return {
        "classes": np.array(classes.tolist()),
        "labels": labels,
        "splits": splits,
        "sites": np.concatenate(sites),
        "origins": np.array([f"{SPLITS[s]}:{n}" for s, n in zip(splits, places, strict=True)]),
    }
