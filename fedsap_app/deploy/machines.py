"""Running the server or a site from its folder. Containers and bare machines both start here.

The server runs the SuperLink, the gateway and a ServerApp for each run. A site runs Flower's
SuperNode, and the worker that answers its messages.
"""

import json
import os
import secrets
import shlex
import subprocess
import sys
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import tomli_w
from filelock import FileLock, Timeout

from fedsap_app.common.errors import InputError, RunError
from fedsap_app.common.files import private_folder, read_stored, write_atomically, write_secret
from fedsap_app.common.machine import free_port
from fedsap_app.common.names import KEY_FILES, KEYS_VARIABLE, REMOVED_KEYS
from fedsap_app.config.keys import OwnData
from fedsap_app.deploy import layout
from fedsap_app.deploy.activity import Watchdog
from fedsap_app.deploy.checks import (
    check_link,
    check_server,
    check_site,
    gateway_answers,
    report,
    site_environment,
)
from fedsap_app.deploy.credentials import as_flower_has_it
from fedsap_app.deploy.gateway import find_nginx, nginx_command
from fedsap_app.deploy.layout import ServerSettings, SiteSettings, read_machine
from fedsap_app.deploy.supervisor import Program, end, spawn, stop_signal, supervise, tell_of_end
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
from fedsap_app.results.folder import RunStatus

UNREGISTERED = "unregistered"
MISSING_SECONDS = 60.0
PROMPT_RESTARTS = 8  # Within one round. After that they come ever more slowly.
LONGEST_PAUSE = 600.0
CHORE_SECONDS = 1.0


class RegisteredKeys:
    def __init__(self, folder: Path, control: Control) -> None:
        self.folder = folder
        self.control = control
        self.told: set[tuple[Path, bytes | None]] = set()
        self.files: dict[bytes, Path] = {}  # Where each key was last seen.
        self.missing_since: dict[bytes, float] = {}

    def tend(self) -> None:
        keys = self._keys_in(layout.PUBLIC_KEYS)
        nodes = self.control.nodes()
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
        """Withdraw keys for good.

        One that is only missing, as while a folder is copied, has time.
        """
        now = time.monotonic()
        removed = self._keys_in(REMOVED_KEYS).values()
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
        self.folder = folder
        self.control = control
        self.environment = environment
        self.tasks = ServerTasks(port, folder / layout.AUTHORITY)
        self.apps: dict[int, subprocess.Popen[bytes]] = {}
        # The attempts not yet seen to end, which Flower may have given up on while we were down.
        self.path = folder / layout.ATTEMPTS
        self.open = set[int]()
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
        """Kill the ServerApps. Checkpoints are atomic, so nothing needs a gentle stop."""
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
    """Run the server until it is stopped, or should start anew."""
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
        self.folder = folder
        self.server = server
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


def run_site(folder: Path, site: SiteSettings, stopping: threading.Event) -> None:
    """Run a site until it is stopped, or should start anew."""
    findings = report(check_site(folder, site, starting=True))
    device = "cuda" if any(each.text.startswith("CUDA") for each in findings) else "cpu"
    data, state = site.paths(folder)
    os.umask(0o077)
    for private in state, folder / layout.RECORDS, folder / layout.WORK:
        private_folder(private)
    write_secret(folder / layout.WORKER_SECRET, secrets.token_hex(32).encode())
    write_secret(folder / layout.PLACES, json.dumps({"state": str(state)}).encode())
    watch = Watchdog(folder / layout.HEARTBEAT)
    print(f"Site {site.site} serves {data}. Its model will be in {state / 'latest'}", flush=True)
    node, worker = site_programs(folder, site, device)

    def tend() -> None:
        if worker.process and watch.is_stuck(worker.process.pid):
            print("The worker is frozen, or far past the server's deadline.", flush=True)
            worker.process.kill()
        # A worker ends with status 0 to give its memory back, and then owes no reply.
        node_status = node.reap()
        worker_status = worker.reap()
        if node_status is not None:
            tell_of_end(node, node_status)
        elif worker_status:
            tell_of_end(worker, worker_status)
        if node_status is not None or worker_status:
            node.stop(0)
            worker.stop(0)
            # The server's clock or certificate may be mended, and then no site should need a start.
            faults = [finding for finding in check_link(folder, site, True) if finding.remedy]
            report(f if f.topic == "key" else replace(f, is_fatal=False) for f in faults)
            if not stopping.wait(max(node.pause, worker.pause)):
                fresh = site_programs(folder, site, device)  # Its port may have been taken.
                node.command = fresh[0].command
                worker.command = fresh[1].command
        node.start()
        worker.start()

    try:
        supervise(tend, [folder / layout.SITE_SETTINGS, folder / layout.AUTHORITY], stopping)
    finally:
        worker.stop(1)
        node.stop()
        (folder / layout.HEARTBEAT).unlink(missing_ok=True)


