"""Recognising the column of a table that says which images belong together."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from fedsap_app.common.errors import InputError, listing
from fedsap_app.data.sources.classes import read_names
from fedsap_app.data.sources.entries import Listing
from fedsap_app.data.sources.guessing import group_subject, image_column
from fedsap_app.data.sources.locating import Locator
from fedsap_app.data.sources.structure import PEOPLE
from fedsap_app.data.sources.tables import Table

FEWEST_VALUES = 6  # With fewer, a `sequence` is as likely to be T1 or T2.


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


def with_groups(
    found: Listing, tables: Iterable[Table], locator: Locator, name: str | None
) -> Listing:
    """Folders give the classes, and a table beside them may still say which images belong together.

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
