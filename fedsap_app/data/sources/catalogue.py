"""Turning a list of labelled image files into a data set."""

import os
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from fedsap_app.common.errors import InputError, listing
from fedsap_app.common.files import file_digest
from fedsap_app.common.hardware import count_cores
from fedsap_app.common.names import fold, tidy
from fedsap_app.config.schema import DataSettings
from fedsap_app.data.cache import BlobCache
from fedsap_app.data.dataset import NO_LABEL, TRAIN, UNLABELLED, UNLABELLED_WORDS, Dataset
from fedsap_app.data.pixels import UnreadableImage, probe

MAX_FILES = 2_000_000


@dataclass(frozen=True)
class Entry:
    path: Path
    label: str
    split: int = TRAIN
    site: str = ""
    group: str = ""

    @property
    def is_labelled(self) -> bool:
        return fold(self.label) not in UNLABELLED_WORDS


@dataclass(frozen=True)
class Listing:
    """What a folder tree or a manifest says, before any image is opened."""

    entries: list[Entry]
    skipped: list[str]
    notes: tuple[str, ...] = ()


def class_key(name: str, data: DataSettings) -> str:
    """The key under which sites agree on a class."""
    return (tidy if data.match_case else fold)(spelling(name, data))


def spelling(name: str, data: DataSettings) -> str:
    """A class's name after `data.aliases`."""
    match = tidy if data.match_case else fold
    aliases = {match(alias): target for alias, target in data.aliases.items()}
    seen = set()
    while match(name) in aliases and match(name) not in seen:
        seen.add(match(name))
        name = aliases[match(name)]
    return tidy(name)


def catalogue(source: Path, found: Listing, data: DataSettings) -> Dataset:
    """Check each file, leave out and name the unreadable ones, and match the classes by name."""
    readable, skipped = [], list(found.skipped)
    for entry, result in zip(found.entries, _check([e.path for e in found.entries]), strict=True):
        if isinstance(result, UnreadableImage):
            skipped.append(f"{entry.path}: {result.reason}")
        elif not entry.is_labelled and entry.split != TRAIN:
            skipped.append(f"{entry.path}: held out, but without a label")
        else:
            readable.append((result, entry))
    if not readable:
        raise InputError(
            f"{source} holds no readable, labelled image. Arrange them as class/image or "
            f"site/class/image, or list them in a CSV manifest. {listing(skipped, most=3)}"
        )
    # Ordered by content, so that names and locations have no effect on training.
    readable.sort(key=lambda pair: (pair[0], pair[1].path))
    entries = [entry for _, entry in readable]
    keys = {label: class_key(label, data) for label in {e.label for e in entries if e.is_labelled}}
    written = defaultdict(set)
    for label, key in keys.items():
        written[key].add(tidy(label))
    classes = {key: max(spelling(name, data) for name in written[key]) for key in sorted(written)}
    position = {key: index for index, key in enumerate(classes)}
    digests, levels = zip(*(result.split() for result, _ in readable), strict=True)
    deep = np.array(levels) != "0"
    # One level for all, so that a dim image stays dimmer than a bright one.
    white = data.white_level or max(map(int, levels)) or None
    notes = [*found.notes]
    notes += [
        f"{' and '.join(sorted(names))} count as one class, {classes[key]}."
        for key, names in sorted(written.items())
        if len(names) > 1
    ]
    sites = {fold(site): site for site in sorted({tidy(entry.site) for entry in entries})}
    return Dataset(
        classes=classes,
        labels=np.array([position[keys[e.label]] if e.is_labelled else NO_LABEL for e in entries]),
        splits=np.array([entry.split if entry.is_labelled else UNLABELLED for entry in entries]),
        sites=np.array([sites[fold(entry.site)] for entry in entries]),
        origins=np.array([str(entry.path) for entry in entries]),
        digests=np.array(digests),
        deep=deep,
        white_level=white,
        groups=np.array([fold(entry.group) for entry in entries]),
        skipped=tuple(skipped),
        notes=tuple(notes),
    )


def _check(paths: Sequence[Path]) -> list[str | UnreadableImage]:
    """Each file's digest and white level. One that passed and is unchanged is not opened again."""
    cache = BlobCache("checked-files")
    stamps = [_stamp(path) for path in paths]
    known: dict[str, str | UnreadableImage] = {k: v.decode() for k, v in cache.find(stamps)}
    new = [(stamp, path) for stamp, path in zip(stamps, paths, strict=True) if stamp not in known]
    with ThreadPoolExecutor(min(count_cores(), 8)) as threads:
        for start in range(0, len(new), 512):
            chunk = dict(new[start : start + 512])
            checked = dict(zip(chunk, threads.map(_check_one, chunk.values()), strict=True))
            cache.store({k: v.encode() for k, v in checked.items() if isinstance(v, str)})
            known |= checked
    return [known[stamp] for stamp in stamps]


def _stamp(path: Path) -> str:
    try:
        status = path.stat()
    except OSError:
        return repr(os.fsencode(path))
    return f"{os.fsencode(path)!r} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def _check_one(path: Path) -> str | UnreadableImage:
    try:
        white = probe(path)
    except UnreadableImage as error:
        return error
    return f"{file_digest(path)} {white}"