def site_programs(folder: Path, site: SiteSettings, device: str) -> tuple[Program, Program]:
    environment = site_environment(site) | {"FLWR_HOME": str(folder / layout.WORK / "flwr")}
    environment.setdefault("FLWR_LOG_LEVEL", "WARNING")
    environment.setdefault("FEDSAP_CACHE", str(site.paths(folder)[1] / "cache"))
    python = [sys.executable, "-P", "-m"]
    port = str(free_port())
    node = [
        *(*python, "fedsap_app.deploy.node", str(folder), device),
        *("--superlink", site.server, "--root-certificates", str(folder / layout.AUTHORITY)),
        *("--auth-supernode-private-key", str(folder / layout.SITE_KEY)),
        *("--host", "127.0.0.1", "--port", port, "--isolation", "process"),
        *("--superexec-auth-secret-file", str(folder / layout.WORKER_SECRET)),
        *("--node-config", _node_config(folder, site)),
    ]
    approved = ",".join(site.policy.bundles)
    worker = [*python, "fedsap_app.deploy.worker", port, site.site, str(folder), approved]
    return (
        Program("flower-supernode", node, environment, folder),
        Program("The worker", worker, environment, folder),
    )


def _node_config(folder: Path, site: SiteSettings) -> str:
    data, state = site.paths(folder)
    config: dict[str, str | int] = {
        "site": site.site,
        "data-path": str(data),
        "state": str(state),
        "device": site.device,
        "weights": str(folder / layout.WEIGHTS),
        "number": site.number,
        "threads": site.threads or 0,
        "description": site.model_dump_json(include=set(OwnData.model_fields)),
        "records": str(folder / layout.RECORDS),
        "identity": str(folder / layout.SITE_KEY),
        "policy": site.policy.model_dump_json(),
        "peers": str(folder / layout.PEERS),
    }
    # Flower splits this at quotes before it reads TOML, so a quote inside a value is escaped.
    return " ".join(
        f"{key}="
        + json.dumps(value, ensure_ascii=False).replace("\\\\", "\\u005c").replace('\\"', "\\u0022")
        for key, value in config.items()
    )


def start(folder: Path, changes: dict[str, str]) -> None:
    """Run this machine until it is stopped.

    `changes` replace settings in the folder's own file, for this start.
    """
    read_machine(folder, changes)
    (folder / layout.WORK).mkdir(exist_ok=True)
    try:
        lock = FileLock(folder / layout.WORK / ".running").acquire(timeout=0)
    except Timeout:
        raise InputError(f"{folder} is running already. Stop that first.") from None
    with lock:
        (folder / layout.NODE_ID).unlink(missing_ok=True)
        stopping = stop_signal()
        while not stopping.is_set():
            settings = read_machine(folder, changes)
            if isinstance(settings, SiteSettings):
                run_site(folder, settings, stopping)
            else:
                run_server(folder, settings, stopping)


def check(folder: Path, changes: dict[str, str]) -> None:
    """Check this machine.

    Raises `InputError` for what a restart cannot cure, and `RunError` if the server is away.
    """
    settings = read_machine(folder, changes)
    if isinstance(settings, SiteSettings):
        findings = report(check_site(folder, settings, starting=False))
    else:
        findings = report(check_server(folder, settings, starting=False))
    if any(finding.topic == "server" and finding.remedy for finding in findings):
        raise RunError("Without the server, its certificate, the clock and the key are unchecked.")
