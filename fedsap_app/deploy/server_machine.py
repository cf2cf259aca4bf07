"""The server's programs: the SuperLink, the gateway, and a ServerApp for each run."""

import os
import shlex
import sys
import threading
import time
from pathlib import Path

import tomli_w

from fedsap_app.common.files import write_atomically
from fedsap_app.common.names import KEY_FILES, KEYS_VARIABLE
from fedsap_app.deploy import layout
from fedsap_app.deploy.findings import report
from fedsap_app.deploy.gateway import find_nginx, nginx_command
from fedsap_app.deploy.layout import ServerSettings
from fedsap_app.deploy.registered_keys import RegisteredKeys
from fedsap_app.deploy.server_apps import ServerApps
from fedsap_app.deploy.server_checks import check_server, gateway_answers
from fedsap_app.deploy.supervisor import Program, supervise, tell_of_end
from fedsap_app.federation.flower.control import Control, Declined, Unanswered
from fedsap_app.federation.flower.environments import flower_environment

CHORE_SECONDS = 1.0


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
