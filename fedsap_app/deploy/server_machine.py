"""The server's programs: the SuperLink, the gateway, and a ServerApp for each run."""

import json
import os
import shlex
import subprocess
import sys
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import tomli_w

from fedsap_app.common.errors import InputError
from fedsap_app.common.files import write_atomically
from fedsap_app.common.names import KEY_FILES, KEYS_VARIABLE, REMOVED_KEYS
from fedsap_app.common.stored import read_stored
from fedsap_app.deploy import layout
from fedsap_app.deploy.credentials import as_flower_has_it
from fedsap_app.deploy.findings import report
from fedsap_app.deploy.gateway import find_nginx, nginx_command
from fedsap_app.deploy.layout import ServerSettings
from fedsap_app.deploy.server_checks import check_server, gateway_answers
from fedsap_app.deploy.supervisor import Program, end, spawn, supervise, tell_of_end
from fedsap_app.federation.flower.control import (
    APP,
    Attempt,
    Control,
    Declined,
    NodeInfo,
    ServerTasks,
    Unanswered,
)
from fedsap_app.federation.flower.environments import flower_environment
from fedsap_app.results.location import RunStatus

UNREGISTERED = "unregistered"
MISSING_SECONDS = 60.0
PROMPT_RESTARTS = 8  # Within one round. After that they come ever more slowly.
LONGEST_PAUSE = 600.0
CHORE_SECONDS = 1.0


class RegisteredKeys:
    def __init__(self, folder: Path, control: Control) -> None:
        self.folder, self.control = folder, control
        self.told: set[tuple[Path, bytes | None]] = set()
        self.files: dict[bytes, Path] = {}  # Where each key was last seen.
        self.missing_since: dict[bytes, float] = {}

    def tend(self) -> None:
        keys, nodes = self._keys_in(layout.PUBLIC_KEYS), self.control.nodes()
        statuses = {node.public_key: node.status for node in nodes}
        for path, key in keys.items():
            text = f"Site {path.stem} may connect."
            if key is None:
                text = f"{path} is not a site's public key. Copy it again, or delete it."
            elif key not in statuses:
                self.control.register(key)
                statuses[key] = "registered"
            elif statuses[key] == UNREGISTERED:
                text = f"{path} was withdrawn for good. That site needs `fedsap deploy renew`."
            if (path, key) not in self.told:
                self.told.add((path, key))
                print(text, flush=True)
        self.told &= set(keys.items())
        self.files |= {key: path for path, key in keys.items() if key}
        self._withdraw([node for node in nodes if node.status != UNREGISTERED], keys)

    def _withdraw(self, nodes: list[NodeInfo], keys: Mapping[Path, bytes | None]) -> None:
        """That is final. So a key that is only missing, as while a folder is copied, has time."""
        now, removed = time.monotonic(), self._keys_in(REMOVED_KEYS).values()
        absent = {node.public_key: node for node in nodes if node.public_key not in keys.values()}
        self.missing_since = {key: self.missing_since.get(key, now) for key in absent}
        has_folder = (self.folder / layout.PUBLIC_KEYS).is_dir()
        for key, node in absent.items():
            is_replaced = key in self.files and keys.get(self.files[key]) is not None
            is_gone = has_folder and now - self.missing_since[key] > MISSING_SECONDS
            if key in removed or is_replaced or is_gone:
                self.control.unregister(node.node_id)
                print("Withdrew a key that is no longer in keys/.", flush=True)

    def _keys_in(self, name: str) -> dict[Path, bytes | None]:
        return {
            path: as_flower_has_it(path) for path in sorted(self.folder.glob(f"{name}/{KEY_FILES}"))
        }


class ServerApps:
    def __init__(
        self, folder: Path, port: int, control: Control, environment: Mapping[str, str]
    ) -> None:
        self.folder, self.control, self.environment = folder, control, environment
        self.tasks = ServerTasks(port, folder / layout.AUTHORITY)
        self.apps: dict[int, subprocess.Popen[bytes]] = {}
        # The attempts not yet seen to end, which Flower may have given up on while we were down.
        self.path, self.open = folder / layout.ATTEMPTS, set[int]()
        with suppress(InputError):
            self.open = read_stored(self.path, set[int], "")
        self.restarts: dict[tuple[int, int | None], int] = {}  # By run and round.
        self.start_after = 0.0

    def tend(self) -> None:
        for run_id in [run_id for run_id, app in self.apps.items() if app.poll() is not None]:
            end(self.apps.pop(run_id))
        # After that, so that an app which has ended has also reported how.
        recent = {attempt.id: attempt for attempt in self.control.attempts(3)}
        self._note(self.open | {run_id for run_id, each in recent.items() if not each.is_over})
        for run_id in sorted(self.open):
            try:
                self._look_after(recent.get(run_id) or self.control.attempt(run_id))
            except Declined as error:
                print(f"Cannot carry run {run_id} on; `fedsap resume` can. {error}", flush=True)
                self._note(self.open - {run_id})
                with suppress(Declined):
                    self.control.stop(run_id)
        if self.open - self.apps.keys() and time.monotonic() >= self.start_after:
            self._start_next()

    def end_apps(self) -> None:
        """Checkpoints are atomic, so nothing needs a gentle stop."""
        while self.apps:
            app = self.apps.popitem()[1]
            app.kill()
            end(app)

    def _look_after(self, attempt: Attempt) -> None:
        if attempt.status == "pending" or (attempt.id in self.apps and not attempt.is_over):
            return
        if attempt.id in self.apps:
            end(self.apps.pop(attempt.id), 2)
        was_interrupted = attempt.status in ("starting", "running", "interrupted")
        if was_interrupted and attempt.run.fab_id == APP:
            successor = self.control.successor(attempt)
            self._note(self.open | {successor.id if successor else self._carry_on(attempt)})
        if not attempt.is_over:
            self.control.stop(attempt.id)
        self._note(self.open - {attempt.id})

    def _carry_on(self, attempt: Attempt) -> int:
        note = None
        with suppress(InputError):
            note = RunStatus.read(self.folder, attempt.first)
        place = attempt.first, note.round if note else None
        self.restarts[place] = self.restarts.get(place, 0) + 1
        if (over := self.restarts[place] - PROMPT_RESTARTS) > 0:
            self.start_after = time.monotonic() + min(2 ** min(over, 10), LONGEST_PAUSE)
        print(
            f"Run {note.folder if note else attempt.first} was interrupted. Carrying it on.",
            flush=True,
        )
        return self.control.carry_on(attempt)

    def _start_next(self) -> None:
        if task := self.tasks.next():
            run_id, command = task
            self.apps[run_id] = spawn(command, self.environment, self.folder, quiet=True)
            self._note(self.open | {run_id})

    def _note(self, attempts: set[int]) -> None:
        if attempts != self.open:
            self.open = attempts
            with suppress(OSError):
                write_atomically(self.path, json.dumps(sorted(attempts)))


