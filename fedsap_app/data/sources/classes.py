"""The labels of each row of a table: from one column, or from a column for each class."""

import json
import os
import re
import shlex
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from fedsap_app.common.errors import InputError
from fedsap_app.common.names import fold
from fedsap_app.config.keys import DataSettings
from fedsap_app.data.names import group_key, whole_number
from fedsap_app.data.sources.tables import EMPTY_LIST, SEVERAL, Table, read_text
from fedsap_app.data.table import UNLABELLED_WORDS, label_of_column

HEADER = re.compile(r"((class|label|category|name|id|index|number)s?[\W_]*)+", re.IGNORECASE)
ONE_HOT = {"1": True, "1.0": True, "1,0": True, "true": True, "yes": True, "x": True}


ONE_HOT |= {"0": False, "0.0": False, "0,0": False, "false": False, "no": False, "": False}
UNCERTAIN = {"-1", "-1.0", "-1,0", "\u22121"}
MISSING = {"nan", "n/a", "#n/a", "null", "<na>", "#ref!", "#value!"}
MISSING |= {"?", "??", "-", "--", "\u2013", "\u2014"}
FEWEST_OF_A_CLASS = 3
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
    gaps -= set(kept)
    return ["" if row[column] in gaps else row[column] for _, row in table.rows]


def about_gaps(table: Table, columns: Sequence[int], data: DataSettings) -> str | None:
    """A note if a word that usually marks a gap, such as NA, is frequent enough to be a class."""
    if len(columns) > 1 or data.is_multi_label:
        return None
    cells = [row[columns[0]] for _, row in table.rows]
    names = read_names(table, columns[0], "label", data.classes)
    gaps = Counter(cell for cell, name in zip(cells, names, strict=True) if cell and not name)
    if not gaps or gaps.total() < FEWEST_OF_A_CLASS:
        return None
    word, count = gaps.most_common(1)[0]
    classes = [cell for cell in dict.fromkeys(cells) if cell == word or (cell and cell not in gaps)]
    kept = shlex.quote(f"data.classes={','.join(classes if len(classes) <= 20 else [word])}")
    return (
        f"{count} cells of {table.header[columns[0]]} hold {word}, which counts as no label. If it "
        f"is a class, {kept} keeps it."
    )


def read_labels(
    table: Table, columns: Sequence[int], data: DataSettings, root: Path
) -> list[Labels]:
    """Read each row's labels.

    Under `data.task=single-label`, `present` marks those with several.
    """
    names = _class_names(data.class_names, root)
    if data.is_multi_label:
        cells = {fold(cell) for cell in read_names(table, columns[0], "label")}
        is_marks = len(columns) > 1 or (cells <= {*ONE_HOT, *UNCERTAIN} and not names)
        return _marks(table, columns) if is_marks else _lists(table, columns[0], data, names)
    if len(columns) > 1:
        return [_marked(table, line, cells, columns) for line, cells in table.rows]
    written = read_names(table, columns[0], "label", data.classes)
    labels = ["" if cell == EMPTY_LIST else cell for cell in written]
    distinct = {whole_number(fold(label)) for label in set(labels)} - {""}
    compound = _compounds(distinct) - _listed(data)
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
    is_one = len(marked) < 2 and not unsure
    names = (*marked, *unsure)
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
    rows = []
    names = {n: label_of_column(table.header[n]) for n in columns}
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
    """Read labels from a column whose cells list the labels that are present."""
    cells = read_names(table, column, "label", data.classes)
    whole = _listed(data)
    items = _items(set(cells), whole)
    rows = []
    for (line, _), cell in zip(table.rows, cells, strict=True):
        present = [name for name in items[cell] if fold(name) not in NONE_OF_THEM - whole]
        if names:
            present = [_named(table, line, name, names) for name in present]
        if not cell:
            rows.append(Labels(""))
        elif fold("".join(present)) in UNLABELLED_WORDS or cell in UNCERTAIN:
            rows.append(Labels(UNLABELLED_WORDS[0]))
        else:
            rows.append(Labels.several(present))
    return rows


def _items(cells: set[str], whole: set[str]) -> dict[str, list[str]]:
    """The labels that each cell lists. Those in `whole` are never taken apart."""
    has_bars = any(SEVERAL in cell for cell in cells)
    items = {}
    for cell in cells:
        parts = [part.strip(" '\"[]") for part in re.split(r"\|" if has_bars else "[,;]", cell)]
        items[cell] = [cell] if fold(cell) in whole else list(filter(None, parts))
    if has_bars:
        return items
    compound = _compounds({fold(item) for each in items.values() for item in each} - NONE_OF_THEM)

    def words(item: str) -> list[str]:
        return re.findall(WORD, item) if fold(item) in compound - whole else [item]

    return {cell: [word for item in each for word in words(item)] for cell, each in items.items()}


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
    """Read the classes' names, by number.

    One item names a file: JSON, or a line of `name` or `number name` per class.
    """
    if len(given) != 1:
        return {str(number): name for number, name in enumerate(given)}
    path = beside(given[0], root, "data.class-names")
    if path.suffix.lower() != ".json":
        return _names_in_lines([line.strip() for line in read_text(path).strip().splitlines()])
    try:
        content = json.loads(read_text(path))
        items = content.items() if isinstance(content, dict) else enumerate(content)
        pairs: list[Any] = [(v, k) if isinstance(v, int) else (k, v) for k, v in items]
        return {group_key(str(number)): name.strip() for number, name in pairs}
    except (ValueError, TypeError, AttributeError, RecursionError):
        raise InputError(f'{path} must be like ["cat", "dog"] or {{"0": "cat"}}.') from None


def _names_in_lines(lines: list[str]) -> dict[str, str]:
    if lines and HEADER.fullmatch(lines[0]):
        lines = lines[1:]
    name_first = [re.fullmatch(r'"?(\D.*?)"? *[,;\t] *(\d+)', line) for line in lines if line]
    if all(name_first):
        return {group_key(found[2]): found[1] for found in name_first if found}
    number_first = [re.fullmatch(r"(\d+)[\s,;:]+\"?(.+?)\"?", line) for line in lines if line]
    if any(number_first) and all(number_first[1:]):  # The first may be a header.
        return {group_key(found[1]): found[2] for found in number_first if found}
    return {str(number): name for number, name in enumerate(lines) if name}


def _named(table: Table, line: int, label: str, names: dict[str, str]) -> str:
    if label in ("", "-1") and label not in names:
        return label and "unlabelled"
    if group_key(label) not in names:
        raise InputError(
            f"{table.path}, line {line}: data.class-names has no name for {label!r}. Give one for "
            "each class, counting from 0, or a file of `number name` lines."
        )
    return names[group_key(label)]


def beside(name: str, root: Path, key: str) -> Path:
    """A file that a setting names: with the images, or else in the working directory."""
    path = Path(os.path.expanduser(name))  # noqa: PTH111 (these two never raise)
    for found in root / path, path.absolute():
        if os.path.isfile(found):  # noqa: PTH113
            return found
    raise InputError(f"{key}: there is no file {name} here or in {root}. Give its path.")
