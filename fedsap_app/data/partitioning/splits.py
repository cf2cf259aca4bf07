"""Holding out the validation and test images that a source does not name itself."""

import hashlib
from dataclasses import replace

import numpy as np

from fedsap_app.common.seeds import derive
from fedsap_app.data.dataset import TEST, TRAIN, UNLABELLED, VALIDATION, Dataset, Indices

TEST_SHARE = 0.2
VALIDATION_SHARE = 0.125  # Of what the test images leave, which makes 70/10/20.
KEPT_FOR_TRAINING = 3


def pooled(dataset: Dataset) -> Dataset:
    """Forget the official splits, as some published protocols do."""
    return replace(dataset, splits=np.where(dataset.splits == UNLABELLED, UNLABELLED, TRAIN))


def assign_splits(
    dataset: Dataset, seed: int, test_share: float | None = None, independent: bool = False
) -> Indices:
    """Each row's split. Official validation and test images stay what they are.

    Every training image gets a position in [0, 1); the lowest go to test and the next to
    validation. A site's `KEPT_FOR_TRAINING` highest images of a class are never held out.
    If `independent`, as differential privacy needs, no image or group moves another.
    """
    splits = dataset.splits.copy()
    is_files = dataset.digests is not None
    positions = _by_content(dataset, seed) if is_files or independent else _by_rank(dataset, seed)
    for rows in _rows_by(dataset.sites):
        # A site's folder has its own layout, whereas an array has one split for all its writers.
        official = dataset.splits[rows] if is_files else dataset.splits
        test_below = 0.0 if (official == TEST).any() else test_share or TEST_SHARE
        validation_share = 0.0 if (official == VALIDATION).any() else VALIDATION_SHARE
        validation_below = test_below + (1 - test_below) * validation_share
        rows = rows[dataset.splits[rows] == TRAIN]
        kept = [
            np.sort(positions[rows[same]])[-KEPT_FOR_TRAINING:]
            for same in _rows_by(dataset.labels[rows])
        ]
        # Images of one group share a position, so they are kept or held out together.
        rows = rows if independent else rows[~np.isin(positions[rows], np.concatenate([[], *kept]))]
        splits[rows[positions[rows] < validation_below]] = VALIDATION
        splits[rows[positions[rows] < test_below]] = TEST
    if not independent:
        _follow_official_groups(dataset, splits)
    return splits


def shows_held_out_group(dataset: Dataset, splits: Indices) -> np.ndarray:
    """Which unlabelled images belong to a group, such as a patient, that is held out."""
    leaking = np.zeros(len(splits), bool)
    if dataset.groups is not None:
        for rows in _rows_by(dataset.sites):
            groups = dataset.groups[rows]
            held_out = groups[np.isin(splits[rows], (VALIDATION, TEST)) & (groups != "")]
            leaking[rows] = np.isin(groups, held_out) & (splits[rows] == UNLABELLED)
    return leaking


def hide_labels(
    dataset: Dataset, splits: Indices, owners: Indices, share: float, least: int, seed: int
) -> None:
    """Leave `share` of each client's training images of a class labelled, and `least` at least."""
    order = np.random.default_rng(derive(seed, "labelled")).permutation(len(splits))
    order = order[(splits[order] == TRAIN) & (owners[order] >= 0)]
    for same in _rows_by(owners[order] * len(dataset.classes) + dataset.labels[order]):
        splits[order[same[max(least, round(share * len(same))) :]]] = UNLABELLED


def _by_content(dataset: Dataset, seed: int) -> np.ndarray:
    """Positions that depend on nothing but the image, or its group: new images move no old one."""
    if dataset.store:
        images = np.load(dataset.store, mmap_mode="r")
        units = np.array([hashlib.sha256(image.tobytes()).hexdigest() for image in images])
    else:
        assert dataset.digests is not None and dataset.groups is not None
        units = np.where(dataset.groups == "", dataset.digests, dataset.groups)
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


def _follow_official_groups(dataset: Dataset, splits: Indices) -> None:
    """A group with an official validation or test image goes there whole."""
    if dataset.groups is None:
        return
    for rows in _rows_by(dataset.sites):
        groups, official = dataset.groups[rows], dataset.splits[rows]
        for split in VALIDATION, TEST:
            named = groups[(official == split) & (groups != "")]
            splits[rows[np.isin(groups, named) & (official != UNLABELLED)]] = split


def _rows_by(values: np.ndarray) -> list[Indices]:
    order = np.argsort(values, kind="stable")
    return np.split(order, np.unique(values[order], return_index=True)[1][1:])
