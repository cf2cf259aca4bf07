"""The labels of each row of a table: from one column, or from a column for each class."""

import json
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from fedsap_app.common.errors import InputError
from fedsap_app.common.names import fold
from fedsap_app.config.schema import DataSettings
from fedsap_app.data.dataset import UNLABELLED_WORDS
from fedsap_app.data.marks import label_of_column
from fedsap_app.data.sources.guessing import ONE_HOT, UNCERTAIN
from fedsap_app.data.sources.tables import EMPTY_LIST, SEVERAL, Table, read_text

HEADER = re.compile(r"((class|label|category|name|id|index|number)s?[\W_]*)+", re.IGNORECASE)
MISSING = {
    "nan",
    "n/a",
    "#n/a",
    "null",
    "<na>",
    "#ref!",
    "#value!",
    "?",
    "??",
    "-",
    "--",
    "\u2013",
    "\u2014",
}
NONE_OF_THEM = {"no finding", "no findings", "no_finding", "none", EMPTY_LIST}
WORD = r"[^\s,;+/\[\]'\"]+"


class Labels(NamedTuple):
    """A row's, as `Entry` has them. The text is empty if it has none."""

    text: str
    present: tuple[str, ...] | None = None
    absent: tuple[str, ...] | None = None

    @classmethod
    def several(cls, present: Sequence[str], absent: tuple[str, ...] | None = None) -> "Labels":
        names = tuple(dict.fromkeys(present))
        return cls(SEVERAL.join(names) or "none", names, absent)


class SeveralLabels(InputError):
    """The source needs `data.task=multi-label`."""


def read_names(table: Table, column: int | None, role: str, kept: Sequence[str] = ()) -> list[str]:
    """A column's cells, with what R, pandas and Excel write for a gap as empty."""
    if column is None:
        return [""] * len(table.rows)
    given = {row[column] for _, row in table.rows}
    gaps = {cell for cell in given if fold(cell) in MISSING or (cell == "NA" and role != "site")}
    gaps -= {"-"} if "+" in given else set()
    same = {cell: cell[:-2] for cell in given if cell.endswith(".0") and cell[:-2] in given}
    same |= dict.fromkeys(gaps - set(kept), "")
    return [same.get(row[column], row[column]) for _, row in table.rows]


def read_labels(
    table: Table, columns: Sequence[int], data: DataSettings, root: Path
) -> list[Labels]:
    """One for each row. Under `data.task=single-label`, `present` marks those with several."""
    names = _class_names(data.class_names, root)
    if data.is_multi_label:
        cells = {fold(cell) for cell in read_names(table, columns[0], "label")}
        is_marks = len(columns) > 1 or (cells <= {*ONE_HOT, *UNCERTAIN} and not names)
        return _marks(table, columns) if is_marks else _lists(table, columns[0], data, names)
    if len(columns) > 1:
        return [_marked(table, line, cells, columns) for line, cells in table.rows]
    labels = [x * (x != EMPTY_LIST) for x in read_names(table, columns[0], "label", data.classes)]
    compound = _compounds(set(map(fold, labels)) - {""}) - _listed(data)
    return [
        Labels(label, (label,))
        if fold(label) in compound
        else Labels(_named(table, line, label, names) if names else label)
        for (line, _), label in zip(table.rows, labels, strict=True)
    ]


def _listed(data: DataSettings) -> set[str]:
    names = set(map(fold, (*data.classes, *data.aliases)))
    return names | {f"'{name}" for name in names}


def _marked(table: Table, line: int, cells: list[str], columns: Sequence[int]) -> Labels:
    marked = [table.header[n] for n in columns if _mark(table, line, n, cells[n])]
    unsure = [f"{table.header[n]}: not known" for n in columns if _word(cells[n]) in UNCERTAIN]
    is_one, names = len(marked) < 2 and not unsure, (*marked, *unsure)
    return Labels(label_of_column(", ".join(names)), None if is_one else names)


def _word(cell: str) -> str:
    with suppress(ValueError):  # However a spreadsheet has formatted the number.
        return f"{float(cell):g}"
    return fold(cell)


def _mark(table: Table, line: int, column: int, cell: str) -> bool | None:
    word = _word(cell)
    if not word or word in UNCERTAIN or word in MISSING or cell == "NA":
        return None
    if word not in ONE_HOT:
        raise InputError(
            f"{table.path}, line {line}: {table.header[column]} is {cell!r}, not 0 or 1. Set "
            "data.columns.label to one column of classes, or to columns of 0 and 1 only."
        )
    return ONE_HOT[word]


