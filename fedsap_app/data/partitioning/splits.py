"""Holding out the validation and test images that a source does not name itself."""

import hashlib
from dataclasses import replace

import numpy as np

from fedsap_app.common.seeds import derive
from fedsap_app.data.dataset import TEST, TRAIN, UNLABELLED, VALIDATION, Dataset, Indices

TEST_SHARE = 0.2
VALIDATION_SHARE = 0.125  # Of what the test images leave, which makes 70/10/20.
KEPT_FOR_TRAINING = 3
FEW_COPIES = 4


def pooled(dataset: Dataset) -> Dataset:
    """Forget the official splits, as some published protocols do."""
    return replace(dataset, splits=np.where(dataset.splits == UNLABELLED, UNLABELLED, TRAIN))


def assign_splits(
    dataset: Dataset, seed: int, test_share: float | None = None, independent: bool = False
) -> Indices:
    """Each row's split. Official validation and test images stay what they are.

    Every group gets a position in [0, 1); the lowest go to test and the next to validation. A
    site's `KEPT_FOR_TRAINING` highest groups of a class are never held out. If `independent`, as
    differential privacy needs, no image or named group moves another, not even its copy.
    """
    splits = dataset.splits.copy()
    is_files = dataset.digests is not None
    positions = _by_content(dataset, seed) if is_files or independent else _by_rank(dataset, seed)
    if not independent:
        positions = _one_for_each_group(dataset, positions, test_share or TEST_SHARE)
    for rows in _rows_by(dataset.sites):
        # A site's folder has its own layout, whereas an array has one split for all its writers.
        official = dataset.splits[rows] if is_files else dataset.splits
        test_below = 0.0 if (official == TEST).any() else test_share or TEST_SHARE
        validation_share = 0.0 if (official == VALIDATION).any() else VALIDATION_SHARE
        validation_below = test_below + (1 - test_below) * validation_share
        rows = rows[dataset.splits[rows] == TRAIN]
        kept = [
            np.unique(positions[rows[same]])[-KEPT_FOR_TRAINING:]
            for same in _rows_by(dataset.labels[rows])
        ]
        # Images of one group share a position, so they are kept or held out together.
        rows = rows if independent else rows[~np.isin(positions[rows], np.concatenate([[], *kept]))]
        splits[rows[positions[rows] < validation_below]] = VALIDATION
        splits[rows[positions[rows] < test_below]] = TEST
        if is_files and not independent and test_below and TEST not in splits[rows]:
            # The draw would leave this site without any score.
            classes = _rows_by(dataset.labels[rows]) if len(rows) else []
            lowest = [positions[rows[same]].min() for same in classes]
            splits[rows[np.isin(positions[rows], lowest)]] = TEST
    if is_files and not independent:
        _follow_official_groups(dataset, splits)
    return splits


def crossing_splits(groups: Indices, splits: Indices, is_used: np.ndarray) -> np.ndarray:
    """The rows to leave out, so that no group is both trained on and held out.

    These are held-out images of a group that trains, and unlabelled ones of a group that does not.
    """
    is_held_out = np.isin(splits, (VALIDATION, TEST))
    seen = is_held_out & np.isin(groups, groups[is_used & (splits == TRAIN)])
    held_out = groups[is_used & is_held_out & ~seen]
    return np.asarray(seen | ((splits == UNLABELLED) & np.isin(groups, held_out)))


def copies_of_official(dataset: Dataset, splits: Indices) -> np.ndarray:
    """The training files that only a copy took out of training. An official split gets none."""
    if dataset.group_names is None:
        return np.zeros(len(splits), bool)
    official = dataset.groups[np.isin(dataset.splits, (VALIDATION, TEST))]
    has_moved = (dataset.splits == TRAIN) & (splits != TRAIN) & (dataset.group_names == "")
    return np.asarray(has_moved & np.isin(dataset.groups, official))


def hide_labels(
    dataset: Dataset, splits: Indices, owners: Indices, share: float, least: int, seed: int
) -> None:
    """Leave `share` of each client's training images of a class labelled, and at least `least`
    of different groups."""
    order = np.random.default_rng(derive(seed, "labelled")).permutation(len(splits))
    order = order[(splits[order] == TRAIN) & (owners[order] >= 0)]
    is_first = np.zeros(len(order), bool)
    cells = np.column_stack([owners, dataset.labels, dataset.groups])[order]
    is_first[np.unique(cells, axis=0, return_index=True)[1]] = True
    order = order[np.argsort(~is_first, kind="stable")]
    for same in _rows_by(owners[order] * len(dataset.classes) + dataset.labels[order]):
        splits[order[same[max(least, round(share * len(same))) :]]] = UNLABELLED


def _by_content(dataset: Dataset, seed: int) -> np.ndarray:
    """Positions that depend on nothing but the image, or its group: new images move no old one."""
    if dataset.store:
        images = np.load(dataset.store, mmap_mode="r")
        units = np.array([hashlib.sha256(image.tobytes()).hexdigest() for image in images])
    else:
        assert dataset.digests is not None and dataset.group_names is not None
        units = np.where(dataset.group_names == "", dataset.digests, dataset.group_names)
    return np.array([derive(seed, "split", unit) for unit in units.tolist()]) / 2**63


def _by_rank(dataset: Dataset, seed: int) -> np.ndarray:
    """Evenly spaced positions in each class, so that the shares come out exact."""
    random = np.random.default_rng(derive(seed, "split"))
    positions = np.ones(len(dataset.labels))
    train = np.flatnonzero(dataset.splits == TRAIN)
    for same in _rows_by(dataset.labels[train]):
        offset = 0.5 + 1e-3 * random.random()  # No two classes share a position.
        positions[train[same]] = (random.permutation(len(same)) + offset) / len(same)
    return positions


def _one_for_each_group(dataset: Dataset, positions: np.ndarray, test_below: float) -> np.ndarray:
    """A group takes the position of its first row, which the content decides.

    A few copies of a file are tested if any would be by itself, so that a test image stays one
    when its copy is added. That rule would test nearly every long burst, so it ends there.
    """
    groups, shared = dataset.groups, positions.copy()
    candidates = np.flatnonzero((np.bincount(groups)[groups] > 1) & (dataset.splits == TRAIN))
    for same in _rows_by(groups[candidates]) if len(candidates) else ():
        own = positions[rows := candidates[same]]
        is_few = dataset.digests is not None and len(set(own)) <= FEW_COPIES
        shared[rows] = own.min() if is_few and own.min() < test_below else own[0]
    return shared


def _follow_official_groups(dataset: Dataset, splits: Indices) -> None:
    """A group with an official validation or test image goes there whole."""
    groups, official = dataset.groups, dataset.splits
    for split in VALIDATION, TEST:
        splits[np.isin(groups, groups[official == split]) & (official != UNLABELLED)] = split


def _rows_by(values: np.ndarray) -> list[Indices]:
    order = np.argsort(values, kind="stable")
    return np.split(order, np.unique(values[order], return_index=True)[1][1:])
