"""Turning a list of labelled image files into a data set."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from fedsap_app.common.errors import InputError, listing, suggest
from fedsap_app.common.names import fold, tidy
from fedsap_app.config.schema import DataSettings, Settings
from fedsap_app.data.copies import SIDE
from fedsap_app.data.dataset import (
    NO_LABEL,
    TRAIN,
    UNLABELLED,
    UNLABELLED_WORDS,
    Dataset,
    Indices,
    Pixels,
    Texts,
)
from fedsap_app.data.groups import copy_sets, join_groups
from fedsap_app.data.image_files import UnreadableImage
from fedsap_app.data.marks import (
    ABSENT,
    NOT_KNOWN,
    PRESENT,
    Marks,
    rarest_labels,
    with_the_rest_absent,
)
from fedsap_app.data.pixels import Probe
from fedsap_app.data.sources.checking import check_files
from fedsap_app.data.window import FLAT, Rendering, levels, spelt


@dataclass(frozen=True)
class Entry:
    path: Path
    label: str
    split: int = TRAIN
    site: str = ""
    group: str = ""
    # With several labels. If `absent` is None, it is every other label of the image's site.
    present: tuple[str, ...] | None = None
    absent: tuple[str, ...] | None = None

    @property
    def class_names(self) -> tuple[str, ...]:
        """Those that it says anything about."""
        if self.present is None:
            return (self.label,) if self.is_labelled else ()
        return (*self.present, *(self.absent or ()))

    @property
    def is_labelled(self) -> bool:
        return fold(self.label) not in UNLABELLED_WORDS


@dataclass(frozen=True)
class Listing:
    """What a folder tree or a manifest says, before any image is opened."""

    entries: list[Entry]
    skipped: list[str]
    layout: str  # One sentence on how it was read.
    notes: tuple[str, ...] = ()
    doubt: str | None = None  # Why that may be the wrong reading, and which setting decides.
    is_of_folders: bool = False

    @property
    def guesses_sites(self) -> bool:
        return self.is_of_folders and len({entry.site for entry in self.entries}) > 1

    def noting(self, note: str) -> "Listing":
        return replace(self, notes=(*self.notes, note))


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


def aimed_classes(settings: Settings, classes: Mapping[str, str]) -> list[int]:
    """The numbers of the classes that the target is for. `classes` are from key to spelling."""
    if not settings.target.level:
        return []
    keys, found = list(classes), set()
    for name in settings.target.classes:
        if (key := name if name in classes else class_key(name, settings.data)) not in classes:
            raise InputError(
                f"target.class={name} is no class here. {suggest(name, classes.values())}"
            )
        found.add(keys.index(key))
    return sorted(found) or list(range(len(keys)))


def catalogue(source: Path, found: Listing, data: DataSettings) -> Dataset:
    """Check each file, leave out and name the unreadable ones, and match the classes by name."""
    readable, skipped = [], list(found.skipped)
    for entry, result in zip(
        found.entries, check_files([e.path for e in found.entries]), strict=True
    ):
        if isinstance(result, UnreadableImage):
            skipped.append(f"{entry.path}: {result.reason}")
        elif not entry.is_labelled and entry.split != TRAIN:
            skipped.append(f"{entry.path}: held out, but without a label")
        else:
            readable.append((*result, entry))
    if not readable:
        raise InputError(
            f"{source} holds no readable, labelled image. Arrange them as class/image or "
            f"site/class/image, or give a table with data.labels=FILE. {listing(skipped, most=3)}"
        )
    # Ordered by content, so that names and locations have no effect on training.
    readable.sort(key=lambda each: (each[0], each[2].path))
    digests, probes, entries = zip(*readable, strict=True)
    keys = {name: class_key(name, data) for name in {n for e in entries for n in e.class_names}}
    written = defaultdict(set)
    for label, key in keys.items():
        written[key].add(tidy(label))
    classes = {key: max(spelling(name, data) for name in written[key]) for key in sorted(written)}
    numbers = {key: index for index, key in enumerate(classes)}
    position = {name: numbers[key] for name, key in keys.items()}
    ranges = [p.values for p in probes if p.is_deep and (data.chosen_window or not p.own_window)]
    rendering = Rendering.of(ranges, data.chosen_window, data.crop)
    names, notes = group_names(entries, probes)
    notes += [*found.notes, *_lost(found.entries, entries), *idle_aliases(keys, data)]
    notes += _about_pixels(entries, probes, rendering)
    notes += [
        f"{' and '.join(sorted(spellings))} count as one class, {classes[key]}."
        for key, spellings in sorted(written.items())
        if len(spellings) > 1
    ]
    sites = {fold(site): site for site in sorted({tidy(entry.site) for entry in entries})}
    places, copies = np.array([sites[fold(e.site)] for e in entries]), copies_among(digests, probes)
    is_labelled = np.array([entry.is_labelled for entry in entries])
    marks = marks_of(entries, position, len(classes)) if data.is_multi_label else None
    if marks is None:
        labels = np.array([position.get(entry.label, NO_LABEL) for entry in entries])
    else:
        is_labelled &= (marks != NOT_KNOWN).any(1)
        labels = np.where(is_labelled, rarest_labels(marks), NO_LABEL)
    return Dataset(
        classes=classes,
        labels=labels,
        marks=marks,
        splits=np.where(is_labelled, [entry.split for entry in entries], UNLABELLED),
        sites=places,
        origins=np.array([str(entry.path) for entry in entries]),
        digests=np.array(digests),
        deep=np.array([each.is_deep for each in probes]),
        rendering=rendering,
        layout=found.layout,
        copies=copies,
        groups=join_groups(names, places, copies),
        group_names=names,
        skipped=tuple(skipped),
        notes=tuple(notes),
    )


def marks_of(entries: Sequence[Entry], position: Mapping[str, int], labels: int) -> Marks:
    """`position` gives the label's number for each way of writing it."""
    marks = np.full((len(entries), labels), NOT_KNOWN, np.int8)
    for row, entry in enumerate(entries):
        marks[row, [position[name] for name in entry.absent or ()]] = ABSENT
        present = entry.class_names if entry.present is None else entry.present
        marks[row, [position[name] for name in present]] = PRESENT
    lists_only = np.array([entry.is_labelled and entry.absent is None for entry in entries])
    return with_the_rest_absent(marks, np.array([fold(e.site) for e in entries]), lists_only)


