"""Reading labels, splits and sites from where images lie in a folder tree."""

import os
from collections import Counter, defaultdict
from pathlib import Path

from fedsap_app.data.catalogue import MAX_FILES, Entry, Listing
from fedsap_app.data.dataset import SPLIT_WORDS, TRAIN
from fedsap_app.data.images import SUFFIXES
from fedsap_app.errors import InputError

CLUTTER = {"__macosx", "thumbs.db", "desktop.ini", "@eadir", "$recycle.bin", "icon\r"}
Folders = tuple[str, ...]


def find_images(root: Path) -> tuple[list[Path], list[str]]:
    """The image files below `root` in order, and the other files with the reason for each."""
    images: list[Path] = []
    skipped: list[str] = []

    def visit(folder: Path, above: frozenset[Path]) -> None:
        if (real := folder.resolve()) in above:  # A link back up the tree.
            return
        try:
            children = sorted(os.scandir(folder), key=lambda child: child.name)
        except OSError as error:
            skipped.append(f"{folder}: {error.strerror}")
            return
        for child in children:
            path = folder / child.name
            if child.name.startswith(".") or child.name.lower() in CLUTTER:
                continue
            if child.is_dir():
                visit(path, above | {real})
            elif path.suffix.lower() in SUFFIXES:
                images.append(path)
            else:
                skipped.append(f"{path}: not an image format that FedSAP reads")
        if len(images) + len(skipped) > MAX_FILES:
            raise InputError(f"{root} has over {MAX_FILES:,} files, the limit. Use a part of it.")

    visit(root, frozenset())
    return images, skipped


def read_tree(root: Path, one_site: bool = False) -> Listing:
    """Read `[site/][split/]class/image`; folders below a class belong to that class.

    Most images decide whether there is a level of sites, unless `one_site` rules it out.
    """
    images, skipped = find_images(root)
    folders = [path.parts[len(root.parts) : -1] for path in images]
    split_parents = _split_parents(set(folders))
    located = [_take_split(parts, split_parents) for parts in folders]
    depths = Counter(min(len(place[1]), 2) for place in located if place and place[1])
    depth = 2 if depths[2] > depths[1] and not one_site else 1
    entries = []
    for path, place in zip(images, located, strict=True):
        if place is None:
            skipped.append(f"{path}: beside train/, but not in train/, val/ or test/")
        elif len(place[1]) < depth:
            skipped.append(f"{path}: not inside a class folder")
        else:
            split, parts = place
            entries.append(Entry(path, parts[depth - 1], split, parts[0] if depth == 2 else ""))
    return Listing(entries, skipped)


def _split_parents(folders: set[Folders]) -> set[Folders]:
    """The folders whose children are splits. A `train` that holds only images is a class."""
    children = defaultdict(set)
    for parts in folders:
        for level in range(min(2, len(parts) - 1)):
            children[parts[:level]].add(SPLIT_WORDS.get(parts[level].lower()))
    return {parent for parent, splits in children.items() if TRAIN in splits or None not in splits}


def _take_split(parts: Folders, split_parents: set[Folders]) -> tuple[int, Folders] | None:
    for level in range(min(2, len(parts))):
        if parts[:level] in split_parents:
            split = SPLIT_WORDS.get(parts[level].lower())
            return None if split is None else (split, parts[:level] + parts[level + 1 :])
    return TRAIN, parts
