"""Reading a table of text cells: CSV and its kin, lists, spreadsheets, JSON and Parquet."""

import csv
import io
import json
import re
import zipfile
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from fedsap_app.common.errors import InputError
from fedsap_app.common.names import fold
from fedsap_app.data.formats.files import SUFFIXES
from fedsap_app.data.sources.entries import MAX_FILES
from fedsap_app.data.table import SPLIT_WORDS

Record = dict[str, Any]
MAX_BYTES = 500 * 10**6
HEADER_WITHIN = 20
LISTS, JSON_LINES = (".txt", ".lst", ".list"), (".jsonl", ".ndjson")
SPREADSHEETS = (".xlsx", ".xlsm", ".xls", ".ods")
TABLE_SUFFIXES = (".csv", ".tsv", ".parquet", ".json", *LISTS, *JSON_LINES, *SPREADSHEETS)
SEVERAL = "|"  # Joins the items of a cell that holds a list.
EMPTY_LIST = "[]"
_ENDINGS = "|".join(re.escape(suffix) for suffix in SUFFIXES)
IMAGE_NAME = re.compile(rf".+({_ENDINGS})", re.IGNORECASE | re.DOTALL)
LIST_LINE = re.compile(rf"(.+?(?:{_ENDINGS})) +(.+)", re.IGNORECASE)
Row = tuple[int, list[str]]  # Its line, and a cell for each column.


def records_in(content: Any, is_image: Callable[[str], bool]) -> list[Record]:
    """Return the records in some JSON, or none if its form is not known."""
    if isinstance(content, list):
        if all(isinstance(item, str) for item in content):
            return [{"path": item} for item in content]
        if all(isinstance(item, list) and len(item) == 2 for item in content):
            return [{"path": path, "label": label} for path, label in content]
        return content if all(isinstance(item, dict) for item in content) else []
    if not isinstance(content, dict) or not content:
        return []
    with suppress(KeyError, TypeError):
        return _coco(content)
    return _of_mapping(content, is_image)


def _of_mapping(content: Record, is_image: Callable[[str], bool]) -> list[Record]:
    """Read records from a mapping by image or by class, or else from the longest list in it."""
    values = list(content.values())
    lists = [value for value in values if isinstance(value, list) and value]
    if not lists or all(map(is_image, content)):
        rows = (value if isinstance(value, dict) else {"label": value} for value in values)
        return [{"path": name} | row for name, row in zip(content, rows, strict=True)]
    if len(lists) == len(values) and all(isinstance(each[0], str) for each in lists):
        return [{"path": n, "label": label} for label, names in content.items() for n in names]
    return records_in(max(lists, key=len), is_image)


def _coco(content: Record) -> list[Record]:
    names = {kind["id"]: kind["name"] for kind in content["categories"]}
    labels = defaultdict(set)
    for note in content["annotations"]:
        labels[note["image_id"]].add(names[note["category_id"]])
    return [image | {"label": sorted(labels[image["id"]])} for image in content["images"]]


@dataclass(frozen=True)
class Table:
    path: Path
    header: list[str]
    rows: list[Row]
    has_titles: bool = True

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
    if suffix in (".mat", ".xml", ".yaml", ".yml"):
        raise InputError(f'{path} is no table that FedSAP reads. Save it as "CSV UTF-8".')
    if path.stat().st_size > MAX_BYTES:
        raise InputError(f"{path} is over {MAX_BYTES // 10**6} MB, the limit. Use a part of it.")
    names = {fold(name) for name in expected}
    if suffix == ".parquet":
        header, rows = _parquet(path)
    elif suffix in (".json", *JSON_LINES):
        header, rows = _of_records(path, (_json if suffix == ".json" else _json_lines)(path))
    else:
        text = _sheet(path, names) if suffix in SPREADSHEETS else read_text(path)
        _check_rows(path, text.count("\n") - HEADER_WITHIN)
        header, rows = _cells(path, text, names)
    return _table(path, header, rows)


