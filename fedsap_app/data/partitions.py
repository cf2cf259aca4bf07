"""Dividing a data set among simulated clients. No image goes to two of them."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from fedsap_app.common.errors import InputError, listing
from fedsap_app.common.names import natural_order
from fedsap_app.common.seeds import derive
from fedsap_app.config.keys import MAX_CLIENTS, DataSettings
from fedsap_app.config.registry import traits_of
from fedsap_app.config.schema import DEFAULT_CLIENTS, Settings
from fedsap_app.data.groups import check_one_label_each, has_copy
from fedsap_app.data.splits import (
    assign_splits,
    copies_of_official,
    crossing_splits,
    hide_labels,
    pooled,
    without_inferred_groups,
)
from fedsap_app.data.table import PRESENT, TEST, TRAIN, UNLABELLED, VALIDATION, ImageTable, Indices

VALIDATION_PER_CLASS = 15
TEST_PER_CLASS = 40
DIRICHLET_MINIMUM = 10


def n_way(
    images: ImageTable,
    splits: Indices,
    clients: int,
    data: DataSettings,
    random: np.random.Generator,
) -> Indices:
    """Deal each client a few classes, and return each row's client, or −1.

    Updates `splits` where validation images are needed to train.
    """
    labels = images.labels
    num_classes = len(images.classes)
    if data.ways > num_classes:
        raise InputError(
            f"data.ways={data.ways}, but the data has {num_classes} classes. "
            f"Set data.ways={num_classes} or fewer, or data.partition=iid."
        )

    def count(rows: np.ndarray) -> Indices:
        return np.bincount(labels[rows], minlength=num_classes)

    # Where we drew an array's validation images ourselves, they and its training images are one
    # pool. Files keep their split, which has to stay put and respect groups.
    one_pool = images.store is not None and not (images.splits == VALIDATION).any()
    trainable = splits != TEST if one_pool else splits == TRAIN
    fewest = min(data.ways, max(2, data.ways - data.spread))
    most = max(data.ways, min(num_classes - 1, data.ways + data.spread))
    ways = random.integers(fewest, most + 1, clients)
    # Prefer draws that leave every holder of a class some validation and test images.
    capacity = np.minimum(count(splits == TRAIN) // data.shots, count(splits == TEST))
    if not _feasible(ways, capacity):
        capacity = count(trainable) // data.shots
        _check_possible(count(trainable), clients, fewest, data)
        while not _feasible(ways, capacity):
            ways[ways.argmax()] -= 1
    holds = _draw_classes(ways, capacity, random)

    owners = np.full(len(labels), -1)

    def deal(rows: Indices, holders: Indices, each: int, split: int) -> Indices:
        taken = rows[: each * len(holders)]
        owners[taken] = np.resize(holders, len(taken))
        splits[taken] = split
        return rows[len(taken) :]

    for label in np.flatnonzero(holds.any(0)):
        holders = np.flatnonzero(holds[:, label])
        train, validation, test = (
            random.permutation(np.flatnonzero(pool & (labels == label)))
            for pool in (trainable, splits == VALIDATION, splits == TEST)
        )
        spare = deal(train, holders, data.shots, TRAIN)
        deal(spare if one_pool else validation, holders, VALIDATION_PER_CLASS, VALIDATION)
        deal(test, holders, TEST_PER_CLASS, TEST)
    return owners


def _feasible(ways: Indices, capacity: Indices) -> bool:
    """Gale–Ryser: can each client get its number of distinct classes within their capacity?"""
    wanted = np.sort(ways)[::-1].cumsum()
    offered = np.minimum(capacity, np.arange(1, len(ways) + 1)[:, None]).sum(1)
    return bool((wanted <= offered).all())


def _draw_classes(ways: Indices, capacity: Indices, random: np.random.Generator) -> np.ndarray:
    """Who holds what [clients, classes], never drawing into a dead end."""
    holds = np.zeros((len(ways), len(capacity)), bool)
    capacity = capacity.copy()
    for client, wanted in enumerate(ways):
        candidates = random.permutation(np.flatnonzero(capacity > 0))
        holds[client, candidates[:wanted]] = True
        if not _feasible(ways[client + 1 :], capacity - holds[client]):
            # The classes with most left to give always keep the rest feasible.
            roomiest = candidates[np.argsort(-capacity[candidates], kind="stable")]
            holds[client] = np.isin(np.arange(len(capacity)), roomiest[:wanted])
        capacity -= holds[client]
    return holds


def _check_possible(supply: Indices, clients: int, ways: int, data: DataSettings) -> None:
    def fits(clients: int, shots: int) -> bool:
        return bool(np.minimum(supply // shots, clients).sum() >= clients * ways)

    if fits(clients, data.shots):
        return
    shots = next((k for k in range(min(data.shots, supply.max()), 0, -1) if fits(clients, k)), 0)
    fewer = next((n for n in range(clients, 0, -1) if fits(n, data.shots)), 0)
    remedies = [f"{key}={n}" for key, n in (("data.shots", shots), ("clients", fewer)) if n]
    raise InputError(
        f"clients={clients} with data.ways={data.ways} and data.shots={data.shots} need more "
        f"training images than the data has ({supply.min()} to {supply.max()} per class). The "
        f"nearest that fits: {' or '.join(remedies) or 'data.partition=iid with fewer clients'}."
    )


@dataclass(frozen=True)
class Partition:
    images: ImageTable
    names: list[str]  # The clients' stable ids.
    owners: Indices  # Each row's position in `names`, or -1.
    splits: Indices

    def rows(self, client: int) -> Indices:
        return np.flatnonzero(self.owners == client)

    def table_of(self, rows: Indices) -> ImageTable:
        """Return the table of some rows as a client has it, with their new splits."""
        return replace(
            self.images.subset(rows),
            splits=self.splits[rows],
            copied_images=int(self.has_copy[rows].sum()),
            sites_per_group=self.sites_per_group(rows),
        )

    @cached_property
    def has_copy(self) -> np.ndarray:
        return has_copy(self.images)

    def common_rows(self, per_class: int, seed: int) -> Indices:
        """The clients' validation and test images pooled, at most `per_class` of a class each."""
        order = np.random.default_rng(derive(seed, "common")).permutation(len(self.owners))
        order = order[(self.owners[order] >= 0) & np.isin(self.splits[order], (VALIDATION, TEST))]
        cells = self.images.labels[order] * 3 + self.splits[order]
        kept = [order[cells == cell][:per_class] for cell in np.unique(cells)]
        return np.sort(np.concatenate([order[:0], *kept]))

    def revealed(self) -> "Partition":
        """Every used image whose label is known, hidden or not, at one client."""
        known = (self.owners >= 0) & (self.images.labels >= 0)
        splits = np.where(self.splits == UNLABELLED, TRAIN, self.splits)
        return Partition(self.images, [""], np.where(known, 0, -1), splits)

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
        groups = self.images.groups[rows[self.splits[rows] == TEST]]
        return max(1.0, float(self._testing_clients[groups].mean())) if len(groups) else 1.0

    @cached_property
    def _testing_clients(self) -> Indices:
        groups = self.images.groups
        tested = (self.splits == TEST) & (self.owners >= 0)
        pairs = np.unique(np.column_stack([groups, self.owners])[tested], axis=0)
        return np.bincount(pairs[:, 0], minlength=groups.max() + 1)

    def _count(self, by_group: bool) -> Indices:
        images = self.images
        rows = np.flatnonzero((self.owners >= 0) & (self.splits != UNLABELLED))
        labels = images.labels[rows]
        if images.marks is not None:
            places, labels = np.nonzero(images.marks[rows] == PRESENT)
            rows = rows[places]
        cells = np.column_stack([self.owners[rows], labels, self.splits[rows], images.groups[rows]])
        cells = np.unique(cells, axis=0) if by_group else cells
        counts = np.zeros((len(self.names), len(images.classes), 3), np.intp)
        np.add.at(counts, tuple(cells.T[:3]), 1)
        return counts


