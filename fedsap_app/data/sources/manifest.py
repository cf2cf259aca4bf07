"""Reading the entries of a label table: a row for each image, with its class."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from fedsap_app.common.errors import InputError, listing, suggest
from fedsap_app.common.names import fold
from fedsap_app.config.keys import Columns, DataSettings
from fedsap_app.data.names import whole_number
from fedsap_app.data.sources.classes import (
    Labels,
    SeveralLabels,
    about_gaps,
    read_labels,
    read_names,
)
from fedsap_app.data.sources.columns import (
    Locator,
    about_repeated_ids,
    plain_group_column,
    split_of,
)
from fedsap_app.data.sources.entries import Entry, Listing, matching
from fedsap_app.data.sources.tables import IMAGE_NAME, Table, read_table
from fedsap_app.data.table import SPLIT_WORDS, TEST, TRAIN, UNLABELLED_WORDS, label_of_column

USUAL = {"path": ("path", "file_name", "filename"), "label": ("label", "labels")}
USUAL |= {role: (role,) for role in ("site", "group", "split")}
ONE_HOT_TABLE = "_classes.csv"
FIELD = re.compile(r"\{([^{}]+)\}")
LONGEST_NAME = 1000


class Unclear(InputError):
    """Which settings read these tables is open. Its text needs advice added."""

    def __init__(self, text: str, tables: Sequence[Table]) -> None:
        super().__init__(text)
        self.tables = tables


def open_table(path: Path, columns: Columns) -> Table:
    named = [columns.path, *columns.label, columns.site, columns.group, columns.split]
    expected = [*filter(None, named), *FIELD.findall(columns.path or "")]
    return read_table(path, [*expected, *(name for names in USUAL.values() for name in names)])


def _with_labels_of(earlier: Entry, later: Entry) -> Entry:
    """Join two rows of one image, since a table can give it a row for each of its labels."""
    if earlier is later or not (earlier.present and later.present and earlier.absent is None):
        return earlier
    text, present, _ = Labels.several([*earlier.present, *later.present])
    is_same_image = replace(later, label=earlier.label, present=earlier.present) == earlier
    return replace(earlier, label=text, present=present) if is_same_image else earlier


@dataclass(frozen=True)
class _Row:
    line: int
    path: str  # As it is written.
    labels: Labels
    site: str
    group: str
    split: str


@dataclass
class Manifest:
    """Reads one table of labels.

    `from_folders` takes the split from an image's folders where no column gives it.
    """

    table: Table
    data: DataSettings
    locator: Locator
    from_folders: bool = True

    def read(self, is_alone: bool = True) -> Listing:
        """List the table's images.

        One of several tables may label nothing, and its name may give its split.
        """
        table = self.table
        path_of = self._path_reader()
        label_columns = self._label_columns()
        self.roles = self._roles(label_columns)
        self.is_alone = is_alone
        self.skipped: list[str] = []
        rows = self._rows(path_of, label_columns)
        bare = {row.site for row in rows} - {row.site for row in rows if row.labels.text}
        self.bare_sites = bare if is_alone else set()
        entries = self._merged(self._located(self._with_unlabelled(rows)))
        if is_alone and not entries:
            where = self.locator.root
            raise self._refusal(f" labels no image in {where}. {listing(self.skipped, 1)}")
        found = Listing(entries, self.skipped, self._describe(label_columns, self.roles))
        if sites := sorted(self.bare_sites & {entry.site for entry in entries}):
            of = f" for {listing(sites)}" if any(sites) else ""
            found = found.noting(f"{table.path} has no label{of}, so those images are unlabelled.")
        notes = [about_gaps(table, label_columns, self.data)]
        if self.roles["group"] is None and self.data.columns.group is None:
            notes.append(about_repeated_ids(table, {*label_columns, *self.roles.values()}))
        return replace(found, notes=(*found.notes, *filter(None, notes)))

    def _roles(self, label_columns: list[int]) -> dict[str, int | None]:
        columns = self.data.columns
        roles = {r: self._column(r, getattr(columns, r)) for r in ("site", "group", "split")}
        if roles["group"] is None and columns.group is None:
            path = None if FIELD.search(columns.path or "") else self._column("path", columns.path)
            used = {path, *label_columns, *roles.values()}
            roles["group"] = plain_group_column(self.table, used)
        return roles

    def _rows(self, path_of: Callable[[list[str]], str], label_columns: list[int]) -> list[_Row]:
        table = self.table
        labels = read_labels(table, label_columns, self.data, self.locator.root)
        cells = [read_names(table, column, role) for role, column in self.roles.items()]
        return [
            _Row(line, path_of(row), *rest)
            for (line, row), *rest in zip(table.rows, labels, *cells, strict=True)
        ]

    def _with_unlabelled(self, rows: list[_Row]) -> list[_Row]:
        """Unlabel a split that has nothing but −1. Beside others, −1 is a class like any."""
        labelled = {row.split for row in rows if row.labels.text != "-1"}
        return [
            row
            if row.split in labelled and row.site not in self.bare_sites
            else replace(row, labels=Labels(UNLABELLED_WORDS[0]))
            for row in rows
        ]

    def _located(self, rows: list[_Row]) -> Iterator[tuple[_Row, Entry]]:
        """An entry for each row that is complete, and whose image is there."""
        exact = [self.locator.exact(row.path, self.table.path.parent) for row in rows]
        # Where paths are spelt out and mostly right, one that is wrong must not find a namesake.
        is_template = FIELD.search(self.data.columns.path or "")
        are_paths = 2 * sum(map(bool, exact)) > len(exact) and not is_template
        has_sites = any(row.site for row in rows)
        for row, image in zip(rows, exact, strict=True):
            if fault := _fault_of(row, has_sites):
                self._skip(row, fault)
                continue
            split = self._split(row.line, row.split)
            if not (image or (are_paths and IMAGE_NAME.fullmatch(row.path))):
                image = self._search(row.line, row.path, split)
            if self._is_excluded(image, row.path):
                continue
            if image is None:
                self._skip(row, f"No such file as {row.path}")
            else:
                yield row, self._entry(row, image, split)

    def _entry(self, row: _Row, image: Path, split: int | None) -> Entry:
        if self.roles["split"] is None and self.from_folders:
            named = None if self.is_alone else split_of([self.table.path.stem])
            split = self.locator.splits.get(image.parent) if named is None else named
        if split is None or row.site in self.bare_sites:
            split = TRAIN
        label, present, absent = row.labels
        return Entry(image, label, split, row.site, row.group, present, absent)

    def _merged(self, located: Iterable[tuple[_Row, Entry]]) -> list[Entry]:
        """Return one entry for each image, although it may have several rows."""
        entries: dict[Path, Entry] = {}
        several: dict[Path, str] = {}  # Where only one label is wanted.
        for row, entry in located:
            earlier = entries.setdefault(entry.path, entry)
            where = f"{self.table.path}, line {row.line}"
            if not self.data.is_multi_label and (entry.present or earlier.label != entry.label):
                what = ", ".join(dict.fromkeys([earlier.label, entry.label]))
                several.setdefault(entry.path, f"{where} has several labels ({what})")
            elif (both := _with_labels_of(earlier, entry)) != earlier:
                entries[entry.path] = both
            elif earlier != entry:
                raise InputError(f"{where}: {row.path} is listed twice, differently. Keep one row.")
            elif earlier is not entry:
                self._skip(row, "repeats an earlier row")
        if several and self.data.several_labels == "stop":
            raise SeveralLabels(
                f"{next(iter(several.values()))}; {len(several)} of the {len(entries)} images do. "
                "To leave those out, add data.several-labels=skip. If that is one class's name, "
                "list it in data.classes."
            )
        self.skipped += several.values()
        return [entry for image, entry in entries.items() if image not in several]

    def _skip(self, row: _Row, why: str) -> None:
        self.skipped.append(f"{self.table.path}, line {row.line}: {why}")

    def _describe(self, labels: list[int], roles: dict[str, int | None]) -> str:
        header = self.table.header
        used = [f"classes from {listing((header[n] for n in labels), 4)}"]
        used += [f"{role}s from {header[n]}" for role, n in roles.items() if n is not None]
        return f"Read the table {self.table.path}: {'; '.join(used)}."

    def _refusal(self, problem: str) -> InputError:
        text = f"{self.table.path}{problem.rstrip('. ')}."
        return Unclear(text, [self.table])

    def _column(self, role: str, name: str | None) -> int | None:
        if name is None:
            return next((n for n in map(self.table.column, USUAL[role]) if n is not None), None)
        if name and self.table.column(name) is None:
            raise self._refusal(f" has no column {name!r}, which data.columns.{role} names")
        return self.table.column(name) if name else None

    def _path_reader(self) -> Callable[[list[str]], str]:
        template = self.data.columns.path
        if template and FIELD.search(template):
            fields = {name: self._column("path", name) or 0 for name in FIELD.findall(template)}
            return lambda row: FIELD.sub(
                lambda field: whole_number(row[fields[field[1]]]), template
            )
        if (column := self._column("path", template)) is None:
            raise self._refusal(" has no header row with path and label, or file_name and label")
        return lambda row: row[column]

    def _label_columns(self) -> list[int]:
        given: list[str | None] = [name for name in self.data.columns.label if name]
        found = [self._column("label", name) for name in given or [None]]
        marked = [n for n, title in enumerate(self.table.header) if label_of_column(title) != title]
        if found == [None] and marked:
            return marked
        if found == [None] and self.table.path.name.lower() == ONE_HOT_TABLE:
            path = self._column("path", self.data.columns.path)
            return [n for n, title in enumerate(self.table.header) if title and n != path]
        if None in found:
            raise self._refusal(" has no header row with path and label: it lacks a label column")
        return [column for column in found if column is not None]

    def _split(self, line: int, cell: str) -> int | None:
        word = fold(cell)
        if word and word not in SPLIT_WORDS:
            raise InputError(
                f"{self.table.path}, line {line}: unknown split {word!r}. "
                f"{suggest(word, SPLIT_WORDS)} To ignore the column, set data.columns.split= to "
                "nothing."
            )
        return SPLIT_WORDS.get(word)

    def _search(self, line: int, text: str, split: int | None) -> Path | None:
        named = split_of([self.table.path.stem]) if split is None else None
        found = self.locator.search(text, self.table.path.parent, named if split is None else split)
        if named == TRAIN:  # A missing training image must not find its namesake among the tests.
            found = [path for path in found if self.locator.splits.get(path.parent) != TEST]
        if len(found) > 1:
            raise InputError(
                f"{self.table.path}, line {line}: {text} may be {found[0]} or {found[1]}. Leave "
                "one kind out with data.exclude, or give data.columns.path a template such as "
                "'FOLDER/{COLUMN}.png'."
            )
        return found[0] if found else None

    def _is_excluded(self, image: Path | None, text: str) -> bool:
        if not self.data.exclude:
            return False
        root = self.locator.root
        path = image.relative_to(root) if image and image.is_relative_to(root) else Path(text)
        return bool(matching(path.parts, self.data.exclude))


def _fault_of(row: _Row, has_sites: bool) -> str | None:
    """Why a row cannot be used, if it cannot."""
    cells = {"path": row.path, "label": row.labels.text} | ({"site": row.site} if has_sites else {})
    for role, cell in cells.items():
        if not cell:
            return f"no {role}"
    if max(len(row.labels.text), len(row.site)) > LONGEST_NAME:
        return f"a name of over {LONGEST_NAME:,} characters"
    return None
