"""Reading a table of text cells: CSV and its kin, `path label` lists, JSON Lines and Parquet."""

import csv
import io
import json
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from fedsap_app.common.errors import InputError
from fedsap_app.common.names import fold
from fedsap_app.data.dataset import SPLIT_WORDS
from fedsap_app.data.image_files import SUFFIXES
from fedsap_app.data.sources.walk import MAX_FILES

MAX_BYTES = 500 * 10**6
HEADER_WITHIN = 20
LISTS, JSON_LINES = (".txt", ".lst", ".list"), (".jsonl", ".ndjson")
TABLE_SUFFIXES = (".csv", ".tsv", ".parquet", *LISTS, *JSON_LINES)
SPREADSHEETS = (".xlsx", ".xls", ".ods")
SEVERAL = "|"  # Joins the items of a cell that holds a list.
EMPTY_LIST = "[]"
_ENDINGS = "|".join(re.escape(suffix) for suffix in SUFFIXES)
IMAGE_NAME = re.compile(rf".+({_ENDINGS})", re.IGNORECASE | re.DOTALL)
LIST_LINE = re.compile(rf"(.+?(?:{_ENDINGS})) +(.+)", re.IGNORECASE)
Row = tuple[int, list[str]]  # Its line, and a cell for each column.


@dataclass(frozen=True)
class Table:
    path: Path
    header: list[str]
    rows: list[Row]

    def column(self, name: str) -> int | None:
        found = [n for n, title in enumerate(self.header) if title == name]
        found = found or [n for n, title in enumerate(self.header) if fold(title) == fold(name)]
        if len(found) > 1:
            raise InputError(f"{self.path} has two {name} columns. Keep one.")
        return found[0] if found else None


def read_table(path: Path, expected: Collection[str]) -> Table:
    """The `expected` column names tell the header from title rows above it.

    A table without a header gets the columns `path`, `label`, `3`, `4` and so on.
    """
    suffix = path.suffix.lower()
    if suffix in (*SPREADSHEETS, ".json", ".mat"):
        raise InputError(f'{path} is no table that FedSAP reads. Save it as "CSV UTF-8".')
    if path.stat().st_size > MAX_BYTES:
        raise InputError(f"{path} is over {MAX_BYTES // 10**6} MB, the limit. Use a part of it.")
    if suffix == ".parquet":
        header, rows = _parquet(path)
    else:
        text = read_text(path)
        _check_rows(path, text.count("\n") - HEADER_WITHIN)
        names = {fold(name) for name in expected}
        header, rows = (
            _json_lines(path, text) if suffix in JSON_LINES else _cells(path, text, names)
        )
    return Table(path, header, [(n, row + [""] * (len(header) - len(row))) for n, row in rows])


def read_text(path: Path) -> str:
    with suppress(UnicodeError):
        if "\0" not in (text := path.read_bytes().decode("utf-8-sig")):
            return text
    raise InputError(f'{path} is not UTF-8 text. In Excel, save it as "CSV UTF-8".')


def _check_rows(path: Path, count: int) -> None:
    if count > MAX_FILES:
        raise InputError(f"{path} has over {MAX_FILES:,} rows, the limit. Use a part of it.")


def _text(value: Any) -> str:
    if isinstance(value, list):
        return SEVERAL.join(map(_text, value)) or EMPTY_LIST
    if value is None or value != value:
        return ""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value).strip()


def _parquet(path: Path) -> tuple[list[str], list[Row]]:
    import pyarrow
    from pyarrow.parquet import ParquetFile

    try:
        file = ParquetFile(path)
        _check_rows(path, file.metadata.num_rows)
        schema = file.schema_arrow
        header = [f.name for f in schema if not re.match("struct|(large_)?binary", str(f.type))]
        columns = [column.to_pylist() for column in file.read(header).columns]
        # The Hub's library keeps the names of numbered classes here.
        described = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        raise InputError(f"Cannot read {path}: {error} Copy it again.") from None
    for name, feature in described.get("info", {}).get("features", {}).items():
        if name in header and isinstance(feature, dict) and "names" in feature:
            names, at = dict(enumerate(feature["names"])) | {-1: "unlabelled"}, header.index(name)
            columns[at] = [names.get(number) for number in columns[at]]
    return header, [(n, list(map(_text, row))) for n, row in enumerate(zip(*columns), 1)]  # noqa: B905


