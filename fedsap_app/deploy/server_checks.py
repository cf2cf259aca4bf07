"""Whether the server can run, and if not, what to do."""

import shlex
import shutil
import socket
import ssl
import subprocess
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path

from cryptography.exceptions import InvalidSignature

from fedsap_app.common.errors import InputError, listing
from fedsap_app.common.files import write_atomically
from fedsap_app.common.names import KEY_FILES
from fedsap_app.deploy import layout
from fedsap_app.deploy.credentials import as_flower_has_it, hosts_of
from fedsap_app.deploy.findings import (
    SET_CLOCK,
    Finding,
    check_disk,
    check_expiry,
    check_files,
    read_certificate,
)
from fedsap_app.deploy.gateway import find_nginx, nginx_command, nginx_config
from fedsap_app.deploy.layout import ServerSettings
from fedsap_app.federation.flower.environments import flower_environment


def check_server(folder: Path, server: ServerSettings, starting: bool) -> Iterator[Finding]:
    if faults := list(
        check_files(folder, layout.SERVER_KEY, layout.SERVER_CERTIFICATE, layout.AUTHORITY)
    ):
        yield from faults
        return
    yield _check_certificate(folder, server)
    if not starting and gateway_answers(folder, server):
        yield Finding("server", f"It is running, and answers on port {server.port}.")
    else:
        yield _check_port(folder, "port", server.listen, server.port)
        yield _check_port(folder, "control-port", "127.0.0.1", server.control_port)
        yield _check_nginx(folder, server)
    yield _check_clock()
    yield _check_keys(folder)
    yield check_disk(folder)


def gateway_answers(folder: Path, server: ServerSettings) -> bool:
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(server.listen, server.listen)
    context = ssl.create_default_context(cafile=folder / layout.AUTHORITY)
    try:
        with socket.create_connection((host, server.port), timeout=2) as plain:
            context.wrap_socket(plain, server_hostname="localhost").close()
    except OSError:
        return False
    return True


def _check_certificate(folder: Path, server: ServerSettings) -> Finding:
    own, authority = (
        read_certificate(folder / name) for name in (layout.SERVER_CERTIFICATE, layout.AUTHORITY)
    )
    assert own and authority
    renew = f"Run: fedsap deploy renew {shlex.quote(str(folder))}"
    try:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(folder / layout.SERVER_CERTIFICATE, folder / layout.SERVER_KEY)
        own.verify_directly_issued_by(authority)
    except (ssl.SSLError, ValueError, InvalidSignature):
        text = (
            f"{layout.SERVER_CERTIFICATE} does not fit {layout.SERVER_KEY} or {layout.AUTHORITY}."
        )
        return Finding("certificate", text, renew, True)
    finding = check_expiry([own, authority], renew)
    if not finding.remedy and server.host.lower() not in map(str.lower, hosts_of(own)):
        return Finding("certificate", f"It is not for {server.host}.", renew)
    return finding


def _check_port(folder: Path, setting: str, host: str, port: int) -> Finding:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        socket.create_server((host, port), family=family).close()
    except OSError as error:
        remedy = f"Stop what is using it, or change {setting} in {folder / layout.SERVER_SETTINGS}."
        return Finding("port", f"Cannot listen on {host}:{port}: {error.strerror}.", remedy, True)
    return Finding("port", f"{layout.address(host, port)} is free.")


def _check_nginx(folder: Path, server: ServerSettings) -> Finding:
    try:
        program = find_nginx(flower_environment()["PATH"])
    except InputError as error:
        return Finding("gateway", "There is no nginx.", str(error), True)
    (folder / layout.WORK).mkdir(exist_ok=True)
    write_atomically(folder / "nginx.conf", nginx_config(server))
    command = [*nginx_command(program, folder), "-t", "-q"]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    if done.returncode:
        text = f"{program} refuses its settings: {' '.join(done.stderr.split())}"
        return Finding("gateway", text, "It needs version 1.15.3 or newer, with SSL.", True)
    return Finding("gateway", f"{program} accepts its settings.")


def _check_clock() -> Finding:
    """The sites' clocks are measured against this one."""
    command = ["timedatectl", "show", "--property=NTPSynchronized", "--value"]
    state = ""
    if shutil.which(command[0]):
        state = subprocess.run(command, capture_output=True, text=True, check=False).stdout.strip()
    text = f"It shows {datetime.now(UTC):%F %T} UTC"
    if state == "no":
        return Finding("clock", f"{text}, and nothing keeps it right.", SET_CLOCK)
    return Finding("clock", f"{text}.")


def _check_keys(folder: Path) -> Finding:
    keys = sorted(folder.glob(f"{layout.PUBLIC_KEYS}/{KEY_FILES}"))
    if bad := [str(key) for key in keys if not as_flower_has_it(key)]:
        return Finding("keys", f"Not a site's public key: {listing(bad)}.", "Copy it again.")
    remedy = "" if keys else f"Copy each site's .pub file into {folder / layout.PUBLIC_KEYS}."
    return Finding(
        "keys", f"Sites that may connect: {listing(key.stem for key in keys) or 'none'}.", remedy
    )
