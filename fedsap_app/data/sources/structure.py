"""Folder names that arrange a data set, and so are neither classes nor sites."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from functools import lru_cache
from pathlib import Path

from fedsap_app.data.dataset import SPLIT_WORDS
from fedsap_app.data.sources.walk import Tree

Folders = tuple[str, ...]
IMAGES = {"images", "image", "imgs", "img", "jpegimages", "data", "dataset", "dicom", "jpg", "png"}
PARTS = {"part", "batch", "chunk", "shard", "fold", "subset"}
FILLERS = IMAGES | {"set", "split", "seg", "input", "files", "v"}  # Beside `train`, say.
MASKS = {"mask", "masks", "label", "labels", "seg", "segmentation", "segmentations", "gt"}
SURELY_MASKS = {"annotations", "groundtruth", "segmentationclass", "segmentationobject"}
MASK_FILE = re.compile(r"(.+?)[ _-](mask|seg|segmentation|gt)([ _-]?[0-9]+)?", re.IGNORECASE)


@lru_cache(maxsize=4096)
def words_of(name: str) -> tuple[str, ...]:
    """`TrainSet_01` has the words train, set and 01."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=train|.test)(?=set)", " ", name)
    return tuple(re.findall(r"[^\W\d_]+|\d+", spaced.casefold()))


def is_wrapper(name: str) -> bool:
    """`images`, `part_1`, `images_001`, `HAM10000_images_part_1`."""
    words = words_of(name)
    if len(words) > 1 and words[-1].isdecimal():
        return words[-2] in PARTS or (words[-2] == "images" and len(words) == 2)
    return bool(words) and ("".join(words) in IMAGES or set(words) <= IMAGES)


def named_split(name: str) -> tuple[str, str] | None:
    """The split word in a name such as `seg_train`, and what else the name says."""
    words = words_of(name)
    found = [word for word in words if word in SPLIT_WORDS]
    if len(found) != 1:
        return None
    return found[0], "_".join(word for word in words if word != found[0])


def children_of(folders: Iterable[Folders]) -> dict[Folders, set[str]]:
    children: dict[Folders, set[str]] = defaultdict(set)
    for parts in folders:
        for level, name in enumerate(parts):
            children[parts[:level]].add(name)
    return children


def without_structure(folders: Collection[Folders]) -> dict[Folders, Folders]:
    """Each path without wrappers and repeats, and with its split as the plain word."""
    meanings = {parent: _meanings(names) for parent, names in children_of(folders).items()}
    plain = {}
    for parts in folders:
        kept: list[str] = []
        for level, name in enumerate(parts):
            # An archive unpacks into a folder of its own name. But a class may be called `train`.
            is_repeat = parts[level - 1 : level] == (name,) and len(meanings[parts[:level]]) == 1
            kept += () if is_repeat else meanings[parts[:level]][name]
        plain[parts] = tuple(kept)
    return plain


def _meanings(siblings: Collection[str]) -> dict[str, Folders]:
    """`bullet_train` is a class, unless `bullet_test` stands beside it."""
    splits = {name: found for name in siblings if (found := named_split(name))}
    kinds = defaultdict(set)
    for word, rest in splits.values():
        kinds[rest].add(SPLIT_WORDS[word])
    is_filler = {rest: set(words_of(rest)) <= FILLERS for rest in kinds}
    prefixes = {rest for rest in kinds if len(kinds[rest]) > 1 and not is_filler[rest]}
    meanings: dict[str, Folders] = {}
    for name in siblings:
        word, rest = splits.get(name, ("", ""))
        if word and not rest:
            meanings[name] = (name,)
        elif word and (is_filler[rest] or rest in prefixes):  # Several prefixes are sites.
            meanings[name] = (rest, word) if len(prefixes) > 1 and rest in prefixes else (word,)
        else:
            meanings[name] = () if is_wrapper(name) else (name,)
    return meanings


def find_masks(tree: Tree) -> tuple[set[Path], list[Path]]:
    """The images that annotate other images, and folders that may hold either masks or a class."""
    stems: dict[Folders, set[str]] = defaultdict(set)
    for path in tree.images:
        stems[tree.folders_of(path)].add(path.stem)
    sure, doubtful = set(), []
    for parent, names in children_of(stems).items():
        suspects = {name for name in names if _names_masks(name)}
        others = names - suspects
        is_arranged = any(_holds_originals(name) for name in others)
        for name in sorted(suspects):
            words, own = words_of(name), stems.get((*parent, name), set())
            twins = {_original(stem) for stem in own} & stems.get(parent, set())
            is_named = words[-1] in SURELY_MASKS or "".join(words[-2:]) in SURELY_MASKS
            if is_arranged or is_named or 2 * len(twins) > len(own) > 0:
                sure.add((*parent, name))
            elif words in (("masks",), ("labels",), ("segmentations",)) and others:
                doubtful.append(tree.root.joinpath(*parent, name))
    inside = {parts for parts in stems if any(parts[:n] in sure for n in range(len(parts) + 1))}
    return {
        path
        for path in tree.images
        if (parts := tree.folders_of(path)) in inside
        or (_original(path.stem) != path.stem and _original(path.stem) in stems[parts])
    }, doubtful


def _names_masks(name: str) -> bool:
    words = words_of(name)
    return bool(words) and bool({words[-1], "".join(words[-2:])} & (MASKS | SURELY_MASKS))


def _holds_originals(name: str) -> bool:
    words = set(words_of(name))
    return bool(words & (IMAGES | {"frames", "originals"}) or words & {"train", "training"})


def _original(stem: str) -> str:
    return found[1] if (found := MASK_FILE.fullmatch(stem)) else stem
