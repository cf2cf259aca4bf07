"""Writing one folder for each machine, and renewing the keys and certificates in it."""

import getpass
import hashlib
import ipaddress
import os
import re
import shlex
import shutil
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import unquote

from cryptography import x509

from fedsap_app.common.errors import InputError
from fedsap_app.common.files import private_folder, shipped, write_atomically, write_secret
from fedsap_app.common.names import KEY_FILES, REMOVED_KEYS, fold, folder_name, tidy
from fedsap_app.deploy import layout
from fedsap_app.deploy.credentials import Certified, hosts_of, new_authority, new_server, site_keys
from fedsap_app.deploy.gateway import nginx_config
from fedsap_app.deploy.layout import (
    PROXY_VARIABLES,
    ServerSettings,
    SiteSettings,
    read_settings,
    read_site,
    to_yaml,
)
from fedsap_app.models.weights import Weights, locate_weights
from fedsap_app.privacy.policy import Policy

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
    """Write the files that start a site, or else the server. They hold no path of this machine."""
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
    """Return a name that Compose and systemd take, and that no other site has."""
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


def init(
    host: str,
    sites: Sequence[str],
    out: Path,
    port: int,
    control_port: int,
    models: Sequence[str],
    own_keys: bool = False,
) -> None:
    """Write the folders of a new federation.

    `models` are encoders to bundle, each as NAME or NAME=LOCAL_WEIGHTS.
    """
    if out.exists() and (out.is_file() or any(out.iterdir())):
        raise InputError(
            f"{out} already exists, and its keys are never overwritten. Choose another --out, or "
            f"extend it with: fedsap deploy add-site {out} NAME"
        )
    if port == control_port:
        raise InputError(f"--port and --control-port are both {port}. Change one.")
    server = ServerSettings(
        host=host, port=port, listen=listen_address(host), control_port=control_port
    )
    names = _checked_names(sites, taken=[])
    bundles = dict(map(_bundle, models))
    authority = new_authority()
    credentials = new_server([host], authority)
    out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=out.parent) as scratch:
        root = Path(scratch) / "new"
        folder = root / "server"
        write_atomically(folder / layout.SERVER_SETTINGS, to_yaml(server))
        write_atomically(folder / layout.AUTHORITY, authority.certificate)
        write_atomically(folder / layout.SERVER_CERTIFICATE, credentials.certificate)
        write_secret(folder / layout.SERVER_KEY, credentials.key)
        write_secret(folder / layout.AUTHORITY_KEY, authority.key)
        write_atomically(folder / "nginx.conf", nginx_config(server))
        write_starters(folder, None)
        for name, weights in bundles.items():
            weights.copy_to(folder / layout.WEIGHTS / folder_name(name))
        for name in names:
            add_site(root, name, own_keys)
        root.replace(out)


def add_site(root: Path, name: str, own_key: bool = False) -> Path:
    """Write one more site's folder, and its public key into the other folders that are here.

    With `own_key` it has none yet: the site makes its own.
    """
    server_folder = root / "server"
    if not (server_folder / layout.SERVER_SETTINGS).is_file():
        raise InputError(f"{root} has no server/ folder. Give the --out of `fedsap deploy init`.")
    server = read_settings(server_folder / layout.SERVER_SETTINGS, ServerSettings)
    keys = server_folder / layout.PUBLIC_KEYS
    others = list(root.glob("sites/*/"))
    taken = [key.stem for key in keys.glob(KEY_FILES)]
    (name,) = _checked_names([name], taken)
    folder = root / "sites" / name
    if folder.exists():
        raise InputError(f"{folder} already exists. For a new key, use `fedsap deploy renew`.")
    bundled = [unquote(path.name) for path in sorted(server_folder.glob(f"{layout.WEIGHTS}/*"))]
    policy = Policy(models=tuple(dict.fromkeys([*Policy().models, *bundled])))
    removed = (key.stem for key in server_folder.glob(f"{REMOVED_KEYS}/{KEY_FILES}"))
    number = len({*taken, *removed, *(other.name for other in others)})
    site = SiteSettings(site=name, server=server.address, number=number, policy=policy)
    private_folder(folder)
    write_atomically(folder / layout.SITE_SETTINGS, to_yaml(site))
    shutil.copyfile(server_folder / layout.AUTHORITY, folder / layout.AUTHORITY)
    write_starters(folder, name)
    if (server_folder / layout.WEIGHTS).is_dir():
        shutil.copytree(server_folder / layout.WEIGHTS, folder / layout.WEIGHTS)
    keys.mkdir(exist_ok=True)
    shutil.copytree(keys, folder / layout.PEERS)
    if not own_key:
        private, public = site_keys()
        write_secret(folder / layout.SITE_KEY, private)
        for place in keys, *(other / layout.PEERS for other in others):
            write_atomically(place / f"{name}.pub", public)
    return folder


def make_key(folder: Path, replace: bool) -> Path:
    """Make a site's key at the site, so that nobody else holds it.

    Returns the public one's path.
    """
    name = layout.read_site(folder).site
    key = folder / layout.SITE_KEY
    public_key = folder / f"{folder_name(name)}.pub"
    if key.exists() and not replace:
        raise InputError(f"{key} exists. To put a new key in its place, add --replace.")
    private, public = site_keys()
    write_atomically(public_key, public)
    write_secret(key, private)
    return public_key


