"""Telling the images that annotate other images from those of a class such as `gas_mask`."""

import re
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fedsap_app.data.formats.files import UnreadableImage, opened, split_name
from fedsap_app.data.formats.picture import Request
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
WITH_A_WORD = re.compile(r"(.*\d.*?)[ _.-]([^\W\d_]+)(?:[ _-]?\d+)?")  # 17_lbl
FEW_VALUES, MOSTLY, SAMPLED_PAIRS, MOST_KINDS = 8, 0.9, 5, 10
Pair = tuple[Path, Path]  # What may be a mask, and the image of its name.


class Masks(NamedTuple):
    files: set[Path]
    doubtful: list[Path]  # Folders that may hold either masks or a class.


def find_masks(tree: Tree) -> Masks:
    """Those that their name marks, and those beside an image of their name that look the part."""
    stems: dict[Folders, dict[str, list[Path]]] = defaultdict(lambda: defaultdict(list))
    for path in tree.images:
        stems[tree.folders_of(path)][stem_of(path)].append(path)
    sure, doubtful = _mask_folders(stems)
    files: set[Path] = set()
    kinds: dict[tuple[str, str], list[Pair]] = defaultdict(list)
    for folder, own in stems.items():
        is_inside = any(folder[:n] in sure for n in range(len(folder) + 1))
        for stem, paths in own.items():
            if is_inside or (original_of(stem) != stem and original_of(stem) in own):
                files.update(paths)
        for kind, pair in () if is_inside else _namesakes(own):
            kinds[kind].append(pair)
    for pairs in sorted(kinds.values(), key=len)[-MOST_KINDS:]:
        if look_like_masks(pairs):
            files.update(mask for mask, _ in pairs)
    return Masks(files, [tree.root.joinpath(*folder) for folder in doubtful])


def _mask_folders(
    stems: dict[Folders, dict[str, list[Path]]],
) -> tuple[set[Folders], list[Folders]]:
    """The folders whose names surely mean masks, and those whose names may."""

    def mirrors(folder: Folders, other: Folders) -> bool:
        own = set(map(original_of, stems.get(folder, ())))
        return 2 * len(own & stems.get(other, {}).keys()) > len(own)

    sure, doubtful = set(), []
    for parent, names in children_of(stems).items():
        suspects = set(filter(names_masks, names))
        others = names - suspects
        is_arranged = bool(others) and all(map(_holds_originals, others))
        for name in sorted(suspects):
            folder, words = (*parent, name), words_of(name)
            is_odd = len(words) == sum(words[0] in words_of(sibling) for sibling in names) == 1
            if is_arranged or SURELY_MASKS.fullmatch("".join(words)) or mirrors(folder, parent):
                sure.add(folder)
            elif is_odd and any(
                words[0] in PLURALS or mirrors(folder, (*parent, o)) for o in others
            ):
                doubtful.append(folder)
    return sure, doubtful


def _namesakes(stems: dict[str, list[Path]]) -> list[tuple[tuple[str, str], Pair]]:
    """A folder's images that differ from another only in a last word or in their ending."""
    by_base: dict[str, dict[tuple[str, str], list[Path]]] = defaultdict(lambda: defaultdict(list))
    for stem, paths in stems.items():
        found = WITH_A_WORD.fullmatch(stem)
        base, word = found.groups() if found else (stem, "")
        for path in paths:
            by_base[base][word, path.name[len(stem) :]].append(path)
    return [
        (kind, (path, kinds[min(kinds.keys() - {kind})][0]))
        for kinds in by_base.values()
        if len(kinds) > 1
        for kind, paths in kinds.items()
        for path in paths
    ]


def look_like_masks(pairs: Sequence[Pair]) -> bool:
    """Whether the first images have few values, and the second ones have their size and many."""
    sample, misses = pairs[:: len(pairs) // SAMPLED_PAIRS + 1], 0
    for mask, image in sample:
        size, is_plain = _size_and_plainness(mask)
        misses += not is_plain or _size_and_plainness(image) != (size, False)
        if 4 * misses > len(sample):
            return False
    return True


def _size_and_plainness(path: Path) -> tuple[tuple[int, ...], bool]:
    with suppress(UnreadableImage), opened(path, Request(side=10**5)) as frames:
        values = np.atleast_3d(np.asarray(frames.read(0).content))
        sample = values[:: len(values) // 64 + 1, :: values.shape[1] // 64 + 1]
        counts = np.unique(sample.reshape(-1, values.shape[2]), axis=0, return_counts=True)[1]
        return values.shape[:2], bool(np.sort(counts)[-FEW_VALUES:].sum() >= MOSTLY * counts.sum())
    return (), False


def names_masks(name: str) -> bool:
    words = words_of(name)
    return bool(words) and (words[-1] in MASKS or bool(SURELY_MASKS.fullmatch("".join(words))))


def _holds_originals(name: str) -> bool:
    """`images`, `frames` or `train_images`, but not `stain_image` or `bullet_train`."""
    split = named_split(name)
    if split and set(words_of(split[1])) <= IMAGES:
        return True
    return is_wrapper(name) or words_of(name)[-1:] in (("images",), ("frames",), ("originals",))


def original_of(stem: str) -> str:
    """`17` for `17_mask`."""
    return found[1] if (found := MASK_FILE.fullmatch(stem)) else stem


def stem_of(path: Path) -> str:
    return split_name(path.name)[0]