def _json_lines(path: Path, text: str) -> tuple[list[str], list[Row]]:
    records = []
    for number, line in enumerate(io.StringIO(text, newline=None), 1):
        try:
            if line.strip():
                records.append((number, {k: _text(v) for k, v in json.loads(line).items()}))
        except (ValueError, AttributeError, RecursionError):
            raise InputError(
                f'{path}, line {number} is not a JSON object. Write one like {{"file_name": '
                '"1.png", "label": "cat"} on each line.'
            ) from None
    header = list(dict.fromkeys(key for _, record in records for key in record))
    return header, [(n, [record.get(key, "") for key in header]) for n, record in records]


def _split(text: str, delimiter: str, strict: bool, after: int = 0) -> Iterator[Row]:
    """The rows that are not empty, below line `after`."""
    lines: Iterable[str] = islice(io.StringIO(text, newline=""), after, None)
    if delimiter == " ":  # A path may hold spaces.
        for number, line in enumerate(map(str.strip, lines), after + 1):
            if line and not line.startswith("#"):
                found = LIST_LINE.fullmatch(line) or re.fullmatch(r"([0-9]+) +(.+)", line)
                yield number, list(found.groups()) if found else line.rsplit(None, 1)
        return
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)
    for cells in reader:
        if any(cells := [cell.strip() for cell in cells]):
            yield after + reader.line_num, cells


def _find_header(path: Path, text: str, expected: set[str]) -> tuple[str, Row | None]:
    """The delimiter, and the header if there is one."""
    starts: dict[str, list[Row]] = {}
    for delimiter in ",;\t| ":
        with suppress(csv.Error):
            starts[delimiter] = list(islice(_split(text, delimiter, False), 2 * HEADER_WITHIN))
    for delimiter, rows in starts.items():
        for row in rows[:HEADER_WITHIN]:
            if len(expected & set(map(fold, row[1]))) > 1:
                return delimiter, row

    def width(delimiter: str) -> int:
        widths = Counter(len(cells) for _, cells in reversed(starts[delimiter]))
        return widths.most_common(1)[0][0] if widths else 0

    delimiter = max(starts, key=width)
    if all(LIST_LINE.fullmatch(cells[0]) for _, cells in starts[delimiter]):  # `1.jpg cat, tabby`
        delimiter = " "
    wide = [row for row in starts[delimiter] if len(row[1]) > 1 and len(row[1]) >= width(delimiter)]
    full = [row for row in wide if sum(map(bool, row[1])) >= max(2, len(row[1]) - 1)]
    if not (first := next(iter(full or wide), None)):
        raise InputError(f"{path} has no rows with an image and its label. Write: path,label")
    is_list = path.suffix.lower() in LISTS and not expected & set(map(fold, first[1]))
    is_data = IMAGE_NAME.fullmatch(first[1][0]) or first[1][0].isdecimal()
    return delimiter, None if is_list or is_data else first


def _cells(path: Path, text: str, expected: set[str]) -> tuple[list[str], list[Row]]:
    delimiter, first = _find_header(path, text, expected)
    try:  # Strictly, so that a quote left open cannot swallow the rows below it.
        rows = list(_split(text, delimiter, strict=True, after=first[0] if first else 0))
    except csv.Error as error:
        raise InputError(f"{path} is not valid CSV: {error}. Check its quotes.") from None
    if first is None:
        words = [
            cells[-1].rsplit(None, 1) for _, cells in rows if delimiter == " " and len(cells) == 2
        ]
        if len(words) == len(rows) and all(
            len(w) == 2 and fold(w[1]) in SPLIT_WORDS for w in words
        ):
            return ["path", "label", "split"], [
                (n, [c[0], *w]) for (n, c), w in zip(rows, words, strict=True)
            ]
        further = range(3, max(len(cells) for _, cells in rows) + 1)
        return ["path", "label", *map(str, further)], rows
    header, titles = first[1], list(map(fold, first[1]))
    if rows and all(len(cells) == len(header) + 1 and cells[0].isdecimal() for _, cells in rows):
        header = ["", *header]  # R writes no title above its row numbers.
    for line, cells in rows:
        if any(cells[len(header) :]):
            raise mismatch(path, line)
    return header, [
        (line, cells)
        for line, cells in rows
        if fold(cells[0]) != titles[0] or list(map(fold, cells)) != titles
    ]


def mismatch(path: Path, line: int) -> InputError:
    return InputError(
        f"{path}, line {line}: the cells do not match the header. Put quotes around a cell that "
        "contains the separator, and close each quote."
    )
