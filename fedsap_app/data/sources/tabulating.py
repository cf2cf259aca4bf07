"""Opening a source's listed files, and making its `ImageTable`. Names are normalised here, once."""

import json
import os
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from fedsap_app.common.errors import InputError, listing
from fedsap_app.common.files import file_digest
from fedsap_app.common.machine import count_cores
from fedsap_app.common.names import fold, tidy
from fedsap_app.config.keys import DataSettings
from fedsap_app.data.cache import BlobCache
from fedsap_app.data.formats.files import NO_IMAGE, UnreadableImage
from fedsap_app.data.groups import (
    SIDE,
    copy_sets,
    join_groups,
    sites_count_for_themselves,
    units_of,
)
from fedsap_app.data.name_groups import find_name_groups
from fedsap_app.data.names import (
    class_key,
    group_key,
    idle_aliases,
    site_key,
    spelling,
    whole_number,
)
from fedsap_app.data.pixels import Probe, probe
from fedsap_app.data.sources.entries import Entry, Listing
from fedsap_app.data.table import (
    ABSENT,
    NO_LABEL,
    NOT_KNOWN,
    PRESENT,
    TRAIN,
    UNLABELLED,
    ImageTable,
    Indices,
    Marks,
    Pixels,
    file_and_frame,
    frame_ref,
    rarest_labels,
    with_the_rest_absent,
)
from fedsap_app.data.window import FLAT, Rendering, as_text, levels

SMALL_FILE = 8000  # Bytes. Over smaller files, threads only get in one another's way.
Checked = tuple[str, list[Probe]] | str  # The file's digest and its frames, or else its fault.


@dataclass(frozen=True)
class OpenedFiles:
    """What opening the files has shown.

    The lists have an item for each frame of a readable file.
    """

    entries: list[Entry]
    refs: list[str]
    probes: list[Probe]
    unreadable: dict[Entry, str]

    @classmethod
    def of(cls, entries: Sequence[Entry], channels: tuple[int, ...]) -> "OpenedFiles":
        """Ordered by content, so that names and locations have no effect on training."""
        checked = list(zip(entries, _check_files([e.path for e in entries], channels), strict=True))
        files = [(*result, entry) for entry, result in checked if not isinstance(result, str)]
        found = cls([], [], [], {e: fault for e, fault in checked if isinstance(fault, str)})
        for digest, probes, entry in sorted(files, key=lambda file: (file[0], file[2].path)):
            frames = range(len(probes)) if len(probes) > 1 else [None]
            found.refs.extend(frame_ref(digest, frame) for frame in frames)
            found.entries.extend([entry] * len(probes))
            found.probes.extend(probes)
        return found

    def thumbnails(self, rows: Indices) -> Pixels:
        joined = b"".join(self.probes[row].thumbnail for row in rows)
        return np.frombuffer(joined, np.uint8).reshape(-1, SIDE, SIDE)

    def looks(self, rows: Indices) -> list[np.ndarray]:
        """Three descriptions of each of those rows: its tint, its light and its coarse shape."""
        grey = self.thumbnails(rows).astype(np.float32)
        colours = np.array([self.probes[row].colour for row in rows]) + 1
        tint = colours / colours.sum(1, keepdims=True)
        light = np.quantile(grey, (0.25, 0.5, 0.75, 0.95), axis=(1, 2)).T
        both = np.hstack([tint, light])
        shape = grey.reshape(-1, 8, SIDE // 8, 8, SIDE // 8).mean((2, 4)).reshape(-1, 64)
        return [tint, both / both.std(0).clip(1e-6), shape]

    def group_names(self) -> tuple[list[str], list[str]]:
        """Return each row's group, if its source or its file names one, and any notes.

        A DICOM file's patient is its group, unless anonymising gave a whole site one id. Failing
        that, the frames of one file are a group.
        """
        patients = defaultdict(set)
        for entry, each in zip(self.entries, self.probes, strict=True):
            if each.patient and not entry.group:
                patients[entry.site].add(each.patient)
        same = {site for site, ids in patients.items() if len(ids) == 1}
        names = []
        for entry, each, ref in zip(self.entries, self.probes, self.refs, strict=True):
            digest, frame = file_and_frame(ref)
            patient = "" if entry.site in same else each.patient
            names.append(
                group_key(entry.group) or patient or ("" if frame is None else digest[:16])
            )
        where = f" at {listing(sorted(same))}" if any(same) else ""
        note = f"All DICOM files{where} have one patient id, so no patient is kept to one split."
        return names, [note] if same else []


def _check_files(paths: Sequence[Path], channels: tuple[int, ...]) -> list[Checked]:
    """A file that passed and is unchanged is not opened again."""

    def check(path: Path) -> Checked:
        try:
            found = probe(path, channels)
        except UnreadableImage as error:
            return error.reason
        return file_digest(path), found

    cache = BlobCache("checked-pictures", is_optional=True)
    stamps = [f"{_stamp(path)} {channels}" for path in paths]
    known: dict[str, Checked] = {stamp: _read(value) for stamp, value in cache.find(stamps)}
    new = [(stamp, path) for stamp, path in zip(stamps, paths, strict=True) if stamp not in known]
    with ThreadPoolExecutor(min(count_cores(), 8)) as threads:
        for start in range(0, len(new), 512):
            chunk = dict(new[start : start + 512])
            each = threads.map if _mean_size(chunk.values()) > SMALL_FILE else map
            checked = dict(zip(chunk, each(check, chunk.values()), strict=True))
            cache.store({k: _written(*v) for k, v in checked.items() if isinstance(v, tuple)})
            known |= checked
    return [known[stamp] for stamp in stamps]


def _mean_size(paths: Collection[Path]) -> float:
    sample = [path.stat().st_size for path in list(paths)[::16] if path.is_file()]
    return sum(sample) / max(len(sample), 1)


def _written(digest: str, frames: list[Probe]) -> bytes:
    facts = json.dumps([digest, *(frame[:-1] for frame in frames)]).encode()
    return facts + b"\n" + b"".join(frame.thumbnail for frame in frames)


def _read(value: bytes) -> Checked:
    text, _, thumbnails = value.partition(b"\n")
    digest, *frames = json.loads(text)
    starts = range(0, len(thumbnails), SIDE**2)
    return digest, [
        Probe._make([*facts, thumbnails[at : at + SIDE**2]])
        for facts, at in zip(frames, starts, strict=True)
    ]


def _stamp(path: Path) -> str:
    try:
        status = path.stat()
    except OSError:
        return repr(os.fsencode(path))
    return f"{os.fsencode(path)!r} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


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
    entries = files.entries
    refs = np.array(files.refs, str)
    classes, position, notes = _classes(entries, data)
    sites = _sites(entries)
    is_labelled = np.array([entry.is_labelled for entry in entries], bool)
    labels = np.array([position.get(e.label, NO_LABEL) for e in entries], np.intp)
    marks = None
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
    classes = {}
    notes = idle_aliases(keys, data)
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
    """Find groups in the names of the files that have none, if those are most of them."""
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
    """Join the named groups with the copies.

    One name is one group at every site, unless the sites plainly number their own.
    """
    names = table.group_names
    sentences = [table.grouping]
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
    spans = defaultdict(list)
    strays = []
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
