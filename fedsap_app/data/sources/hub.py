"""Data sets on the Hugging Face Hub, or saved in its format, through flwr-datasets."""

from typing import Any

import numpy as np
from PIL import Image

from fedsap_app.common.errors import InputError, listing
from fedsap_app.common.network import hub_remedy
from fedsap_app.data.pixels import conform
from fedsap_app.data.sources.arrays import Contents, Part, check_size
from fedsap_app.data.table import NO_LABEL, SPLIT_WORDS, UNLABELLED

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
        remedy = hub_remedy(error, "set data.source to a local copy")
        raise InputError(f"Cannot load the data set {repository}. {remedy}") from None
    return _contents(splits)


def _contents(splits: dict[str, Any]) -> Contents:
    features, first = splits["train"].features, splits["train"][0]
    image, label, site = _columns(features)
    if isinstance(first[label], list):
        raise ValueError(f"its rows have several labels in {label}, and FedSAP needs one each")
    size, images = first[image].size, sum(map(len, splits.values()))
    names, parts = getattr(features[label], "names", None), []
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
    """Those of the images, the labels and the sites."""
    image = next((name for name, kind in features.items() if type(kind).__name__ == "Image"), None)
    label = next((name for name in LABEL_COLUMNS if name in features), None)
    if image is None or label is None:
        raise ValueError(
            f"it needs an image column and one of {', '.join(LABEL_COLUMNS)}, but has "
            + listing(features)
        )
    return image, label, next((name for name in SITE_COLUMNS if name in features), None)


def _stacked(pictures: list[Image.Image], size: tuple[int, int]) -> np.ndarray:
    """In colour if any has colour. Deep values stay as they are, for the source's window."""
    if any(picture.mode.startswith(("I", "F")) for picture in pictures):
        deep = (each.convert("F").resize(size, Image.Resampling.BILINEAR) for each in pictures)
        return np.stack([np.asarray(each) for each in deep])
    channels = 1 if all(picture.mode in ("1", "L") for picture in pictures) else 3
    return np.stack([conform(picture, (size[1], size[0], channels)) for picture in pictures])
