"""Data sets on the Hugging Face Hub, or saved in its format, through flwr-datasets."""

from typing import Any

import numpy as np

from fedsap_app.common.errors import InputError
from fedsap_app.data.dataset import SPLIT_WORDS
from fedsap_app.data.pixels import conform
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
    from flwr_datasets import FederatedDataset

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
        raise ValueError(f"it needs an image column and one of {', '.join(LABEL_COLUMNS)}")
    first = splits["train"][0][image]
    shape = (first.height, first.width, 1 if first.mode in ("1", "L") else 3)
    check_size(sum(map(len, splits.values())) * int(np.prod(shape)))
    parts = [
        Part(
            SPLIT_WORDS[word],
            np.stack([conform(picture, shape) for picture in rows[image]]),
            np.asarray(rows[label]),
            np.asarray(rows[site]) if site else None,
        )
        for word, split in splits.items()
        if word in SPLIT_WORDS
        for rows in split.iter(batch_size=4096)
    ]
    return parts, getattr(features[label], "names", None)