def read_sidecars(root: Path, beside: Mapping[Path, Path]) -> Table:
    """Make a table of the files `beside` the images. Each is a JSON object, or else a label."""
    records = []
    for number, (image, path) in enumerate(beside.items(), 1):
        content = _loaded(path) if path.suffix.lower() == ".json" else read_text(path)
        record = content if isinstance(content, dict) else {"label": content}
        records.append((number, record | {"path": str(image.relative_to(root))}))
    name = root / f"*{next(iter(beside.values())).suffix}"
    return _table(name, *_of_records(name, records))


def _table(path: Path, header: list[str] | None, rows: list[Row]) -> Table:
    width = max((len(cells) for _, cells in rows), default=0)
    titles = header or ["path", "label", *map(str, range(3, width + 1))][:width]
    rows = [(number, cells + [""] * (len(titles) - len(cells))) for number, cells in rows]
    return Table(path, titles, rows, header is not None)


def read_text(path: Path) -> str:
    with suppress(UnicodeError):
        text = path.read_bytes().decode("utf-8-sig")
        if "\0" not in text:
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


def _parquet(path: Path) -> tuple[list[str] | None, list[Row]]:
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
            names = dict(enumerate(feature["names"])) | {-1: "unlabelled"}
            at = header.index(name)
            columns[at] = [names.get(number) for number in columns[at]]
    return header, [(n, list(map(_text, row))) for n, row in enumerate(zip(*columns), 1)]  # noqa: B905


def _sheet(path: Path, expected: set[str]) -> str:
    """Return the sheet with the most `expected` titles, or else rows, as text with tabs."""
    from python_calamine import CalamineError, CalamineWorkbook

    try:
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as parts:
                if sum(part.file_size for part in parts.infolist()) > MAX_BYTES:
                    raise ValueError(f"it unpacks to over {MAX_BYTES // 10**6} MB, the limit")
        book = CalamineWorkbook.from_path(path)
        sheets = [book.get_sheet_by_name(name).to_python(False) for name in book.sheet_names]
    except (CalamineError, zipfile.BadZipFile, ValueError) as error:
        raise InputError(f'Cannot read {path}: {error}. Save it as "CSV UTF-8".') from None

    def merit(rows: list[list[Any]]) -> tuple[int, int]:
        return len(expected & {fold(_text(c)) for row in rows[:HEADER_WITHIN] for c in row}), len(
            rows
        )

    text = io.StringIO()
    csv.writer(text, "excel-tab").writerows(
        map(_text, row) for row in max(sheets, key=merit, default=[])
    )
    return text.getvalue()


def _loaded(path: Path) -> Any:
    try:
        return json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise InputError(
            f"{path} is not valid JSON: {error}. Mend it, or write a CSV file."
        ) from None


def _json(path: Path) -> list[tuple[int, dict[str, Any]]]:
    if not (records := records_in(_loaded(path), lambda text: bool(IMAGE_NAME.fullmatch(text)))):
        raise InputError(
            f"{path} is JSON of a form that is not read. Write a CSV file, or a list like "
            '[{"file_name": "1.png", "label": "cat"}].'
        )
    return list(enumerate(records, 1))


def _json_lines(path: Path) -> list[tuple[int, dict[str, Any]]]:
    records = []
    for number, line in enumerate(io.StringIO(read_text(path), newline=None), 1):
        try:
            if line.strip():
                records.append((number, {**json.loads(line)}))
        except (ValueError, TypeError, RecursionError):
            raise InputError(
                f'{path}, line {number} is not a JSON object. Write one like {{"file_name": '
                '"1.png", "label": "cat"} on each line.'
            ) from None
    return records


def _of_records(
    path: Path, records: list[tuple[int, dict[str, Any]]]
) -> tuple[list[str] | None, list[Row]]:
    _check_rows(path, len(records))
    header = list(dict.fromkeys(key for _, record in records for key in record))
    return header, [(n, [_text(record.get(key)) for key in header]) for n, record in records]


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
    delimiter = max(starts, key=lambda delimiter: _usual_width(starts[delimiter]))
    if all(LIST_LINE.fullmatch(cells[0]) for _, cells in starts[delimiter]):  # `1.jpg cat, tabby`
        delimiter = " "
    first = _first_full_row(path, starts[delimiter])
    is_list = path.suffix.lower() in LISTS and not expected & set(map(fold, first[1]))
    is_data = IMAGE_NAME.fullmatch(first[1][0]) or first[1][0].isdecimal()
    return delimiter, None if is_list or is_data else first


