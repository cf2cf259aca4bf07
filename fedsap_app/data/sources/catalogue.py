"""Turning a list of labelled image files into a data set."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from fedsap_app.common.errors import InputError, listing, suggest
from fedsap_app.common.names import fold, tidy
from fedsap_app.config.schema import DataSettings
from fedsap_app.config.target import TargetSettings
from fedsap_app.data.dataset import (
    NO_LABEL,
    TRAIN,
    UNLABELLED,
    Dataset,
    file_and_frame,
)
from fedsap_app.data.formats.files import NO_IMAGE
from fedsap_app.data.groups import join_groups
from fedsap_app.data.marks import (
    ABSENT,
    NOT_KNOWN,
    PRESENT,
    Marks,
    rarest_labels,
    with_the_rest_absent,
)
from fedsap_app.data.pixels import Probe
from fedsap_app.data.sources.checking import Images
from fedsap_app.data.sources.entries import Entry, Listing
from fedsap_app.data.window import FLAT, Rendering, levels, spelt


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


def aimed_classes(
    target: TargetSettings, data: DataSettings, classes: Mapping[str, str]
) -> list[int]:
    """The numbers of the classes that the target is for. `classes` are from key to spelling."""
    if not target.level:
        return []
    found = {_class_number("target.class", name, data, classes) for name in target.classes}
    return sorted(found) or list(range(len(classes)))


def normal_class(
    target: TargetSettings, data: DataSettings, classes: Mapping[str, str]
) -> int | None:
    """The number of the class that means "nothing found"."""
    if target.normal is None:
        return None
    return _class_number("target.normal", target.normal, data, classes)


def _class_number(setting: str, name: str, data: DataSettings, classes: Mapping[str, str]) -> int:
    if (key := name if name in classes else class_key(name, data)) not in classes:
        raise InputError(f"{setting}={name} is no class here. {suggest(name, classes.values())}")
    return list(classes).index(key)


def catalogue(source: Path, found: Listing, data: DataSettings) -> Dataset:
    """Check each file, leave out and name the unreadable ones, and match the classes by name."""
    held_out = {
        e: "held out, but without a label"
        for e in found.entries
        if not e.is_labelled and e.split != TRAIN
    }
    images = Images.of([entry for entry in found.entries if entry not in held_out], data.channels)
    entries, probes, faults = images.entries, images.probes, images.unreadable
    skipped = [*found.skipped, *(f"{e.path}: {why}" for e, why in (faults | held_out).items())]
    _check_most_are_used(
        source, found, len(found.entries) - len(faults) - len(held_out), len(faults), skipped
    )
    keys = {name: class_key(name, data) for name in {n for e in entries for n in e.class_names}}
    written = defaultdict(set)
    for label, key in keys.items():
        written[key].add(tidy(label))
    classes = {key: max(spelling(name, data) for name in written[key]) for key in sorted(written)}
    numbers = {key: index for index, key in enumerate(classes)}
    position = {name: numbers[key] for name, key in keys.items()}
    ranges = [p.values for p in probes if p.is_deep and (data.window or not p.own_window)]
    rendering = Rendering.of(ranges, data.window, data.crop, data.channels)
    names, notes = images.group_names()
    notes += [*found.notes, *_lost(found.entries, entries), *idle_aliases(keys, data)]
    notes += _about_pixels(entries, probes, rendering)
    notes += [
        f"{' and '.join(sorted(spellings))} count as one class, {classes[key]}."
        for key, spellings in sorted(written.items())
        if len(spellings) > 1
    ]
    sites = {fold(site): site for site in sorted({tidy(entry.site) for entry in entries})}
    places, copies = np.array([sites[fold(e.site)] for e in entries]), images.copies()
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
        digests=np.array(images.refs),
        deep=np.array([each.is_deep for each in probes]),
        rendering=rendering,
        layout=found.layout + _about_frames(images.refs),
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


def _check_most_are_used(
    source: Path, found: Listing, used: int, unreadable: int, skipped: list[str]
) -> None:
    lost, by_reason = unreadable + found.left_out, defaultdict(list)
    if used and used >= lost:
        return
    for line in skipped:
        by_reason[line.partition(": ")[2]].append(line)
    ranked = sorted(by_reason, key=lambda why: (why == NO_IMAGE, -len(by_reason[why])))
    why = "".join(f"\n  {len(by_reason[each])} like {by_reason[each][0]}" for each in ranked[:3])
    if used:
        raise InputError(
            f"Of the image files in {source}, {lost} would be left out and only {used} used. Mend "
            f"that, or leave them out with data.exclude.{why}"
        )
    arrange = (
        " Arrange them as class/image or site/class/image, or give a table with data.labels=FILE."
    )
    raise InputError(f"{source} holds no readable, labelled image.{arrange * (not lost)}{why}")


def _about_frames(refs: Sequence[str]) -> str:
    files = Counter(digest for digest, frame in map(file_and_frame, refs) if frame is not None)
    text = f" {len(files)} files hold {files.total()} frames, each an image of its file's group."
    return text * bool(files)


def idle_aliases(labels: Iterable[str], data: DataSettings) -> list[str]:
    match = tidy if data.match_case else fold
    names = {match(name) for name in (*labels, *data.aliases.values())}
    idle = [alias for alias in data.aliases if match(alias) not in names]
    return [f"data.aliases names no class that is here: {listing(idle)}."] if idle else []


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