def copies_among(digests: Sequence[str], probes: Sequence[Probe]) -> Indices:
    def thumbnails(rows: Indices) -> Pixels:
        joined = b"".join(probes[row].thumbnail for row in rows)
        return np.frombuffer(joined, np.uint8).reshape(-1, SIDE, SIDE)

    return copy_sets(digests, thumbnails)


def idle_aliases(labels: Iterable[str], data: DataSettings) -> list[str]:
    match = tidy if data.match_case else fold
    names = {match(name) for name in (*labels, *data.aliases.values())}
    idle = [alias for alias in data.aliases if match(alias) not in names]
    return [f"data.aliases names no class that is here: {listing(idle)}."] if idle else []


def group_names(entries: Sequence[Entry], probes: Sequence[Probe]) -> tuple[Texts, list[str]]:
    """A DICOM file's patient is its group, unless anonymising gave a whole site one id."""
    patients = defaultdict(set)
    for entry, each in zip(entries, probes, strict=True):
        if each.patient and not entry.group:
            patients[entry.site].add(each.patient)
    same = {site for site, ids in patients.items() if len(ids) == 1}
    groups = [
        fold(entry.group) or ("" if entry.site in same else each.patient)
        for entry, each in zip(entries, probes, strict=True)
    ]
    where = f" at {listing(sorted(same))}" if any(same) else ""
    note = f"All DICOM files{where} have one patient id, so no patient is kept to one split."
    return np.array(groups), [note] if same else []


def _lost(listed: Sequence[Entry], read: Sequence[Entry]) -> Iterator[str]:
    def named(entries: Sequence[Entry]) -> tuple[set[str], set[str]]:
        classes = {name for entry in entries for name in entry.class_names}
        return classes, {entry.site for entry in entries if entry.is_labelled}

    for what, given, kept in zip(("Classes", "Sites"), named(listed), named(read), strict=True):
        if lost := given - kept:
            yield f"{what} without a readable image: {listing(sorted(lost))}."


def _about_pixels(
    entries: Sequence[Entry], probes: Sequence[Probe], rendering: Rendering
) -> Iterator[str]:
    spans, strays = defaultdict(list), []
    for entry, each in zip(entries, probes, strict=True):
        own = None if rendering.is_set else each.own_window
        window = (own or rendering.window) if each.is_deep else None
        spans[entry.site].append(levels(each.values, window or (0, 255)))
        if each.is_deep and not own and rendering.misses(each.values):
            strays.append(str(entry.path))
    if flat := [site or "the source" for site in sorted(spans) if np.median(spans[site]) < FLAT]:
        yield (
            f"Most images of {listing(flat)} decode nearly flat. See them with `fedsap inspect "
            "--preview FILE.png`; for images of over 8 bits, set data.window=LOW,HIGH."
        )
    elif strays and rendering.window:
        yield (
            f"{len(strays)} images are on another scale than the window "
            f"{spelt(rendering.window)}: {listing(strays, 3)}. Convert them, or set data.window."
        )
    peaks = [each.peak for each in probes if each.is_deep and not each.own_window]
    if rendering.window and not rendering.is_set:
        low, high = rendering.window
        if 4 * sum(peak > 2 * high - low for peak in peaks) > len(peaks):
            yield (
                f"Many images have small spots far above the window {spelt(rendering.window)}, "
                f"which become white. If they matter, set data.window={spelt((low, max(peaks)))}."
            )
