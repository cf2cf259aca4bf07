"""Reading a CSV manifest with `path` and `label`, and optionally `site`, `group` and `split`."""

import csv
import io
import unicodedata
from itertools import islice
from pathlib import Path

from fedsap_app.common.errors import InputError, suggest
from fedsap_app.common.names import fold
from fedsap_app.data.dataset import SPLIT_WORDS
from fedsap_app.data.sources.catalogue import MAX_FILES, Entry, Listing

COLUMNS = ("path", "label", "site", "group", "split")
MAX_BYTES = 500 * 10**6
HEADER_WITHIN = 20


def read_manifest(path: Path) -> Listing:
    """Paths are relative to the manifest. Title rows, empty rows and other columns are ignored."""
    if path.stat().st_size > MAX_BYTES:
        raise InputError(f"{path} is over {MAX_BYTES // 10**6} MB, the limit. Use a part of it.")
    try:
        rows = _rows(path, path.read_text(encoding="utf-8-sig"))
    except UnicodeError:
        raise InputError(f'{path} is not UTF-8 text. In Excel, save it as "CSV UTF-8".') from None
    except csv.Error as error:
        raise InputError(f"{path} is not valid CSV: {error}. Check its quotes.") from None
    if len(rows) > MAX_FILES:
        raise InputError(f"{path} has over {MAX_FILES:,} rows, the limit. Use a part of it.")
    has_sites = any(row.get("site") for _, row in rows)
    entries: dict[Path, Entry] = {}
    skipped = []
    for line, row in rows:
        where = f"{path}, line {line}"
        if empty := [name for name in COLUMNS[: 2 + has_sites] if not row.get(name)]:
            skipped.append(f"{where}: no {empty[0]}")
            continue
        word = fold(row.get("split") or "train")
        if word not in SPLIT_WORDS:
            raise InputError(f"{where}: unknown split {word!r}. {suggest(word, SPLIT_WORDS)}")
        image = _locate(path.parent, row["path"])
        site, group = row.get("site", ""), row.get("group", "")
        entry = Entry(image, row["label"], SPLIT_WORDS[word], site, group)
        if image not in entries:
            entries[image] = entry
        elif entries[image] == entry:
            skipped.append(f"{where}: repeats an earlier row")
        else:
            raise InputError(f"{where}: {row['path']} is listed twice, differently. Keep one row.")
    return Listing(list(entries.values()), skipped)


def _rows(path: Path, text: str) -> list[tuple[int, dict[str, str]]]:
    for delimiter in ",;\t|":
        lines = io.StringIO(text)
        reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
        headers = ([fold(cell) for cell in row] for row in islice(reader, HEADER_WITHIN))
        header = next((names for names in headers if {"path", "label"} <= set(names)), None)
        if header is None:
            continue
        if twice := [name for name in COLUMNS if header.count(name) > 1]:
            raise InputError(f"{path} has two {twice[0]} columns. Keep one.")
        rows = []
        above = reader.line_num
        # Strict from here on, so that a quote left open cannot swallow the rows below it.
        reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
        for cells in reader:
            cells = [cell.strip() for cell in cells]
            row, line = dict(zip(header, cells, strict=False)), above + reader.line_num
            if any(cells[len(header) :]) or any("\n" in row.get(name, "") for name in COLUMNS):
                raise InputError(
                    f"{path}, line {line}: the cells do not match the header. Put "
                    f"quotes around a cell that contains {delimiter!r}, and close each quote."
                )
            if any(cells) and [fold(cell) for cell in cells] != header:
                rows.append((line, row))
        return rows
    raise InputError(
        f"{path} has no header row with path and label. Start it with: path,label,site,group "
        "(site and group are optional)."
    )


def _locate(folder: Path, written: str) -> Path:
    """Allow for Windows' backslashes, and for macOS storing accents apart from their letters."""
    text = written.replace("\\", "/")
    spellings = (text, unicodedata.normalize("NFC", text), unicodedata.normalize("NFD", text))
    return next((folder / name for name in spellings if (folder / name).exists()), folder / text)