def whole(images: ImageTable, name: str, settings: Settings, label_free: bool = False) -> Partition:
    """Everything to one client: a real site's own data."""
    images, splits = _split(images, settings, label_free, is_one_site=True)
    return _finished(Partition(images, [name], np.zeros(len(splits), np.intp), splits), settings)


def partition(
    images: ImageTable, settings: Settings, label_free: bool = False, nodes: int = DEFAULT_CLIENTS
) -> Partition:
    """Split the images, and divide them among the clients.

    `nodes` is the number of clients where neither the settings nor the data give one.
    """
    data = settings.data
    images, splits = _split(images, settings, label_free)
    random = np.random.default_rng(derive(settings.seed, "partition"))
    if not (label_free or data.is_multi_label):
        _check_two_classes(images, splits, data.source)
    trainable = (splits == TRAIN) | ((splits == UNLABELLED) & label_free)
    if data.partition == "natural" or (data.partition == "auto" and images.has_sites):
        users = (splits == UNLABELLED) & traits_of(settings.method).serves_unlabelled
        divided = _natural(images, splits, trainable, users, settings.clients, random)
        return _finished(divided, settings)
    clients = settings.clients or (1 if data.partition == "auto" else nodes)
    _check_can_deal(data, splits, clients, int(trainable.sum()))
    owners = _dealt(images, splits, clients, data, random)
    # From the last client down, since a short supply of labelled images starts at the first.
    bare = random.permutation(np.flatnonzero(splits == UNLABELLED))
    owners[bare] = clients - 1 - np.arange(len(bare)) % clients
    names = [str(client) for client in range(clients)]
    return _finished(Partition(images, names, owners, splits), settings)


