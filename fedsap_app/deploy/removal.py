"""Removing a site from the federation. The server then takes it out of each run."""

import shlex
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from fedsap_app.common.errors import InputError, suggest
from fedsap_app.common.names import KEY_FILES, REMOVED_KEYS, fold, tidy
from fedsap_app.deploy import layout
from fedsap_app.results.folder import RunFolder
from fedsap_app.results.location import RunStatus
from fedsap_app.results.progress import Progress


def remove_site(server: Path, name: str) -> Iterator[str]:
    """Yields what the operator should know."""
    runs = _runs(server)
    files = [
        *server.glob(f"{layout.PUBLIC_KEYS}/{KEY_FILES}"),
        *server.glob(f"{REMOVED_KEYS}/*.pub"),
    ]
    known = {tidy(path.stem) for path in files} | {n for _, p in runs for n in p.members}
    if not (found := [each for each in known if fold(each) == fold(name)]):
        raise InputError(f"{server} has no site named {name}. {suggest(name, sorted(known))}")
    name = found[0]
    marker = server / REMOVED_KEYS / f"{name}.pub"
    marker.parent.mkdir(exist_ok=True)
    marker.touch()  # Its key may have been deleted by hand.
    for path in server.glob(f"{layout.PUBLIC_KEYS}/{KEY_FILES}"):
        if tidy(path.stem) == name:
            path.replace(marker)
    for path in server.parent.glob(f"sites/*/{layout.PEERS}/{KEY_FILES}"):
        if tidy(path.stem) == name:
            path.unlink()
    yield f"Removed {name}. It is disconnected, and a run under way goes on without it."
    for run, progress in runs:
        if name not in progress.members:
            continue
        if progress.can_start_over(progress.settings or run.settings()):
            yield (
                f"{run.path} holds its statistics. To start over without them: fedsap resume "
                f"{shlex.quote(str(run.path))} --superlink {layout.CONNECTION}"
            )
        else:
            yield f"The models of {run.path} have learned from it, so a fresh run is needed."
    if any(name in progress.members for _, progress in runs):
        yield (
            "The other sites' present models stay in use until they have a new one, and on their "
            "disks until their owners delete them."
        )


def _runs(server: Path) -> list[tuple[RunFolder, Progress]]:
    folders = {Path(note.folder) for note in RunStatus.all(server) if note.folder}
    for pattern in "*", "*/*":
        folders |= {path.parent for path in server.glob(f"{pattern}/checkpoint.safetensors")}
    runs = []
    for run in map(RunFolder.at, sorted(folders)):
        with suppress(InputError):  # A damaged run cannot be resumed either.
            if progress := run.progress():
                runs.append((run, progress))
    return runs
