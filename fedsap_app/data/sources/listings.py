"""Choosing where a source of image files has its labels: in a table, or in its paths."""

import re
import shlex
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from fedsap_app.common.errors import InputError, listing
from fedsap_app.common.names import fold
from fedsap_app.config.keys import Columns, DataSettings
from fedsap_app.config.section import NAMED
from fedsap_app.data.names import spelling
from fedsap_app.data.sources.accounting import Mention, OtherFiles, account_for_files
from fedsap_app.data.sources.classes import beside
from fedsap_app.data.sources.columns import Locator, with_groups
from fedsap_app.data.sources.entries import Entry, Listing
from fedsap_app.data.sources.manifest import ONE_HOT_TABLE, USUAL, Manifest, open_table
from fedsap_app.data.sources.masks import without_structure, words_of
from fedsap_app.data.sources.paths import read_by_pattern, read_tree
from fedsap_app.data.sources.tables import Table, read_sidecars
from fedsap_app.data.table import SPLIT_WORDS, TEST, TRAIN, UNLABELLED_WORDS, VALIDATION

Splits = dict[Path, int]
SIDECAR = re.compile(r"\*\.\w+")  # In `data.labels`: a file of this ending beside each image.
NO_LABEL_YET = re.compile(
    r"(no|not|un|without|to|to be|needs?) ?(label|annotat|sort|classif|categori)\w*( images| data)?"
)
CONVENTIONS = ("metadata.csv", "metadata.jsonl", "metadata.parquet", ONE_HOT_TABLE)


class RivalLists(InputError):
    """Several lists give different splits. `choices` are the sets of files that belong together."""

    def __init__(self, text: str, choices: list[list[Path]]) -> None:
        super().__init__(text)
        self.choices = choices


def splits_named(path: Path) -> set[int]:
    words = words_of(path.stem.lower().replace("trainval", "train_val").replace("list", "_"))
    return {SPLIT_WORDS[word] for word in words if word in SPLIT_WORDS}


def with_listed_splits(found: Listing, lists: Sequence[Mention], others: OtherFiles) -> Listing:
    """A source that has splits already keeps them."""
    if any(entry.split != TRAIN for entry in found.entries):
        return found
    images = {entry.path for entry in found.entries}
    given = {m.table.path: each for m in lists if images & (each := _splits_in(m, others)).keys()}
    splits = _combined(given)
    if all(splits.get(image, TRAIN) == TRAIN for image in images):
        return found
    entries = [replace(entry, split=splits.get(entry.path, TRAIN)) for entry in found.entries]
    how = f"Splits are from {listing((path.name for path in given), 4)}."
    return replace(found, entries=entries).using(how, *given)


def _combined(given: dict[Path, Splits]) -> Splits:
    """The splits of all lists. `trainval` gives way to the lists of its two parts."""
    splits: Splits = {}
    for path in sorted(given, key=lambda path: len(splits_named(path))):
        is_both = splits_named(path) == {TRAIN, VALIDATION}
        for image, split in given[path].items():
            if splits.setdefault(image, split) != split and not (is_both and splits[image] != TEST):
                raise RivalLists(
                    f"{listing(map(str, given), 3)} put {image.name} in different splits. Name the "
                    "lists to use in data.labels, or leave them out with data.exclude.",
                    list(_families(list(given))),
                )
    return splits


def _splits_in(mention: Mention, others: OtherFiles) -> Splits:
    """Read a list's splits from a column, the file's name, or the ones in `train_test_split`."""
    table = mention.table
    named = splits_named(mention.table.path)
    if columns := mention.roles["split"]:
        cells = {image: fold(row[columns[0]]) for image, row in mention.rows.items()}
        if mention.image is None and len(table.header) == 2:
            cells = {image: fold(row[1]) for image, row in _joined(mention, others).items()}
        return {image: SPLIT_WORDS[cell] for image, cell in cells.items() if cell in SPLIT_WORDS}
    if named == {TRAIN, TEST} and {row[-1] for _, row in table.rows} == {"0", "1"}:
        rows = mention.rows or _joined(mention, others)
        return {image: TRAIN if row[-1] == "1" else TEST for image, row in rows.items()}
    is_one = len(named) == 1 or named == {TRAIN, VALIDATION}
    return dict.fromkeys(mention.rows, min(named)) if is_one else {}


def _joined(mention: Mention, others: OtherFiles) -> dict[Path, list[str]]:
    """Match a list whose rows begin with ids to the images, through another list."""
    rows = {row[0]: row for _, row in mention.table.rows}
    for index in others.mentions():
        if index.image and {row[0] for row in index.rows.values()} == rows.keys():
            return {image: rows[row[0]] for image, row in index.rows.items()}
    return {}


