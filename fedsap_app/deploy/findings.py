"""What `deploy check` finds, and the checks that the server and a site share."""

import os
import shutil
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path

from cryptography import x509

from fedsap_app.common.errors import InputError
from fedsap_app.common.names import printable

LOW_DISK_BYTES = 2 * 10**9
RENEW_WITHIN = timedelta(days=60)
SET_CLOCK = "Have it set by the network: sudo timedatectl set-ntp true"


@dataclass(frozen=True)
class Finding:
    topic: str
    text: str
    remedy: str = ""  # None is needed if all is well.
    is_fatal: bool = False  # No restart can cure it.

    def __str__(self) -> str:
        mark = "FAILED" if self.is_fatal else "warning" if self.remedy else "ok"
        return printable(f"{mark:8}{self.topic:12}{self.text} {self.remedy}".rstrip())


def report(findings: Iterable[Finding]) -> list[Finding]:
    """Print them, and raise if the machine cannot run."""
    found = []
    for finding in findings:
        print(finding, flush=True)
        found.append(finding)
    if fatal := [f"{each.text} {each.remedy}" for each in found if each.is_fatal]:
        raise InputError("\n".join(fatal))
    return found


def check_files(folder: Path, key: str, *others: str) -> Iterator[Finding]:
    """Yields only faults. Copying a folder between machines often loosens the key's mode."""
    for path in (folder / name for name in (key, *others)):
        if not path.is_file():
            yield Finding(
                "files", f"{path} is missing.", "Copy this machine's folder again, whole.", True
            )
        elif path.suffix == ".crt" and read_certificate(path) is None:
            yield Finding("files", f"{path} is damaged.", "Copy it again.", True)
        elif path.name == key and path.stat().st_mode & 0o077:
            path.chmod(0o600)


def read_certificate(path: Path) -> x509.Certificate | None:
    try:
        return x509.load_pem_x509_certificate(path.read_bytes())
    except ValueError:
        return None


def check_expiry(certificates: Iterable[x509.Certificate], renew: str) -> Finding:
    chain, now = list(certificates), datetime.now(UTC)
    start, end = (
        max(c.not_valid_before_utc for c in chain),
        min(c.not_valid_after_utc for c in chain),
    )
    if now < start:
        text = f"This machine's date, {now:%F}, is before the certificate was made."
        return Finding("clock", text, SET_CLOCK, True)
    if now > end:
        return Finding(
            "certificate", f"It expired on {end:%F}, and today is {now:%F}.", renew, True
        )
    return Finding(
        "certificate", f"Valid until {end:%F}.", renew if end - now < RENEW_WITHIN else ""
    )


def check_disk(path: Path) -> Finding:
    """A full disk is no reason to stop: a run goes on once there is space."""
    existing = next(place for place in (path, *path.parents) if place.exists())
    if not (existing.is_dir() and os.access(existing, os.W_OK)):
        return Finding("disk", f"Cannot write in {existing}.", "Give this user that folder.", True)
    free = shutil.disk_usage(existing).free
    remedy = "Free some space: old runs and models can go." if free < LOW_DISK_BYTES else ""
    return Finding("disk", f"{free / 1e9:.1f} GB free for {path}.", remedy)
