"""Users' names as text: matching and ordering them, and showing them safely and in tables."""

import hashlib
import re
import unicodedata
from collections.abc import Sequence
from functools import lru_cache

from rich.cells import cell_len

KEYS_VARIABLE = "FEDSAP_SITE_KEYS"  # A server's folder of NAME.pub files; its start.sh sets it.
REMOVED_KEYS = "removed"  # Beside it.
KEY_FILES = "[!.]*.pub"  # Not the `._NAME.pub` that a copy from macOS leaves.
MODEL = "model"  # The classifier that a site ends with, in results and among the rules.
CONTROLS = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\udc80-\udcff]")


@lru_cache(maxsize=4096)
def tidy(name: str) -> str:
    """Drop the differences that nobody can see: composition, control codes and stray spaces."""
    name = re.sub(r"[\x00-\x1f\ufeff\u200b]", " ", name).encode(errors="backslashreplace").decode()
    return " ".join(unicodedata.normalize("NFC", name).split())


@lru_cache(maxsize=4096)
def fold(name: str) -> str:
    """The form under which `Cat` and `cat` are one name."""
    return unicodedata.normalize("NFKC", tidy(name)).casefold()


def natural_order(name: str) -> tuple[list[str | int], str]:
    """Sort key that puts `2` before `10`."""
    parts = re.split(r"([0-9]+)", name)
    return [int(part) if index % 2 else part for index, part in enumerate(parts)], name


def folder_name(name: str) -> str:
    """Turn any name into one path component. Distinct names stay distinct."""
    safe = re.sub(r'^\.|[/\\:*?"<>|%\x00-\x1f]', lambda bad: f"%{ord(bad[0]):02X}", name)
    if len(encoded := safe.encode(errors="backslashreplace")) > 255:  # What file systems allow.
        return f"{encoded[:200].decode(errors='ignore')}-{hashlib.sha256(encoded).hexdigest()[:8]}"
    return safe


def printable(text: str) -> str:
    """Escape control characters, so that a name cannot drive a terminal or forge a log line."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def escaped(text: str) -> str:
    """Write control codes, and bytes that are not UTF-8, as Python does, for a CSV cell."""
    if not CONTROLS.search(text):
        return text
    return CONTROLS.sub(lambda code: ascii(code[0])[1:-1], text.replace("\\", "\\\\"))


def unescaped(text: str) -> str:
    codes = r"\\(\\|[nrt]|x[0-9a-f]{2}|u(20|dc)[0-9a-f]{2})"
    return re.sub(codes, lambda code: code[0].encode().decode("unicode_escape"), text)


def csv_text(text: str) -> str:
    """Put an apostrophe before a cell that a spreadsheet would run as a formula."""
    harmless = re.fullmatch(r"[-+]?[0-9]*\.?[0-9]*", text)
    return f"'{text}" if text.startswith(tuple("=+-@\t\r")) and not harmless else text


def site_label(name: str, clients: int | None, lone: str = "This site") -> str:
    """What a text calls a site. Data that names no sites gives one whose id is 0."""
    return lone if name == "0" and clients == 1 else name


def site_in_a_sentence(name: str, clients: int | None) -> str:
    """Return the site's label, as `Client 3` where a bare number would read as a count."""
    label = site_label(name, clients)
    return f"Client {label}" if label.isdecimal() else label


def table(rows: Sequence[Sequence[object]]) -> list[str]:
    """Lines with the first column aligned left and the others right."""
    cells = [[printable(str(cell)) for cell in row] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    lines = []
    for row in cells:
        gaps = [" " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True)]
        rest = [gap + cell for gap, cell in zip(gaps[1:], row[1:], strict=True)]
        lines.append("  ".join([row[0] + gaps[0], *rest]).rstrip())
    return lines


def percent(fraction: float | None) -> str:
    return "-" if fraction is None else f"{100 * fraction:.1f}%"
