"""The n-way k-shot partition of FedProto's protocol."""

import numpy as np

from fedsap_app.common.errors import InputError
from fedsap_app.config.schema import DataSettings
from fedsap_app.data.table import TEST, TRAIN, VALIDATION, ImageTable, Indices

VALIDATION_PER_CLASS = 15
TEST_PER_CLASS = 40


def n_way(
    images: ImageTable,
    splits: Indices,
    clients: int,
    data: DataSettings,
    random: np.random.Generator,
) -> Indices:
    """Each row's client, or -1. Updates `splits` where validation images are needed to train."""
    labels, num_classes = images.labels, len(images.classes)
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
    remedies = [f"data.shots={shots}"] * bool(shots) + [f"clients={fewer}"] * bool(fewer)
    raise InputError(
        f"clients={clients} with data.ways={data.ways} and data.shots={data.shots} need more "
        f"training images than the data has ({supply.min()} to {supply.max()} per class). The "
        f"nearest that fits: {' or '.join(remedies) or 'data.partition=iid with fewer clients'}."
    )
