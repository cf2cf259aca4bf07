"""The on-disk cache of decoded images and features. Deleting it costs only time."""

import hashlib
import os
import sqlite3
import tempfile
import time
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import TypeVar

from fedsap_app.common.errors import InputError, RunError
from fedsap_app.common.files import private_folder, write_secret
from fedsap_app.common.names import printable

DEFAULT_GB = 20.0
IN_USE_SECONDS = 86_400  # An entry that was used since may belong to a run under way.
# FEDSAP_CACHE may hold other files too, and only these are ever removed.
PATTERNS: tuple[str, ...] = (
    "checked-*.sqlite",
    "encoders.sqlite",
    "features-*.sqlite",
    "pixels-*.sqlite",
)
PATTERNS += (f"list-{'[0-9a-f]' * 8}.txt",)
OTHER_FOLDER = "Point FEDSAP_CACHE at another folder."
# A power cut can damage the file, which the checksums then find.
SCHEMA = """
    PRAGMA synchronous = OFF;
    CREATE TABLE IF NOT EXISTS shelf (key TEXT PRIMARY KEY, value);
    CREATE TABLE IF NOT EXISTS checksums (key TEXT PRIMARY KEY, crc);
"""
LOOKUP = "SELECT value, crc FROM shelf LEFT JOIN checksums USING (key) WHERE key = ?"
DAMAGE = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR)
Result = TypeVar("Result")


def _wanted_root() -> Path:
    base = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("FEDSAP_CACHE") or base / "fedsap").absolute()


@cache
def _why_unwritable(root: Path) -> str | None:
    try:
        private_folder(root)
        tempfile.TemporaryFile(dir=root).close()
    except OSError as error:
        return f"The cache {root} cannot be written: {error.strerror}. {OTHER_FOLDER}"
    return None


def cache_problem() -> str | None:
    """Why the cache cannot be written, and the remedy."""
    return _why_unwritable(_wanted_root())


def check_cache() -> None:
    """Refuse a cache that cannot be written. A run's processes share their work through it."""
    if problem := cache_problem():
        raise InputError(problem)


@cache
def _temporary() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="fedsap-cache-")


def cache_root() -> Path:
    """The cache's folder. Where that cannot be written, a temporary one serves this process."""
    return Path(_temporary().name) if cache_problem() else _wanted_root()


def keep_list(lines: Sequence[str]) -> Path | None:
    """Write a list that is too long for the screen, and return its file."""
    text = "".join(f"{printable(line)}\n" for line in lines).encode()
    path = cache_root() / f"list-{hashlib.sha256(text).hexdigest()[:8]}.txt"
    with suppress(OSError):
        write_secret(path, text, durable=False)
        return None if cache_problem() else path
    return None


def mark_used(path: Path) -> None:
    with suppress(OSError):
        os.utime(path)


class BlobCache:
    """Bytes by key in one SQLite file, which several processes may fill at once.

    A damaged entry counts as missing, and a damaged file as empty. One that `is_optional` only
    saves time, so it is passed over if it cannot be used.
    """

    def __init__(self, name: str, is_optional: bool = False) -> None:
        self.path = cache_root() / f"{name}.sqlite"
        self._tolerated = (RunError,) if is_optional else ()

    def find(self, keys: Iterable[str]) -> Iterator[tuple[str, bytes]]:
        wanted = list(keys)
        mark_used(self.path)
        for start in range(0, len(wanted), 64):
            with suppress(*self._tolerated):
                yield from self._find(wanted[start : start + 64])

    def store(self, entries: Mapping[str, bytes]) -> None:
        def insert(database: sqlite3.Connection) -> None:
            sums = ((key, zlib.crc32(value)) for key, value in entries.items())
            database.executemany("INSERT OR REPLACE INTO shelf VALUES (?, ?)", entries.items())
            database.executemany("INSERT OR REPLACE INTO checksums VALUES (?, ?)", sums)

        with suppress(*self._tolerated):
            self._use(insert)

    def _find(self, keys: list[str]) -> list[tuple[str, bytes]]:
        return self._use(
            lambda database: [
                (key, value)
                for key in keys
                for value, crc in database.execute(LOOKUP, (key,))
                if isinstance(value, bytes) and crc == zlib.crc32(value)
            ]
        )

    def _use(self, work: Callable[[sqlite3.Connection], Result], again: bool = True) -> Result:
        try:
            private_folder(self.path.parent)
            if not self.path.exists():
                self.path.touch(0o600)
            with closing(sqlite3.connect(self.path, timeout=600)) as database, database:
                database.text_factory = bytes
                database.executescript(SCHEMA)
                return work(database)
        except (sqlite3.DatabaseError, UnicodeError, OSError) as error:
            is_damage = getattr(error, "sqlite_errorcode", DAMAGE[0]) & 0xFF in DAMAGE
            if again and is_damage and not isinstance(error, OSError):
                self.path.unlink(missing_ok=True)
                return self._use(work, again=False)
            raise RunError(
                f"Cannot use the cache {self.path}: {error}. Free some space, delete that file, "
                "or point FEDSAP_CACHE at another folder."
            ) from None


@dataclass(frozen=True)
class CacheEntry:
    files: list[Path]
    size: int
    used: float


def cache_entries() -> list[CacheEntry]:
    """The most recently used first."""
    root = cache_root()
    entries = []
    groups = [[path] for pattern in PATTERNS for path in root.glob(pattern)]
    arrays = [*root.glob("arrays/digits.npy"), *root.glob(f"arrays/{'[0-9a-f]' * 64}.npy")]
    groups += [[path, *path.parent.glob(f"{path.stem}.npz")] for path in arrays]
    for files in groups:
        with suppress(FileNotFoundError):
            each = [path.stat() for path in files]
            size = sum(s.st_size for s in each)
            used = max(s.st_mtime for s in each)
            entries.append(CacheEntry(files, size, used))
    return sorted(entries, key=lambda entry: -entry.used)


def cache_limit_gb() -> float:
    text = os.environ.get("FEDSAP_CACHE_GB") or str(DEFAULT_GB)
    with suppress(ValueError):
        if float(text) >= 0:
            return float(text)
    raise InputError(f"FEDSAP_CACHE_GB={text} is not valid. Give a number of gigabytes, like 20.")


def prune_cache(keep_gb: float, spare_seconds: float = 0) -> int:
    """Remove the least recently used entries until the rest fit. Returns the bytes freed."""
    entries = cache_entries()
    total = sum(entry.size for entry in entries)
    freed = 0
    for entry in reversed(entries):
        if total - freed > keep_gb * 1e9 and entry.used <= time.time() - spare_seconds:
            freed += entry.size
            for path in entry.files:
                path.unlink(missing_ok=True)
    return freed