def _usual_width(rows: list[Row]) -> int:
    widths = Counter(len(cells) for _, cells in reversed(rows))
    return widths.most_common(1)[0][0] if widths else 0


def _first_full_row(path: Path, rows: list[Row]) -> Row:
    """The first row below any title."""
    width = max(2, _usual_width(rows))
    wide = [row for row in rows if len(row[1]) >= width]
    full = [row for row in wide if sum(map(bool, row[1])) >= max(2, len(row[1]) - 1)]
    if not wide:
        raise InputError(f"{path} has no rows with an image and its label. Write: path,label")
    return (full or wide)[0]


def _is_one_name(line: str) -> bool:
    is_numbered = re.match(r"\d+ +\S*[/_]", line)  # `17 birds/17.jpg`
    return not re.search("[,;\t|]", line) and (
        " " not in line or bool(IMAGE_NAME.fullmatch(line) and not is_numbered)
    )


def _cells(path: Path, text: str, expected: set[str]) -> tuple[list[str] | None, list[Row]]:
    lines = [(n, line.strip()) for n, line in enumerate(text.splitlines(), 1) if line.strip()]
    if lines and all(_is_one_name(line) for _, line in lines):  # A list of images, and no more.
        return None, [(number, [line]) for number, line in lines]
    delimiter, first = _find_header(path, text, expected)
    try:  # Strictly, so that a quote left open cannot swallow the rows below it.
        rows = list(_split(text, delimiter, strict=True, after=first[0] if first else 0))
    except csv.Error as error:
        raise InputError(f"{path} is not valid CSV: {error}. Check its quotes.") from None
    for line, cells in rows:
        if any(_swallows_rows(cell, delimiter) for cell in cells if "\n" in cell):
            raise _mismatch(path, line)
    if first:
        return _under_header(path, first[1], rows)
    return _with_split_column(rows) if delimiter == " " else (None, rows)


def _swallows_rows(cell: str, delimiter: str) -> bool:
    """Whether two stray quotes have made one cell of several rows. Any other line break is text."""
    later = (line.split(delimiter) for line in cell.splitlines()[1:])
    return any(len(cells) > 1 and any(map(IMAGE_NAME.fullmatch, cells)) for cells in later)


def _with_split_column(rows: list[Row]) -> tuple[list[str] | None, list[Row]]:
    """Make a column of the splits in which a list's lines may end, as in `1.jpg cat train`."""
    longer = [(line, [cells[0], *cells[-1].rsplit(None, 1)]) for line, cells in rows]
    are_pairs = all(len(cells) == 2 for _, cells in rows)
    if are_pairs and all(len(cells) == 3 and fold(cells[2]) in SPLIT_WORDS for _, cells in longer):
        return ["path", "label", "split"], longer
    return None, rows


def _under_header(path: Path, header: list[str], rows: list[Row]) -> tuple[list[str], list[Row]]:
    """The header, and the rows that do not repeat it."""
    titles = list(map(fold, header))
    if rows and all(len(cells) == len(header) + 1 and cells[0].isdecimal() for _, cells in rows):
        header = ["", *header]  # R writes no title above its row numbers.
    for line, cells in rows:
        if any(cells[len(header) :]):
            raise _mismatch(path, line)
    return header, [
        (line, cells)
        for line, cells in rows
        if fold(cells[0]) != titles[0] or list(map(fold, cells)) != titles
    ]


def _mismatch(path: Path, line: int) -> InputError:
    return InputError(
        f"{path}, line {line}: the cells do not match the header. Put quotes around a cell that "
        "contains the separator, and close each quote."
    )
