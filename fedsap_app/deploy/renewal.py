"""New keys, certificates and host names. A running machine takes them up by itself."""

import re
import shlex
from pathlib import Path

from cryptography import x509

from fedsap_app.common.errors import InputError
from fedsap_app.common.files import write_atomically, write_secret
from fedsap_app.common.names import folder_name
from fedsap_app.deploy import layout
from fedsap_app.deploy.credentials import Certified, hosts_of, new_authority, new_server, site_keys
from fedsap_app.deploy.folders import listen_address
from fedsap_app.deploy.layout import ServerSettings, read_settings, read_site


def renew_site_key(folder: Path) -> str:
    """The present key serves until the server has the new one. Returns what is left to do."""
    name, (private, public) = folder_name(read_site(folder).site), site_keys()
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
    """The certificate keeps the earlier host names, so that sites can change over one by one."""
    server = read_settings(folder / layout.SERVER_SETTINGS, ServerSettings)
    listen, hosts = listen_address(host or server.host), [host or server.host, server.host]
    authority_key, trusted = folder / layout.AUTHORITY_KEY, folder / layout.AUTHORITY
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