def run_server(folder: Path, server: ServerSettings, stopping: threading.Event) -> None:
    """Returns when it is stopped, or should start anew."""
    report(check_server(folder, server, starting=True))
    machine = _Server(folder, server)
    watched = layout.SERVER_SETTINGS, layout.SERVER_CERTIFICATE, layout.SERVER_KEY, layout.AUTHORITY
    try:
        supervise(machine.tend, [folder / name for name in watched], stopping)
    finally:
        machine.gateway.stop()
        machine.server_apps.end_apps()
        machine.superlink.stop(2)


def _write_connection(home: Path, server: ServerSettings, authority: Path) -> None:
    connection = {
        "address": f"127.0.0.1:{server.control_port}",
        "root-certificates": str(authority),
    }
    connections = {"superlink": {"default": layout.CONNECTION, layout.CONNECTION: connection}}
    write_atomically(home / "config.toml", tomli_w.dumps(connections))


class _Server:
    def __init__(self, folder: Path, server: ServerSettings) -> None:
        self.folder, self.server = folder, server
        environment = flower_environment() | {
            "FLWR_HOME": str(folder / layout.WORK / "flwr"),
            KEYS_VARIABLE: str(folder / layout.PUBLIC_KEYS),
        }
        authority = folder / layout.AUTHORITY
        # In a container, the operator's shell outside it knows this folder by another path.
        self.outside = Path(os.environ.get("FEDSAP_HOST_FOLDER") or folder)
        for home, seen_at in (folder, self.outside), (folder / layout.WORK, folder):
            _write_connection(home / layout.OPERATOR, server, seen_at / layout.AUTHORITY)
        superlink = [
            *(sys.executable, "-P", "-m", "fedsap_app.federation.flower.superlink"),
            *("--host", "127.0.0.1", "--port", str(server.control_port)),
            *("--ssl-ca-certfile", str(authority)),
            *("--ssl-certfile", str(folder / layout.SERVER_CERTIFICATE)),
            *("--ssl-keyfile", str(folder / layout.SERVER_KEY)),
            *("--database", f"{layout.WORK}/superlink.db", "--isolation", "process"),
            *("--enable-supernode-auth", "--disable-runtime-dependency-installation"),
        ]
        nginx = nginx_command(find_nginx(environment["PATH"]), folder)
        self.superlink = Program("flower-superlink", superlink, environment, folder)
        self.gateway = Program("nginx", nginx, environment, folder)
        control = Control.on_loopback(server.control_port, authority)
        self.registered_keys = RegisteredKeys(folder, control)
        self.server_apps = ServerApps(folder, server.control_port, control, environment)
        self.is_registered = self.is_announced = False
        self.chores_at = 0.0

    def tend(self) -> None:
        for program in self.superlink, self.gateway:
            if (status := program.reap()) is not None:
                tell_of_end(program, status)
                if program is self.superlink:
                    self.server_apps.end_apps()
        self.superlink.start()
        if time.monotonic() >= self.chores_at:
            self.chores_at = time.monotonic() + CHORE_SECONDS
            try:
                self.registered_keys.tend()
                self.is_registered = True
                self.server_apps.tend()
            except Unanswered:
                pass
            except (Declined, OSError) as error:
                print(f"Warning: {error}", flush=True)
        if self.is_registered:  # Before, a site would be told that its key is unknown.
            self.gateway.start()
            if not self.is_announced and gateway_answers(self.folder, self.server):
                self._announce()

    def _announce(self) -> None:
        self.is_announced, sites = (
            True,
            len([*self.folder.glob(f"{layout.PUBLIC_KEYS}/{KEY_FILES}")]),
        )
        print(
            f"The server is ready at {self.server.address}. To train, on this machine:\n"
            f"  export FLWR_HOME={shlex.quote(str(self.outside / layout.OPERATOR))}\n"
            f"  fedsap run own-images clients={sites} data.classes=A,B,C "
            f"--superlink {layout.CONNECTION}",
            flush=True,
        )
