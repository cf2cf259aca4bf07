"""Data sets on the Hugging Face Hub, or saved in its format, through flwr-datasets."""

from typing import Any

import numpy as np
from PIL import Image

from fedsap_app.common.errors import InputError, listing
from fedsap_app.data.dataset import NO_LABEL, SPLIT_WORDS, UNLABELLED
from fedsap_app.data.pixels import Shape, conform
from fedsap_app.data.sources.arrays import Contents, Part, check_size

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
        raise InputError(
            f"Cannot load the data set {repository}: {str(error).splitlines()[0]} Check the name "
            "and the connection to huggingface.co, or set data.source to a local copy."
        ) from None
    features = splits["train"].features
    image = next((name for name, kind in features.items() if type(kind).__name__ == "Image"), None)
    label = next((name for name in LABEL_COLUMNS if name in features), None)
    site = next((name for name in SITE_COLUMNS if name in features), None)
    if image is None or label is None:
        raise ValueError(
            f"it needs an image column and one of {', '.join(LABEL_COLUMNS)}, but has "
            + listing(features)
        )
    first = splits["train"][0][image]
    is_deep = first.mode.startswith(("I", "F"))
    shape = (first.height, first.width, 1 if is_deep or first.mode in ("1", "L") else 3)
    check_size(sum(map(len, splits.values())) * int(np.prod(shape)) * (4 if is_deep else 1))
    names, parts = getattr(features[label], "names", None), []
    if isinstance(splits["train"][0][label], list):
        raise ValueError(f"its rows have several labels in {label}, and FedSAP needs one each")
    for word, split in splits.items():
        labels = np.asarray(split.select_columns(label)[:][label])
        # −1 marks a missing label, unless it is a class like any other, beside 1 say.
        bare = (labels == NO_LABEL) & bool(names or (labels == NO_LABEL).all())
        for kind, chosen in (SPLIT_WORDS.get(word), ~bare), (UNLABELLED, bare):
            for rows in split.select(np.flatnonzero(chosen)).iter(4096) if kind is not None else ():
                images = np.stack([_array(picture, shape, is_deep) for picture in rows[image]])
                sites = np.asarray(rows[site]) if site else None
                parts.append(Part(kind, images, np.asarray(rows[label]), sites))  # type: ignore[arg-type]
    return parts, names


def _array(picture: Image.Image, shape: Shape, is_deep: bool) -> np.ndarray:
    """Deep values stay as they are, for the source's window."""
    if is_deep:
        return np.asarray(picture.convert("F").resize(shape[1::-1], Image.Resampling.BILINEAR))
    return conform(picture, shape)
