"""Submitting the app to a SuperLink, following its log, and fetching a finished run's results."""

import base64
import json
import re
import shlex
import subprocess
import tempfile
import time
from collections import defaultdict, deque
from collections.abc import Mapping
from contextlib import closing
from pathlib import Path

import tomli_w

from fedsap_app.common.code import ENTRY_FILES, installed_code
from fedsap_app.common.errors import FedSAPError, InputError, RunError
from fedsap_app.common.events import MARK, Event, Failed, FilePart, FolderNamed, Listener, from_line
from fedsap_app.common.files import PACKAGE, shipped, write_atomically
from fedsap_app.federation.engines.display import Display
from fedsap_app.federation.flower.control import CONTINUES, Attempt, Control, Unanswered
from fedsap_app.federation.flower.environments import flower_environment

RUN_CONFIG = ("config", "out", "resume", "set", "fetch", CONTINUES)
SERVER = "server_app:app"
RETURN_SECONDS = 900.0  # A server may take that long to start again.
SUCCESSOR_SECONDS = 30.0
_COLOURS = re.compile(r"\x1b\[[0-9;]*m")
FILES = ("summary.json", "report.html", "config.yaml", "metrics.jsonl", "scores.csv")


def stage_app(
    folder: Path, run_config: Mapping[str, str], name: str = "fedsap", server_app: str = SERVER
) -> None:
    """Lay the installed package out as a Flower app, with `run_config` as its defaults."""
    files = {f"{PACKAGE.name}/{path}": code for path, code in installed_code().items()}
    files |= {entry: shipped(entry).read_bytes() for entry in ENTRY_FILES}
    for preset in shipped("conf").rglob("*.yaml"):
        files[f"conf/{preset.relative_to(shipped('conf'))}"] = preset.read_bytes()
    for path, code in files.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_bytes(code)
    app = {
        "publisher": "fedsap",
        "components": {"serverapp": server_app, "clientapp": "client_app:app"},
        "config": {**dict.fromkeys(RUN_CONFIG, ""), **run_config, "events": "json"},
    }
    project = {"name": name, "version": "0.1.0", "description": "FedSAP", "dependencies": []}
    content = tomli_w.dumps({"project": project, "tool": {"flwr": {"app": app}}})
    (folder / "pyproject.toml").write_text(content, encoding="utf-8")


def submit(run_config: Mapping[str, str], connection: str, display: Display) -> Path:
    """Run to the end, through any restarts of the server, and return the run folder there."""
    run_id = start(run_config, connection)
    display.show(
        f"Submitted run {run_id}. It goes on if you disconnect; to end it: "
        f"flwr stop {run_id} {connection} (or, on the server, fedsap deploy stop)"
    )
    return follow(run_id, connection, display.take)


def start(
    run_config: Mapping[str, str], connection: str, name: str = "fedsap", server_app: str = SERVER
) -> int:
    """Submit the app, and return the run's id.

    A SuperLink keeps one bundle of each name to start again, so it is the same for all runs.
    """
    with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryDirectory() as empty:
        app = Path(scratch) / "fedsap"
        config = Path(scratch) / "config.toml"
        stage_app(app, {}, name, server_app)
        config.write_text(tomli_w.dumps(run_config), encoding="utf-8")
        done = subprocess.run(
            ["flwr", "run", app, connection, "--run-config", config, "--format", "json"],
            env=flower_environment(),
            cwd=empty,  # `flwr` takes a connection named like a folder for an app.
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            check=False,
        )
    try:
        answer = json.loads(_COLOURS.sub("", done.stdout))
    except ValueError:
        answer = {"error-message": done.stdout + done.stderr}
    if not answer.get("success"):
        reason = " ".join(str(answer.get("error-message")).split())
        if re.search(
            "unavailable|connection refused|could not connect|unable to connect", reason.lower()
        ):
            raise RunError(
                f"The SuperLink {connection!r} does not answer. Start the server, or its tunnel."
            )
        raise (InputError if "not found" in reason.lower() else RunError)(
            f"Cannot use the SuperLink {connection!r}: {reason} Check that it is running, and that "
            "`flwr config list` shows this connection."
        )
    return int(answer["run-id"])


