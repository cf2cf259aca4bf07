"""The files that start a machine: by hand, under systemd or with Docker Compose."""

import getpass
import hashlib
import os
import re
import shlex
import shutil
import sys
from pathlib import Path

from fedsap_app.common.errors import InputError
from fedsap_app.common.files import shipped, write_atomically, write_secret
from fedsap_app.deploy.layout import PROXY_VARIABLES

UNIT = "fedsap.service"
START_SCRIPT = """\
#!/bin/sh
# Checks this machine, then runs its part of the federation, restarting whatever crashes.
exec fedsap deploy start "$(dirname "$0")" "$@"
"""
_UNIT = """\
# Installing it: fedsap deploy service FOLDER
[Unit]
Description=FedSAP
Wants=network-online.target
After=network-online.target time-sync.target remote-fs.target
StartLimitIntervalSec=0

[Service]
User={user}
{environment}ExecStart={command}
Restart=always
# Also after a failed check, since a clock gets set and a disk gets mounted. The journal has it.
RestartSec=60
KillMode=mixed
OOMPolicy=continue
TimeoutStopSec=60

[Install]
WantedBy=multi-user.target
"""


def write_starters(folder: Path, site: str | None) -> None:
    """For a site, or else the server. They hold no path of the machine that writes them."""
    role = "server" if site is None else "site"
    write_atomically(folder / "start.sh", START_SCRIPT)
    (folder / "start.sh").chmod(0o755)
    usual = "/opt/fedsap/.venv/bin/fedsap deploy start /srv/fedsap"
    write_atomically(folder / UNIT, _UNIT.format(user="fedsap", environment="", command=usual))
    for source in shipped("docker").glob(f"compose.{role}*.yaml"):
        shutil.copyfile(source, folder / source.name.replace(f".{role}", ""))
    variables = {"COMPOSE_PROJECT_NAME": plain_name(site), "FEDSAP_USER": ""}
    variables |= {} if site is None else {"FEDSAP_DATA": ""}
    write_atomically(folder / ".env", "".join(f"{k}={v}\n" for k, v in variables.items()))


def plain_name(site: str | None) -> str:
    """One that Compose and systemd take, and that no other site has."""
    if site is None:
        return "fedsap-server"
    words = ["fedsap", "site", *re.findall("[a-z0-9]+", site.lower())]
    if "-".join(words[2:]) != site:
        words.append(hashlib.sha256(site.encode()).hexdigest()[:8])
    return "-".join(words)


def write_unit(folder: Path, site: str | None, changes: dict[str, str]) -> str:
    """The unit for this folder, user and installation. Returns the commands that install it."""
    options = [word for key, value in changes.items() for word in (f"--{key}", value)]
    words = [sys.executable, "-P", "-m", "fedsap_app", "deploy", "start", str(folder), *options]
    if not "".join(words).isprintable():
        raise InputError(f"A path has control characters: {shlex.join(words)}. Rename it.")
    escaped = (re.sub(r"[%$]", r"\g<0>\g<0>", re.sub(r'["\\]', r"\\\g<0>", word)) for word in words)
    command = " ".join(f'"{word}"' for word in escaped)
    unit = _UNIT.format(user=getpass.getuser(), environment=_keep_proxy(folder), command=command)
    write_atomically(folder / UNIT, unit)
    name = f"{plain_name(site)}.service"
    return (
        f"sudo cp {shlex.quote(str(folder / UNIT))} /etc/systemd/system/{name}\n"
        f"sudo systemctl daemon-reload && sudo systemctl enable --now {name}"
    )


def _keep_proxy(folder: Path) -> str:
    """The unit's line that gives the service this shell's proxy, which may hold a password."""
    names = [name for name in os.environ if re.fullmatch("(?i)(https?|all|no)_proxy", name)]
    values = {name: re.sub(r'["\\`$]', r"\\\g<0>", os.environ[name]) for name in sorted(names)}
    if not values:
        return ""
    path = folder / PROXY_VARIABLES
    write_secret(path, "".join(f'{name}="{value}"\n' for name, value in values.items()).encode())
    return "EnvironmentFile=" + re.sub(r"[][*?\\]", r"\\\g<0>", str(path)).replace("%", "%%") + "\n"
