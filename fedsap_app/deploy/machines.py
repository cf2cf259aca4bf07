"""Running the server or a site from its folder. Containers and bare machines both start here."""

import json
import os
import shlex
import socket
import subprocess
from pathlib import Path

import tomli_w

from fedsap_app.common.errors import InputError
from fedsap_app.common.files import write_atomically
from fedsap_app.common.names import KEYS_VARIABLE
from fedsap_app.config.schema import OwnData
from fedsap_app.deploy import layout
from fedsap_app.deploy.gateway import find_nginx, nginx_config
from fedsap_app.deploy.launcher import write_launchers
from fedsap_app.deploy.layout import ServerSettings, SiteSettings, read_settings
from fedsap_app.deploy.supervisor import Program, supervise
from fedsap_app.engines.superlink import flower_environment, free_port, is_listening


def start(folder: Path, changes: dict[str, str]) -> None:
    """`changes` replace settings in the folder's own file, for this start."""
    if (folder / layout.SITE_SETTINGS).is_file():
        _run_site(folder, read_settings(folder / layout.SITE_SETTINGS, SiteSettings, changes))
    elif (folder / layout.SERVER_SETTINGS).is_file():
        _run_server(folder, read_settings(folder / layout.SERVER_SETTINGS, ServerSettings, changes))
    else:
        raise InputError(
            f"{folder} has no {layout.SITE_SETTINGS} or {layout.SERVER_SETTINGS}. Give the server/ "
            "or sites/NAME/ folder that `fedsap deploy init` wrote."
        )


def _environment(home: Path) -> dict[str, str]:
    home.mkdir(parents=True, exist_ok=True)
    return flower_environment() | {"FLWR_HOME": str(home)}


def _protect(folder: Path, key: str) -> None:
    """Copying a folder between machines often loosens its modes."""
    for name in key, layout.AUTHORITY:
        if not (folder / name).is_file():
            raise InputError(
                f"{folder / name} is missing. Copy this machine's folder again, whole."
            )
    if (folder / key).stat().st_mode & 0o077:
        (folder / key).chmod(0o600)


def _run_site(folder: Path, site: SiteSettings) -> None:
    if not (folder / layout.SITE_KEY).exists():
        raise InputError(
            f"{folder / layout.SITE_KEY} is missing. Copy this machine's folder again, whole, or "
            f"make a key with: fedsap deploy make-key {shlex.quote(str(folder))}"
        )
    _protect(folder, layout.SITE_KEY)
    data, state = (folder / Path(path).expanduser() for path in (site.data, site.state))
    if not data.exists():
        raise InputError(
            f"There is no {data}. Put this site's class folders there, set data in "
            f"{folder / layout.SITE_SETTINGS}, or start with --data FOLDER."
        )
    state.mkdir(parents=True, exist_ok=True)
    node_config: dict[str, str | int] = {
        "site": site.site,
        "data": str(data),
        "state": str(state),
        "device": site.device,
        "weights": str(folder / layout.WEIGHTS),
        "number": site.number,
        "threads": site.threads or 0,
        "description": site.model_dump_json(include=set(OwnData.model_fields)),
        "records": str(folder / layout.RECORDS),
        "identity": str(folder / layout.SITE_KEY),
    }
    if site.policy:
        node_config |= {
            "policy": site.policy.model_dump_json(),
            "peers": str(folder / layout.PEERS),
        }
    # Flower splits this at quotes before it reads TOML, so a quote inside a value is escaped.
    pairs = [
        f"{key}="
        + json.dumps(value, ensure_ascii=False).replace("\\\\", "\\u005c").replace('\\"', "\\u0022")
        for key, value in node_config.items()
    ]

    def command() -> list[str]:
        return [
            *("flower-supernode", "--superlink", site.server),
            *("--root-certificates", str(folder / layout.AUTHORITY)),
            *("--auth-supernode-private-key", str(folder / layout.SITE_KEY)),
            *("--host", "127.0.0.1", "--port", str(free_port())),
            *("--node-config", " ".join(pairs)),
        ]

    environment = _environment(folder / layout.WORK / "flwr")
    environment.setdefault("FEDSAP_CACHE", str(state / "cache"))
    if site.policy:
        programs = folder / layout.WORK / "bin"
        if os.pathsep in str(programs):
            raise InputError(f"{folder} has a {os.pathsep} in its path. Rename or move it.")
        write_launchers(programs, site.site, folder / layout.RECORDS, site.policy.bundles)
        environment["PATH"] = f"{programs}{os.pathsep}{environment['PATH']}"
    else:
        print(
            "Warning: this site has no policy, so it runs any code and settings that the server "
            f"sends. To opt in to safe defaults, add the line `policy: {{}}` to "
            f"{folder / layout.SITE_SETTINGS}; docs/privacy.md explains the rules.",
            flush=True,
        )
    print(f"Site {site.site} serves {data}. Its model will be in {state / 'latest'}", flush=True)
    supervise([Program(command, environment, folder)])


