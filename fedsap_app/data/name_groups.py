"""Finding groups in file names: a part that repeats, among images that look alike.

A running number repeats too, from class to class, but its images are no more alike than any others.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from functools import lru_cache
from pathlib import PurePath
from typing import NamedTuple

import numpy as np

from fedsap_app.data.formats.files import split_name
from fedsap_app.data.table import Indices

PEOPLE = {"patient", "pat", "pt", "subject", "subj", "participant", "person", "donor", "mrn"}
RUNS, RUN_LENGTH = 20, 200  # Of many files, so many stretches of neighbouring names are examined.
FEWEST_REPEATED, LEAST_SHARE = 4, 0.1  # The values that repeat, and the images that have those.
FEWEST_GROUPS = 10  # With fewer, each may as well be a camera or a kind.
MOST_PAIRS, RIVALS = 400, 10
NEARLY_AS_MANY = 0.85
ALIKE = 0.65  # The chance that an image is nearer to one of its group than to another of its class.
CERTAINTY = 4.0  # In standard errors.
Looks = Callable[[Indices], Sequence[np.ndarray]]  # Some descriptions [rows, any] of those rows.


class NamePart(NamedTuple):
    """The fields `start` to `stop` of a name. With `is_cut`, the last ends at its first number."""

    start: int
    stop: int | None
    is_cut: bool = False

    def of(self, path: str | PurePath) -> str:
        """This part of a file's name. It is empty if the name has no such part."""
        fields = list(_fields(str(path))[self.start : self.stop])
        if fields and self.is_cut:
            fields[-1] = re.sub(r"(\D*\d+).*", r"\1", fields[-1])
        return "_".join(fields)


PREFIXES = [
    NamePart(0, -1),
    *(NamePart(0, stop, is_cut) for stop in range(6, 0, -1) for is_cut in (False, True)),
]
SINGLE_FIELDS = [*(NamePart(start, start + 1) for start in range(1, 5)), NamePart(-1, None)]


class Finding(NamedTuple):
    part: NamePart
    is_certain: bool


@lru_cache(maxsize=2 * RUNS * RUN_LENGTH)
def _fields(path: str) -> tuple[str, ...]:
    stem = split_name(path.rpartition("/")[2])[0]
    return tuple(re.findall(r"[^\W_]+", stem.casefold()))


def part_that_gives(paths: Sequence[str], groups: Indices) -> NamePart | None:
    """The part of the names that tells these groups apart within each folder, if one does."""
    rows = _sample(paths)
    folders = [paths[row].rpartition("/")[0] for row in rows]
    wanted = list(zip(folders, groups[rows].tolist(), strict=True))
    if len(set(wanted)) in (len(set(folders)), len(wanted)):
        return None
    for part in [*reversed(PREFIXES), *SINGLE_FIELDS]:
        found = [(folder, part.of(paths[row])) for folder, row in zip(folders, rows, strict=True)]
        if len(set(found)) == len(set(wanted)) == len(set(zip(found, wanted, strict=True))):
            return part
    return None


def names_repeat(paths: Sequence[PurePath]) -> bool:
    """Whether the names begin with several ids of people or parts, each of which repeats."""
    for part in PREFIXES:
        counts = Counter(map(part.of, paths))
        if len(counts) > 1 and min(counts.values()) > 1 and all(map(_names_a_case, counts)):
            return True
    return False


def find_name_groups(
    paths: Sequence[str], sites: Sequence[str], labels: Indices, looks: Looks
) -> Finding | None:
    """The part of the names that marks the widest groups, if any does."""
    rows = _sample(paths)
    sample = _Sample(
        [paths[row] for row in rows],
        [(sites[row], int(labels[row])) for row in rows],
        lambda: looks(rows),
    )
    return sample.widest(PREFIXES) or sample.widest(SINGLE_FIELDS)


def _sample(paths: Sequence[str]) -> Indices:
    order = np.argsort([path.rpartition("/")[2] for path in paths], kind="stable")
    return np.concatenate([run[:RUN_LENGTH] for run in np.array_split(order, RUNS)])


