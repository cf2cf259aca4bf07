"""Opening every file of a source once, and remembering what was found."""

import json
import os
from collections import defaultdict
from collections.abc import Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from fedsap_app.common.errors import listing
from fedsap_app.common.files import file_digest
from fedsap_app.common.hardware import count_cores
from fedsap_app.data.cache import BlobCache
from fedsap_app.data.copies import SIDE
from fedsap_app.data.formats.files import UnreadableImage
from fedsap_app.data.names import group_key
from fedsap_app.data.pixels import Probe, probe
from fedsap_app.data.sources.entries import Entry
from fedsap_app.data.table import Indices, Pixels, file_and_frame, frame_ref

SMALL_FILE = 8000  # Bytes. Over smaller files, threads only get in one another's way.
Checked = tuple[str, list[Probe]] | str  # The file's digest and its frames, or else its fault.


@dataclass(frozen=True)
class OpenedFiles:
    """The lists have an item for each frame of each readable file."""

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
        """Each row's group, if its source or its file names one, and any notes.

        A DICOM file's patient is its group, unless anonymising gave a whole site one id. Failing
        that, the frames of one file are a group.
        """
        patients = defaultdict(set)
        for entry, each in zip(self.entries, self.probes, strict=True):
            if each.patient and not entry.group:
                patients[entry.site].add(each.patient)
        same, names = {site for site, ids in patients.items() if len(ids) == 1}, []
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
