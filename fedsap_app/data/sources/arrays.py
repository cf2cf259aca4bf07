"""Sources that hold images as arrays: scikit-learn's digits, idx files, `.npz` and LEAF JSON."""

import gzip
import json
import math
import re
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from fedsap_app.common.errors import InputError, listing
from fedsap_app.common.files import replacing
from fedsap_app.data.cache import cache_root
from fedsap_app.data.dataset import SPLIT_WORDS, SPLITS, TEST, TRAIN, Dataset, Pixels

MAX_ARRAY_BYTES = 8 * 10**9
IDX_IMAGES = re.compile(r"(train|t10k|test)-images[-.]idx3-ubyte(\.gz)?$")


@dataclass(frozen=True)
class Part:
    """One official split of a source, as it was stored."""

    split: int
    images: np.ndarray
    labels: np.ndarray
    sites: np.ndarray | None = None


Contents = tuple[list[Part], Sequence[str] | None]  # The parts, and class names if there are any.


def stored(key: str, origin: str, read: Callable[[], Contents]) -> Dataset:
    """The source known as `key`, decoded into the cache on first use."""
    store = cache_root() / "arrays" / f"{key}.npy"
    index = store.with_suffix(".npz")
    if not (store.exists() and index.exists()):
        with _naming(origin):
            pixels, columns = _combine(*read())
        with replacing(store) as scratch:
            np.save(scratch, pixels, allow_pickle=False)
        with replacing(index) as scratch:
            np.savez(scratch, allow_pickle=False, **columns)
    with np.load(index, allow_pickle=False) as saved:
        classes = {name: name for name in saved["classes"].tolist()}
        return Dataset(
            classes, saved["labels"], saved["splits"], saved["sites"], saved["origins"], store
        )


def read_digits() -> Contents:
    from sklearn.datasets import load_digits

    digits = load_digits()
    return [Part(TRAIN, digits.images / 16, digits.target)], None


def read_idx(image_files: Sequence[Path]) -> Contents:
    parts = {}
    for path in image_files:  # A file that is there both packed and unpacked counts once.
        split = TRAIN if "train-images" in path.name else TEST
        parts[split] = Part(split, _idx_array(path), _idx_array(idx_labels(path)))
    return [parts[split] for split in sorted(parts)], None


def idx_labels(images: Path) -> Path:
    return images.with_name(images.name.replace("images", "labels").replace("idx3", "idx1"))


def _idx_array(path: Path) -> np.ndarray:
    with gzip.open(path) if path.suffix == ".gz" else path.open("rb") as file:
        header = file.read(4)
        if len(header) < 4 or header[:3] != b"\0\0\x08":
            raise ValueError(f"{path.name} is not an idx file of bytes")
        shape = np.frombuffer(file.read(4 * header[3]), ">u4").tolist()
        check_size(math.prod(shape))
        return np.frombuffer(file.read(math.prod(shape)), np.uint8).reshape(shape)


def read_npz(path: Path) -> Contents:
    """Keras's `x_train` and `y_train`, or MedMNIST's `train_images` and `train_labels`."""
    with zipfile.ZipFile(path) as archive:
        check_size(sum(member.file_size for member in archive.infolist()))
    with np.load(path, allow_pickle=False) as arrays:
        parts = []
        for word, split in SPLIT_WORDS.items():
            for x, y in (f"x_{word}", f"y_{word}"), (f"{word}_images", f"{word}_labels"):
                if x in arrays:
                    sites = arrays.get(f"site_{word}", arrays.get(f"writer_{word}"))
                    parts.append(Part(split, arrays[x], arrays[y], sites))
        if not any(part.split == TRAIN for part in parts):
            raise ValueError(
                f"it holds {listing(arrays)}, but needs x_train and y_train, or train_images and "
                "train_labels"
            )
        names = arrays.get("class_names")
        return parts, None if names is None else names.astype(str).tolist()


def read_leaf(files: Sequence[Path]) -> Contents:
    parts = []
    for path in files:
        split = SPLIT_WORDS.get(path.parent.name.lower(), TRAIN) if len(files) > 1 else TRAIN
        for writer, samples in json.loads(path.read_bytes())["user_data"].items():
            if samples["y"]:
                images = np.asarray(samples["x"], np.float32)
                side = math.isqrt(images.shape[1])
                images = images.reshape(len(images), side, side) if images.ndim == 2 else images
                sites = np.full(len(images), writer)
                parts.append(Part(split, as_pixels(images), np.asarray(samples["y"]), sites))
    return parts, None


def check_size(size: int) -> None:
    if size > MAX_ARRAY_BYTES:
        raise ValueError(f"it unpacks to over {MAX_ARRAY_BYTES // 10**9} GB, the limit for arrays")


@contextmanager
def _naming(origin: str) -> Iterator[None]:
    try:
        yield
    except (
        OSError, EOFError, ValueError, LookupError, TypeError, zipfile.BadZipFile, zlib.error
    ) as error:  # fmt: skip
        raise InputError(
            f"Cannot read {origin}: {error}. Copy it again if it is damaged; docs/data.md "
            "describes the formats."
        ) from None


def as_pixels(images: np.ndarray) -> Pixels:
    if images.ndim == 3:
        images = images[..., None]
    elif images.ndim == 4 and images.shape[3] not in (1, 3) and images.shape[1] in (1, 3):
        images = images.transpose(0, 2, 3, 1)
    if images.ndim != 4 or images.shape[3] not in (1, 3):
        raise ValueError(f"images have shape {images.shape}, not N×H×W or N×H×W×3")
    if images.dtype == np.uint8:
        return images
    if not (images.min() >= 0 and images.max() <= 255):
        raise ValueError("pixel values must lie in 0–255, or in 0–1 for floats")
    unit_range = images.dtype.kind in "fb" and images.max() <= 1
    return np.rint(images * 255.0 if unit_range else images).astype(np.uint8)


def _combine(
    parts: list[Part], names: Sequence[str] | None
) -> tuple[Pixels, dict[str, np.ndarray]]:
    parts = [part for part in parts if len(part.images)]
    if not parts:
        raise ValueError("it holds no images")
    for part in parts:
        if part.labels.size != len(part.images) or (
            part.sites is not None and part.sites.shape != (len(part.images),)
        ):
            raise ValueError(
                f"{len(part.images)} {SPLITS[part.split]} images need one label each, and one site "
                f"each if any; the labels have shape {part.labels.shape}"
            )
    labels = np.concatenate([part.labels.ravel() for part in parts])
    if labels.dtype.kind == "f":
        if (labels % 1 != 0).any():
            raise ValueError("labels must be whole numbers or names")
        labels = labels.astype(np.int64)
    if names is not None and labels.dtype.kind in "iu":
        if labels.min() < 0 or labels.max() >= len(names):
            raise ValueError(f"labels must lie in 0–{len(names) - 1}, one for each class name")
        labels = np.asarray(names)[labels]
    classes, labels = np.unique(labels.astype(str), return_inverse=True)
    splits = np.concatenate([np.full(len(part.images), part.split) for part in parts])
    places = np.zeros(len(splits), np.intp)
    for split in np.unique(splits):
        places[splits == split] = np.arange((splits == split).sum())
    sites = [np.full(len(p.images), "") if p.sites is None else p.sites.astype(str) for p in parts]
    return np.concatenate([as_pixels(part.images) for part in parts]), {
        "classes": np.array(classes.tolist()),
        "labels": labels,
        "splits": splits,
        "sites": np.concatenate(sites),
        "origins": np.array([f"{SPLITS[s]}:{n}" for s, n in zip(splits, places, strict=True)]),
    }
