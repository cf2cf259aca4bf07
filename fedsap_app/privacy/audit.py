"""A site's log of all that left it: a line of JSON for each reply."""

import hashlib
import json
import os
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field

from fedsap_app.common.files import FORMAT, write_atomically

LOG = "audit.jsonl"


class SentArray(BaseModel):
    name: str
    shape: list[int]
    dtype: str
    bytes: int
    sha256: str


class Entry(BaseModel):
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
    """Returns the file's name. Settings come with every message, and seldom change."""
    text = json.dumps(settings, indent=1)
    name = f"settings/{hashlib.sha256(text.encode()).hexdigest()[:16]}.json"
    if not (folder / name).exists():
        write_atomically(folder / name, text)
    return name


def append(folder: Path, entry: Entry) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / LOG).open("ab+") as file:
        file.seek(max(file.tell() - 1, 0))
        after_a_torn_line = b"" if file.read(1) in (b"", b"\n") else b"\n"
        file.write(after_a_torn_line + entry.model_dump_json().encode() + b"\n")
        file.flush()
        os.fsync(file.fileno())


def read_log(folder: Path) -> Iterator[Entry | None]:
    """None for a damaged line."""
    for line in (folder / LOG).read_bytes().splitlines() if (folder / LOG).exists() else ():
        try:
            yield Entry.model_validate_json(line)
        except ValueError:
            yield None