def _check_two_classes(images: ImageTable, splits: Indices, source: str) -> None:
    names = list(images.classes.values())
    trained = np.unique(images.labels[splits == TRAIN])
    if len(names) < 2:
        raise InputError(
            f"{source} has one class, {names[0]}, and a classifier needs two. Point data.source "
            "at the folder that holds the class folders."
        )
    if len(trained) == 1:
        others = listing((name for n, name in enumerate(names) if n != trained[0]), 4)
        raise InputError(
            f"In {source}, only {names[trained[0]]} has training images, so no classifier could "
            f"learn {others}. To pool the official splits and divide all images anew, set "
            "data.test-share=0.2."
        )


def _check_can_deal(data: DataSettings, splits: Indices, clients: int, available: int) -> None:
    is_by_label = data.partition in ("n-way", "dirichlet")
    if is_by_label and data.unit == "group":
        raise InputError(
            f"data.partition={data.partition} would tear the groups of data.unit=group apart. Set "
            "data.partition=auto or iid."
        )
    if is_by_label and not (splits == TRAIN).any():
        raise InputError(
            f"data.partition={data.partition} divides by label, and {data.source} has none. Set "
            "data.partition=iid, or natural for site/unlabelled/ folders."
        )
    if data.partition != "n-way" and clients > available:
        raise InputError(
            f"clients={clients}, but the data has {available} training images. "
            f"Set clients={available} or fewer."
        )


def _dealt(
    images: ImageTable,
    splits: Indices,
    clients: int,
    data: DataSettings,
    random: np.random.Generator,
) -> Indices:
    """The client that each labelled row goes to, or −1."""
    if data.partition == "n-way":
        return n_way(images, splits, clients, data, random)
    if data.partition == "dirichlet":
        return _dirichlet(images, splits, clients, data.alpha, random)
    if data.unit == "group":
        _, firsts, groups = np.unique(images.groups, return_index=True, return_inverse=True)
        return _iid(images.labels[firsts], splits[firsts], clients, random)[groups]
    return _iid(images.labels, splits, clients, random)


def _split(
    images: ImageTable, settings: Settings, label_free: bool, is_one_site: bool = False
) -> tuple[ImageTable, Indices]:
    test_share = settings.data.test_share
    # Arrays that are dealt out to simulated clients are nobody's, and keep their exact shares.
    independent = settings.privacy.is_noisy and (is_one_site or not images.store)
    if independent and images.groups_are_inferred:
        images = without_inferred_groups(images)
    if settings.data.unit == "group" and images.has_labels:
        check_one_label_each(images, settings.data.source)
    images = pooled(images) if test_share else images
    splits = assign_splits(images, settings.seed, test_share, independent)
    can_train = (splits == TRAIN).any() or (label_free and (splits == UNLABELLED).any())
    may_be_idle = is_one_site and (independent or (splits == UNLABELLED).all())
    if not (can_train or may_be_idle):
        raise InputError(_why_nothing_trains(images, settings))
    return images, splits


