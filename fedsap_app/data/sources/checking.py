"""Opening every file of a source once, and remembering what was found."""

import json
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from fedsap_app.common.files import file_digest
from fedsap_app.common.hardware import count_cores
from fedsap_app.data.cache import BlobCache
from fedsap_app.data.image_files import UnreadableImage
from fedsap_app.data.pixels import Probe, probe

Checked = tuple[str, Probe] | UnreadableImage  # The first is the file's digest.


def check_files(paths: Sequence[Path]) -> list[Checked]:
    """A file that passed and is unchanged is not opened again."""
    cache = BlobCache("checked-files")
    stamps = [_stamp(path) for path in paths]
    known: dict[str, Checked] = {stamp: _read(value) for stamp, value in cache.find(stamps)}
    new = [(stamp, path) for stamp, path in zip(stamps, paths, strict=True) if stamp not in known]
    with ThreadPoolExecutor(min(count_cores(), 8)) as threads:
        for start in range(0, len(new), 512):
            chunk = dict(new[start : start + 512])
            checked = dict(zip(chunk, threads.map(_check, chunk.values()), strict=True))
            cache.store({k: _written(*v) for k, v in checked.items() if isinstance(v, tuple)})
            known |= checked
    return [known[stamp] for stamp in stamps]


def _written(digest: str, found: Probe) -> bytes:
    return json.dumps([digest, *found[:-1]]).encode() + b"\n" + found.thumbnail


def _read(value: bytes) -> Checked:
    text, _, thumbnail = value.partition(b"\n")
    digest, values, is_deep, window, patient, peak = json.loads(text)
    return digest, Probe(tuple(values), is_deep, window and tuple(window), patient, peak, thumbnail)


def _stamp(path: Path) -> str:
    try:
        status = path.stat()
    except OSError:
        return repr(os.fsencode(path))
    return f"{os.fsencode(path)!r} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def _check(path: Path) -> Checked:
    try:
        found = probe(path)
    except UnreadableImage as error:
        return UnreadableImage(path, error.reason)  # Without the traceback, which holds the pixels.
    return file_digest(path), found
