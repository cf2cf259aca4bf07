"""Reading back what we stored, and noticing when it is damaged."""

import hashlib
import json
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

from pydantic import TypeAdapter

from fedsap_app.common.errors import InputError
from fedsap_app.common.files import check_format

Kind = TypeVar("Kind")
RESTORE = "Restore it from a copy, or start a new run."
UNSEALED = "0" * 64  # The `checksum` in a safetensors file's metadata, until `sealed` fills it in.


def damaged(path: Path, remedy: str) -> InputError:
    return InputError(f"{path} is {'damaged' if path.exists() else 'missing'}. {remedy}")


def read_stored(path: Path, kind: type[Kind], remedy: str) -> Kind:
    """A JSON file as a `kind`."""
    try:
        content = json.loads(path.read_bytes())
        if isinstance(content, dict) and "format" in content:
            check_format(path, content)
        result: Kind = _adapter(kind).validate_python(content)  # type: ignore[arg-type]
    except (FileNotFoundError, ValueError, RecursionError):
        raise damaged(path, remedy) from None
    return result


@cache
def _adapter(kind: Any) -> TypeAdapter[Any]:
    return TypeAdapter(kind)


def sealed(content: bytes) -> bytes:
    """A safetensors file that holds its own SHA-256, as taken with `UNSEALED` in that place."""
    digest = hashlib.sha256(content).hexdigest()
    return content.replace(_field(UNSEALED), _field(digest), 1)


def check_tensor_file(path: Path, metadata: dict[str, str], needs_checksum: bool = True) -> None:
    check_format(path, metadata)
    if needs_checksum and not metadata.get("checksum"):
        raise InputError(f"{path} has lost its checksum, so it may be damaged. {RESTORE}")
    if checksum := metadata.get("checksum"):
        unsealed = path.read_bytes().replace(_field(checksum), _field(UNSEALED), 1)
        if hashlib.sha256(unsealed).hexdigest() != checksum:
            raise damaged(path, RESTORE)


def _field(checksum: str) -> bytes:
    return f'"checksum":"{checksum}"'.encode()
