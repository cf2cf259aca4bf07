"""Guessing what a table's columns hold. Only a title, or a one-hot form, marks the labels."""

import re
from collections.abc import Iterable

from fedsap_app.common.names import fold
from fedsap_app.data.dataset import SPLIT_WORDS
from fedsap_app.data.sources.locating import Locator
from fedsap_app.data.sources.structure import OCCASIONS, PEOPLE, words_of
from fedsap_app.data.sources.tables import Table

SAMPLED_ROWS = 200
ONE_HOT = {"1": True, "1.0": True, "1,0": True, "true": True, "yes": True, "x": True}
ONE_HOT |= {"0": False, "0.0": False, "0,0": False, "false": False, "no": False, "": False}
UNCERTAIN = {"-1", "-1.0", "-1,0", "\u22121"}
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
    values = {
        n: {fold(row[n]) for _, row in table.rows[:: len(table.rows) // 5000 + 1]} - {""}
        for n, title in enumerate(table.header)
        if n != image and title
    }
    roles = {"path": [] if image is None else [image]}
    titles = table.header if table.has_titles or image else table.header[:2]

    def take(role: str, columns: Iterable[int]) -> None:
        roles[role] = list(columns)
        for column in roles[role]:
            del values[column]

    take("split", [n for n, seen in values.items() if seen and seen <= set(SPLIT_WORDS)][:1])
    for role, hints in HINTS.items():
        named = [
            n for h in hints.split() for n in values if n < len(titles) and _names(titles[n], h)
        ]
        take(role, [n for n in named if len(values[n]) > 1 and "anatom" not in fold(titles[n])][:1])
    subjects = {n: group_subject(table.header[n]) for n in values if len(values[n]) > 1}
    plain = [n for n, subject in subjects.items() if subject or fold(table.header[n]) == "group"]
    take("group", sorted(plain, key=lambda n: (subjects[n] not in PEOPLE, len(values[n])))[:1])
    flags = [n for n, seen in values.items() if seen and seen <= {*ONE_HOT, *UNCERTAIN}]
    marks = [
        sum(ONE_HOT.get(fold(row[n]), 2) for n in flags) for _, row in table.rows[:SAMPLED_ROWS]
    ]
    if not roles["label"] and len(flags) > 1 and set(marks) == {1}:
        roles["label"] = flags
    few = [n for n, seen in values.items() if 1 < len(seen) <= len(table.rows) / 2]
    return roles | {"candidates": few, "flags": flags if len(flags) > 1 else []}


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
