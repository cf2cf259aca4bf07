"""Finding the images that `predict` is given, and the groups that they form."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

from fedsap_app.common.errors import InputError, listing
from fedsap_app.config.keys import Columns
from fedsap_app.data.name_groups import NamePart, names_repeat
from fedsap_app.data.sources.columns import Locator, with_groups
from fedsap_app.data.sources.entries import Entry, Listing, Tree, walk
from fedsap_app.data.sources.manifest import open_table
from fedsap_app.data.sources.mentions import OtherFiles
from fedsap_app.data.sources.opened_files import OpenedFiles
from fedsap_app.data.sources.tables import TABLE_SUFFIXES, Table
from fedsap_app.training.tasks.readout import Readout


@dataclass
class FoundImages:
    files: list[Path]
    groups: list[str]  # Each file's, if groups were asked for.
    others: dict[Path, str]  # Why each is no image.


def find_images(
    paths: Iterable[str | Path], readout: Readout, channels: tuple[int, ...]
) -> FoundImages:
    """With their groups, if the model answers groups."""
    by_group = readout.pooling is not None
    entries, others = find_entries(paths, by_group, readout.group_column)
    groups = _named(entries, readout, channels) if by_group else []
    return FoundImages([entry.path for entry in entries], groups, others)


def find_entries(
    paths: Iterable[str | Path], by_group: bool, column: str | None
) -> tuple[list[Entry], dict[Path, str]]:
    """With the groups that tables give, and the files that are no images."""
    entries: list[Entry] = []
    others: dict[Path, str] = {}
    for path in map(Path, paths):
        if not (path.is_symlink() or path.exists()):
            raise InputError(f"There is no {path.absolute()}. Give image files or folders.")
        if by_group and path.is_file() and path.suffix.lower() in TABLE_SUFFIXES:
            entries += _listed_in(open_table(path, Columns()), column)
            continue
        tree = walk(path) if path.is_dir() else Tree(path, [path])
        if not tree.images:
            raise InputError(
                f"{path.absolute()} holds no image. {listing(tree.skipped, 1)}".strip()
            )
        locator = Locator(path, tree=tree)
        tables = [mention.table for mention in OtherFiles(locator).mentions()] if by_group else []
        grouped = _from_tables(tree.images, tables, locator, column)
        used = {table.path for table in tables if any(entry.group for entry in grouped)}
        entries += grouped
        others |= {other: why for other, why in tree.others.items() if other not in used}
    return entries, others


def _listed_in(table: Table, column: str | None) -> list[Entry]:
    locator = Locator(table.path.parent)
    entries = _from_tables(locator.images, [table], locator, column)
    if not (listed := [entry for entry in entries if entry.group]):
        raise InputError(
            f"{table.path} gives no image in {locator.root.absolute()} a group. It needs a column "
            f"of file names, and one named {column or 'group'}."
        )
    return listed


def _from_tables(
    files: list[Path], tables: list[Table], locator: Locator, column: str | None
) -> list[Entry]:
    def has(name: str | None) -> bool:
        return bool(name and any(table.column(name) is not None for table in tables))

    bare = Listing([Entry(path, "") for path in files], [], "")
    entries = with_groups(bare, tables, locator, column if has(column) else None).entries
    if not (has("site") and any(entry.group for entry in entries)):
        return entries
    sites = [entry.group for entry in with_groups(bare, tables, locator, "site").entries]
    return [  # A name holds within its site.
        replace(entry, group=f"{site}/{entry.group}")
        if entry.group and len(set(sites)) > 1
        else entry
        for entry, site in zip(entries, sites, strict=True)
    ]


def _named(entries: list[Entry], readout: Readout, channels: tuple[int, ...]) -> list[str]:
    """A group is what a table says, or else a DICOM patient or a file of frames, or else what the
    file's name says, as in training, or else a folder.

    A patient is named after one of their files, so that no id is printed.
    """
    files = OpenedFiles.of([entry for entry in entries if not entry.group], channels)
    inside = dict(zip(files.entries, files.group_names()[0], strict=True))
    first_with: dict[str, str] = {}
    groups, by_folder = {}, defaultdict(list)
    for entry in entries:
        if entry.group:
            groups[entry] = entry.group
        elif inside.get(entry):
            groups[entry] = first_with.setdefault(inside[entry], str(entry.path))
        else:
            by_folder[entry.path.parent].append(entry)
    for folder, own in by_folder.items():
        names = _groups_in(folder, [entry.path for entry in own], readout)
        groups |= dict(zip(own, names, strict=True))
    return [groups[entry] for entry in entries]


def _groups_in(folder: Path, files: list[Path], readout: Readout) -> list[str]:
    """Raises `InputError` if the folder seems to hold several groups that cannot be told apart."""
    if readout.group_in_name:
        names = [NamePart(*readout.group_in_name).of(path) for path in files]
        if all(names) and 1 < len(set(names)) < len(names):
            return [str(folder / name) for name in names]
    if (readout.largest_group and len(files) > 2 * readout.largest_group) or names_repeat(files):
        raise InputError(
            f"This model gives one answer for a group, and the {len(files)} images in "
            f"{folder.absolute()} seem to be several. Put each group in a folder of its own, or "
            "give a table with the columns path and group."
        )
    return [str(folder)] * len(files)
