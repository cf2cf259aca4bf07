"""Reading labels, splits and sites from where images lie in a folder tree."""

import os
from collections import Counter, defaultdict
from pathlib import Path

from fedsap_app.common.errors import InputError
from fedsap_app.common.names import fold
from fedsap_app.data.dataset import SPLIT_WORDS, TRAIN, UNLABELLED_WORDS
from fedsap_app.data.pixels import SUFFIXES
from fedsap_app.data.sources.catalogue import MAX_FILES, Entry, Listing

CLUTTER = {"__macosx", "thumbs.db", "desktop.ini", "@eadir", "$recycle.bin", "icon\r"}
Folders = tuple[str, ...]


def find_images(root: Path) -> tuple[list[Path], dict[Path, str]]:
    """The image files below `root` in order, and the other files with the reason for each."""
    images: list[Path] = []
    skipped: dict[Path, str] = {}

    def visit(folder: Path, above: frozenset[Path]) -> None:
        if (real := folder.resolve()) in above:  # A link back up the tree.
            return
        try:
            children = sorted(os.scandir(folder), key=lambda child: child.name)
        except OSError as error:
            skipped[folder] = str(error.strerror)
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
                skipped[path] = "not an image format that FedSAP reads"
        if len(images) + len(skipped) > MAX_FILES:
            raise InputError(f"{root} has over {MAX_FILES:,} files, the limit. Use a part of it.")

    visit(root, frozenset())
    return images, skipped


def holds_images(root: Path) -> bool:
    return any(
        Path(name).suffix.lower() in SUFFIXES for *_, names in os.walk(root) for name in names
    )


def read_tree(root: Path, layout: str = "auto") -> Listing:
    """Read `[site/][split/]class/image`; folders below a class belong to that class.

    Under the layout `auto`, most images decide whether there is a level of sites. Images without
    labels lie in `[site/]unlabelled/`; in a tree without any folder, all are taken as such.
    """
    images, others = find_images(root)
    skipped = [f"{path}: {reason}" for path, reason in others.items()]
    below = {path: path.parts[len(root.parts) : -1] for path in images}
    if not any(below.values()):
        below = dict.fromkeys(images, UNLABELLED_WORDS[:1])
    bare = {path: above for path in images if (above := _above_unlabelled(below[path])) is not None}
    images = [path for path in images if path not in bare]
    folders = [below[path] for path in images]
    nested = [parts for parts in set(folders) if parts]
    if nested and all(len(parts) > 1 and parts[-1].lower() in SPLIT_WORDS for parts in nested):
        # It is class/split/image: put the split first.
        folders = [(*parts[-1:], *parts[:-1]) for parts in folders]
    split_parents = _split_parents(set(folders))
    located = [_take_split(parts, split_parents) for parts in folders]
    depths = Counter(min(len(place[1]), 2) for place in located if place and place[1])
    depths = depths or Counter(1 + bool(parts) for _, parts in bare.values())
    depth = {"class": 1, "site-class": 2}.get(layout, 2 if depths[2] > depths[1] else 1)
    entries = [
        Entry(path, UNLABELLED_WORDS[0], split, parts[0] if depth == 2 and parts else "")
        for path, (split, parts) in bare.items()
    ]
    for path, place in zip(images, located, strict=True):
        if place is None:
            skipped.append(f"{path}: beside train/, but not in train/, val/ or test/")
        elif len(place[1]) < depth:
            skipped.append(f"{path}: not inside a class folder")
        else:
            split, parts = place
            entries.append(Entry(path, parts[depth - 1], split, parts[0] if depth == 2 else ""))
    holdings = {(entry.site, fold(entry.label)) for entry in entries if entry.is_labelled}
    disjoint = len({label for _, label in holdings}) == len(holdings)
    if layout == "auto" and disjoint and len({site for site, _ in holdings}) > 1:
        note = (
            f"{root} is read as site/class/image, but no two sites share a class. If the top "
            "folders are the classes, set data.layout=class."
        )
        return Listing(entries, skipped, (note,))
    return Listing(entries, skipped)


def _above_unlabelled(parts: Folders) -> tuple[int, Folders] | None:
    """For an image below a folder named unlabelled: the split, and the other folders above that."""
    words = [fold(part) for part in parts]
    level = next((n for n, word in enumerate(words) if word in UNLABELLED_WORDS), None)
    if level is None:
        return None
    split = next((SPLIT_WORDS[word] for word in words[:level] if word in SPLIT_WORDS), TRAIN)
    return split, tuple(part for part in parts[:level] if fold(part) not in SPLIT_WORDS)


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
