"""Recognising what `data.source` names, and opening it."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from difflib import get_close_matches
from pathlib import Path

import numpy as np

from fedsap_app.common.errors import InputError, listing
from fedsap_app.common.files import file_digest
from fedsap_app.common.names import csv_text, fold
from fedsap_app.config.keys import DataSettings, Description
from fedsap_app.data.cache import IN_USE_SECONDS, cache_limit_gb, prune_cache
from fedsap_app.data.formats.files import REMEDY_FOR
from fedsap_app.data.names import idle_aliases, spelling
from fedsap_app.data.sources import arrays
from fedsap_app.data.sources.advice import about_groups, about_paths, list_files
from fedsap_app.data.sources.classes import SeveralLabels, beside
from fedsap_app.data.sources.entries import Entry, Listing, holds_images
from fedsap_app.data.sources.listings import Reading
from fedsap_app.data.sources.store import is_whole, read_index, stored
from fedsap_app.data.sources.tables import SEVERAL, TABLE_SUFFIXES, read_table
from fedsap_app.data.sources.tabulating import MayBeGroups, OpenedFiles, table_of_source
from fedsap_app.data.table import NO_LABEL, ImageTable, file_and_frame

COLUMNS = ("sha256", "label")
BUILT_IN = "digits"
IN_SITE_YAML = "\nA site gives such settings in its site.yaml, as in `layout: '{label}/{group}'`."


def corrected(found: Listing, data: DataSettings, root: Path) -> Listing:
    """Lay the corrections that `fedsap review` saved over a source's labels.

    A file is known by its content, so it may have moved. A later correction wins.
    """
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


def absolute_source(source: str) -> str:
    """Return `source` in a form that means the same from any working directory."""
    if source == BUILT_IN or arrays.hub_id(source):
        return source
    return str(Path(source).expanduser().resolve())


def namesake_warning(source: str) -> list[str]:
    """Warn of a folder that is called like a standard data set, which the name then means."""
    if (source == BUILT_IN or arrays.hub_id(source)) and Path(source).exists():
        return [f"data.source={source} is the standard data set. For your folder, write ./{source}"]
    return []


def check_exists(source: str) -> None:
    if source != BUILT_IN and not arrays.hub_id(source):
        path = Path(absolute_source(source))
        if not path.exists():
            raise InputError(f"data.source: there is no {path}. {_nearest(path)}")


def open_source(data: DataSettings, one_site: bool = False) -> ImageTable:
    """Read `data.source` into a table of images.

    With `one_site`, the data is a real site's, where a guess about folders is not safe.
    """
    prune_cache(cache_limit_gb(), IN_USE_SECONDS)
    if data.source == BUILT_IN:
        return _from_arrays(BUILT_IN, BUILT_IN, arrays.read_digits, data)
    if repository := arrays.hub_id(data.source):
        return _from_arrays(
            _digest(repository), repository, lambda: arrays.read_hub(repository), data
        )
    path = Path(absolute_source(data.source))
    check_exists(data.source)
    if not data.labels and (found := _array_files(path)):
        files, read = found
        for file in files:
            if not file.is_file():
                raise InputError(f"data.source: {file} is missing. Put it beside the images.")
        contents = [(f.relative_to(path).as_posix(), file_digest(f)) for f in files]
        return _from_arrays(_digest(repr(contents)), str(path), read, data)
    if not path.is_dir() and path.suffix.lower() not in TABLE_SUFFIXES:
        if remedy := REMEDY_FOR.get(path.suffix.lower()):
            raise InputError(f"data.source: {path} is {remedy}.")
        raise InputError(
            f"data.source: cannot use {path}. Give a folder of images or of idx files, a table "
            "such as a .csv file, a .npz file or LEAF's .json."
        )
    return _from_files(Reading.of(path, data), one_site)


def _from_files(reading: Reading, one_site: bool) -> ImageTable:
    path = reading.source
    data = reading.data
    listed = list_files(reading)
    where = IN_SITE_YAML if one_site else ""
    if listed.doubt:
        raise InputError(listed.doubt + about_paths(reading) + where)
    if one_site and listed.guesses_sites and data.layout not in ("class", "site-class"):
        # A wrong guess would send folder names, perhaps patients', to the server as classes.
        raise InputError(
            f"Most images in {path} lie two folders deep. In site.yaml, set `layout: class` if the "
            "top folders are the classes, or `layout: site-class` if the second level is."
        )
    try:
        return table_of_source(path, corrected(listed, data, reading.locator.root), data)
    except MayBeGroups as error:
        raise InputError(f"{error}{about_groups(reading, error.names)}{where}") from None


def restore_arrays(images: ImageTable, data: DataSettings) -> None:
    """Refill the cache if it has lost the arrays behind `images`, or they are damaged."""
    if images.store and not is_whole(images.store):
        open_source(data)
        if read_index(images.store) is None:
            raise InputError(
                f"{data.source} has changed since the run began. Restore it, or start a new run."
            )


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def _array_files(path: Path) -> tuple[Sequence[Path], Callable[[], arrays.Contents]] | None:
    """The files of an array source at `path`, and how to read them."""
    if path.is_dir():
        return _array_folder(path)
    if path.suffix.lower() == ".npz":
        return [path], lambda: arrays.read_npz(path)
    if path.suffix == ".json" and _is_leaf(path):
        return [path], lambda: arrays.read_leaf([path])
    return None


def _array_folder(path: Path) -> tuple[Sequence[Path], Callable[[], arrays.Contents]] | None:
    if idx := [f for f in sorted(path.iterdir()) if arrays.IDX_IMAGES.search(f.name)]:
        if len(sets := {arrays.IDX_IMAGES.split(file.name)[0] for file in idx}) > 1:
            raise InputError(
                f"{path} holds several idx sets ({listing(sorted(sets))}). Give each a folder."
            )
        return [*idx, *map(arrays.idx_labels, idx)], lambda: arrays.read_idx(idx)
    if holds_images(path):
        return None
    if parquet := sorted([*path.glob("*.parquet"), *path.glob("data/*.parquet")]):
        return parquet, lambda: arrays.read_hub(str(path))
    beside = [f for folder in (path, path / "train", path / "test") for f in folder.glob("*")]
    if leaf := sorted(f for f in beside if f.suffix == ".json" and _is_leaf(f)):
        return leaf, lambda: arrays.read_leaf(leaf)
    return None


def _is_leaf(path: Path) -> bool:
    with path.open("rb") as file:
        start = file.read(200)
    return any(key in start for key in (b'"users"', b'"user_data"', b'"num_samples"'))


def _from_arrays(
    key: str, origin: str, read: Callable[[], arrays.Contents], data: DataSettings
) -> ImageTable:
    if given := [name for name, unset in Description() if getattr(data, name) != unset]:
        raise InputError(
            f"data.{given[0].replace('_', '-')} is for image files, and {origin} holds arrays. "
            "Remove that setting; data.aliases renames classes."
        )
    if data.channels:
        raise InputError(f"data.channels is for image files, and {origin} holds arrays. Remove it.")
    key = _digest(f"{key} {data.window}") if data.window else key
    images = stored(key, origin, read, data.window)
    exact = data.model_copy(update={"match_case": True})  # FEMNIST has both `A` and `a`.
    names, labels = np.unique([spelling(n, exact) for n in images.classes], return_inverse=True)
    if images.marks is not None and not data.is_multi_label:
        raise SeveralLabels(f"{origin} has a column for each label. Add data.task=multi-label.")
    marks = None
    if data.is_multi_label:
        one_hot = images.labels[:, None] == np.arange(len(labels))
        marked = one_hot if images.marks is None else images.marks
        columns = [marked[:, labels == number].max(1) for number in range(len(names))]
        marks = np.column_stack(columns).astype(np.int8)
    return replace(
        images,
        marks=marks,
        classes={name: name for name in names.tolist()},
        labels=np.where(images.labels == NO_LABEL, NO_LABEL, labels[images.labels]),
        rendering=replace(images.rendering, crop=data.crop),
        notes=(*images.notes, *idle_aliases(images.classes, exact)),
    )


def _nearest(path: Path) -> str:
    siblings = [child.name for child in path.parent.glob("*")]
    if near := get_close_matches(path.name, siblings, n=1):
        return f"Did you mean {path.with_name(near[0])}?"
    names = [BUILT_IN, *arrays.NAMES]
    if near := get_close_matches(path.name.lower(), names, n=1):
        return f"Did you mean {near[0]}?"
    return f"Give a path, {arrays.PREFIX}OWNER/NAME for the Hub, or one of {', '.join(names)}."
