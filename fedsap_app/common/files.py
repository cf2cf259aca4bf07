"""Files that a crash cannot leave half written, and noticing when a stored one is damaged."""

import hashlib
import json
import os
import secrets
import shutil
import stat
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache, lru_cache, partial
from pathlib import Path
from typing import Any, TypeVar

from pydantic import TypeAdapter

from fedsap_app.common.errors import InputError

PACKAGE = Path(__file__).resolve().parent.parent
WRITING = ".writing"
FORMAT = 1  # Of everything that is stored: run folders, comparisons, tensors and models.
Kind = TypeVar("Kind")
RESTORE = "Restore it from a copy, or start a new run."
BLANK_CHECKSUM = (
    "0" * 64
)  # The `checksum` in a safetensors file's metadata, until `with_checksum` fills it in.


def shipped(name: str) -> Path:
    """Locate a top-level folder or file: inside the package in a wheel, beside it in a checkout."""
    inside = PACKAGE / name
    return inside if inside.exists() else PACKAGE.parent / name


@contextmanager
def replacing(path: Path, durable: bool = True) -> Iterator[Path]:
    """Yield a scratch path that becomes `path` if the block succeeds.

    Without `durable`, it survives a crash of the process, but not a power cut until `flush`.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{secrets.token_hex(4)}.{path.name}")
    try:
        yield scratch
        if durable:
            flush(scratch)
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


@contextmanager
def scratch_folder(target: Path) -> Iterator[Path]:
    """Yield an empty folder beside `target`, for its only writer.

    One that a killed writer has left is cleared.
    """
    scratch = target.with_name(f".{target.name[:200]}{WRITING}")
    shutil.rmtree(scratch, ignore_errors=True)
    scratch.mkdir(0o700, parents=True)
    try:
        yield scratch
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def flush(path: Path) -> None:
    with path.open("rb+") as written:
        os.fsync(written.fileno())


def write_atomically(path: Path, content: bytes | str, durable: bool = True) -> None:
    with replacing(path, durable) as scratch:
        scratch.write_bytes(content.encode() if isinstance(content, str) else content)


def write_secret(path: Path, *parts: bytes | memoryview, durable: bool = True) -> None:
    """Write a file that no other user can read at any moment."""
    with replacing(path, durable) as scratch:
        scratch.touch(0o600)
        with scratch.open("wb") as file:
            file.writelines(parts)


def private_folder(path: Path) -> None:
    """Make the folder if need be, and close it to other users."""
    path.mkdir(0o700, parents=True, exist_ok=True)
    if (mode := path.stat().st_mode) & 0o077 and not mode & stat.S_ISVTX:  # Not one like /tmp.
        with suppress(PermissionError):  # Another user's, who has chosen to share it.
            path.chmod(mode & ~0o077)


def file_digest(path: Path, gains_links: bool = False) -> str:
    """SHA-256 of a file, read once per process for as long as the file is unchanged.

    A new hard link counts as a change, except for a file that `gains_links` all the time.
    """
    status = path.stat()
    return _digest(path, status.st_size, status.st_mtime_ns if gains_links else status.st_ctime_ns)


@lru_cache(maxsize=256)
def _digest(path: Path, size: int, changed: int) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def format_stamp() -> dict[str, str]:
    """The metadata that `check_format` expects of a safetensors file."""
    return {"format": str(FORMAT)}


def check_format(path: Path, content: Mapping[str, object]) -> None:
    if str(found := content.get("format")) != str(FORMAT):
        raise InputError(
            f"{path} has format {found}, and this version of FedSAP reads format {FORMAT}. "
            "Upgrade FedSAP."
        )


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
    digest = hashlib.sha256(content).hexdigest()
    end = _header_end(content)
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
