"""Laying the corrections that `fedsap review` saved over a source's labels."""

from dataclasses import replace
from pathlib import Path

from fedsap_app.common.errors import InputError, listing
from fedsap_app.common.names import csv_text, fold
from fedsap_app.config.keys import DataSettings
from fedsap_app.data.sources.classes import beside
from fedsap_app.data.sources.entries import Entry, Listing
from fedsap_app.data.sources.opened_files import OpenedFiles
from fedsap_app.data.sources.tables import SEVERAL, read_table
from fedsap_app.data.table import file_and_frame

COLUMNS = ("sha256", "label")


def corrected(found: Listing, data: DataSettings, root: Path) -> Listing:
    """A file is known by its content, so it may have moved. A later correction wins."""
    if not (paths := [beside(name, root, "data.corrections") for name in data.corrections]):
        return found
    labels = {digest: label for path in paths for digest, label in _read(path).items()}
    images = OpenedFiles.of(found.entries, data.channels)
    digests = {
        e: file_and_frame(ref)[0] for e, ref in zip(images.entries, images.refs, strict=True)
    }
    changes = {entry: labels[digest] for entry, digest in digests.items() if digest in labels}
    entries = [
        _relabelled(entry, changes[entry], data) if entry in changes else entry
        for entry in found.entries
        if changes.get(entry) != ""
    ]
    dropped = len(found.entries) - len(entries)
    how = f"Corrections change {len(changes) - dropped} labels, and leave out {dropped} images."
    found = replace(found, entries=entries).using(how, *paths)
    if unused := len(labels.keys() - set(digests.values())):
        return found.noting(
            f"{unused} corrections in {listing(map(str, paths))} fit no image here."
        )
    return found


def _read(path: Path) -> dict[str, str]:
    table = read_table(path, COLUMNS)
    digest, label = map(table.column, COLUMNS)
    if digest is None or label is None:
        raise InputError(
            f"data.corrections: {path} needs the columns sha256 and label. Save it from the page "
            "that `fedsap review --html` writes."
        )
    cells = {row[digest].lower(): row[label] for _, row in table.rows}
    return {key: text[1:] if csv_text(text[1:]) == text else text for key, text in cells.items()}


def _relabelled(entry: Entry, label: str, data: DataSettings) -> Entry:
    if not data.is_multi_label:
        return replace(entry, label=label)
    present = () if label == "none" else tuple(label.split(SEVERAL))
    rest = tuple(name for name in entry.class_names if fold(name) not in map(fold, present))
    return replace(
        entry, label=label, present=present, absent=None if entry.absent is None else rest
    )
