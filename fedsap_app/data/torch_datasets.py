"""Turning a torch `Dataset` for each client into a source that any engine can read."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils.data import Dataset, IterableDataset, Subset

from fedsap_app.common.errors import InputError, listing
from fedsap_app.common.files import replacing
from fedsap_app.data.pixels import conform
from fedsap_app.data.sources.arrays import MAX_ARRAY_BYTES, as_pixels

Datasets = Mapping[str, Dataset[Any]] | Sequence[Dataset[Any]]


def save_datasets(
    path: str | Path,
    train: Datasets,
    validation: Datasets | None = None,
    test: Datasets | None = None,
    classes: Sequence[str] | None = None,
) -> dict[str, str]:
    """Write the clients' (image, label) pairs to a `.npz` file, and return the settings to use it.

    A number as a label is named by its own data set's `classes`, or else by `classes`.
    Raises `InputError` if the images do not fit together.

        run(overrides=save_datasets("sites.npz", {"north": first, "south": second}))
    """
    path = Path(path).expanduser().absolute()
    if path.suffix != ".npz":
        raise InputError(f"Cannot save data sets as {path}. Give a name that ends in .npz.")
    given = {"train": train, "val": validation, "test": test}
    splits = {word: _by_client(each) for word, each in given.items() if each is not None}
    _check_splits(splits, classes)
    arrays: dict[str, Any] = {}
    shape = None
    size = 0
    for word, datasets in splits.items():
        rows: list[tuple[np.ndarray, str, str]] = []
        for client, dataset in datasets.items():
            before = len(rows)
            names = _names(dataset, classes)
            for index, item in enumerate(_items(dataset)):
                try:
                    image = _pixels(item[0])
                    label = _label(item[1], names)
                    shape = shape or image.shape
                    if image.shape != shape:
                        raise ValueError(f"it is {image.shape}, not {shape}; resize all alike")
                except (ValueError, TypeError, LookupError) as error:
                    raise InputError(
                        f"Item {index} of {client}'s {word} set: {error}. Each item must be an "
                        "(image, label) pair, without Normalize: set data.mean and data.std."
                    ) from None
                if (size := size + image.nbytes) > MAX_ARRAY_BYTES:
                    raise InputError("The images exceed 8 GB, the limit for arrays. Use folders.")
                rows.append((image, label, client))
            if word == "train" and len(rows) == before:
                raise InputError(f"{client}'s train set is empty. Leave that client out.")
        for name, column in zip(("x", "y", "site"), zip(*rows, strict=True), strict=False):
            arrays[f"{name}_{word}"] = np.array(column)
    with replacing(path) as scratch:
        np.savez(scratch, allow_pickle=False, **arrays)
    return {"data.source": str(path), "data.partition": "natural"}


def _by_client(datasets: Datasets) -> dict[str, Dataset[Any]]:
    if not isinstance(datasets, Mapping | list | tuple) or not datasets:
        raise InputError("Give one data set per client: {'north': dataset, ...}, or a list.")
    pairs = datasets.items() if isinstance(datasets, Mapping) else enumerate(datasets)
    return {str(client): dataset for client, dataset in pairs}


def _items(dataset: Any) -> Any:
    is_stream = isinstance(dataset, IterableDataset)
    return dataset if is_stream else (dataset[index] for index in range(len(dataset)))


def _names(dataset: Any, classes: Sequence[str] | None) -> Sequence[str] | None:
    """Return a data set's own class names.

    Each `ImageFolder` numbers its own folders, so numbers alone could mix classes up.
    """
    while isinstance(dataset, Subset):
        dataset = dataset.dataset
    return getattr(dataset, "classes", classes)


def _label(label: Any, names: Sequence[str] | None) -> str:
    if isinstance(label, str):
        return label
    number = np.asarray(label).item()
    if number != int(number) or number < 0 or (names and number >= len(names)):
        raise ValueError(f"its label {number} is not the number of a class")
    return str(names[int(number)] if names else int(number))


def _pixels(image: Any) -> np.ndarray:
    if isinstance(image, Image.Image):
        return conform(image, (image.height, image.width, 1 if image.mode in ("1", "L") else 3))
    array = image.numpy(force=True) if isinstance(image, torch.Tensor) else np.asarray(image)
    if array.dtype.kind == "f" and not (array.min() >= 0 and array.max() <= 1):
        raise ValueError("its pixels are floats outside 0–1")
    pixels: np.ndarray = as_pixels(array[None])[0]
    return pixels


def _check_splits(splits: Mapping[str, Mapping[str, Any]], classes: Sequence[str] | None) -> None:
    named = {bool(_names(d, classes)) for each in splits.values() for d in each.values()}
    if len(named) > 1:
        raise InputError("Only some data sets name their classes. Give classes=[...] for all.")
    for word, datasets in splits.items():
        if set(datasets) != set(splits["train"]):
            raise InputError(f"Give a {word} set for each of {listing(splits['train'])}, or none.")