def listen_address(host: str) -> str:
    """Return the address to listen on. A federation on one machine stays on loopback."""
    try:
        number = ipaddress.ip_address("127.0.0.1" if host == "localhost" else host)
    except ValueError:
        if not re.fullmatch(r"[A-Za-z0-9]([A-Za-z0-9.-]{0,251}[A-Za-z0-9])?", host):
            raise InputError(
                f"--host {host!r} must be the server's name or address alone, such as "
                "fl.example.org. A port goes in --port."
            ) from None
        return "0.0.0.0"
    return str(number) if number.is_loopback else "::" if number.version == 6 else "0.0.0.0"


def _checked_names(names: Sequence[str], taken: Sequence[str]) -> list[str]:
    seen = {fold(name) for name in taken}
    for name in map(tidy, names):
        if not re.fullmatch(r"\w([\w .-]{0,62}\w)?", name):
            raise InputError(
                f"{name!r} cannot name a site. Use up to 64 letters and digits, with spaces, dots "
                "or hyphens between them."
            )
        if fold(name) in seen:
            raise InputError(f"There is already a site named {name}. Give each site its own name.")
        seen.add(fold(name))
    return [tidy(name) for name in names]


def _bundle(model: str) -> tuple[str, Weights]:
    name, _, local = model.partition("=")
    weights = locate_weights(name, local or None)
    if weights is None:
        raise InputError(
            f"--weights {name} is not a pretrained model. Give timm/NAME, hf/NAME or NAME=RUN_DIR."
        )
    return name, weights


def renew_site_key(folder: Path) -> str:
    """Make a site's next key.

    The present key serves until the server has the new one. Returns what is left to do.
    """
    name = folder_name(read_site(folder).site)
    (private, public) = site_keys()
    write_secret(folder / layout.NEXT_KEY, private)
    write_atomically(folder / f"{name}.pub", public)
    root = folder.parent.parent
    if not (root / "server" / layout.PUBLIC_KEYS / f"{name}.pub").is_file():
        return (
            f"Have {folder / name}.pub copied into the server's keys/ folder, and for secure sums "
            "into each other site's peers/. This site changes over once the server has it."
        )
    for place in root / "server" / layout.PUBLIC_KEYS, *root.glob(f"sites/*/{layout.PEERS}/"):
        if place.parent != folder:
            write_atomically(place / f"{name}.pub", public)
    return (
        f"The folders in {root} have the new key. If the machines run from copies, take "
        f"{layout.NEXT_KEY} to the site, and then {name}.pub to the server's keys/ and to peers/."
    )


def move_site(folder: Path, host: str) -> str:
    listen_address(host)
    address = layout.address(host, int(read_site(folder).server.rpartition(":")[2]))
    _set(folder / layout.SITE_SETTINGS, "server", address)
    return f"This site now connects to {address}."


def renew_server(folder: Path, host: str | None, replace_authority: bool) -> str:
    """Give the server a new certificate.

    The certificate keeps the earlier host names, so that sites can change over one by one.
    """
    server = read_settings(folder / layout.SERVER_SETTINGS, ServerSettings)
    listen = listen_address(host or server.host)
    hosts = [host or server.host, server.host]
    authority_key = folder / layout.AUTHORITY_KEY
    trusted = folder / layout.AUTHORITY
    if not (replace_authority or authority_key.exists()):
        raise InputError(
            f"There is no {authority_key}, which signs certificates. Put it back, or add "
            f"--new-authority, after which every site needs the new {layout.AUTHORITY}."
        )
    try:
        if replace_authority:
            authority = new_authority()
        else:
            authority = Certified(trusted.read_bytes(), authority_key.read_bytes())
            present = (folder / layout.SERVER_CERTIFICATE).read_bytes()
            hosts += hosts_of(x509.load_pem_x509_certificate(present))
        renewed = new_server(hosts, authority)
    except ValueError:
        raise InputError(
            f"{authority_key} or a certificate beside it is damaged. Restore it, or add "
            "--new-authority."
        ) from None
    write_secret(folder / layout.SERVER_KEY, renewed.key)
    write_atomically(folder / layout.SERVER_CERTIFICATE, renewed.certificate)
    sites = [path.parent for path in folder.parent.glob(f"sites/*/{layout.SITE_SETTINGS}")]
    lines = [f"{folder} has a new certificate."]
    if replace_authority:
        write_secret(authority_key, authority.key)
        for place in folder, *sites:
            write_atomically(place / layout.AUTHORITY, authority.certificate)
        lines.append(f"Copy {trusted} into every site's folder, and start the site again.")
    if host and host != server.host:
        _set(folder / layout.SERVER_SETTINGS, "host", host)
        if server.listen == listen_address(server.host):  # Not the operator's own choice.
            _set(folder / layout.SERVER_SETTINGS, "listen", listen)
        for site in sites:
            move_site(site, host)
        lines.append(f"At each site, run: fedsap deploy renew FOLDER --host {shlex.quote(host)}")
    return "\n".join(lines if len(lines) > 1 else [*lines, "The sites need nothing."])


def _set(path: Path, key: str, value: str) -> None:
    """Change one line, and keep the owner's comments."""
    line = rf"(?m)^(\ufeff?{key}[ \t]*:[ \t]*)[^#\s]+"
    text = path.read_bytes().decode(errors="surrogateescape")
    changed, count = re.subn(line, rf'\1"{value}"', text)
    if count != 1:
        raise InputError(f"Cannot find the line `{key}:` in {path}. Set it to {value} yourself.")
    write_atomically(path, changed.encode(errors="surrogateescape"))
