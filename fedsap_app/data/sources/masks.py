"""Telling the images that annotate other images from those of a class such as `gas_mask`."""

import re
from collections import defaultdict
from pathlib import Path

from fedsap_app.data.formats.files import split_name
from fedsap_app.data.sources.structure import (
    IMAGES,
    Folders,
    children_of,
    is_wrapper,
    named_split,
    words_of,
)
from fedsap_app.data.sources.walk import Tree

PLURALS = {"masks", "labels", "segmentations"}
MASKS = PLURALS | {"mask", "label", "seg", "segmentation", "gt"}
SURELY_MASKS = re.compile(
    r".*(annotations|groundtruth|segmentationclass|segmentationobject|(train|val|test)annot)"
)
MASK_FILE = re.compile(r"(.+?)[ _-](mask|seg|segmentation|gt)([ _-]?[0-9]+)?", re.IGNORECASE)


def find_masks(tree: Tree) -> tuple[set[Path], list[Path]]:
    """The masks, and the folders that may hold either masks or a class."""
    stems: dict[Folders, set[str]] = defaultdict(set)
    for path in tree.images:
        stems[tree.folders_of(path)].add(_stem(path))

    def mirrors(folder: Folders, other: Folders) -> bool:
        own = set(map(_original, stems.get(folder, ())))
        return 2 * len(own & stems.get(other, set())) > len(own)

    sure, doubtful = set(), []
    for parent, names in children_of(stems).items():
        suspects = {name for name in names if _names_masks(name)}
        others = names - suspects
        is_arranged = bool(others) and all(map(_holds_originals, others))
        for name in sorted(suspects):
            folder, words = (*parent, name), words_of(name)
            if is_arranged or SURELY_MASKS.fullmatch("".join(words)) or mirrors(folder, parent):
                sure.add(folder)
            elif (
                len(words) == 1
                and any(
                    words[0] in PLURALS or mirrors(folder, (*parent, other)) for other in others
                )
                and sum(words[0] in words_of(sibling) for sibling in names) == 1
            ):
                doubtful.append(tree.root.joinpath(*folder))
    inside = {parts for parts in stems if any(parts[:n] in sure for n in range(len(parts) + 1))}
    return {
        path
        for path in tree.images
        if (parts := tree.folders_of(path)) in inside
        or ((found := MASK_FILE.fullmatch(_stem(path))) and found[1] in stems[parts])
    }, doubtful


def _names_masks(name: str) -> bool:
    words = words_of(name)
    return bool(words) and (words[-1] in MASKS or bool(SURELY_MASKS.fullmatch("".join(words))))


def _holds_originals(name: str) -> bool:
    """`images`, `frames` or `train_images`, but not `stain_image` or `bullet_train`."""
    split = named_split(name)
    if split and set(words_of(split[1])) <= IMAGES:
        return True
    return is_wrapper(name) or words_of(name)[-1:] in (("images",), ("frames",), ("originals",))


def _original(stem: str) -> str:
    return found[1] if (found := MASK_FILE.fullmatch(stem)) else stem


def _stem(path: Path) -> str:
    return split_name(path.name)[0]
