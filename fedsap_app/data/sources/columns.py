"""Recognising what a table's columns hold, and finding the image that a cell means."""

import os
import re
import shlex
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import product
from pathlib import Path

from fedsap_app.common.errors import InputError, listing
from fedsap_app.common.names import fold, unescaped
from fedsap_app.data.formats.files import split_name
from fedsap_app.data.names import whole_number
from fedsap_app.data.sources.classes import ONE_HOT, UNCERTAIN, read_names
from fedsap_app.data.sources.entries import Listing, Tree, walk
from fedsap_app.data.sources.masks import (
    OCCASIONS,
    PEOPLE,
    Masks,
    find_masks,
    named_split,
    without_structure,
    words_of,
)
from fedsap_app.data.sources.tables import Table
from fedsap_app.data.table import SPLIT_WORDS, TRAIN

Key = tuple[str, ...]
MOST_RIVALS = 200  # Beyond that a cell is ambiguous, without a look at each.
SAMPLED_ROWS = 200
FEWEST_VALUES = 6  # Of a column of groups. With fewer, a `sequence` is as likely to be T1 or T2.
HINTS = {  # In order of preference.
    "label": "label labels class classes classid target dx diagnosis category breed species"
    " finding",
    "site": "site center centre hospital institution clinic domain client lab location",
}
IDENTIFIERS = {"id", "ids", "uid", "no", "nr", "num", "number", "name", "code", "key", "barcode"}
FILLERS = {"instance", "anon", "anonymous", "anonymised", "anonymized", "unique", "index", "idx"}
# By themselves these can name a measurement or a kind, so they count only with an identifier.
NEED_AN_IDENTIFIER = {"pat", "pt", "eye", "volume", "scan", "lesion", "biopsy", "visit"}


class Locator:
    def __init__(self, root: Path, exclude: Sequence[str] = (), tree: Tree | None = None) -> None:
        self.root = root
        self.exclude = exclude
        self._tree = tree
        self._indexes: dict[bool, dict[Key, list[Path]]] = {}

    @cached_property
    def tree(self) -> Tree:
        return self._tree or walk(self.root, self.exclude)

    @cached_property
    def masks(self) -> Masks:
        return find_masks(self.tree)

    @cached_property
    def images(self) -> list[Path]:
        masks = self.masks.files
        return (
            [path for path in self.tree.images if path not in masks] if masks else self.tree.images
        )

    @cached_property
    def splits(self) -> dict[Path, int]:
        """The split of each folder like `train/` or `test_images/`, if one is for training."""
        found = {}
        for parts, plain in without_structure({*map(self.tree.folders_of, self.images)}).items():
            if splits := [SPLIT_WORDS[name] for name in map(fold, plain) if name in SPLIT_WORDS]:
                found[self.root.joinpath(*parts)] = splits[0]
        return found if TRAIN in found.values() else {}

    def exact(self, written: str, folder: Path) -> Path | None:
        """Allows for Windows' backslashes, and for macOS storing accents apart from letters."""
        text = written.replace("\\", "/")
        forms = (unicodedata.normalize(form, text) for form in ("NFC", "NFD"))
        for spelling in dict.fromkeys((written, unescaped(written), text, *forms)):
            for base in dict.fromkeys((folder, self.root)):
                if os.path.isfile(path := base / spelling):  # noqa: PTH113 (never raises)
                    return path
        return None

    def search(self, written: str, folder: Path, split: int | None = None) -> list[Path]:
        """The images whose path ends like `written`, give or take its extension and leading zeros.

        Of several, those below `folder` come first, and then those in a folder of that `split`.
        """
        found, ending = self._by_name(written, folder)
        if len(found) > MOST_RIVALS:
            return found
        if ending:
            found = [path for path in found if _same_format(split_name(path.name)[1], ending)]
        found = [path for path in found if path.is_relative_to(folder)] or found
        if split is None:
            return found
        return [path for path in found if split_of(self.tree.folders_of(path)) == split] or found

    def _by_name(self, written: str, folder: Path) -> tuple[list[Path], str]:
        """The images that fit the longest stretch of a path, and the path's extension."""
        names = whole_number(written).replace("\\", "/").split("/")
        parts = [name for name in names if name not in ("", ".", "..")] or [""]
        parts[-1], ending = split_name(parts[-1])
        # A path from its author's machine starts with folders that are not here.
        is_absolute = bool(re.match(r"/|\w+:[/\\]", written))
        stretches = [parts[n:] for n in range(max(1, len(parts) - 1 + is_absolute))]
        if folder.is_relative_to(self.root):
            stretches.insert(0, [self.root.name, *folder.relative_to(self.root).parts, *parts])
        for stretch, zeros in product(stretches, (True, False)):
            if paths := self._index(zeros).get(_key(stretch, zeros)):
                return paths, ending
        return [], ending

    def find(self, written: str, folder: Path, split: int | None = None) -> list[Path]:
        exact = self.exact(written, folder) if written else None
        return [exact] if exact else self.search(written, folder, split)

    def _index(self, zeros: bool) -> dict[Key, list[Path]]:
        if zeros not in self._indexes:
            index = self._indexes[zeros] = defaultdict(list)
            for path in self.images:
                stem = split_name(path.name)[0]
                key = _key([self.root.name, *self.tree.folders_of(path), stem], zeros)
                for start in range(len(key)):
                    index[key[start:]].append(path)
        return self._indexes[zeros]


