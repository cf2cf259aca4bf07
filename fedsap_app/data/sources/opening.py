"""Recognising what `data.source` names, and opening it."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from difflib import get_close_matches
from pathlib import Path

import numpy as np

from fedsap_app.common.errors import InputError, listing
from fedsap_app.common.files import file_digest
from fedsap_app.config.schema import DataSettings, Description
from fedsap_app.data.cache import IN_USE_SECONDS, cache_limit_gb, prune_cache
from fedsap_app.data.client_images import ClientImages
from fedsap_app.data.dataset import NO_LABEL, Dataset
from fedsap_app.data.formats.files import REMEDY_FOR
from fedsap_app.data.sources import arrays, hub
from fedsap_app.data.sources.advice import about_paths, list_files
from fedsap_app.data.sources.catalogue import catalogue, idle_aliases, spelling
from fedsap_app.data.sources.classes import SeveralLabels
from fedsap_app.data.sources.corrections import corrected
from fedsap_app.data.sources.listings import Reading
from fedsap_app.data.sources.store import is_whole, read_index, stored
from fedsap_app.data.sources.tables import TABLE_SUFFIXES
from fedsap_app.data.sources.walk import holds_images

BUILT_IN = "digits"


def absolute_source(source: str) -> str:
    """`source` in a form that means the same from any working directory."""
    if source == BUILT_IN or hub.hub_id(source):
        return source
    return str(Path(source).expanduser().resolve())


def namesake_warning(source: str) -> list[str]:
    """A name means the built-in or Hub set even where a folder is called the same."""
    if (source == BUILT_IN or hub.hub_id(source)) and Path(source).exists():
        return [f"data.source={source} is the standard data set. For your folder, write ./{source}"]
    return []


def check_exists(source: str) -> None:
    if source != BUILT_IN and not hub.hub_id(source):
        path = Path(absolute_source(source))
        if not path.exists():
            raise InputError(f"data.source: there is no {path}. {_nearest(path)}")


def open_source(data: DataSettings, one_site: bool = False) -> Dataset:
    """With `one_site`, the data is a real site's, where a guess about folders is not safe."""
    prune_cache(cache_limit_gb(), IN_USE_SECONDS)
    if data.source == BUILT_IN:
        return _from_arrays(BUILT_IN, BUILT_IN, arrays.read_digits, data)
    if repository := hub.hub_id(data.source):
        return _from_arrays(_digest(repository), repository, lambda: hub.read_hub(repository), data)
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
    reading = Reading.of(path, data)
    listed = list_files(reading)
    if listed.doubt:
        own = "\nA site gives such settings in its site.yaml, as in `layout: '{label}/{group}'`."
        raise InputError(listed.doubt + about_paths(reading) + own * one_site)
    if one_site and data.layout == "auto" and listed.guesses_sites:
        # A wrong guess would send folder names, perhaps patients', to the server as classes.
        raise InputError(
            f"Most images in {path} lie two folders deep. In site.yaml, set `layout: class` if the "
            "top folders are the classes, or `layout: site-class` if the second level is."
        )
    return catalogue(path, corrected(listed, data, reading.locator.root), data)


def restore_arrays(images: ClientImages, data: DataSettings) -> None:
    """Refill the cache if it has lost the arrays behind `images`, or they are damaged."""
    if images.store_path and not is_whole(images.store_path):
        open_source(data)
        if read_index(images.store_path) is None:
            raise InputError(
                f"{data.source} has changed since the run began. Restore it, or start a new run."
            )


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def _array_files(path: Path) -> tuple[Sequence[Path], Callable[[], arrays.Contents]] | None:
    """The files of an array source at `path`, and how to read them."""
    if path.is_file():
        if path.suffix.lower() == ".npz":
            return [path], lambda: arrays.read_npz(path)
        return (
            ([path], lambda: arrays.read_leaf([path]))
            if path.suffix == ".json" and _is_leaf(path)
            else None
        )
    if idx := [f for f in sorted(path.iterdir()) if arrays.IDX_IMAGES.search(f.name)]:
        if len(sets := {arrays.IDX_IMAGES.split(file.name)[0] for file in idx}) > 1:
            raise InputError(
                f"{path} holds several idx sets ({listing(sorted(sets))}). Give each a folder."
            )
        return [*idx, *map(arrays.idx_labels, idx)], lambda: arrays.read_idx(idx)
    if holds_images(path):
        return None
    if parquet := sorted([*path.glob("*.parquet"), *path.glob("data/*.parquet")]):
        return parquet, lambda: hub.read_hub(str(path))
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
) -> Dataset:
    if given := [name for name, unset in Description() if getattr(data, name) != unset]:
        raise InputError(
            f"data.{given[0].replace('_', '-')} is for image files, and {origin} holds arrays. "
            "Remove that setting; data.aliases renames classes."
        )
    if data.channels:
        raise InputError(f"data.channels is for image files, and {origin} holds arrays. Remove it.")
    key = _digest(f"{key} {data.window}") if data.window else key
    dataset = stored(key, origin, read, data.window)
    exact = data.model_copy(update={"match_case": True})  # FEMNIST has both `A` and `a`.
    names, labels = np.unique([spelling(n, exact) for n in dataset.classes], return_inverse=True)
    if dataset.marks is not None and not data.is_multi_label:
        raise SeveralLabels(f"{origin} has a column for each label. Add data.task=multi-label.")
    marks = None
    if data.is_multi_label:
        one_hot = dataset.labels[:, None] == np.arange(len(labels))
        marked = one_hot if dataset.marks is None else dataset.marks
        columns = [marked[:, labels == number].max(1) for number in range(len(names))]
        marks = np.column_stack(columns).astype(np.int8)
    return replace(
        dataset,
        marks=marks,
        classes={name: name for name in names.tolist()},
        labels=np.where(dataset.labels == NO_LABEL, NO_LABEL, labels[dataset.labels]),
        rendering=replace(dataset.rendering, crop=data.crop),
        notes=(*dataset.notes, *idle_aliases(dataset.classes, exact)),
    )


def _nearest(path: Path) -> str:
    siblings = [child.name for child in path.parent.glob("*")]
    if near := get_close_matches(path.name, siblings, n=1):
        return f"Did you mean {path.with_name(near[0])}?"
    names = [BUILT_IN, *hub.NAMES]
    if near := get_close_matches(path.name.lower(), names, n=1):
        return f"Did you mean {near[0]}?"
    return f"Give a path, {hub.PREFIX}OWNER/NAME for the Hub, or one of {', '.join(names)}."
