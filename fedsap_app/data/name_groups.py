"""Finding groups in file names: a part that repeats, among images that look alike.

A running number repeats too, from class to class, but its images are no more alike than any others.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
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
MOST_SCHEMES = 3
Cell = tuple[str, int]  # A site and a class.
Looks = Callable[[Indices], Sequence[np.ndarray]]  # Some descriptions [rows, any] of those rows.


class NamePart(NamedTuple):
    """The fields `start` to `stop` of a name. With `is_cut`, the last ends at its first number."""

    start: int
    stop: int | None
    is_cut: bool = False

    def of(self, path: str | PurePath) -> str:
        """Return this part of a file's name. It is empty if the name has no such part."""
        fields = list(_fields(str(path))[self.start : self.stop])
        if fields and self.is_cut:
            fields[-1] = re.sub(r"(\D*\d+).*", r"\1", fields[-1])
        return "_".join(fields)


PREFIXES = [
    NamePart(0, -1),
    *(NamePart(0, stop, is_cut) for stop in range(6, 0, -1) for is_cut in (False, True)),
]
SINGLE_FIELDS = [*(NamePart(start, start + 1) for start in range(1, 5)), NamePart(-1, None)]


class NameGroups(NamedTuple):
    names: list[str]  # Each file's group, or an empty string.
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
    paths: Sequence[str], cells: Sequence[Cell], looks: Looks
) -> NameGroups | None:
    """The widest groups that the paths mark, if they mark any."""
    if names := _folders_of_people(paths, cells) or _names_shared_by_sites(paths, cells):
        return NameGroups(names, True)
    names = [""] * len(paths)
    rows = list(range(len(paths)))
    for _ in range(MOST_SCHEMES):  # Files from several origins are named in several ways.
        sample = np.array(rows)[_sample([paths[row] for row in rows])]
        judged = _Sample(
            [paths[r] for r in sample], [cells[r] for r in sample], partial(looks, sample)
        )
        if not (verdict := judged.widest(PREFIXES) or judged.widest(SINGLE_FIELDS)):
            break
        if not verdict.is_certain:
            return (
                NameGroups(names, True)
                if any(names)
                else NameGroups([*map(verdict.part.of, paths)], False)
            )
        for row in rows:
            names[row] = verdict.name_of(paths[row])
        rows = [row for row in rows if not names[row]]
        if not rows:
            break
    return NameGroups(names, True) if any(names) else None


def _folders_of_people(paths: Sequence[str], cells: Sequence[Cell]) -> list[str]:
    """Return each file's folder like `patient17`, if those are many and hold most files."""
    people = {}
    for folder in {path.rpartition("/")[0] for path in paths}:
        own = filter(
            _names_a_person, ("_".join(_fields(f"{name}.png")) for name in folder.split("/"))
        )
        people[folder] = [*own, ""][0]
    names = [people[path.rpartition("/")[0]] for path in paths]
    is_usual = 2 * sum(map(bool, names)) > len(names)
    is_many = len(set(names)) >= FEWEST_GROUPS
    return names if is_usual and is_many and _divide_cells(names, cells) else []


def _divide_cells(keys: Sequence[str], cells: Sequence[Cell]) -> bool:
    """Whether the keys say more than which site or class a file is of."""
    return len(set(zip(keys, cells, strict=True))) >= 1.5 * len(set(cells))


def _names_shared_by_sites(paths: Sequence[str], cells: Sequence[Cell]) -> list[str]:
    """The whole names, if most are ids that another site has too, in the same class."""
    if len({site for site, _ in cells}) < 2:
        return []
    names = ["_".join(_fields(path)) for path in paths]
    sites = Counter((name, label) for name, (_, label) in set(zip(names, cells, strict=True)))
    ids = [
        n
        for (name, _), n in sites.items()
        if re.search("[1-9][0-9]{3}", name) or _names_a_person(name)
    ]
    return names if 2 * sum(count for count in ids if count > 1) > len(paths) else []


def _sample(paths: Sequence[str]) -> Indices:
    order = np.argsort([path.rpartition("/")[2] for path in paths], kind="stable")
    return np.concatenate([run[:RUN_LENGTH] for run in np.array_split(order, RUNS)])


