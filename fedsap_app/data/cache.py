"""The on-disk cache of decoded images and features. Deleting it costs only time."""

import os
import sqlite3
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path

from fedsap_app.common.errors import RunError


def cache_root() -> Path:
    base = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("FEDSAP_CACHE") or base / "fedsap").absolute()


class BlobCache:
    """Bytes by key in one SQLite file, which several processes may fill at once."""

    def __init__(self, name: str) -> None:
        self.path = cache_root() / f"{name}.sqlite"

    def find(self, keys: Iterable[str]) -> Iterator[tuple[str, bytes]]:
        with self._open() as database:
            for key in keys:
                yield from database.execute("SELECT key, value FROM shelf WHERE key = ?", (key,))

    def store(self, entries: Mapping[str, bytes]) -> None:
        with self._open() as database, database:
            database.executemany("INSERT OR REPLACE INTO shelf VALUES (?, ?)", entries.items())

    @contextmanager
    def _open(self) -> Iterator[sqlite3.Connection]:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with closing(sqlite3.connect(self.path, timeout=600)) as database:
                database.execute("CREATE TABLE IF NOT EXISTS shelf (key TEXT PRIMARY KEY, value)")
                yield database
        except sqlite3.DatabaseError as error:
            raise RunError(
                f"Cannot use the cache {self.path}: {error}. Free some space, delete that file, "
                "or point FEDSAP_CACHE at another folder."
            ) from None
