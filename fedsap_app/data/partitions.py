"""Dividing a data set among simulated clients. No image goes to two of them."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fedsap_app.config.schema import DEFAULT_CLIENTS, MAX_CLIENTS, Settings
from fedsap_app.data.dataset import TEST, TRAIN, VALIDATION, Dataset, Indices
from fedsap_app.data.nway import n_way
from fedsap_app.data.splits import assign_splits, pooled
from fedsap_app.errors import InputError
from fedsap_app.names import natural_order
from fedsap_app.seeds import derive

DIRICHLET_MINIMUM = 10


@dataclass(frozen=True)
class Partition:
    dataset: Dataset
    names: list[str]  # The clients' stable ids.
    owners: Indices  # Each row's position in `names`, or -1.
    splits: Indices

    def rows(self, client: int) -> Indices:
        return np.flatnonzero(self.owners == client)

    def common_rows(self, per_class: int, seed: int) -> Indices:
        """The clients' validation and test images pooled, at most `per_class` of a class each."""
        order = np.random.default_rng(derive(seed, "common")).permutation(len(self.owners))
        order = order[(self.owners[order] >= 0) & (self.splits[order] != TRAIN)]
        cells = self.dataset.labels[order] * 3 + self.splits[order]
        kept = [order[cells == cell][:per_class] for cell in np.unique(cells)]
        return np.sort(np.concatenate([order[:0], *kept]))

    @cached_property
    def counts(self) -> Indices:
        """Images by [client, class, split]."""
        counts = np.zeros((len(self.names), len(self.dataset.classes), 3), np.intp)
        used = self.owners >= 0
        np.add.at(counts, (self.owners[used], self.dataset.labels[used], self.splits[used]), 1)
        return counts


def whole(dataset: Dataset, name: str, seed: int, test_share: float | None = None) -> Partition:
    """Everything to one client: a real site's own data."""
    dataset = pooled(dataset) if test_share else dataset
    splits = assign_splits(dataset, seed, test_share)
    if not (splits == TRAIN).any():
        raise InputError("The data has only validation or test images. Add a train/ folder.")
    return Partition(dataset, [name], np.zeros(len(splits), np.intp), splits)


def partition(dataset: Dataset, settings: Settings, nodes: int = DEFAULT_CLIENTS) -> Partition:
    """`nodes` is the number of clients where neither the settings nor the data give one."""
    data, clients = settings.data, settings.clients
    undivided = whole(dataset, "", settings.seed, data.test_share)
    dataset, splits = undivided.dataset, undivided.splits
    random = np.random.default_rng(derive(settings.seed, "partition"))
    if len(dataset.classes) < 2:
        raise InputError(
            f"{data.source} has one class, {next(iter(dataset.classes.values()))}, and a "
            "classifier needs two. Point data.source at the folder that holds the class folders."
        )
    if data.partition == "natural" or (data.partition == "auto" and dataset.has_sites):
        return _natural(dataset, splits, clients, random)
    clients = clients or (1 if data.partition == "auto" else nodes)
    available = int((splits == TRAIN).sum())
    if data.partition == "n-way":
        owners = n_way(dataset, splits, clients, data, random)
    elif clients > available:
        raise InputError(
            f"clients={clients}, but the data has {available} training images. "
            f"Set clients={available} or fewer."
        )
    elif data.partition == "dirichlet":
        owners = _dirichlet(dataset, splits, clients, data.alpha, random)
    else:
        owners = _iid(dataset, splits, clients, random)
    return Partition(dataset, [str(client) for client in range(clients)], owners, splits)


def _natural(
    dataset: Dataset, splits: Indices, clients: int | None, random: np.random.Generator
) -> Partition:
    if not dataset.has_sites:
        raise InputError(
            "data.partition=natural needs sites, and the data names none. Use site/class/image "
            "folders or a manifest with a site column, or set data.partition=iid."
        )
    names = sorted(set(dataset.sites[splits == TRAIN].tolist()) - {""}, key=natural_order)
    most = min(len(names), MAX_CLIENTS)
    if (clients or len(names)) > most:
        raise InputError(
            f"clients={clients or len(names)}, but there can be {most}, one per site with "
            f"training images. Set clients={most} or fewer."
        )
    if clients:
        names = [names[i] for i in np.sort(random.choice(len(names), clients, replace=False))]
    position = {name: index for index, name in enumerate(names)}
    owners = np.array([position.get(site, -1) for site in dataset.sites.tolist()])
    return Partition(dataset, names, owners, splits)


def _iid(dataset: Dataset, splits: Indices, clients: int, random: np.random.Generator) -> Indices:
    owners = np.empty(len(splits), np.intp)
    for split in TRAIN, VALIDATION, TEST:
        rows = random.permutation(np.flatnonzero(splits == split))
        rows = rows[np.argsort(dataset.labels[rows], kind="stable")]
        owners[rows] = np.arange(len(rows)) % clients
    return owners


def _dirichlet(
    dataset: Dataset, splits: Indices, clients: int, alpha: float, random: np.random.Generator
) -> Indices:
    """Each class is shared out by a draw from Dir(alpha), in the same proportions in all splits."""
    supply = np.bincount(dataset.labels[splits == TRAIN], minlength=len(dataset.classes))
    shares = random.dirichlet(np.full(clients, alpha), len(supply))
    train = np.stack([_apportion(n, share) for n, share in zip(supply, shares, strict=True)])
    # Top starved clients up from the largest, instead of redrawing and hoping.
    minimum = min(DIRICHLET_MINIMUM, int(supply.sum()) // clients)
    while (sizes := train.sum(0)).min() < minimum:
        poor, rich = int(sizes.argmin()), int(sizes.argmax())
        label = train[:, rich].argmax()
        moved = min(minimum - sizes[poor], sizes[rich] - minimum, train[label, rich])
        train[label, [poor, rich]] += moved, -moved
    owners = np.empty(len(splits), np.intp)
    for index, counts in enumerate(train):
        for split in TRAIN, VALIDATION, TEST:
            rows = random.permutation(np.flatnonzero((dataset.labels == index) & (splits == split)))
            each = _apportion(len(rows), counts if counts.any() else shares[index])
            owners[rows] = np.repeat(np.arange(clients), each)
    return owners


def _apportion(total: int, weights: np.ndarray) -> Indices:
    """Whole numbers that sum to `total`, in proportion to `weights`, by largest remainder."""
    exact = total * weights / weights.sum()
    counts = np.floor(exact).astype(np.intp)
    counts[np.argsort(counts - exact, kind="stable")[: total - counts.sum()]] += 1
    return counts
