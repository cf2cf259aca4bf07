"""Reading the entries of a label table: a row for each image, with its class."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from fedsap_app.common.errors import InputError, listing, suggest
from fedsap_app.common.names import fold
from fedsap_app.config.schema import Columns, DataSettings
from fedsap_app.data.dataset import SPLIT_WORDS, TEST, TRAIN, UNLABELLED_WORDS
from fedsap_app.data.marks import label_of_column
from fedsap_app.data.sources.classes import Labels, SeveralLabels, read_labels, read_names
from fedsap_app.data.sources.entries import Entry, Listing
from fedsap_app.data.sources.group_column import plain_group_column
from fedsap_app.data.sources.locating import Locator, split_of, whole_number
from fedsap_app.data.sources.tables import IMAGE_NAME, Table, mismatch, read_table
from fedsap_app.data.sources.walk import matching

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
    """A table can give an image a row for each of its labels."""
    if not (earlier.present and later.present and earlier.absent is None):
        return earlier
    text, present, _ = Labels.several([*earlier.present, *later.present])
    is_same_image = replace(later, label=earlier.label, present=earlier.present) == earlier
    return replace(earlier, label=text, present=present) if is_same_image else earlier


@dataclass
class Manifest:
    """`from_folders` takes the split from an image's folders where no column gives it."""

    table: Table
    data: DataSettings
    locator: Locator
    from_folders: bool = True

    def read(self, is_alone: bool = True) -> Listing:
        """One of several tables may label nothing, and its name may give its split."""
        table, columns, skipped = self.table, self.data.columns, []
        entries: dict[Path, Entry] = {}
        several: dict[Path, str] = {}  # Where only one label is wanted.
        path_of, label_columns = self._path_reader(), self._label_columns()
        roles = {
            role: self._column(role, getattr(columns, role)) for role in ("site", "group", "split")
        }
        if roles["group"] is None and columns.group is None:
            path = None if FIELD.search(columns.path or "") else self._column("path", columns.path)
            roles["group"] = plain_group_column(table, {path, *label_columns, *roles.values()})
        labels = read_labels(table, label_columns, self.data, self.locator.root)
        cells = {role: read_names(table, n, role) for role, n in roles.items()}
        rows = [dict(zip(cells, row, strict=True)) for row in zip(*cells.values(), strict=True)]
        # −1 marks a split without labels, but beside other labels it is a class like any other.
        labelled = {row["split"] for row, x in zip(rows, labels, strict=True) if x.text != "-1"}
        bare = {row["site"] for row in rows} if is_alone else set()
        bare -= {row["site"] for row, x in zip(rows, labels, strict=True) if x.text}
        labels = [
            x
            if row["split"] in labelled and row["site"] not in bare
            else Labels(UNLABELLED_WORDS[0])
            for row, x in zip(rows, labels, strict=True)
        ]
        named = None if is_alone else split_of([table.path.stem])
        required = ("path", "label", "site")[: 2 + any(row["site"] for row in rows)]
        written = [path_of(row) for _, row in table.rows]
        exact = [self.locator.exact(text, table.path.parent) for text in written]
        # Where paths are spelt out and mostly right, one that is wrong must not find a namesake.
        are_paths = 2 * sum(map(bool, exact)) > len(exact) and not FIELD.search(columns.path or "")
        for (line, _), row, (label, *marks), text, image in zip(
            table.rows, rows, labels, written, exact, strict=True
        ):
            where, row = f"{table.path}, line {line}", row | {"path": text, "label": label}
            if any("\n" in cell for role, cell in row.items() if role != "path" or not image):
                raise mismatch(table.path, line)
            if empty := [role for role in required if not row[role]]:
                skipped.append(f"{where}: no {empty[0]}")
                continue
            if max(len(label), len(row["site"])) > LONGEST_NAME:
                skipped.append(f"{where}: a name of over {LONGEST_NAME:,} characters")
                continue
            split = self._split(line, row["split"])
            if not (image or (are_paths and IMAGE_NAME.fullmatch(text))):
                image = self._search(line, text, split)
            if self._is_excluded(image, text):
                continue
            if image is None:
                skipped.append(f"{where}: No such file as {text}")
                continue
            if roles["split"] is None and self.from_folders:
                split = self.locator.splits.get(image.parent) if named is None else named
            split = TRAIN if row["site"] in bare else split or TRAIN
            entry = Entry(image, label, split, row["site"], row["group"], *marks)
            earlier = entries.setdefault(image, entry)
            if not self.data.is_multi_label and (entry.present or earlier.label != label):
                what = ", ".join(dict.fromkeys([earlier.label, label]))
                several.setdefault(image, f"{where} has several labels ({what})")
                continue
            if earlier is entry:
                continue
            if (both := _with_labels_of(earlier, entry)) != earlier:
                entries[image] = both
                continue
            if earlier != entry:
                raise InputError(f"{where}: {text} is listed twice, differently. Keep one row.")
            skipped.append(f"{where}: repeats an earlier row")
        if several and self.data.several_labels == "stop":
            raise SeveralLabels(
                f"{next(iter(several.values()))}; {len(several)} of the {len(entries)} images do. "
                "To leave those out, add data.several-labels=skip. If that is one class's name, "
                "list it in data.classes."
            )
        entries = {image: entry for image, entry in entries.items() if image not in several}
        skipped += several.values()
        if is_alone and not entries:
            raise self._refusal(f" labels no image in {self.locator.root}. {listing(skipped, 1)}")
        found = Listing(list(entries.values()), skipped, self._describe(label_columns, roles))
        if sites := sorted(bare & {entry.site for entry in found.entries}):
            where = f" for {listing(sites)}" if any(sites) else ""
            return found.noting(
                f"{table.path} has no label{where}, so those images are unlabelled."
            )
        return found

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
        root = self.locator.root
        path = image.relative_to(root) if image and image.is_relative_to(root) else Path(text)
        return bool(matching(path.parts, self.data.exclude))
