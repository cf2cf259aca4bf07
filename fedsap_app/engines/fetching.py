"""Bringing a finished run's results from the server, in the log of a run that does nothing else.

That log is the only way back that Flower gives an operator.
"""

import base64
import shlex
from collections import defaultdict
from pathlib import Path

from fedsap_app.common.errors import InputError, RunError
from fedsap_app.common.files import write_atomically
from fedsap_app.protocol.events import Event, FilePart

FILES = ("summary.json", "report.html", "config.yaml", "metrics.jsonl", "scores.csv")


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

    run_id = start({"fetch": run}, connection, "fedsap-fetch", "fedsap_app.engines.fetch_app:app")
    follow(run_id, connection, take)
    if "" not in files or any(len(parts) != parts[0].parts for parts in files.values()):
        raise RunError("The files did not arrive whole. Try again.")
    paths = [out / name for name in FILES if name in files]
    for path in paths:
        write_atomically(path, b"".join(base64.b64decode(p.base64) for p in files[path.name]))
    return paths
