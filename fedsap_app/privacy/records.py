"""A site's own records: all that left it, and the secure sums it joined."""

import hashlib
import json
import os
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field

from fedsap_app.common.errors import PublicError, RunError, listing
from fedsap_app.common.files import FORMAT, RESTORE, read_stored, write_atomically

LOG = "audit.jsonl"
Sites = dict[str, int]  # With each one's divisor of the noise, which is 0 without noise.


class SentArray(BaseModel):
    name: str
    shape: list[int]
    dtype: str
    bytes: int
    sha256: str


class AuditEntry(BaseModel):
    format: int = FORMAT
    time: datetime = Field(default_factory=lambda: datetime.now(UTC))
    experiment: str
    round: int | None = None
    code: str  # The hash of the code that ran, or of the bundle that was refused.
    settings: str | None = None  # The file that holds them.
    kind: str
    text: str  # All of the reply but its arrays.
    arrays: list[SentArray] = Field(default_factory=list)


def keep_settings(folder: Path, settings: dict[str, Any]) -> str:
    """Store the settings once, though each message has them, and return the file's name."""
    text = json.dumps(settings, indent=1)
    name = f"settings/{hashlib.sha256(text.encode()).hexdigest()[:16]}.json"
    if not (folder / name).exists():
        write_atomically(folder / name, text)
    return name


def append(folder: Path, entry: AuditEntry) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / LOG).open("ab+") as file:
        file.seek(max(file.tell() - 1, 0))
        after_a_torn_line = b"" if file.read(1) in (b"", b"\n") else b"\n"
        file.write(after_a_torn_line + entry.model_dump_json().encode() + b"\n")
        file.flush()
        os.fsync(file.fileno())


def read_log(folder: Path) -> Iterator[AuditEntry | None]:
    """Yield the log's entries, with None for a damaged line."""
    for line in (folder / LOG).read_bytes().splitlines() if (folder / LOG).exists() else ():
        try:
            yield AuditEntry.model_validate_json(line)
        except ValueError:
            yield None


@dataclass(frozen=True)
class Attempts:
    state: Path

    def note(self, context: str, upload: str, sites: Sites) -> None:
        """Record that the site joins an attempt.

        `upload` is the same text whenever what is masked would be the same.
        """
        joined = self._read("joined.json")
        if context in joined:
            raise RunError("it was asked to use old masks again.")
        write_atomically(
            self.state / "joined.json", json.dumps(joined | {context: (upload, sites)})
        )

    def open(self, context: str) -> None:
        """Record an opening, before anything leaves that lets the server read its total."""
        joined = self._read("joined.json")
        opened = self._read("opened.json")
        if context not in joined:
            raise PublicError("it was asked to open a sum that it did not join.")
        upload, sites = joined[context]
        for earlier in (theirs for same, theirs in opened.values() if same == upload):
            has_whole_noise = {*sites.values(), *earlier.values()} == {1}
            if earlier != sites and not has_whole_noise:
                raise PublicError(
                    f"its upload is already in a total of {listing(earlier)}, and a second one "
                    "would give away the difference. Resume with those sites, or start a new run."
                )
        write_atomically(
            self.state / "opened.json", json.dumps(opened | {context: (upload, sites)})
        )

    def _read(self, name: str) -> dict[str, tuple[str, Sites]]:
        path = self.state / name
        return read_stored(path, dict[str, tuple[str, Sites]], RESTORE) if path.exists() else {}