def _marks(table: Table, columns: Sequence[int]) -> list[Labels]:
    rows, names = [], {n: label_of_column(table.header[n]) for n in columns}
    for line, cells in table.rows:
        marks = {name: _mark(table, line, n, cells[n]) for n, name in names.items()}
        present, absent = ([n for n in marks if marks[n] is side] for side in (True, False))
        rows.append(Labels.several(present, tuple(absent)) if present or absent else Labels(""))
    if any(row.present for row in rows) and not any(row.absent for row in rows):
        raise InputError(
            f"{table.path} marks no label as absent, since a blank cell means not known. Write 0 "
            "where a label is absent."
        )
    return rows


def _lists(table: Table, column: int, data: DataSettings, names: dict[str, str]) -> list[Labels]:
    cells, whole = read_names(table, column, "label", data.classes), _listed(data)
    has_bars = any(SEVERAL in cell for cell in cells)
    items = {
        cell: [cell]
        if fold(cell) in whole
        else [item.strip(" '\"[]") for item in re.split(r"\|" if has_bars else "[,;]", cell)]
        for cell in set(cells)
    }
    distinct = {fold(item) for each in items.values() for item in each} - NONE_OF_THEM - {""}
    compound = set() if has_bars else _compounds(distinct) - whole
    rows = []
    for (line, _), cell in zip(table.rows, cells, strict=True):
        parts = [re.findall(WORD, i) if fold(i) in compound else [i] for i in items[cell] if i]
        present = [n for each in parts for n in each if fold(n) not in NONE_OF_THEM - whole]
        present = [_named(table, line, name, names) for name in present] if names else present
        is_bare = not cell or fold("".join(present)) in UNLABELLED_WORDS or cell in UNCERTAIN
        rows.append(Labels(cell and UNLABELLED_WORDS[0]) if is_bare else Labels.several(present))
    return rows


def _compounds(labels: set[str]) -> set[str]:
    """The labels that list other labels: `a|b`, `3 17`, or `cat, dog` beside `cat` and `dog`."""
    parts = {label: re.findall(WORD, label) for label in labels}
    alone = {words[0] for words in parts.values() if len(words) == 1}
    every = {word for words in parts.values() for word in words}
    are_mixtures = len(labels) > 1.5 * len(every) and len(set(map(len, parts.values()))) > 2
    found = {label for label in labels if SEVERAL in label}
    for label, words in parts.items():
        phrases = {phrase.strip() for phrase in re.split("[,;]", label)}
        if len(words) > 1 and (
            are_mixtures
            or set(words) <= alone
            or all(map(str.isdecimal, label.split()))
            or (len(phrases) > 1 and phrases & labels)
            or label[0] + label[-1] == "[]"
        ):
            found.add(label)
    return found


def _class_names(given: Sequence[str], root: Path) -> dict[str, str]:
    """By number. One item names a file: JSON, or a line of `name` or `number name` per class."""
    if len(given) != 1:
        return {str(number): name for number, name in enumerate(given)}
    path = beside(given[0], root, "data.class-names")
    if path.suffix.lower() == ".json":
        try:
            content = json.loads(read_text(path))
            items = content.items() if isinstance(content, dict) else enumerate(content)
            pairs: list[Any] = [(v, k) if isinstance(v, int) else (k, v) for k, v in items]
            return {_number(str(number)): name.strip() for number, name in pairs}
        except (ValueError, TypeError, AttributeError, RecursionError):
            raise InputError(f'{path} must be like ["cat", "dog"] or {{"0": "cat"}}.') from None
    lines = [line.strip() for line in read_text(path).strip().splitlines()]
    lines = lines[bool(lines and HEADER.fullmatch(lines[0])) :]
    if all(
        reverse := [re.fullmatch(r'"?(\D.*?)"? *[,;\t] *(\d+)', line) for line in lines if line]
    ):
        return {_number(found[2]): found[1] for found in reverse if found}
    numbered = [re.fullmatch(r"(\d+)[\s,;:]+\"?(.+?)\"?", line) for line in lines if line]
    if any(numbered) and all(numbered[1:]):  # The first may be a header.
        return {_number(found[1]): found[2] for found in numbered if found}
    return {str(number): name for number, name in enumerate(lines) if name}


def _number(text: str) -> str:
    return re.sub(r"^0*(\d+)(\.0)?$", r"\1", text)


def _named(table: Table, line: int, label: str, names: dict[str, str]) -> str:
    if label in ("", "-1") and label not in names:
        return label and "unlabelled"
    if _number(label) not in names:
        raise InputError(
            f"{table.path}, line {line}: data.class-names has no name for {label!r}. Give one for "
            "each class, counting from 0, or a file of `number name` lines."
        )
    return names[_number(label)]


def beside(name: str, root: Path, key: str) -> Path:
    """A file that a setting names: with the images, or else in the working directory."""
    path = Path(os.path.expanduser(name))  # noqa: PTH111 (these two never raise)
    for found in root / path, path.absolute():
        if os.path.isfile(found):  # noqa: PTH113
            return found
    raise InputError(f"{key}: there is no file {name} here or in {root}. Give its path.")