def _families(paths: list[Path]) -> Iterator[list[Path]]:
    """Group the lists that go together, as `train1` does with `test1`."""
    families = defaultdict(list)
    for path in paths:
        families[
            path.parent, path.suffix, *(w for w in words_of(path.stem) if w not in SPLIT_WORDS)
        ].append(path)
    return (families[key] for key in sorted(families))


@dataclass(frozen=True)
class Reading:
    """One way to read a folder or a table. A trial takes only about `most_rows` of each table."""

    source: Path
    data: DataSettings
    others: OtherFiles
    most_rows: int | None = None

    @classmethod
    def of(cls, source: Path, data: DataSettings) -> "Reading":
        root = source.parent if source.is_file() else source
        return cls(source, data, OtherFiles(Locator(root, data.exclude)))

    @property
    def locator(self) -> Locator:
        return self.others.locator

    def listing(self) -> Listing:
        found = self._from_source_table() if self.source.is_file() else self._from_folder()
        return _with_unlabelled(found, self.data)

    def _from_source_table(self) -> Listing:
        source = self.source
        data = self.data
        if data.labels:
            raise InputError(f"With data.labels, data.source is the images' folder, not {source}.")
        from_folders = source.suffix.lower() not in (".csv", ".tsv")
        manifest = Manifest(self._open(source), data, self.locator, from_folders)
        return self._by_pattern(manifest.read())

    def _from_folder(self) -> Listing:
        data = self.data
        tables = [table for table in self._named if not _is_split_list(table)]
        if not tables and data.layout == "auto":
            tables = self._conventional()
        if tables:
            found = self.with_splits(self._by_pattern(self._from_tables(tables)), tables)
            if not (self.most_rows or any(entry.group for entry in found.entries)):
                found = self.with_groups(found, tables)
        else:
            found = self.with_groups(self.with_splits(self._from_paths(), []))
        idle = [each for each in data.exclude if each not in self.locator.tree.used_patterns]
        return found.noting(f"data.exclude={listing(idle)} matches nothing.") if idle else found

    def with_groups(self, found: Listing, used: Sequence[Table] = ()) -> Listing:
        """Add groups from any table that lies about, apart from those `used`."""
        paths = [path for path in self.others.files if path not in {t.path for t in used}]
        tables = (mention.table for mention in self.others.mentions(paths))
        return with_groups(found, tables, self.locator, self.data.columns.group)

    def with_splits(self, found: Listing, used: list[Table]) -> Listing:
        """Add splits from the lists that `data.labels` names, or else from any that lie about."""
        lists = [Mention(table, self.locator) for table in self._named if _is_split_list(table)]
        is_settled = self.data.columns.split is not None or any(splits_named(t.path) for t in used)
        if not (lists or is_settled):
            paths = [path for path in self.others.files if path not in {t.path for t in used}]
            likely = [path for path in paths if splits_named(path) or "split" in path.name.lower()]
            lists = self.others.mentions(likely if used else paths)
        return with_listed_splits(found, lists, self.others)

    @cached_property
    def _named(self) -> list[Table]:
        """The tables in `data.labels`: one, several with commas between them, or `*.ENDING`."""
        if not (labels := self.data.labels):
            return []
        if SIDECAR.fullmatch(labels):
            if not (files := self.others.paired.get(labels[1:].lower())):
                raise InputError(
                    f"data.labels: no image in {self.source} has a {labels} beside it."
                )
            return [read_sidecars(self.source, files)]
        return list(map(self._open, label_files(labels, self.source)))

    def _open(self, path: Path) -> Table:
        table = open_table(path, self.data.columns)
        if self.most_rows is None or _is_split_list(table):
            return table
        return replace(table, rows=table.rows[:: len(table.rows) // self.most_rows + 1])

    def _by_pattern(self, found: Listing) -> Listing:
        layout = self.data.layout
        if "{label}" in layout:
            raise InputError(
                f"data.layout={layout} and a table both give labels. Keep one of them."
            )
        return found if layout in NAMED else read_by_pattern(self.locator, layout, found)

    def _from_paths(self) -> Listing:
        data = self.data
        if data.columns != Columns(group=data.columns.group) or data.class_names:
            raise InputError(
                "data.columns and data.class-names describe a table, and there is none. Set "
                "data.labels=FILE, or rename class folders with data.aliases."
            )
        if "{label}" in data.layout:
            return read_by_pattern(self.locator, data.layout)
        layout = data.layout if data.layout in NAMED else "auto"
        found = read_tree(self.locator, layout, data.partition == "natural", data.unit == "group")
        if layout == "auto" and not self._named:
            found = account_for_files(found, self.others)
        return self._by_pattern(found)

    def _conventional(self) -> list[Table]:
        """The tables that need no setting, unless they turn out to hold captions or the like."""
        tree = self.locator.tree
        columns = self.data.columns
        tables = list[Table]()
        for path in (path for path in tree.others if path.name.lower() in CONVENTIONS):
            try:
                tables.append(self._open(path))
            except InputError:  # Beside class folders it may be about something else.
                if columns != Columns() or tables or not read_tree(self.locator).has_classes:
                    raise
        return [
            table
            for table in tables
            if columns != Columns()
            or table.path.name.lower() == ONE_HOT_TABLE
            or all(set(USUAL[role]) & set(map(fold, table.header)) for role in ("path", "label"))
        ]

    def _from_tables(self, tables: list[Table]) -> Listing:
        data = self.data
        locator = self.locator
        each = [Manifest(table, data, locator).read(is_alone=len(tables) == 1) for table in tables]
        if not any(found.entries for found in each):
            Manifest(tables[0], data, locator).read()  # Says why.
        entries = [entry for found in each for entry in found.entries]
        how = each[0].layout
        if len(each) > 1:
            how += f" So too {len(each) - 1} more of its kind."
        if sites := _sites_of(tables, each, locator):
            pairs = zip(each, sites, strict=True)
            entries = [replace(e, site=e.site or site) for f, site in pairs for e in f.entries]
            how += " Their folders are the sites."
        _check_no_image_twice(tables, entries)
        skipped = [text for found in each for text in found.skipped]
        notes = tuple(note for found in each for note in found.notes)
        return self._noting_the_rest(Listing(entries, skipped, how, notes))

    def _noting_the_rest(self, found: Listing) -> Listing:
        """Say which images no table has named."""
        listed = {entry.path for entry in found.entries}
        if not (rest := [str(path) for path in self.locator.images if path not in listed]):
            return found
        if not (self.data.labels or self.most_rows):
            found = replace(found, left_out=len(rest))
        return found.noting(
            f"{len(rest)} images have no label, and are left out: {listing(rest, 3)}."
        )


def _sites_of(tables: list[Table], each: list[Listing], locator: Locator) -> list[str]:
    """The folder of each table, if those are sites."""
    above = [locator.tree.folders_of(table.path) for table in tables]
    plain = without_structure(set(above))
    sites = ["/".join(n for n in plain[parts] if fold(n) not in SPLIT_WORDS) for parts in above]
    are_classes = all(len({entry.label for entry in found.entries}) < 2 for found in each)
    return sites if all(sites) and len(set(sites)) > 1 and not are_classes else []


def _with_unlabelled(found: Listing, data: DataSettings) -> Listing:
    """Apply the aliases that take a label away, and ask about a name that may mean no label."""
    names = {entry.label for entry in found.entries}
    if bare := {n for n in names if data.aliases and fold(spelling(n, data)) in UNLABELLED_WORDS}:
        unlabelled = {"label": UNLABELLED_WORDS[0], "present": None, "absent": None}
        entries = [replace(e, **unlabelled) if e.label in bare else e for e in found.entries]  # type: ignore[arg-type]
        found = replace(found, entries=entries)
    settled = {*UNLABELLED_WORDS, *map(fold, (*data.aliases, *data.classes))}
    for name in sorted(name for name in names if fold(name) not in settled):
        if NO_LABEL_YET.fullmatch(" ".join(words_of(name))):
            alias = shlex.quote(f"data.aliases.{name}=unlabelled")
            text = f"The class {name} may hold images without a label. If so, set {alias}"
            if not (found.is_of_folders and data.layout == "auto"):
                return found.noting(text)
            layout = "site-class" if found.guesses_sites else "class"
            return replace(found, doubt=found.doubt or f"{text}, or else data.layout={layout}")
    return found


def label_files(labels: str, source: Path) -> list[Path]:
    """Find one table, or several with commas between them."""
    with suppress(InputError):
        return [beside(labels, source, "data.labels")]
    return [beside(name.strip(), source, "data.labels") for name in labels.split(",")]


def _is_split_list(table: Table) -> bool:
    return len(table.header) == 1 and bool(splits_named(table.path))


def _check_no_image_twice(tables: list[Table], entries: list[Entry]) -> None:
    if len({entry.path for entry in entries}) < len(entries):
        raise InputError(
            f"{listing((str(table.path) for table in tables), 3)} label the same images. "
            "Choose one with data.labels, or leave some out with data.exclude."
        )