def follow(run_id: int, connection: str, listener: Listener) -> Path:
    control = Control.named(connection)
    log = _Log(listener)
    after = 0.0
    lost_at = None
    with closing(control.client):
        while True:
            try:
                attempt = control.attempt(run_id)  # First, so that no last line is missed.
                lost_at = None
                for text, latest in control.log(run_id, after):
                    log.read(text)
                    after = latest
                if not attempt.is_over:
                    continue
                if not (successor := _successor(control, attempt)):
                    break
                listener(Event(text="The run was interrupted, and the server carries it on."))
                run_id = successor.id
                after = 0.0
                log.unfinished = ""
            except Unanswered:
                if lost_at is None:
                    lost_at = time.monotonic()
                    listener(Event(text="The SuperLink stopped answering. Waiting for it."))
                if time.monotonic() - lost_at > RETURN_SECONDS:
                    raise RunError(
                        f"The SuperLink {connection!r} has not come back. A server from `fedsap "
                        "deploy` carries the run on once it does; see `fedsap deploy status` there."
                    ) from None
                time.sleep(1)
    if attempt.status == "completed" and log.folder:
        return log.folder
    raise log.failure(attempt)


def _successor(control: Control, attempt: Attempt) -> Attempt | None:
    """Find the next attempt. Our server starts it before it stops one, or soon after Flower has."""
    patience = SUCCESSOR_SECONDS if attempt.status == "interrupted" else 0
    give_up = time.monotonic() + patience
    while not (found := control.successor(attempt)) and time.monotonic() < give_up:
        time.sleep(1)
    return found


class _Log:
    """Passes events on, and remembers what is needed to explain a failure."""

    def __init__(self, listener: Listener) -> None:
        self.listener = listener
        self.folder: Path | None = None
        self.error: Failed | None = None
        self.foreign: deque[str] = deque(maxlen=30)
        self.unfinished = ""

    def read(self, text: str) -> None:
        *lines, self.unfinished = (self.unfinished + text).split("\n")
        for line in (_COLOURS.sub("", line).rstrip("\r") for line in lines):
            event = from_line(line)
            if isinstance(event, FolderNamed):
                self.folder = Path(event.folder)
            if isinstance(event, Failed):
                self.error = event
            elif event:
                self.listener(event)
            elif line.strip() and not line.startswith("INFO") and MARK not in line:
                self.foreign.append(line)

    def failure(self, attempt: Attempt) -> FedSAPError:
        if self.error:
            return (InputError if self.error.bad_input else RunError)(self.error.text)
        lines = ["The run was stopped."]
        if attempt.status != "stopped":
            lines = [*self.foreign, f"The run failed. {attempt.run.status.details}"]
        if self.folder:
            lines.append(f"`fedsap resume` continues it from {self.folder}")
        return RunError("\n".join(lines))


def fetch(run: str, connection: str, out: Path) -> list[Path]:
    """Copy a finished run's results to the operator's machine."""
    if not run:
        raise InputError("The run's name is empty. Give its folder on the server.")
    if out.exists() and (out.is_file() or any(out.iterdir())):
        raise InputError(f"{shlex.quote(str(out))} already exists. Choose another --out.")
    files: dict[str, list[FilePart]] = defaultdict(list)

    def take(event: Event) -> None:
        if isinstance(event, FilePart):
            files[event.name].append(event)

    run_id = start(
        {"fetch": run}, connection, "fedsap-fetch", "fedsap_app.federation.engines.fetch_app:app"
    )
    follow(run_id, connection, take)
    if "" not in files or any(len(parts) != parts[0].parts for parts in files.values()):
        raise RunError("The files did not arrive whole. Try again.")
    paths = [out / name for name in FILES if name in files]
    for path in paths:
        write_atomically(path, b"".join(base64.b64decode(p.base64) for p in files[path.name]))
    return paths