class _Sample:
    """Some files, each with its cell, which is its site and its class."""

    def __init__(
        self,
        paths: list[str],
        cells: list[tuple[str, int]],
        looks: Callable[[], Sequence[np.ndarray]],
    ) -> None:
        self.paths, self.cells, self.looks = paths, cells, lru_cache(looks)
        self.by_cell = defaultdict(list)
        for row, cell in enumerate(cells):
            self.by_cell[cell].append(row)

    def widest(self, parts: list[NamePart]) -> Finding | None:
        """A wider part has to show likeness beyond what the narrower one explains."""
        keys = {part: tuple(part.of(path) for path in self.paths) for part in parts}
        distinct = {values: part for part, values in keys.items()}
        best, narrower = None, tuple(self.paths)
        for values in sorted(distinct, key=lambda values: -len(set(values))):
            found = self._judge(distinct[values], values, narrower)
            if best and len(set(values)) > NEARLY_AS_MANY * len(set(narrower)):
                found = found or Finding(distinct[values], best.is_certain)  # Too few to judge.
            if found and (found.is_certain or not (best and best.is_certain)):
                best, narrower = found, values
        return best

    def _judge(
        self, part: NamePart, keys: Sequence[str], narrower: Sequence[str]
    ) -> Finding | None:
        members = defaultdict(list)
        for row, key in enumerate(keys):
            members[self.cells[row][0], key].append(row)
        repeated = {k: rows for (_, k), rows in members.items() if k and len(rows) > 1}
        sets = [rows for (_, key), rows in members.items() if key and len(rows) > 1]
        if len(sets) < FEWEST_REPEATED or sum(map(len, sets)) < LEAST_SHARE * len(keys):
            return None
        is_many = len(members) >= max(FEWEST_GROUPS, 3 * len(self.by_cell))
        if 2 * sum(map(_names_a_person, repeated)) > len(repeated):
            return Finding(part, is_many)
        # A few values that every class has, such as exposures, cannot give a label away.
        is_pure = 2 * sum(len({self.cells[r] for r in rows}) == 1 for rows in sets) > len(sets)
        if not (is_many or is_pure) or not self._look_alike(sets, keys, narrower):
            return None
        are_ids = 2 * sum(bool(re.search(r"\d", key)) for key in repeated) > len(repeated)
        return Finding(part, is_many and are_ids)

    def _look_alike(
        self, sets: list[list[int]], keys: Sequence[str], narrower: Sequence[str]
    ) -> bool:
        """Whether two images of a set are nearer than the first and others of the second's cell."""
        random, trials = np.random.default_rng(0), []
        for turn in range(min(MOST_PAIRS, 10 * len(sets))):
            rows = sets[turn * len(sets) // min(MOST_PAIRS, 10 * len(sets))]
            first, second = (rows[n] for n in random.choice(len(rows), 2, replace=False))
            cell = self.by_cell[self.cells[second]]
            drawn = (cell[n] for n in random.integers(len(cell), size=RIVALS))
            rivals = [row for row in drawn if keys[row] != keys[first]]
            if rivals and narrower[first] != narrower[second]:
                trials.append((min(first, second), max(first, second), first, second, rivals))
        pairs = {trial[:2]: trial[2:] for trial in trials}.values()
        if len(pairs) < 2 * FEWEST_REPEATED:
            return False
        least = max(ALIKE, 0.5 + CERTAINTY * 0.3 / len(pairs) ** 0.5)
        return any(np.mean([_wins(each, *pair) for pair in pairs]) > least for each in self.looks())


def _wins(looks: np.ndarray, first: int, second: int, rivals: list[int]) -> float:
    """The share of `rivals` that are further from the first image than the second is."""
    near, *others = np.abs(looks[[second, *rivals]] - looks[first]).sum(1)
    return float(np.mean(np.sign(np.subtract(others, near))) + 1) / 2


def _subject_of(key: str) -> str:
    """`patient` for `patient017` and `left_patient_id_17`."""
    found = re.search(r"([^\W\d_]+?)(?:_?id)?_?\d+$", key)
    return found[1] if found else ""


def _names_a_person(key: str) -> bool:
    return _subject_of(key) in PEOPLE


def _names_a_case(key: str) -> bool:
    return _subject_of(key) in {*PEOPLE, "part", "case", "item", "sample", "specimen", "unit"}
