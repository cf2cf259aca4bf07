"""Folder names that arrange a data set, and so are neither classes nor sites."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from functools import lru_cache

from fedsap_app.data.name_groups import PEOPLE
from fedsap_app.data.table import SPLIT_WORDS

Folders = tuple[str, ...]
IMAGES = {"images", "image", "imgs", "img", "jpegimages", "data", "dataset", "dicom", "jpg", "png"}
PARTS = {"part", "batch", "chunk", "shard", "fold", "subset"}
OCCASIONS = {"case", "study", "exam", "accession", "visit", "lesion", "specimen", "biopsy", "eye"}
OCCASIONS |= {"slide", "wsi", "series", "scan", "volume", "sequence", "seq", "video", "burst"}
SOURCES = {"cam", "camera", "plate", "run", "session", "lot", "line", "day", "sample", "well"}
FILLERS = IMAGES | {"set", "split", "seg", "input", "files", "v"}  # Beside `train`, say.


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


def look_like_ids(
    names: Collection[str], subjects: Collection[str] = (*SOURCES, "sub", "id")
) -> bool:
    """`patient7`, `9001`, `shard-000002`, a date or a digest. Classes count from 0 or 1.

    Besides people and occasions, a name may begin with one of the `subjects`.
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