def _run_server(folder: Path, server: ServerSettings) -> None:
    _protect(folder, layout.SERVER_KEY)
    environment = _environment(folder / layout.WORK / "flwr")
    environment[KEYS_VARIABLE] = str(folder / layout.PUBLIC_KEYS)
    program = find_nginx(environment["PATH"])
    nginx = [program, "-p", f"{folder}/", "-c", "nginx.conf", "-e", "stderr"]
    _check_free(folder, "port", server.listen, server.port)
    _check_free(folder, "control-port", "127.0.0.1", server.control_port)
    write_atomically(folder / "nginx.conf", nginx_config(server))
    connection = {
        "address": f"127.0.0.1:{server.control_port}",
        "root-certificates": str(folder / layout.AUTHORITY),
    }
    connections = {"superlink": {"default": layout.CONNECTION, layout.CONNECTION: connection}}
    write_atomically(folder / layout.OPERATOR / "config.toml", tomli_w.dumps(connections))
    superlink = [
        *("flower-superlink", "--host", "127.0.0.1", "--port", str(server.control_port)),
        *("--ssl-ca-certfile", str(folder / layout.AUTHORITY)),
        *("--ssl-certfile", str(folder / layout.SERVER_CERTIFICATE)),
        *("--ssl-keyfile", str(folder / layout.SERVER_KEY)),
        *("--database", f"{layout.WORK}/superlink.db"),
        *("--enable-supernode-auth", "--disable-runtime-dependency-installation"),
    ]
    programs = [
        Program(lambda: superlink, environment, folder),
        Program(lambda: nginx, environment, folder),
    ]
    supervise(programs, _Registrar(folder, server).register_new_keys)


def _check_free(folder: Path, setting: str, host: str, port: int) -> None:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        socket.create_server((host, port), family=family).close()
    except OSError as error:
        raise InputError(
            f"Cannot listen on {host}:{port}: {error.strerror}. Stop what is using it, or change "
            f"{setting} in {folder / layout.SERVER_SETTINGS}."
        ) from None


class _Registrar:
    """Registers each key in keys/ with the SuperLink, also one that is added while it runs."""

    def __init__(self, folder: Path, server: ServerSettings) -> None:
        self.folder, self.server = folder, server
        self.tried: set[bytes] = set()
        self.announced = False

    def register_new_keys(self) -> None:
        keys = sorted((self.folder / layout.PUBLIC_KEYS).glob("*.pub"))
        new = [key for key in keys if key.read_bytes() not in self.tried]
        if (self.announced and not new) or not is_listening(self.server.control_port):
            return
        operator = self.folder / layout.OPERATOR
        for key in new:
            content = key.read_bytes()
            done = subprocess.run(
                ["flwr", "supernode", "register", str(key), layout.CONNECTION, "--format", "json"],
                env=_environment(operator),
                cwd=operator,
                capture_output=True,
                text=True,
                check=False,
            )
            answer = " ".join((done.stdout + done.stderr).split())
            if '"success": true' in answer or "already" in answer:
                print(f"Site {key.stem} may connect.", flush=True)
            elif not is_listening(self.server.control_port):
                return
            else:
                print(f"Cannot register {key}. Copy it again. Flower said: {answer}", flush=True)
            self.tried.add(content)
        if not self.announced:
            self.announced = True
            print(
                f"The server is ready at {self.server.address}. To train, on this machine:\n"
                f"  export FLWR_HOME={shlex.quote(str(operator))}\n"
                f"  fedsap run own-images clients={len(keys)} --superlink {layout.CONNECTION}",
                flush=True,
            )
