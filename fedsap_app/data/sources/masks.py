"""Folders that hold no class: those that only arrange a data set, and those of masks."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fedsap_app.data.formats.files import Decoder, UnreadableImage, opened, split_name
from fedsap_app.data.name_groups import PEOPLE
from fedsap_app.data.sources.entries import Tree
from fedsap_app.data.table import SPLIT_WORDS

Folders = tuple[str, ...]
IMAGES = {"images", "image", "imgs", "img", "jpegimages", "data", "dataset", "dicom", "jpg", "png"}
PARTS = {"part", "batch", "chunk", "shard", "fold", "subset"}
OCCASIONS = {"case", "study", "exam", "accession", "visit", "lesion", "specimen", "biopsy", "eye"}
PLURALS = {"masks", "labels", "segmentations"}
MASKS = PLURALS | {"mask", "label", "seg", "segmentation", "gt"}
SURELY_MASKS = re.compile(
    r".*(annotations|groundtruth|segmentationclass|segmentationobject|(train|val|test)annot)"
)
MASK_FILE = re.compile(r"(.+?)[ _-](mask|seg|segmentation|gt)([ _-]?[0-9]+)?", re.IGNORECASE)
WITH_A_WORD = re.compile(r"(.*\d.*?)[ _.-]([^\W\d_]+)(?:[ _-]?\d+)?")  # 17_lbl
FEW_VALUES, MOSTLY, SAMPLED_PAIRS, MOST_KINDS = 8, 0.9, 5, 10
Pair = tuple[Path, Path]  # What may be a mask, and the image of its name.


OCCASIONS |= {"slide", "wsi", "series", "scan", "volume", "sequence", "seq", "video", "burst"}
SOURCES = {"cam", "camera", "plate", "run", "session", "lot", "line", "day", "sample", "well"}
FILLERS = IMAGES | {"set", "split", "seg", "input", "files", "v"}  # Beside `train`, say.


@lru_cache(maxsize=4096)
def words_of(name: str) -> tuple[str, ...]:
    """Split a name into words, such as `TrainSet_01` into train, set and 01."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=train|.test)(?=set)", " ", name)
    return tuple(re.findall(r"[^\W\d_]+|\d+", spaced.casefold()))


def is_wrapper(name: str) -> bool:
    """Whether a folder only holds things, like `images`, `part_1` or `HAM10000_images_part_1`."""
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


def look_like_ids(
    names: Collection[str], subjects: Collection[str] = (*SOURCES, "sub", "id")
) -> bool:
    """Whether names are like `patient7`, `9001`, `shard-000002`, dates or digests.

    Classes count from 0 or 1. Besides people and occasions, a name may begin with one of the
    `subjects`.
    """

    def is_id(name: str) -> bool:
        words = words_of(name)
        numbers = [word for word in words if word.isdecimal()]
        if len(words) > 1 and words[0] in (*PEOPLE, *OCCASIONS, *subjects):
            return bool(numbers) or len(words[-1]) == 1
        if re.fullmatch(r"n\d{8}.*|\d+\W?[^\W\d]{3}\D*", name):  # ImageNet's; `101.Pelican`.
            return False
        is_padded = len(words) > 1 and any(len(number) > 3 for number in numbers)
        is_large = any(len(number.lstrip("0")) > 2 for number in numbers) and len(names) > 4
        return (
            is_padded or (is_large and not counts_up) or bool(re.fullmatch(r"[\da-f-]{12,}", name))
        )

    counts_up = any(re.fullmatch(r"\D*0*[01]\D*", name) for name in names)
    return len(names) > 1 and sum(map(is_id, names)) > 0.8 * len(names)


def children_of(folders: Iterable[Folders]) -> dict[Folders, set[str]]:
    children: dict[Folders, set[str]] = defaultdict(set)
    for parts in folders:
        for level, name in enumerate(parts):
            children[parts[:level]].add(name)
    return children


def without_structure(folders: Collection[Folders]) -> dict[Folders, Folders]:
    """Return each path without wrappers and repeats, and with its split as the plain word."""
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
    """Say what each of some sibling folders stands for.

    `bullet_train` is a class, unless `bullet_test` stands beside it.
    """
    splits = {name: found for name in siblings if (found := named_split(name))}
    fillers = {rest for _, rest in splits.values() if _is_filler(rest)}
    prefixes = _prefixes(
        [each for each in splits.values() if each[1] not in fillers], len(splits) == len(siblings)
    )
    meanings: dict[str, Folders] = {}
    for name in siblings:
        word, rest = splits.get(name, ("", ""))
        if word and not rest:
            meanings[name] = (name,)
        elif word and rest in fillers | prefixes:  # Several prefixes are sites.
            meanings[name] = (rest, word) if len(prefixes) > 1 and rest in prefixes else (word,)
        else:
            meanings[name] = () if is_wrapper(name) else (name,)
    return meanings


def _is_filler(text: str) -> bool:
    return all(word in FILLERS or word.isdecimal() for word in words_of(text))


def _prefixes(splits: list[tuple[str, str]], are_all: bool) -> set[str]:
    """What stands beside two different split words, and so is no class's name."""
    kinds = defaultdict(set)
    for word, rest in splits:
        kinds[rest].add(SPLIT_WORDS[word])
    prefixes = {rest for rest, found in kinds.items() if len(found) > 1}
    return set(kinds) if prefixes and are_all else prefixes  # `south_train` beside north's two.


class Masks(NamedTuple):
    files: set[Path]
    doubtful: list[Path]  # Folders that may hold either masks or a class.


def find_masks(tree: Tree) -> Masks:
    """Find the files whose name marks a mask, and those beside a namesake that look like one."""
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

    sure = set()
    doubtful = []
    for parent, names in children_of(stems).items():
        suspects = set(filter(names_masks, names))
        others = names - suspects
        is_arranged = bool(others) and all(map(_holds_originals, others))
        for name in sorted(suspects):
            folder = (*parent, name)
            words = words_of(name)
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
    sample = pairs[:: len(pairs) // SAMPLED_PAIRS + 1]
    misses = 0
    for mask, image in sample:
        size, is_plain = _size_and_plainness(mask)
        misses += not is_plain or _size_and_plainness(image) != (size, False)
        if 4 * misses > len(sample):
            return False
    return True


def _size_and_plainness(path: Path) -> tuple[tuple[int, ...], bool]:
    with suppress(UnreadableImage), opened(path, Decoder(side=10**5)) as frames:
        values = np.atleast_3d(np.asarray(frames.read(0).content))
        sample = values[:: len(values) // 64 + 1, :: values.shape[1] // 64 + 1]
        counts = np.unique(sample.reshape(-1, values.shape[2]), axis=0, return_counts=True)[1]
        return values.shape[:2], bool(np.sort(counts)[-FEW_VALUES:].sum() >= MOSTLY * counts.sum())
    return (), False


def names_masks(name: str) -> bool:
    words = words_of(name)
    return bool(words) and (words[-1] in MASKS or bool(SURELY_MASKS.fullmatch("".join(words))))


def _holds_originals(name: str) -> bool:
    """Whether a name is like `images`, `frames` or `train_images`, and not like `bullet_train`."""
    split = named_split(name)
    if split and set(words_of(split[1])) <= IMAGES:
        return True
    return is_wrapper(name) or words_of(name)[-1:] in (("images",), ("frames",), ("originals",))


def original_of(stem: str) -> str:
    """Return `17` for `17_mask`."""
    return found[1] if (found := MASK_FILE.fullmatch(stem)) else stem


def stem_of(path: Path) -> str:
    return split_name(path.name)[0]
