"""Submitting the app to a SuperLink through `flwr`, following its log and learning the result."""

import json
import re
import shutil
import subprocess
import tempfile
import time
from collections import deque
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tomli_w

from fedsap_app.common.errors import FedSAPError, InputError, RunError
from fedsap_app.common.files import PACKAGE, shipped
from fedsap_app.engines.display import Display
from fedsap_app.engines.superlink import flower_environment
from fedsap_app.protocol.events import MARK, Event, Failed, FolderNamed, from_log

_COLOURS = re.compile(r"\x1b\[[0-9;]*m")


def stage_app(folder: Path, run_config: Mapping[str, str]) -> None:
    """Lay the installed package out as a Flower app, with `run_config` as its defaults."""
    for source, target, pattern in (
        (PACKAGE, folder / PACKAGE.name, "*.py"),
        (shipped("conf"), folder / "conf", "*.yaml"),
    ):
        for path in source.rglob(pattern):
            copy = target / path.relative_to(source)
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, copy)
    app = {
        "publisher": "fedsap",
        "components": {
            "serverapp": "fedsap_app.engines.server_app:app",
            "clientapp": "fedsap_app.client.app:app",
        },
        "config": {**run_config, "events": "json"},
    }
    project = {"name": "fedsap", "version": "0.1.0", "description": "FedSAP", "dependencies": []}
    content = tomli_w.dumps({"project": project, "tool": {"flwr": {"app": app}}})
    (folder / "pyproject.toml").write_text(content, encoding="utf-8")


def submit(
    run_config: Mapping[str, str],
    connection: str,
    display: Display,
    environment: Mapping[str, str] | None = None,
    federation_config: str | None = None,
) -> Path:
    """Run to the end and return the run folder. No `environment` means a remote SuperLink."""
    with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryDirectory() as empty:
        flwr = _Flwr(connection, environment or flower_environment(), Path(empty))
        # `flwr` runs in an empty folder: it takes a connection named like a folder for an app.
        app = Path(scratch) / "fedsap"
        stage_app(app, run_config)
        options = ["--federation-config", federation_config] if federation_config else []
        run_id = str(flwr.ask("run", str(app), connection, *options)["run-id"])
        if environment is None:
            display.show(
                f"Submitted run {run_id}. It goes on if you disconnect; to end it: "
                f"flwr stop {run_id} {connection}"
            )
        log = _Log(display)
        while True:
            flwr.follow(run_id, log)
            run = flwr.status(run_id, log.folder)
            if run["status"].startswith("finished"):
                break
            time.sleep(1)  # The stream broke off early; it starts from the top again.
    if run["status"] == "finished:completed" and log.folder:
        return log.folder
    raise log.failure(run)


class _Log:
    """Passes events on to the display, and remembers what is needed to explain a failure."""

    def __init__(self, display: Display) -> None:
        self.display = display
        self.folder: Path | None = None
        self.shown = 0
        self.error: Failed | None = None
        self.foreign: deque[str] = deque(maxlen=30)

    def take(self, event: Event) -> None:
        self.shown += 1
        if isinstance(event, FolderNamed):
            self.folder = Path(event.folder)
        if isinstance(event, Failed):
            self.error = event
        else:
            self.display.take(event)

    def failure(self, run: Mapping[str, Any]) -> FedSAPError:
        if self.error:
            return (InputError if self.error.bad_input else RunError)(self.error.text)
        ending = f"The run ended as {run['status']}. {run.get('status-details', '')}"
        lines = [*self.foreign, ending]
        if self.folder:
            lines.append(f"`fedsap resume` continues it from {self.folder}")
        return RunError("\n".join(lines))


class _Flwr:
    def __init__(self, connection: str, environment: Mapping[str, str], folder: Path) -> None:
        self.connection, self.environment, self.folder = connection, environment, folder

    def ask(self, *arguments: str) -> dict[str, Any]:
        done = subprocess.run(
            ["flwr", *arguments, "--format", "json"],
            env=self.environment,
            cwd=self.folder,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            check=False,
        )
        try:
            answer: dict[str, Any] = json.loads(_COLOURS.sub("", done.stdout))
        except ValueError:
            answer = {"error-message": done.stdout + done.stderr}
        if not answer.get("success"):
            reason = " ".join(str(answer.get("error-message")).split())
            kind = InputError if "not found" in reason.lower() else RunError
            raise kind(
                f"Cannot use the SuperLink {self.connection!r}: {reason} Check that it is running, "
                "and that `flwr config list` shows this connection."
            )
        return answer

    def status(self, run_id: str, folder: Path | None) -> dict[str, Any]:
        try:
            run: dict[str, Any] = self.ask("ls", self.connection, "--run-id", run_id)["runs"][0]
        except FedSAPError:
            raise RunError(
                f"The SuperLink {self.connection!r} stopped answering. If only the connection "
                f"broke, run {run_id} goes on. If the SuperLink died, restart it, and `fedsap "
                f"resume` continues from the checkpoint in {folder or 'the run folder'}"
            ) from None
        return run

    def follow(self, run_id: str, log: _Log) -> None:
        seen = 0
        with subprocess.Popen(
            ["flwr", "log", run_id, self.connection, "--stream"],
            env=self.environment,
            cwd=self.folder,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            errors="replace",
        ) as stream:
            assert stream.stdout is not None
            try:
                for raw in stream.stdout:
                    line = _COLOURS.sub("", raw).rstrip("\r\n")
                    if event := from_log(line):
                        seen += 1
                        if seen > log.shown:
                            log.take(event)
                    elif line.strip() and not line.startswith("INFO") and MARK not in line:
                        log.foreign.append(line)
            finally:
                stream.kill()
