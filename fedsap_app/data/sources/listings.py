"""Choosing where a source of image files has its labels: in a table, or in its folders."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from fedsap_app.common.errors import InputError, listing
from fedsap_app.common.names import fold
from fedsap_app.config.schema import Columns, DataSettings
from fedsap_app.data.dataset import SPLIT_WORDS
from fedsap_app.data.sources.catalogue import Listing
from fedsap_app.data.sources.classes import beside
from fedsap_app.data.sources.folders import read_tree
from fedsap_app.data.sources.group_column import with_groups
from fedsap_app.data.sources.guessing import advice, guess_columns, guess_template, image_column
from fedsap_app.data.sources.locating import Locator
from fedsap_app.data.sources.manifest import ONE_HOT_TABLE, USUAL, Manifest, open_table
from fedsap_app.data.sources.structure import without_structure
from fedsap_app.data.sources.tables import SPREADSHEETS, TABLE_SUFFIXES, Table
from fedsap_app.data.sources.walk import Tree

CONVENTIONS = ("metadata.csv", "metadata.jsonl", "metadata.parquet", ONE_HOT_TABLE)
MOST_TABLES = 20  # That are looked into. Detection sets have a text file for every image.


def list_files(source: Path, data: DataSettings) -> Listing:
    """`source` is a folder or a table."""
    if source.is_file():
        if data.labels:
            raise InputError(f"With data.labels, data.source is the images' folder, not {source}.")
        locator = Locator(source.parent, data.exclude)
        from_folders = source.suffix.lower() not in (".csv", ".tsv")
        return Manifest(open_table(source, data.columns), data, locator, from_folders).read()
    locator = Locator(source, data.exclude)
    tree = locator.tree
    if data.labels:
        tables = [open_table(path, data.columns) for path in label_files(data.labels, source)]
        found = _from_tables(tables, data, locator)
    elif data.layout == "auto" and (tables := _conventional(tree, data.columns)):
        found = _from_tables(tables, data, locator)
    elif data.columns != Columns(group=data.columns.group) or data.class_names:
        raise InputError(
            "data.columns and data.class-names describe a table, and there is none. Set "
            "data.labels=FILE, or rename class folders with data.aliases."
        )
    else:
        found = read_tree(tree, data.layout, data.partition == "natural", data.unit == "group")
        found = _check_unused_tables(found, locator) if data.layout == "auto" else found
        found = with_table_groups(found, locator, data)
    idle = [pattern for pattern in data.exclude if pattern not in tree.used_patterns]
    return found.noting(f"data.exclude={listing(idle)} matches nothing.") if idle else found


def with_table_groups(found: Listing, locator: Locator, data: DataSettings) -> Listing:
    return with_groups(found, tables_beside(locator), locator, data.columns.group)


def label_files(labels: str, source: Path) -> list[Path]:
    """One table, or several with commas between them."""
    with suppress(InputError):
        return [beside(labels, source, "data.labels")]
    return [beside(name.strip(), source, "data.labels") for name in labels.split(",")]


def _conventional(tree: Tree, columns: Columns) -> list[Table]:
    """The tables that need no setting, unless they turn out to hold captions or the like."""
    tables = []
    for path in (path for path in tree.others if path.name.lower() in CONVENTIONS):
        try:
            tables.append(open_table(path, columns))
        except InputError:  # Beside class folders it may be about something else.
            if columns != Columns() or tables or not _has_classes(read_tree(tree)):
                raise
    return [
        table
        for table in tables
        if columns != Columns()
        or table.path.name.lower() == ONE_HOT_TABLE
        or all(set(USUAL[role]) & set(map(fold, table.header)) for role in ("path", "label"))
    ]


def _has_classes(found: Listing) -> bool:
    return (
        not found.doubt and len({entry.label for entry in found.entries if entry.is_labelled}) > 1
    )


def _from_tables(tables: list[Table], data: DataSettings, locator: Locator) -> Listing:
    each = [Manifest(table, data, locator).read(is_alone=len(tables) == 1) for table in tables]
    if not any(found.entries for found in each):
        Manifest(tables[0], data, locator).read()  # Says why.
    entries = [entry for found in each for entry in found.entries]
    how = each[0].layout
    if len(each) > 1:
        how += f" So too {len(each) - 1} more of its kind."
        above = [locator.tree.folders_of(table.path) for table in tables]
        plain = without_structure(set(above))
        sites = ["/".join(n for n in plain[parts] if fold(n) not in SPLIT_WORDS) for parts in above]
        are_classes = all(len({entry.label for entry in found.entries}) < 2 for found in each)
        if all(sites) and len(set(sites)) > 1 and not are_classes:
            pairs = zip(each, sites, strict=True)
            entries = [replace(e, site=e.site or site) for f, site in pairs for e in f.entries]
            how += " Their folders are the sites."
    listed = {entry.path: entry for entry in entries}
    if len(listed) < len(entries):
        raise InputError(
            f"{listing((str(table.path) for table in tables), 3)} label the same images. Choose "
            "one with data.labels, or leave some out with data.exclude."
        )
    found = Listing(entries, [text for found in each for text in found.skipped], how)
    if rest := [str(path) for path in locator.images if path not in listed]:
        return found.noting(
            f"{len(rest)} images have no label, and are left out: {listing(rest, 3)}."
        )
    return found


def tables_beside(locator: Locator) -> Iterator[Table]:
    paths = [path for path in locator.tree.others if path.suffix.lower() in TABLE_SUFFIXES]
    paths.sort(
        key=lambda path: (
            path.name.lower() not in CONVENTIONS,
            len(path.parts),
            "train" not in path.name,
        )
    )
    for path in paths[:MOST_TABLES]:
        with suppress(InputError, OSError):  # It is named among the files that are left out.
            yield open_table(path, Columns())


def _check_unused_tables(found: Listing, locator: Locator) -> Listing:
    """Stop if a table labels the images otherwise than their folders do."""
    by_folder = {entry.path: entry.label for entry in found.entries}
    for table in tables_beside(locator):
        path = table.path
        image = image_column(table, locator)
        roles = guess_columns(table, image)
        is_about_them = image is not None or len(table.rows) == len(locator.images) > 9
        if not (is_about_them and roles["label"]):
            continue
        is_by_template = image is None and guess_template(table, locator) is not None
        pairs = set()
        for _, row in table.rows if image is not None else ():
            cell = row[image or 0]
            file = locator.exact(cell, path.parent) or next(
                iter(locator.search(cell, path.parent)), path
            )
            if file in by_folder:
                pairs.add((fold(by_folder[file]), tuple(fold(row[n]) for n in roles["label"])))
        agrees = len(pairs) == len(dict(pairs)) == len({label for _, label in pairs})
        if is_by_template or not agrees or not _has_classes(found):
            raise InputError(
                f"{path} looks like a table of labels, and data.labels does not name it. To go by "
                f"the folders, set data.layout=class or site-class. {advice(table, locator)}"
            )
        if not pairs or any(roles[role] for role in ("site", "split")):
            found = found.noting(
                f"The table {path} is not used for sites or splits. Set data.labels for that."
            )
    if sheets := [str(path) for path in locator.tree.others if path.suffix.lower() in SPREADSHEETS]:
        return found.noting(f'If {sheets[0]} holds labels, save it as "CSV UTF-8" for data.labels.')
    return found
