"""Dividing a data set among simulated clients. No image goes to two of them."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fedsap_app.common.errors import InputError
from fedsap_app.common.names import natural_order
from fedsap_app.common.seeds import derive
from fedsap_app.config.registry import traits_of
from fedsap_app.config.schema import DEFAULT_CLIENTS, MAX_CLIENTS, Settings
from fedsap_app.data.dataset import TEST, TRAIN, UNLABELLED, VALIDATION, Dataset, Indices
from fedsap_app.data.groups import check_one_label_each
from fedsap_app.data.marks import PRESENT
from fedsap_app.data.partitioning.nway import n_way
from fedsap_app.data.partitioning.splits import (
    assign_splits,
    copies_of_official,
    crossing_splits,
    hide_labels,
    pooled,
)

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
        order = order[(self.owners[order] >= 0) & np.isin(self.splits[order], (VALIDATION, TEST))]
        cells = self.dataset.labels[order] * 3 + self.splits[order]
        kept = [order[cells == cell][:per_class] for cell in np.unique(cells)]
        return np.sort(np.concatenate([order[:0], *kept]))

    def revealed(self) -> "Partition":
        """Every used image whose label is known, hidden or not, at one client."""
        known = (self.owners >= 0) & (self.dataset.labels >= 0)
        splits = np.where(self.splits == UNLABELLED, TRAIN, self.splits)
        return Partition(self.dataset, [""], np.where(known, 0, -1), splits)

    @cached_property
    def counts(self) -> Indices:
        """Labelled images by [client, class, split]. One with several labels counts for each."""
        return self._count(by_group=False)

    @cached_property
    def group_counts(self) -> Indices:
        """The same for groups."""
        return self._count(by_group=True)

    def sites_per_group(self, rows: Indices) -> float:
        """How many clients have test images of the same group, over the test images in `rows`."""
        groups = self.dataset.groups[rows[self.splits[rows] == TEST]]
        return max(1.0, float(self._testing_clients[groups].mean())) if len(groups) else 1.0

    @cached_property
    def _testing_clients(self) -> Indices:
        groups, tested = self.dataset.groups, (self.splits == TEST) & (self.owners >= 0)
        pairs = np.unique(np.column_stack([groups, self.owners])[tested], axis=0)
        return np.bincount(pairs[:, 0], minlength=groups.max() + 1)

    def _count(self, by_group: bool) -> Indices:
        dataset = self.dataset
        rows = np.flatnonzero((self.owners >= 0) & (self.splits != UNLABELLED))
        labels = dataset.labels[rows]
        if dataset.marks is not None:
            places, labels = np.nonzero(dataset.marks[rows] == PRESENT)
            rows = rows[places]
        cells = np.column_stack(
            [self.owners[rows], labels, self.splits[rows], dataset.groups[rows]]
        )
        cells = np.unique(cells, axis=0) if by_group else cells
        counts = np.zeros((len(self.names), len(dataset.classes), 3), np.intp)
        np.add.at(counts, tuple(cells.T[:3]), 1)
        return counts


def whole(dataset: Dataset, name: str, settings: Settings, label_free: bool = False) -> Partition:
    """Everything to one client: a real site's own data."""
    dataset, splits = _split(dataset, settings, label_free, is_one_site=True)
    return _finished(Partition(dataset, [name], np.zeros(len(splits), np.intp), splits), settings)


def partition(
    dataset: Dataset, settings: Settings, label_free: bool = False, nodes: int = DEFAULT_CLIENTS
) -> Partition:
    """`nodes` is the number of clients where neither the settings nor the data give one."""
    data, clients = settings.data, settings.clients
    dataset, splits = _split(dataset, settings, label_free)
    random = np.random.default_rng(derive(settings.seed, "partition"))
    if len(dataset.classes) < 2 and not (label_free or data.is_multi_label):
        raise InputError(
            f"{data.source} has one class, {next(iter(dataset.classes.values()))}, and a "
            "classifier needs two. Point data.source at the folder that holds the class folders."
        )
    trainable = (splits == TRAIN) | ((splits == UNLABELLED) & label_free)
    if data.partition == "natural" or (data.partition == "auto" and dataset.has_sites):
        users = (splits == UNLABELLED) & traits_of(settings.method).serves_unlabelled
        return _finished(_natural(dataset, splits, trainable, users, clients, random), settings)
    if data.unit == "group" and data.partition in ("n-way", "dirichlet"):
        raise InputError(
            f"data.partition={data.partition} would tear the groups of data.unit=group apart. Set "
            "data.partition=auto or iid."
        )
    clients = clients or (1 if data.partition == "auto" else nodes)
    available = int(trainable.sum())
    if data.partition in ("n-way", "dirichlet") and not (splits == TRAIN).any():
        raise InputError(
            f"data.partition={data.partition} divides by label, and {data.source} has none. Set "
            "data.partition=iid, or natural for site/unlabelled/ folders."
        )
    if data.partition == "n-way":
        owners = n_way(dataset, splits, clients, data, random)
    elif clients > available:
        raise InputError(
            f"clients={clients}, but the data has {available} training images. "
            f"Set clients={available} or fewer."
        )
    elif data.partition == "dirichlet":
        owners = _dirichlet(dataset, splits, clients, data.alpha, random)
    elif data.unit == "group":
        _, firsts, groups = np.unique(dataset.groups, return_index=True, return_inverse=True)
        owners = _iid(dataset.labels[firsts], splits[firsts], clients, random)[groups]
    else:
        owners = _iid(dataset.labels, splits, clients, random)
    # From the last client down, since a short supply of labelled images starts at the first.
    bare = random.permutation(np.flatnonzero(splits == UNLABELLED))
    owners[bare] = clients - 1 - np.arange(len(bare)) % clients
    names = [str(client) for client in range(clients)]
    return _finished(Partition(dataset, names, owners, splits), settings)


