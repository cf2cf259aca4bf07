"""Holding out the validation and test images that a source does not name itself."""

import hashlib
from dataclasses import replace

import numpy as np

from fedsap_app.common.seeds import derive
from fedsap_app.data.groups import units_of
from fedsap_app.data.table import TEST, TRAIN, UNLABELLED, VALIDATION, ImageTable, Indices

TEST_SHARE = 0.2
VALIDATION_SHARE = 0.125  # Of what the test images leave, which makes 70/10/20.
KEPT_FOR_TRAINING = 3
FEW_COPIES = 4


def pooled(images: ImageTable) -> ImageTable:
    """Forget the official splits, as some published protocols do."""
    return replace(images, splits=np.where(images.splits == UNLABELLED, UNLABELLED, TRAIN))


def assign_splits(
    images: ImageTable, seed: int, test_share: float | None = None, independent: bool = False
) -> Indices:
    """Return each row's split. Official validation and test images stay what they are.

    Every group gets a position in [0, 1); the lowest go to test and the next to validation. A
    site's `KEPT_FOR_TRAINING` highest groups of a class are never held out. If `independent`, as
    differential privacy needs, no image or named group moves another, not even its copy.
    """
    splits = images.splits.copy()
    is_files = images.store is None
    positions = _by_content(images, seed) if is_files or independent else _by_rank(images, seed)
    if not independent:
        positions = _one_for_each_group(images, positions, test_share or TEST_SHARE)
    for rows in _rows_by(images.sites):
        # A site's folder has its own layout, whereas an array has one split for all its writers.
        official = images.splits[rows] if is_files else images.splits
        test_below = 0.0 if (official == TEST).any() else test_share or TEST_SHARE
        validation_share = 0.0 if (official == VALIDATION).any() else VALIDATION_SHARE
        rows = rows[images.splits[rows] == TRAIN]
        rows = rows if independent else _without_the_kept(rows, positions, images.labels)
        splits[rows[positions[rows] < test_below + (1 - test_below) * validation_share]] = (
            VALIDATION
        )
        splits[rows[positions[rows] < test_below]] = TEST
        if is_files and not independent and test_below and TEST not in splits[rows]:
            splits[_lowest_of_each_class(rows, positions, images.labels)] = TEST
    if is_files and not independent:
        _follow_official_groups(images, splits)
    return splits


def _without_the_kept(rows: Indices, positions: np.ndarray, labels: Indices) -> Indices:
    """Images of one group share a position, so they are kept or held out together."""
    by_class = (np.unique(positions[rows[same]]) for same in _rows_by(labels[rows]))
    kept = np.concatenate([[], *(each[-KEPT_FOR_TRAINING:] for each in by_class)])
    return rows[~np.isin(positions[rows], kept)]


def _lowest_of_each_class(rows: Indices, positions: np.ndarray, labels: Indices) -> Indices:
    """The rows to test at a site that the draw would leave without any score."""
    lowest = [positions[rows[same]].min() for same in _rows_by(labels[rows]) if len(same)]
    return rows[np.isin(positions[rows], lowest)]


def without_inferred_groups(images: ImageTable) -> ImageTable:
    """Forget the groups that were found from the file names.

    For differential privacy, under which no image may decide what another belongs with.
    """
    names = np.full(len(images), "")
    units = units_of(names, images.sites, images.refs)
    note = (
        "privacy.epsilon protects each image by itself, since the groups were inferred. To protect "
        "whole groups, name them in a table or a pattern."
    )
    return replace(images, group_names=names, units=units, notes=(*images.notes, note))


def crossing_splits(groups: Indices, splits: Indices, is_used: np.ndarray) -> np.ndarray:
    """The rows to leave out, so that no group is both trained on and held out.

    These are held-out images of a group that trains, and unlabelled ones of a group that does not.
    """
    is_held_out = np.isin(splits, (VALIDATION, TEST))
    seen = is_held_out & np.isin(groups, groups[is_used & (splits == TRAIN)])
    held_out = groups[is_used & is_held_out & ~seen]
    return np.asarray(seen | ((splits == UNLABELLED) & np.isin(groups, held_out)))


def copies_of_official(images: ImageTable, splits: Indices) -> np.ndarray:
    """The training files that only a copy took out of training. An official split gets none."""
    if images.store:
        return np.zeros(len(splits), bool)
    official = images.groups[np.isin(images.splits, (VALIDATION, TEST))]
    has_moved = (images.splits == TRAIN) & (splits != TRAIN) & (images.group_names == "")
    return np.asarray(has_moved & np.isin(images.groups, official))


def hide_labels(
    images: ImageTable, splits: Indices, owners: Indices, share: float, least: int, seed: int
) -> None:
    """Leave `share` of each client's training images of a class labelled, and at least `least`
    of different groups."""
    order = np.random.default_rng(derive(seed, "labelled")).permutation(len(splits))
    order = order[(splits[order] == TRAIN) & (owners[order] >= 0)]
    is_first = np.zeros(len(order), bool)
    cells = np.column_stack([owners, images.labels, images.groups])[order]
    is_first[np.unique(cells, axis=0, return_index=True)[1]] = True
    order = order[np.argsort(~is_first, kind="stable")]
    for same in _rows_by(owners[order] * len(images.classes) + images.labels[order]):
        splits[order[same[max(least, round(share * len(same))) :]]] = UNLABELLED


def _by_content(images: ImageTable, seed: int) -> np.ndarray:
    """Positions that depend on nothing but the image, or its group: new images move no old one."""
    if images.store:
        pixels = np.load(images.store, mmap_mode="r")
        units = np.array([hashlib.sha256(image.tobytes()).hexdigest() for image in pixels])
    else:
        units = np.where(images.group_names == "", images.refs, images.group_names)
    return np.array([derive(seed, "split", unit) for unit in units.tolist()]) / 2**63


def _by_rank(images: ImageTable, seed: int) -> np.ndarray:
    """Evenly spaced positions in each class, so that the shares come out exact."""
    random = np.random.default_rng(derive(seed, "split"))
    positions = np.ones(len(images.labels))
    train = np.flatnonzero(images.splits == TRAIN)
    for same in _rows_by(images.labels[train]):
        offset = 0.5 + 1e-3 * random.random()  # No two classes share a position.
        positions[train[same]] = (random.permutation(len(same)) + offset) / len(same)
    return positions


def _one_for_each_group(images: ImageTable, positions: np.ndarray, test_below: float) -> np.ndarray:
    """Give each group the position of its first row, which the content decides.

    A few copies of a file are tested if any would be by itself, so that a test image stays one
    when its copy is added. That rule would test nearly every long burst, so it ends there.
    """
    groups = images.groups
    shared = positions.copy()
    candidates = np.flatnonzero((np.bincount(groups)[groups] > 1) & (images.splits == TRAIN))
    for same in _rows_by(groups[candidates]) if len(candidates) else ():
        rows = candidates[same]
        own = positions[rows]
        is_few = images.store is None and len(set(own)) <= FEW_COPIES
        shared[rows] = own.min() if is_few and own.min() < test_below else own[0]
    return shared


def _follow_official_groups(images: ImageTable, splits: Indices) -> None:
    """Move a group that has an official validation or test image there, whole."""
    groups = images.groups
    official = images.splits
    for split in VALIDATION, TEST:
        splits[np.isin(groups, groups[official == split]) & (official != UNLABELLED)] = split


def _rows_by(values: np.ndarray) -> list[Indices]:
    order = np.argsort(values, kind="stable")
    return np.split(order, np.unique(values[order], return_index=True)[1][1:])
