"""What the operator does with a running server: see its state, stop its runs, remove a site."""

import shlex
import time
from base64 import b64encode
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from pydantic import BaseModel

from fedsap_app.common.code import version
from fedsap_app.common.errors import InputError, RunError, listing, suggest
from fedsap_app.common.files import read_stored
from fedsap_app.common.names import (
    KEY_FILES,
    REMOVED_KEYS,
    fold,
    natural_order,
    printable,
    table,
    tidy,
)
from fedsap_app.deploy import layout
from fedsap_app.deploy.credentials import as_flower_has_it
from fedsap_app.deploy.layout import ServerSettings, read_settings
from fedsap_app.federation.flower.control import Attempt, Control, Declined, Unanswered
from fedsap_app.results.folder import RunFolder, RunStatus
from fedsap_app.results.progress import Progress

HEARTBEAT_SECONDS = 40.0  # Flower's are about 30 apart.


class NodeStatus(BaseModel):
    name: str
    online: bool
    device: str | None  # Both as of its last connection.
    version: str | None
    encoded: int | None = None  # In percent, while it prepares its images and may say so.


class Status(BaseModel):
    version: str
    sites: list[NodeStatus]
    runs: list[RunStatus]  # Those under way, or else the last.

    def lines(self) -> Iterator[str]:
        rows = [
            [
                site.name,
                "online" if site.online else "offline",
                site.device or "-",
                site.version or "-",
            ]
            for site in self.sites
        ]
        yield from table([["Site", "state", "device", "version"], *rows])
        for site in (site for site in self.sites if site.encoded is not None):
            yield printable(f"{site.name} has encoded {site.encoded}% of its images.")
        if other := [site.name for site in self.sites if site.version not in (None, self.version)]:
            yield f"The server has version {self.version}. Install it at {listing(other)}."
        yield ""
        for run in self.runs:
            done = f", {run.round} of {run.rounds} rounds done" if run.folder else ""
            yield printable(f"Run {run.folder or run.id}: {run.status}{done}.")
            if run.waiting_for:
                yield printable(f"In {run.stage}, it waits for {listing(run.waiting_for)}.")
        if not self.runs:
            yield "There has been no run."


def read_status(folder: Path) -> Status:
    control = _control(folder)
    online = {node.public_key for node in control.nodes() if node.status == "online"}
    said, encoding = (_last_words(folder / name) for name in (layout.ARRIVALS, layout.ENCODING))
    sites = []
    for path in sorted(
        folder.glob(f"{layout.PUBLIC_KEYS}/{KEY_FILES}"), key=lambda p: natural_order(p.stem)
    ):
        key = as_flower_has_it(path) or b""
        words = [printable(word[:20]) for word in said.get(b64encode(key).decode(), [])]
        device, code = words if len(words) == 2 else (None, None)
        when, percent = encoding.get(b64encode(key).decode(), ["0", "0"])
        encoded = int(percent) if time.time() - float(when) < HEARTBEAT_SECONDS else None
        sites.append(
            NodeStatus(
                name=tidy(path.stem),
                online=key in online,
                device=device,
                version=code,
                encoded=encoded,
            )
        )
    attempts = [attempt for attempt in control.attempts(100) if not attempt.config.get("fetch")]
    shown = {a.first: a for a in reversed(attempts) if not a.is_over}.values() or attempts[:1]
    return Status(version=version(), sites=sites, runs=[_describe(folder, a) for a in shown])


def _last_words(log: Path) -> dict[str, list[str]]:
    """Return the gateway's last line for each key."""
    lines = log.read_text("ascii", "replace").split("\n")[:-1] if log.exists() else []
    return {words[0]: words[1:] for words in map(str.split, lines) if words}


def stop_runs(folder: Path) -> Iterator[str]:
    """Yields, once each has let go of its folder, how to resume it."""
    control = _control(folder)
    stopped = {}
    give_up = time.monotonic() + 30
    while True:
        # Read first: a run that was just interrupted is only here, until it has a successor.
        is_settled = time.monotonic() > give_up or not _looked_after(folder)
        under_way = [attempt for attempt in control.attempts(100) if not attempt.is_over]
        if is_settled and not under_way:
            break
        for attempt in under_way:
            with suppress(Declined):  # It has just ended.
                control.stop(attempt.id)
                stopped[attempt.first] = attempt
        time.sleep(0.3)
    for attempt in stopped.values():
        run = _describe(folder, attempt)
        if not (run.folder and RunFolder.at(run.folder).config.exists()):
            yield f"Stopped run {run.id}, which had not begun."
            continue
        with RunFolder.at(run.folder).locked(60):
            progress = RunFolder.at(run.folder).progress()
        yield printable(
            f"Stopped after round {progress.round if progress else 0}. Continue with: "
            f"fedsap resume {shlex.quote(run.folder)} --superlink {layout.CONNECTION}"
        )
    if not stopped:
        yield "No run is under way."


def _looked_after(folder: Path) -> set[int]:
    path = folder / layout.ATTEMPTS
    return read_stored(path, set[int], "Delete it.") if path.exists() else set()


def _describe(folder: Path, attempt: Attempt) -> RunStatus:
    run = RunStatus()
    with suppress(InputError):
        run = RunStatus.read(folder, attempt.first) or run
    run.id = str(attempt.id)
    run.status = attempt.status
    if attempt.status != "running":
        run.stage = None
        run.waiting_for = []
    return run


def _control(folder: Path) -> Control:
    server = read_settings(folder / layout.SERVER_SETTINGS, ServerSettings)
    control = Control.on_loopback(server.control_port, folder / layout.AUTHORITY)
    try:
        control.attempts(1)
    except Unanswered as error:
        raise RunError(f"{error} Run this on the server, while {folder}/start.sh runs.") from None
    return control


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