def _split(
    dataset: Dataset, settings: Settings, label_free: bool, is_one_site: bool = False
) -> tuple[Dataset, Indices]:
    test_share = settings.data.test_share
    if settings.data.unit == "group" and (dataset.splits != UNLABELLED).any():
        check_one_label_each(dataset, settings.data.source)
    dataset = pooled(dataset) if test_share else dataset
    # Arrays that are dealt out to simulated clients are nobody's, and keep their exact shares.
    independent = settings.privacy.epsilon is not None and (is_one_site or not dataset.store)
    splits = assign_splits(dataset, settings.seed, test_share, independent)
    bare = (splits == UNLABELLED).any()
    if (splits == TRAIN).any() or (bare and label_free):
        return dataset, splits
    if is_one_site and (independent or (splits == UNLABELLED).all()):
        return dataset, splits
    if bare:
        raise InputError(
            f"{settings.data.source} holds no labelled image to train on, which "
            f"method={settings.method} needs. Arrange some as class/image, give a table with "
            "data.labels=FILE, or set method=ssd. If folders like part_1 are the classes, set "
            "data.layout=class."
        )
    if (dataset.splits == TRAIN).any():
        raise InputError(
            f"Every training image in {settings.data.source} is a copy of a validation or test "
            "image, or in one group with it. Split the images by group, or give no splits."
        )
    raise InputError("The data has only validation or test images. Add a train/ folder.")


def _finished(divided: Partition, settings: Settings) -> Partition:
    dataset, splits, owners, data = divided.dataset, divided.splits, divided.owners, settings.data
    owners[copies_of_official(dataset, splits)] = -1
    owners[crossing_splits(dataset.groups, splits, owners >= 0)] = -1
    if data.labelled < 1:
        hide_labels(dataset, splits, owners, data.labelled, data.share_minimum, settings.seed)
    return divided


def _natural(
    dataset: Dataset,
    splits: Indices,
    trainable: np.ndarray,
    users: np.ndarray,
    clients: int | None,
    random: np.random.Generator,
) -> Partition:
    """A site whose rows are all among `users` becomes a client that only receives a model."""
    if not dataset.has_sites:
        raise InputError(
            "data.partition=natural needs sites, and the data names none. Use site/class/image "
            "folders or a manifest with a site column, or set data.partition=iid."
        )
    names = sorted(set(dataset.sites[trainable].tolist()) - {""}, key=natural_order)
    bare = set(dataset.sites[users].tolist()) - {"", *dataset.sites[~users].tolist()}
    wanted, most = clients or len(names) + len(bare), min(len(names) + len(bare), MAX_CLIENTS)
    if wanted > most:
        raise InputError(
            f"clients={wanted}, but there can be {most}, one per site with training images. Set "
            f"clients={most} or fewer."
        )
    if wanted < len(names):
        names = [names[i] for i in np.sort(random.choice(len(names), wanted, replace=False))]
    names = sorted([*names, *sorted(bare)][:wanted], key=natural_order)
    position = {name: index for index, name in enumerate(names)}
    owners = np.array([position.get(site, -1) for site in dataset.sites.tolist()])
    return Partition(dataset, names, owners, splits)


def _iid(labels: Indices, splits: Indices, clients: int, random: np.random.Generator) -> Indices:
    owners = np.full(len(splits), -1)
    for split in TRAIN, VALIDATION, TEST:
        rows = random.permutation(np.flatnonzero(splits == split))
        rows = rows[np.argsort(labels[rows], kind="stable")]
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
    owners = np.full(len(splits), -1)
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