def _why_nothing_trains(images: ImageTable, settings: Settings) -> str:
    if (images.splits == UNLABELLED).any():
        return (
            f"{settings.data.source} holds no labelled image to train on, which "
            f"method={settings.method} needs. Arrange some as class/image, give a table with "
            "data.labels=FILE, or set method=ssd. If folders like part_1 are the classes, set "
            "data.layout=class."
        )
    if (images.splits == TRAIN).any():
        return (
            f"Every training image in {settings.data.source} is a copy of a validation or test "
            "image, or in one group with it. Split the images by group, or give no splits."
        )
    return "The data has only validation or test images. Add a train/ folder."


def _finished(divided: Partition, settings: Settings) -> Partition:
    images = divided.images
    splits = divided.splits
    owners = divided.owners
    data = settings.data
    owners[copies_of_official(images, splits)] = -1
    owners[crossing_splits(images.groups, splits, owners >= 0)] = -1
    if data.labelled < 1:
        hide_labels(images, splits, owners, data.labelled, data.share_minimum, settings.seed)
    return divided


def _natural(
    images: ImageTable,
    splits: Indices,
    trainable: np.ndarray,
    users: np.ndarray,
    clients: int | None,
    random: np.random.Generator,
) -> Partition:
    """A site whose rows are all among `users` becomes a client that only receives a model."""
    if not images.has_sites:
        raise InputError(
            "data.partition=natural needs sites, and the data names none. Use site/class/image "
            "folders or a manifest with a site column, or set data.partition=iid."
        )
    names = sorted(set(images.sites[trainable].tolist()) - {""}, key=natural_order)
    bare = set(images.sites[users].tolist()) - {"", *images.sites[~users].tolist()}
    wanted = clients or len(names) + len(bare)
    most = min(len(names) + len(bare), MAX_CLIENTS)
    if wanted > most:
        raise InputError(
            f"clients={wanted}, but there can be {most}, one per site with training images. Set "
            f"clients={most} or fewer."
        )
    if wanted < len(names):
        names = [names[i] for i in np.sort(random.choice(len(names), wanted, replace=False))]
    names = sorted([*names, *sorted(bare)][:wanted], key=natural_order)
    position = {name: index for index, name in enumerate(names)}
    owners = np.array([position.get(site, -1) for site in images.sites.tolist()])
    return Partition(images, names, owners, splits)


def _iid(labels: Indices, splits: Indices, clients: int, random: np.random.Generator) -> Indices:
    owners = np.full(len(splits), -1)
    for split in TRAIN, VALIDATION, TEST:
        rows = random.permutation(np.flatnonzero(splits == split))
        rows = rows[np.argsort(labels[rows], kind="stable")]
        owners[rows] = np.arange(len(rows)) % clients
    return owners


def _dirichlet(
    images: ImageTable, splits: Indices, clients: int, alpha: float, random: np.random.Generator
) -> Indices:
    """Share each class out by a draw from Dir(alpha), in the same proportions in all splits."""
    supply = np.bincount(images.labels[splits == TRAIN], minlength=len(images.classes))
    shares = random.dirichlet(np.full(clients, alpha), len(supply))
    train = np.stack([_apportion(n, share) for n, share in zip(supply, shares, strict=True)])
    # Top starved clients up from the largest, instead of redrawing and hoping.
    minimum = min(DIRICHLET_MINIMUM, int(supply.sum()) // clients)
    while (sizes := train.sum(0)).min() < minimum:
        poor = int(sizes.argmin())
        rich = int(sizes.argmax())
        label = train[:, rich].argmax()
        moved = min(minimum - sizes[poor], sizes[rich] - minimum, train[label, rich])
        train[label, [poor, rich]] += moved, -moved
    owners = np.full(len(splits), -1)
    for index, counts in enumerate(train):
        for split in TRAIN, VALIDATION, TEST:
            rows = random.permutation(np.flatnonzero((images.labels == index) & (splits == split)))
            each = _apportion(len(rows), counts if counts.any() else shares[index])
            owners[rows] = np.repeat(np.arange(clients), each)
    return owners


def _apportion(total: int, weights: np.ndarray) -> Indices:
    """Whole numbers that sum to `total`, in proportion to `weights`, by largest remainder."""
    exact = total * weights / weights.sum()
    counts = np.floor(exact).astype(np.intp)
    counts[np.argsort(counts - exact, kind="stable")[: total - counts.sum()]] += 1
    return counts