class _Verdict(NamedTuple):
    part: NamePart
    is_certain: bool
    names_people: bool = False
    is_within_class: bool = False  # Each class numbers its own groups.

    def name_of(self, path: str) -> str:
        """The file's group. It is empty if the file is named in another way than most."""
        key = self.part.of(path)
        if not (_names_a_person(key) if self.names_people else re.search(r"\d", key)):
            return ""
        return f"{path.split('/')[-2]}/{key}" if self.is_within_class else key


class _Sample:
    """Some files, each with its cell."""

    def __init__(
        self, paths: list[str], cells: list[Cell], looks: Callable[[], Sequence[np.ndarray]]
    ) -> None:
        self.paths = paths
        self.cells = cells
        self.looks = lru_cache(looks)
        self.by_cell = defaultdict(list)
        for row, cell in enumerate(cells):
            self.by_cell[cell].append(row)

    def widest(self, parts: list[NamePart]) -> _Verdict | None:
        """Return the widest of these parts that marks groups.

        A wider part has to show likeness beyond what the narrower one explains.
        """
        distinct = {tuple(part.of(path) for path in self.paths): part for part in parts}
        best = None
        narrower = tuple(self.paths)
        for keys in sorted(distinct, key=lambda keys: -len(set(keys))):
            found = self._judge(distinct[keys], keys, narrower)
            if best and len(set(keys)) > NEARLY_AS_MANY * len(set(narrower)):
                found = found or best._replace(part=distinct[keys])  # Too few to judge.
            if found and (found.is_certain or not (best and best.is_certain)):
                best = found
                narrower = keys
        return best

    def _judge(
        self, part: NamePart, keys: Sequence[str], narrower: Sequence[str]
    ) -> _Verdict | None:
        repeated = [key for key, count in Counter(filter(None, keys)).items() if count > 1]
        sets = self._sets(keys)
        is_many = len(set(keys)) >= max(
            FEWEST_GROUPS, 3 * len({label for _, label in self.by_cell})
        )
        if len(repeated) < FEWEST_REPEATED or not _divide_cells(keys, self.cells):
            return None
        if 2 * sum(map(_names_a_person, repeated)) > len(repeated):
            return _Verdict(part, is_many, names_people=True)
        if sum(map(len, sets)) < LEAST_SHARE * len(keys):
            return None
        # A few values that every class has, such as exposures, cannot give a label away.
        is_mixed = len(sets) > 1.5 * len(repeated)
        is_numbering = all(re.fullmatch(r"(\D+_)?\d+", key) for key in repeated)
        if (is_mixed and not (is_many or is_numbering)) or not self._look_alike(
            sets, keys, narrower
        ):
            return None
        are_ids = 2 * sum(bool(re.search(r"\d", key)) for key in repeated) > len(repeated)
        if is_mixed and not is_many:
            return _Verdict(part, len(sets) >= FEWEST_GROUPS, is_within_class=True)
        return _Verdict(part, is_many and are_ids)

    def _sets(self, keys: Sequence[str]) -> list[list[int]]:
        """The files that share a key and a cell, where those are several."""
        members = defaultdict(list)
        for row, key in enumerate(keys):
            members[self.cells[row], key].append(row)
        return [rows for (_, key), rows in members.items() if key and len(rows) > 1]

    def _look_alike(
        self, sets: list[list[int]], keys: Sequence[str], narrower: Sequence[str]
    ) -> bool:
        """Whether two images of a set are nearer than the first and others of the second's cell."""
        random = np.random.default_rng(0)
        trials = []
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
    """Return `patient` for `patient017` and `left_patient_id_17`."""
    found = re.search(r"([^\W\d_]+?)(?:_?id)?_?\d+$", key)
    return found[1] if found else ""


def _names_a_person(key: str) -> bool:
    return _subject_of(key) in PEOPLE


def _names_a_case(key: str) -> bool:
    return _subject_of(key) in {*PEOPLE, "part", "case", "item", "sample", "specimen", "unit"}