def split_of(names: Sequence[str]) -> int | None:
    """The split that the first such name speaks of."""
    return next((SPLIT_WORDS[found[0]] for name in names if (found := named_split(name))), None)


def _key(parts: Sequence[str], zeros: bool) -> Key:
    return tuple(fold(p) if zeros else re.sub(r"(?<!\d)0+(?=\d)", "", fold(p)) for p in parts)


def _same_format(first: str, second: str) -> bool:
    spellings = {".jpeg": ".jpg", ".tiff": ".tif"}
    return spellings.get(first.lower(), first.lower()) == spellings.get(second, second)


def image_column(table: Table, locator: Locator) -> int | None:
    """The column of which most cells name images. Row numbers can too, so a name counts more."""
    rows = table.rows[:: len(table.rows) // SAMPLED_ROWS + 1]
    folder = table.path.parent

    def merit(column: int) -> tuple[bool, bool, int]:
        cells = {row[column] for _, row in rows} - {""}
        hits = sum(bool(locator.find(c, folder)) for c in cells)
        enough = 2 * hits > min(len(rows), len(rows) * len(locator.images) / len(table.rows))
        return enough, any(not cell.isdecimal() for cell in cells), hits

    merits = {n: merit(n) for n, title in enumerate(table.header[:100]) if title and rows}
    best = max(merits, key=lambda column: merits[column], default=None)
    return best if best is not None and merits[best][0] else None


def guess_template(table: Table, locator: Locator) -> str | None:
    """Guess a path that is made of several cells, by matching one image's numbers to columns."""
    if not locator.images:
        return None
    pieces = re.split(r"([0-9]+)", locator.images[-1].relative_to(locator.root).as_posix())
    numbers = [piece.lstrip("0") for piece in pieces[1::2]]
    rows = (
        dict(zip((c.lstrip("0") for c in row), table.header, strict=False)) for _, row in table.rows
    )
    if not (numbers and (titles := next((r for r in rows if set(numbers) <= set(r)), None))):
        return None
    pieces[1::2] = [f"{{{titles[number]}}}" for number in numbers]
    return "".join(pieces) if all(titles[number] for number in numbers) else None


def guess_columns(table: Table, image: int | None) -> dict[str, list[int]]:
    """Guess the columns for each role, given the column of `image` names.

    Any of the `candidates` could be the label, and the `flags` could be several labels.
    """
    rows = table.rows[:: len(table.rows) // 5000 + 1]
    columns = [n for n, title in enumerate(table.header) if n != image and title]
    values = {n: {fold(row[n]) for _, row in rows} - {""} for n in columns}
    roles = {"path": [] if image is None else [image]}
    titles = table.header if table.has_titles or image else table.header[:2]
    for role in "split", "label", "site", "group":
        roles[role] = _columns_for(role, titles if role in HINTS else table.header, values)[:1]
        values = {n: seen for n, seen in values.items() if n not in roles[role]}
    return roles | _untitled_labels(table, values, roles["label"])


def _columns_for(role: str, titles: list[str], values: dict[int, set[str]]) -> list[int]:
    """The columns that could have a role, the likeliest first."""
    if role == "split":
        return [n for n, seen in values.items() if seen and seen <= set(SPLIT_WORDS)]
    varied = [n for n, seen in values.items() if len(seen) > 1 and n < len(titles)]
    if role == "group":
        plain = [n for n in varied if group_subject(titles[n]) or fold(titles[n]) == "group"]
        return sorted(plain, key=lambda n: (group_subject(titles[n]) not in PEOPLE, len(values[n])))
    named = [n for hint in HINTS[role].split() for n in varied if _names(titles[n], hint)]
    return [n for n in named if "anatom" not in fold(titles[n])]


def _untitled_labels(
    table: Table, values: dict[int, set[str]], titled: list[int]
) -> dict[str, list[int]]:
    flags = [n for n, seen in values.items() if seen and seen <= {*ONE_HOT, *UNCERTAIN}]
    flags = flags if len(flags) > 1 else []
    marks = {
        sum(ONE_HOT.get(fold(row[n]), 2) for n in flags) for _, row in table.rows[:SAMPLED_ROWS]
    }
    few = [n for n, seen in values.items() if 1 < len(seen) <= len(table.rows) / 2]
    return {"label": titled or (flags if marks == {1} else []), "candidates": few, "flags": flags}


def _names(title: str, hint: str) -> bool:
    """Whether a title names a role. `class_id` names the label, but `label_source` does not."""
    words = [word for word in words_of(title) if word not in IDENTIFIERS | FILLERS]
    return hint in (*words[-1:], "".join(words_of(title)))


def group_subject(title: str) -> str | None:
    """Return what a column's title identifies.

    `PatientID` and `patientid` give patient; `patient_age` gives nothing.
    """
    words = list(words_of(title))
    for ending in IDENTIFIERS if len(words) == 1 else ():
        if words[0].endswith(ending) and words[0].removesuffix(ending) in PEOPLE | OCCASIONS:
            words = [words[0].removesuffix(ending), ending]
            break
    subjects = [word for word in words if word in PEOPLE | OCCASIONS | {"group"}]
    is_identified = not IDENTIFIERS.isdisjoint(words)
    is_bare = set(words) <= {*subjects, *FILLERS} and NEED_AN_IDENTIFIER.isdisjoint(words)
    # Any word may come first, as in `tcga_patient_id`, but not after: `patient_sex_code`.
    ends_plainly = subjects and set(words[words.index(subjects[-1]) + 1 :]) <= IDENTIFIERS | FILLERS
    is_plain = ends_plainly and (is_identified or is_bare)
    return subjects[-1] if is_plain and (subjects != ["group"] or len(words) == 2) else None


def plain_group_column(table: Table, used: set[int | None]) -> int | None:
    """The column that plainly names patients, slides or sequences, apart from those `used`.

    Raises `InputError` where it is open which column that is, or whether it is one.
    """
    subjects = {n: group_subject(title) for n, title in enumerate(table.header) if n not in used}
    cells = {n: read_names(table, n, "group") for n, subject in subjects.items() if subject}
    sizes = {n: len(set(values) - {""}) for n, values in cells.items()}
    candidates = sorted((n for n in cells if sizes[n] > 1), key=lambda n: sizes[n])
    if not candidates:
        return None
    people = [n for n in candidates if subjects[n] in PEOPLE]
    widest, *others = people or candidates
    contains_the_others = all(
        len({pair for pair in zip(cells[n], cells[widest], strict=True) if all(pair)}) <= sizes[n]
        for n in others
    )
    if contains_the_others and (people or sizes[widest] >= FEWEST_VALUES):
        return widest
    raise InputError(
        f"{table.path}: {listing(table.header[n] for n in candidates)} may say which images belong "
        "together, as a patient's do, and those must not be both trained and tested on. Set "
        "data.columns.group to the column that does, or data.columns.group= if none does."
    )


def about_repeated_ids(table: Table, used: set[int | None]) -> str | None:
    """A note on the first column, apart from those `used`, with ids that several images share."""
    for column, title in enumerate(table.header):
        if column in used or not {"id", "serial", "lot", "batch", "barcode"} & {*words_of(title)}:
            continue
        if FEWEST_VALUES <= len({row[column] for _, row in table.rows}) <= len(table.rows) / 1.5:
            return (
                f"Several images share each {title}. If those belong together, set "
                f"{shlex.quote(f'data.columns.group={title}')}, or the figures will be too high."
            )
    return None


def with_groups(
    found: Listing, tables: Iterable[Table], locator: Locator, name: str | None
) -> Listing:
    """Add the groups that a table gives, where the folders have given the classes.

    `name` is `data.columns.group`.
    """
    groups: dict[Path, str] = {}
    for table in tables if name != "" else ():
        if (image := image_column(table, locator)) is None:
            continue
        column = table.column(name or "group")
        column = plain_group_column(table, {image}) if column is None and not name else column
        if column is None:
            continue
        for (_, row), group in zip(table.rows, read_names(table, column, "group"), strict=True):
            groups |= dict.fromkeys(locator.find(row[image], table.path.parent), group)
        found = found.using(f"Groups are from {table.header[column]} in {table.path}.", table.path)
    if name and not groups:
        raise InputError(
            f"No table in {locator.root} names the images and has the column {name!r}, which "
            "data.columns.group names. Give the table with data.labels=FILE."
        )
    entries = [replace(e, group=groups[e.path]) if e.path in groups else e for e in found.entries]
    return replace(found, entries=entries)
