"""From a source's listed files to its `ImageTable`. Every name is normalised here, once."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from fedsap_app.common.errors import InputError, listing
from fedsap_app.common.names import fold, tidy
from fedsap_app.config.keys import DataSettings
from fedsap_app.data.formats.files import NO_IMAGE
from fedsap_app.data.groups import copy_sets, join_groups, sites_count_for_themselves, units_of
from fedsap_app.data.marks import (
    ABSENT,
    NOT_KNOWN,
    PRESENT,
    Marks,
    rarest_labels,
    with_the_rest_absent,
)
from fedsap_app.data.name_groups import find_name_groups
from fedsap_app.data.names import class_key, idle_aliases, site_key, spelling, whole_number
from fedsap_app.data.sources.entries import Entry, Listing
from fedsap_app.data.sources.opened_files import OpenedFiles
from fedsap_app.data.table import NO_LABEL, TRAIN, UNLABELLED, ImageTable, file_and_frame
from fedsap_app.data.window import FLAT, Rendering, as_text, levels


class MayBeGroups(InputError):
    """A part of the file names may mark groups. The text needs advice added."""

    def __init__(self, names: Mapping[Path, str]) -> None:
        examples = [name for name, _ in Counter(names.values()).most_common(3)]
        super().__init__(
            f"Files whose names hold {listing(examples)} and so on may belong together, as a "
            "patient's images do. Those must not be both trained and tested on. If they do not "
            "belong together, set data.columns.group= to nothing."
        )
        self.names = names


def tabulate(files: OpenedFiles, data: DataSettings, asks: bool = False) -> ImageTable:
    """The table of the readable files. If it `asks`, doubtful groups raise `MayBeGroups`."""
    entries, refs = files.entries, np.array(files.refs, str)
    classes, position, notes = _classes(entries, data)
    sites = _sites(entries)
    is_labelled = np.array([entry.is_labelled for entry in entries], bool)
    labels, marks = np.array([position.get(e.label, NO_LABEL) for e in entries], np.intp), None
    if data.is_multi_label:
        marks = _marks(entries, sites, position, len(classes))
        is_labelled &= (marks != NOT_KNOWN).any(1)
        labels = np.where(is_labelled, rarest_labels(marks), NO_LABEL)
    ranges = [p.values for p in files.probes if p.is_deep and (data.window or not p.own_window)]
    names, about_patients = files.group_names()
    copies = copy_sets(refs, files.thumbnails) if entries else np.zeros(0, np.intp)
    table = ImageTable(
        classes=classes,
        origins=np.array([str(entry.path) for entry in entries], str),
        refs=refs,
        labels=labels,
        marks=marks,
        splits=np.where(is_labelled, [entry.split for entry in entries], UNLABELLED),
        sites=sites,
        group_names=np.array(names, str),
        copies=copies,
        units=copies,
        groups=copies,
        deep=np.array([each.is_deep for each in files.probes], bool),
        rendering=Rendering.of(ranges, data.window, data.crop, data.channels),
        notes=(*about_patients, *notes),
    )
    if data.columns.group is None:
        table = _with_groups_from_names(table, files, asks)
    return _with_groups_joined(table)


def _classes(
    entries: Sequence[Entry], data: DataSettings
) -> tuple[dict[str, str], dict[str, int], list[str]]:
    """The classes, the number of the class for each way of writing it, and any notes."""
    keys = {name: class_key(name, data) for name in {n for e in entries for n in e.class_names}}
    written = defaultdict(set)
    for name, key in keys.items():
        written[key].add(tidy(name))
    classes, notes = {}, idle_aliases(keys, data)
    for key, names in sorted(written.items()):
        spellings = {spelling(name, data) for name in names}
        classes[key] = key if key.isdecimal() and key in spellings else max(spellings)
        if len(set(map(whole_number, names))) > 1:
            notes.append(f"{' and '.join(sorted(names))} count as one class, {classes[key]}.")
        if len(set(map(fold, names))) < len(names) and not data.match_case:
            notes[-1] += " If they are different classes, set data.match-case=true."
    numbers = {key: number for number, key in enumerate(classes)}
    return classes, {name: numbers[key] for name, key in keys.items()}, notes


def _sites(entries: Sequence[Entry]) -> np.ndarray:
    written = {entry.site for entry in entries}
    spellings = {site_key(name): name for name in sorted(map(tidy, written))}
    spellings |= {name: name for name in map(tidy, written) if name.isdecimal()}
    spelt_as = {name: spellings[site_key(name)] for name in written}
    return np.array([spelt_as[entry.site] for entry in entries], str)


def _marks(
    entries: Sequence[Entry], sites: np.ndarray, position: Mapping[str, int], labels: int
) -> Marks:
    marks = np.full((len(entries), labels), NOT_KNOWN, np.int8)
    for row, entry in enumerate(entries):
        marks[row, [position[name] for name in entry.absent or ()]] = ABSENT
        present = entry.class_names if entry.present is None else entry.present
        marks[row, [position[name] for name in present]] = PRESENT
    lists_only = np.array([entry.is_labelled and entry.absent is None for entry in entries], bool)
    return with_the_rest_absent(marks, sites, lists_only)


def _with_groups_from_names(table: ImageTable, files: OpenedFiles, asks: bool) -> ImageTable:
    """For the files that nothing else has given a group, if they are most of them."""
    rows = np.flatnonzero(table.group_names == "")
    if 2 * len(rows) <= len(table):
        return table
    paths = table.origins[rows].tolist()
    cells = list(zip(table.sites[rows].tolist(), table.labels[rows].tolist(), strict=True))
    found = find_name_groups(paths, cells, lambda some: files.looks(rows[some]))
    if not found:
        return table
    named = {(n, copy) for n, copy in zip(found.names, table.copies[rows], strict=True) if n}
    if len(named) == len(dict(named)):  # They are only the copies, which are groups already.
        return table
    if not found.is_certain:
        if asks:
            raise MayBeGroups(dict(zip(map(Path, paths), found.names, strict=True)))
        return table
    names = table.group_names.astype(object)
    names[rows] = found.names
    name, path = min(pair for pair in zip(found.names, paths, strict=True) if pair[0])
    grouping = (
        f"They are from the paths, such as {name} for {Path(path).name}. If those do not belong "
        "together, set data.columns.group= to nothing."
    )
    return replace(
        table, group_names=names.astype(str), grouping=grouping, groups_are_inferred=True
    )


def _with_groups_joined(table: ImageTable) -> ImageTable:
    """One name is one group at every site, unless the sites plainly number their own."""
    names, sentences = table.group_names, [table.grouping]
    units = units_of(names, table.sites, table.refs)
    if sites_count_for_themselves(names, table.sites, table.labels):
        names = np.where(names == "", "", names + "\n" + table.sites)
        sentences.append("Their names recur from site to site, so each holds within its site.")
    if named := int((names != "").sum()):
        count = len(np.unique(names[names != ""]))
        sentences.insert(0, f"{named} images lie in {count} groups, each kept to one split.")
    grouping = " ".join(filter(None, sentences))
    return replace(table, units=units, groups=join_groups(names, table.copies), grouping=grouping)


def table_of_source(source: Path, found: Listing, data: DataSettings) -> ImageTable:
    """Open each file, leave out and name the unusable ones, and say what a user should know."""
    faults = {
        entry: "held out, but without a label"
        for entry in found.entries
        if entry.split != TRAIN and not entry.is_labelled
    }
    usable = [entry for entry in found.entries if entry not in faults] if faults else found.entries
    files = OpenedFiles.of(usable, data.channels)
    faults = files.unreadable | faults
    skipped = [*found.skipped, *(f"{entry.path}: {why}" for entry, why in faults.items())]
    lost = len(files.unreadable) + found.left_out
    _check_most_are_used(source, len(found.entries) - len(faults), lost, skipped)
    table = tabulate(files, data, asks=True)
    notes = *found.notes, *_lost(found.entries, files), *_about_pixels(files, table.rendering)
    return replace(
        table,
        layout=found.layout + _about_frames(files.refs),
        skipped=tuple(skipped),
        notes=(*table.notes, *notes),
    )


def _check_most_are_used(source: Path, used: int, lost: int, skipped: list[str]) -> None:
    if used and used >= lost:
        return
    by_reason = defaultdict(list)
    for line in skipped:
        by_reason[line.partition(": ")[2]].append(line)
    ranked = sorted(by_reason, key=lambda why: (why == NO_IMAGE, -len(by_reason[why])))
    why = "".join(f"\n  {len(by_reason[each])} like {by_reason[each][0]}" for each in ranked[:3])
    if used:
        raise InputError(
            f"Of the image files in {source}, {lost} would be left out and only {used} used. Mend "
            f"that, or leave them out with data.exclude.{why}"
        )
    text = f"{source} holds no readable, labelled image."
    if not lost:
        text += (
            " Arrange them as class/image or site/class/image, or give a table with "
            "data.labels=FILE."
        )
    raise InputError(text + why)


def _about_frames(refs: Sequence[str]) -> str:
    files = Counter(file_and_frame(ref)[0] for ref in refs if ":" in ref)
    if not files:
        return ""
    return f" {len(files)} files hold {files.total()} frames, each an image of its file's group."


def _lost(listed: Sequence[Entry], files: OpenedFiles) -> Iterator[str]:
    def named(entries: Sequence[Entry]) -> tuple[set[str], set[str]]:
        classes = {name for entry in entries for name in entry.class_names}
        return classes, {entry.site for entry in entries if entry.is_labelled}

    if not files.unreadable:
        return
    pairs = zip(named(listed), named(files.entries), strict=True)
    for what, (given, kept) in zip(("Classes", "Sites"), pairs, strict=True):
        if lost := given - kept:
            yield f"{what} without a readable image: {listing(sorted(lost))}."


def _about_pixels(files: OpenedFiles, rendering: Rendering) -> Iterator[str]:
    spans, strays = defaultdict(list), []
    for entry, each in zip(files.entries, files.probes, strict=True):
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
            f"{as_text(rendering.window)}: {listing(strays, 3)}. Convert them, or set data.window."
        )
    yield from _about_peaks(files, rendering)


def _about_peaks(files: OpenedFiles, rendering: Rendering) -> Iterator[str]:
    peaks = [each.peak for each in files.probes if each.is_deep and not each.own_window]
    if rendering.window and not rendering.is_set:
        low, high = rendering.window
        if 4 * sum(peak > 2 * high - low for peak in peaks) > len(peaks):
            yield (
                f"Many images have small spots far above the window {as_text(rendering.window)}, "
                "which become white. If they matter, set "
                f"data.window={as_text((low, max(peaks)))}."
            )
