"""Reading back what we stored, and noticing when it is damaged."""

import hashlib
import json
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any, TypeVar

from pydantic import TypeAdapter

from fedsap_app.common.errors import InputError
from fedsap_app.common.files import check_format

Kind = TypeVar("Kind")
RESTORE = "Restore it from a copy, or start a new run."
BLANK_CHECKSUM = (
    "0" * 64
)  # The `checksum` in a safetensors file's metadata, until `with_checksum` fills it in.


def damaged(path: Path, remedy: str) -> InputError:
    return InputError(f"{path} is {'damaged' if path.exists() else 'missing'}. {remedy}")


def read_stored(
    path: Path, kind: type[Kind], remedy: str, migrate: Callable[[Any], Any] = lambda same: same
) -> Kind:
    """A JSON file as a `kind`, after `migrate` has had its content."""
    try:
        content = json.loads(path.read_bytes())
        if isinstance(content, dict) and "format" in content:
            check_format(path, content)
        result: Kind = _adapter(kind).validate_python(migrate(content))  # type: ignore[arg-type]
    except (FileNotFoundError, ValueError, TypeError, RecursionError):
        raise damaged(path, remedy) from None
    return result


@cache
def _adapter(kind: Any) -> TypeAdapter[Any]:
    return TypeAdapter(kind)


def with_checksum(content: bytes) -> tuple[bytes, memoryview]:
    """A safetensors file that holds its own SHA-256, as taken with `BLANK_CHECKSUM` in that place.

    It comes as the header and the rest, since copying a model costs as much as its checksum.
    """
    digest, end = hashlib.sha256(content).hexdigest(), _header_end(content)
    return content[:end].replace(_field(BLANK_CHECKSUM), _field(digest), 1), memoryview(content)[
        end:
    ]


def check_tensor_file(path: Path, metadata: dict[str, str], needs_checksum: bool = True) -> None:
    check_format(path, metadata)
    if needs_checksum and not metadata.get("checksum"):
        raise InputError(f"{path} has lost its checksum, so it may be damaged. {RESTORE}")
    if checksum := metadata.get("checksum"):
        with path.open("rb") as file:
            header = file.read(_header_end(file.peek(8)))
            start = partial(
                hashlib.sha256, header.replace(_field(checksum), _field(BLANK_CHECKSUM), 1)
            )
            if hashlib.file_digest(file, start).hexdigest() != checksum:
                raise damaged(path, RESTORE)


def _header_end(content: bytes) -> int:
    return 8 + int.from_bytes(content[:8], "little")


def _field(checksum: str) -> bytes:
    return f'"checksum":"{checksum}"'.encode()
