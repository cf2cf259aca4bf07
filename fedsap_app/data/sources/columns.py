"""Recognising what a table's columns hold. Only a title, or a one-hot form, marks the labels."""

import re
import shlex
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from fedsap_app.common.errors import InputError, listing
from fedsap_app.common.names import fold
from fedsap_app.data.sources.classes import ONE_HOT, UNCERTAIN, read_names
from fedsap_app.data.sources.entries import Listing
from fedsap_app.data.sources.locating import Locator
from fedsap_app.data.sources.structure import OCCASIONS, PEOPLE, words_of
from fedsap_app.data.sources.tables import Table
from fedsap_app.data.table import SPLIT_WORDS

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


def image_column(table: Table, locator: Locator) -> int | None:
    """The column of which most cells name images. Row numbers can too, so a name counts more."""
    rows, folder = table.rows[:: len(table.rows) // SAMPLED_ROWS + 1], table.path.parent

    def merit(column: int) -> tuple[bool, bool, int]:
        cells = {row[column] for _, row in rows} - {""}
        hits = sum(bool(locator.find(c, folder)) for c in cells)
        enough = 2 * hits > min(len(rows), len(rows) * len(locator.images) / len(table.rows))
        return enough, any(not cell.isdecimal() for cell in cells), hits

    merits = {n: merit(n) for n, title in enumerate(table.header[:100]) if title and rows}
    best = max(merits, key=lambda column: merits[column], default=None)
    return best if best is not None and merits[best][0] else None


def guess_template(table: Table, locator: Locator) -> str | None:
    """Where a path is made of several cells: one image's, with each number as its column."""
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
    """By role, given the column of `image` names.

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
    """`Finding Labels` and `class_id` name the label, but `label_source` does not."""
    words = [word for word in words_of(title) if word not in IDENTIFIERS | FILLERS]
    return hint in (*words[-1:], "".join(words_of(title)))


def group_subject(title: str) -> str | None:
    """`PatientID` and `patientid` give patient; `patient_age` gives nothing."""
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
