"""Sources that hold images as arrays: digits, idx files, `.npz`, LEAF's JSON and the Hub's sets."""

import gzip
import json
import math
import re
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.metadata import distribution
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from fedsap_app.common.errors import InputError, listing
from fedsap_app.common.machine import hub_remedy
from fedsap_app.data.pixels import conform
from fedsap_app.data.table import NO_LABEL, SPLIT_WORDS, TEST, TRAIN, UNLABELLED, Pixels

MAX_ARRAY_BYTES = 8 * 10**9
IDX_IMAGES = re.compile(r"(train|t10k|test)-images[-.]idx3-ubyte(\.gz)?$")
PREFIX = "hf:"
NAMES = {
    "mnist": "ylecun/mnist",
    "fashion-mnist": "zalando-datasets/fashion_mnist",
    "femnist": "flwrlabs/femnist",
    "cifar10": "uoft-cs/cifar10",
    "cifar100": "uoft-cs/cifar100",
}
LABEL_COLUMNS = ("fine_label", "character", "label", "labels")
SITE_COLUMNS = ("writer_id", "site")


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
    """Read the digits from scikit-learn's file, since importing it takes seconds."""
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
                    images = arrays[x]
                    labels = arrays[y]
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


def hub_id(source: str) -> str | None:
    """The repository that `source` names, if it names one."""
    if source.startswith(PREFIX):
        return source.removeprefix(PREFIX)
    for name, repository in NAMES.items():
        spelt = source.lower().replace("-", "").replace("_", "")
        if source == repository or spelt == name.replace("-", ""):
            return repository
    return None


def read_hub(repository: str) -> Contents:
    import datasets
    import huggingface_hub.constants
    from flwr_datasets import FederatedDataset
    from flwr_datasets.common import telemetry

    # Each of these would report the load, flwr-datasets with the folder's path. They read their
    # environment variables at import, which may be long past.
    telemetry.FLWR_TELEMETRY_ENABLED = "0"
    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False
    huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY = True
    splits: dict[str, Any] = {}

    def keep(loaded: Any) -> Any:
        splits.update(loaded)
        return loaded

    try:
        # Our own partitions keep a client's three splits alike, so none is asked for here.
        FederatedDataset(
            dataset=repository, partitioners={}, shuffle=False, preprocessor=keep
        ).load_split("train")
    except Exception as error:  # The Hub's clients raise many unrelated types.
        remedy = hub_remedy(error, "set data.source to a local copy")
        raise InputError(f"Cannot load the data set {repository}. {remedy}") from None
    return _contents(splits)


def _contents(splits: dict[str, Any]) -> Contents:
    features = splits["train"].features
    first = splits["train"][0]
    image, label, site = _columns(features)
    if isinstance(first[label], list):
        raise ValueError(f"its rows have several labels in {label}, and FedSAP needs one each")
    size = first[image].size
    images = sum(map(len, splits.values()))
    names = getattr(features[label], "names", None)
    parts = []
    # Stored runs know an image by its row, so `dev` comes after the others.
    for word in sorted(splits, key="dev".__eq__):
        labels = np.asarray(splits[word].select_columns(label)[:][label])
        # −1 marks a missing label, unless it is a class like any other, beside 1 say.
        bare = (labels == NO_LABEL) & bool(names or (labels == NO_LABEL).all())
        kinds = {UNLABELLED: bare}
        kinds = {SPLIT_WORDS[word]: ~bare} | kinds if word in SPLIT_WORDS else kinds
        for kind, chosen in kinds.items():
            for rows in splits[word].select(np.flatnonzero(chosen)).iter(4096):
                pixels = _stacked(rows[image], size)
                check_size(images * pixels[0].nbytes)
                sites = np.asarray(rows[site]) if site else None
                parts.append(Part(kind, pixels, np.asarray(rows[label]), sites))
    return Contents(parts, names, [word for word in splits if word not in SPLIT_WORDS])


def _columns(features: dict[str, Any]) -> tuple[str, str, str | None]:
    """Find the columns of the images, the labels and the sites."""
    image = next((name for name, kind in features.items() if type(kind).__name__ == "Image"), None)
    label = next((name for name in LABEL_COLUMNS if name in features), None)
    if image is None or label is None:
        raise ValueError(
            f"it needs an image column and one of {', '.join(LABEL_COLUMNS)}, but has "
            + listing(features)
        )
    return image, label, next((name for name in SITE_COLUMNS if name in features), None)


def _stacked(pictures: list[Image.Image], size: tuple[int, int]) -> np.ndarray:
    """Stack the pictures, in colour if any has colour.

    Deep values stay as they are, for the source's window.
    """
    if any(picture.mode.startswith(("I", "F")) for picture in pictures):
        deep = (each.convert("F").resize(size, Image.Resampling.BILINEAR) for each in pictures)
        return np.stack([np.asarray(each) for each in deep])
    channels = 1 if all(picture.mode in ("1", "L") for picture in pictures) else 3
    return np.stack([conform(picture, (size[1], size[0], channels)) for picture in pictures])
