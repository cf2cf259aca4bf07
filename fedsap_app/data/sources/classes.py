"""The class of each row of a table: from one column or one-hot columns, and by name."""

import json
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fedsap_app.common.errors import InputError
from fedsap_app.common.names import fold
from fedsap_app.config.schema import DataSettings
from fedsap_app.data.sources.guessing import ONE_HOT
from fedsap_app.data.sources.tables import SEVERAL, Table, read_text

HEADER = re.compile(r"((class|label|category|name|id|index|number)s?[\W_]*)+", re.IGNORECASE)
MISSING = {"nan", "n/a", "#n/a", "null", "<na>", "#ref!", "#value!"}


def read_names(table: Table, column: int | None, role: str, kept: Sequence[str] = ()) -> list[str]:
    """A column's cells, with what R, pandas and Excel write for a gap as empty."""
    if column is None:
        return [""] * len(table.rows)
    given = {row[column] for _, row in table.rows}
    gaps = {cell for cell in given if fold(cell) in MISSING or (cell == "NA" and role != "site")}
    same = {cell: cell[:-2] for cell in given if cell.endswith(".0") and cell[:-2] in given}
    same |= dict.fromkeys(gaps - set(kept), "")
    return [same.get(row[column], row[column]) for _, row in table.rows]


def read_labels(table: Table, columns: Sequence[int], data: DataSettings, root: Path) -> list[str]:
    """One for each row; empty where it has none."""
    if len(columns) > 1:
        return [_marked(table, line, cells, columns) for line, cells in table.rows]
    labels = read_names(table, columns[0], "label", data.classes)
    if names := _class_names(data.class_names, root):
        return [_named(table, row[0], n, names) for row, n in zip(table.rows, labels, strict=True)]
    known = set(map(fold, (*data.classes, *data.aliases)))
    distinct = set(map(fold, labels)) - {""}
    if compound := _compounds(distinct) - known - {f"'{name}" for name in known}:
        line, label = next(
            (r[0], x) for r, x in zip(table.rows, labels, strict=True) if fold(x) in compound
        )
        raise several_labels(
            table, line, label, " If that is one class's name, list it in data.classes."
        )
    return labels


def several_labels(table: Table, line: int, what: str, further: str = "") -> InputError:
    return InputError(
        f"{table.path}, line {line} has several labels ({what}), and FedSAP trains on one for "
        f"each image. Keep the rows that have one, or choose one column.{further}"
    )


def _marked(table: Table, line: int, cells: list[str], columns: Sequence[int]) -> str:
    for column in columns:
        if fold(cells[column]) not in ONE_HOT:
            raise InputError(
                f"{table.path}, line {line}: {table.header[column]} is {cells[column]!r}, not 0 or "
                "1. Set data.columns.label to one column of classes, or to one-hot columns only."
            )
    marked = [table.header[column] for column in columns if ONE_HOT[fold(cells[column])]]
    if len(marked) > 1:
        raise several_labels(table, line, ", ".join(marked))
    return "".join(marked)


def _compounds(labels: set[str]) -> set[str]:
    """The labels that list other labels: `a|b`, `3 17`, or `cat, dog` beside `cat` and `dog`."""
    parts = {label: re.findall(r"[^\s,;+/\[\]'\"]+", label) for label in labels}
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
