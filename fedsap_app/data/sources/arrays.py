"""Sources that hold images as arrays: scikit-learn's digits, idx files, `.npz` and LEAF JSON."""

import gzip
import json
import math
import re
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.metadata import distribution
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fedsap_app.common.errors import listing
from fedsap_app.data.table import SPLIT_WORDS, TEST, TRAIN, Pixels

MAX_ARRAY_BYTES = 8 * 10**9
IDX_IMAGES = re.compile(r"(train|t10k|test)-images[-.]idx3-ubyte(\.gz)?$")


@dataclass(frozen=True)
class Part:
    """One official split of a source, as it was stored."""

    split: int  # The labels of `UNLABELLED` are ignored.
    images: np.ndarray
    labels: np.ndarray
    sites: np.ndarray | None = None


class Contents(NamedTuple):
    parts: list[Part]
    class_names: Sequence[str] | None = None
    unused: Sequence[str] = ()  # The splits whose names mean nothing to us.


def read_digits() -> Contents:
    """From scikit-learn's file, since importing it takes seconds."""
    path = distribution("scikit-learn").locate_file("sklearn/datasets/data/digits.csv.gz")
    rows = np.loadtxt(str(path), delimiter=",")
    return Contents([Part(TRAIN, rows[:, :-1].reshape(-1, 8, 8) / 16, rows[:, -1].astype(int))])


def read_idx(image_files: Sequence[Path]) -> Contents:
    parts = {}
    for path in image_files:  # A file that is there both packed and unpacked counts once.
        split = TRAIN if "train-images" in path.name else TEST
        parts[split] = Part(split, _idx_array(path), _idx_array(idx_labels(path)))
    return Contents([parts[split] for split in sorted(parts)])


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
                    images, labels = arrays[x], arrays[y]
                    if labels.ndim and len(images) != images.shape[-1] == len(labels):
                        images = np.moveaxis(images, -1, 0)  # As MATLAB has them.
                    parts.append(Part(split, images, labels, sites))
        if not any(part.split == TRAIN for part in parts):
            raise ValueError(
                f"it holds {listing(arrays)}, but needs x_train and y_train, or train_images and "
                "train_labels"
            )
        names = arrays.get("class_names")
        return Contents(parts, None if names is None else names.astype(str).tolist())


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
                parts.append(Part(split, images, np.asarray(samples["y"]), sites))
    return Contents(parts)


def check_size(size: int) -> None:
    if size > MAX_ARRAY_BYTES:
        raise ValueError(f"it unpacks to over {MAX_ARRAY_BYTES // 10**9} GB, the limit for arrays")


def channels_last(images: np.ndarray) -> np.ndarray:
    if images.ndim == 3:
        images = images[..., None]
    elif images.ndim == 4 and images.shape[3] not in (1, 3) and images.shape[1] in (1, 3):
        images = images.transpose(0, 2, 3, 1)
    if images.ndim != 4 or images.shape[3] not in (1, 3) or not all(images.shape[1:]):
        raise ValueError(f"images have shape {images.shape}, not N×H×W or N×H×W×3")
    if images.dtype.kind not in "biuf":
        raise ValueError(f"images hold {images.dtype}, not numbers")
    return images


def as_pixels(images: np.ndarray) -> Pixels:
    """Arrays in 0–255, or floats in 0–1."""
    images = channels_last(images)
    if images.dtype == np.uint8:
        return images
    if not (images.min() >= 0 and images.max() <= 255):
        raise ValueError("pixel values must lie in 0–255, or in 0–1 for floats")
    unit_range = images.dtype.kind in "fb" and images.max() <= 1
    return np.rint(images * 255.0 if unit_range else images).astype(np.uint8)
