"""Bringing a finished run's results from the server, in the log of a run that does nothing else.

That log is the only way back that Flower gives an operator.
"""

import base64
import shlex
from collections import defaultdict
from pathlib import Path

from fedsap_app.common.errors import InputError, RunError
from fedsap_app.common.files import write_atomically
from fedsap_app.protocol.events import Event, FilePart, FolderNamed, emit
from fedsap_app.runs.folder import RunFolder

FILES = ("summary.json", "report.html", "config.yaml", "metrics.jsonl", "scores.csv")
PART_BYTES = 200_000
MAX_BYTES = 50 * 10**6


def send(folder: RunFolder) -> None:
    """On the server."""
    folder.settings()
    if not folder.summary.exists():
        raise InputError(f"{folder.path} has not finished. Wait for it, or resume it.")
    paths = [path for name in FILES if (path := folder.path / name).is_file()]
    if sum(path.stat().st_size for path in paths) > MAX_BYTES:
        raise InputError(f"{folder.path} has over 50 MB of results. Copy them with scp.")
    emit(FolderNamed(folder=str(folder.path)))
    for path in paths:
        content = path.read_bytes()
        starts = range(0, len(content) or 1, PART_BYTES)
        for start in starts:
            text = base64.b64encode(content[start : start + PART_BYTES]).decode()
            emit(FilePart(name=path.name, base64=text, parts=len(starts)))
    emit(FilePart(name="", base64="", parts=1))  # The end.


def fetch(run: str, connection: str, out: Path) -> list[Path]:
    """On the operator's machine."""
    from fedsap_app.engines.submitting import follow, start

    if not run:
        raise InputError("The run's name is empty. Give its folder on the server.")
    if out.exists() and (out.is_file() or any(out.iterdir())):
        raise InputError(f"{shlex.quote(str(out))} already exists. Choose another --out.")
    files: dict[str, list[FilePart]] = defaultdict(list)

    def take(event: Event) -> None:
        if isinstance(event, FilePart):
            files[event.name].append(event)

    follow(start({"fetch": run}, connection, "fedsap-fetch"), connection, take)
    if "" not in files or any(len(parts) != parts[0].parts for parts in files.values()):
        raise RunError("The files did not arrive whole. Try again.")
    paths = [out / name for name in FILES if name in files]
    for path in paths:
        write_atomically(path, b"".join(base64.b64decode(p.base64) for p in files[path.name]))
    return paths
