"""Writing files that a crash cannot leave half done, and finding those that we ship."""

import hashlib
import os
import secrets
import shutil
import stat
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import lru_cache
from pathlib import Path

from fedsap_app.common.errors import InputError

PACKAGE = Path(__file__).resolve().parent.parent
WRITING = ".writing"
FORMAT = 1  # Of everything that is stored: run folders, comparisons, tensors and models.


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
    """Beside `target`, for its only writer. One that a killed writer has left is cleared."""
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
    """No other user can read it, at any moment."""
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


def file_digest(path: Path) -> str:
    """SHA-256 of a file, read once per process for as long as the file is unchanged."""
    status = path.stat()
    return _digest(path, status.st_size, status.st_ctime_ns)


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
