"""Recognising what `data.source` names, and opening it."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from difflib import get_close_matches
from pathlib import Path

import numpy as np

from fedsap_app.common.errors import InputError, listing
from fedsap_app.common.files import file_digest
from fedsap_app.config.schema import DataSettings
from fedsap_app.data.dataset import Dataset
from fedsap_app.data.sources import arrays, hub
from fedsap_app.data.sources.catalogue import catalogue, spelling
from fedsap_app.data.sources.folders import holds_images, read_tree
from fedsap_app.data.sources.manifest import read_manifest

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


def open_source(data: DataSettings, one_site: bool = False) -> Dataset:
    """With `one_site`, the data is a real site's, where a guess about folders is not safe."""
    if data.source == BUILT_IN:
        return _renamed(arrays.stored(BUILT_IN, BUILT_IN, arrays.read_digits), data)
    if repository := hub.hub_id(data.source):
        key = hashlib.sha256(repository.encode()).hexdigest()
        return _renamed(arrays.stored(key, repository, lambda: hub.read_hub(repository)), data)
    path = Path(absolute_source(data.source))
    if not path.exists():
        raise InputError(f"data.source: there is no {path}. {_nearest(path)}")
    if path.suffix.lower() in (".csv", ".tsv") and path.is_file():
        return catalogue(path, read_manifest(path), data)
    if found := _array_files(path):
        files, read = found
        for file in files:
            if not file.is_file():
                raise InputError(f"data.source: {file} is missing. Put it beside the images.")
        contents = [(f.relative_to(path).as_posix(), file_digest(f)) for f in files]
        key = hashlib.sha256(repr(contents).encode()).hexdigest()
        return _renamed(arrays.stored(key, str(path), read), data)
    if path.is_dir():
        found_files = read_tree(path, data.layout)
        if one_site and data.layout == "auto" and len({e.site for e in found_files.entries}) > 1:
            # A wrong guess would send folder names, perhaps patients', to the server as classes.
            raise InputError(
                f"Most images in {path} lie two folders deep. Run with data.layout=class if the "
                "top folders are the classes, or data.layout=site-class if the second level is."
            )
        return catalogue(path, found_files, data)
    raise InputError(
        f"data.source: cannot use {path}. Give a folder of images or of idx files, a .csv "
        "manifest, a .npz file or LEAF's .json."
    )


def _array_files(path: Path) -> tuple[Sequence[Path], Callable[[], arrays.Contents]] | None:
    """The files of an array source at `path`, and how to read them."""
    if path.is_file():
        if path.suffix.lower() == ".npz":
            return [path], lambda: arrays.read_npz(path)
        return ([path], lambda: arrays.read_leaf([path])) if path.suffix == ".json" else None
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


def _renamed(dataset: Dataset, data: DataSettings) -> Dataset:
    """Apply the aliases. Case counts in arrays: FEMNIST has both `A` and `a`."""
    exact = data.model_copy(update={"match_case": True})
    names, labels = np.unique([spelling(n, exact) for n in dataset.classes], return_inverse=True)
    return replace(dataset, classes={n: n for n in names.tolist()}, labels=labels[dataset.labels])


def _nearest(path: Path) -> str:
    siblings = [child.name for child in path.parent.glob("*")]
    if near := get_close_matches(path.name, siblings, n=1):
        return f"Did you mean {path.with_name(near[0])}?"
    names = [BUILT_IN, *hub.NAMES]
    if near := get_close_matches(path.name.lower(), names, n=1):
        return f"Did you mean {near[0]}?"
    return f"Give a path, {hub.PREFIX}OWNER/NAME for the Hub, or one of {', '.join(names)}."
