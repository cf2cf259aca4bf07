"""Loopback, proxies, and what to do when the Hub cannot be reached."""

import errno
import ipaddress
import re
import socket
from collections.abc import Mapping
from contextlib import suppress
from importlib.util import find_spec

DISK_ERRORS = (errno.EACCES, errno.EROFS, errno.ENOSPC, errno.EDQUOT, errno.ENOTDIR, errno.EEXIST)


def is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    return host.lower() == "localhost"


def proxy_variables(environment: Mapping[str, str], *addresses: str) -> dict[str, str]:
    """Those to set besides, so that loopback, with any such HOST:PORT `addresses`, is direct.

    Flower's HTTP client cannot be made at all with a kind of proxy that it does not know, or with
    an IPv6 range among the exceptions. So those are blanked.
    """
    hosts = [address.rpartition(":")[0].strip("[]") for address in addresses]
    given = environment.get("no_proxy") or environment.get("NO_PROXY") or ""
    names = [name.strip().strip("[]") for name in given.split(",")]
    names = [name for name in names if name and not re.fullmatch(r"[\w:]*:\w*:\w*/\d+", name)]
    names = [*dict.fromkeys([*names, "localhost", "127.0.0.1", "::1", *filter(is_loopback, hosts)])]
    known = ["http", "https"]
    if find_spec("socksio"):
        known += ["socks5", "socks5h"]
    unusable = {
        name: ""
        for name, value in environment.items()
        if name.lower() in ("http_proxy", "https_proxy", "all_proxy")
        if "://" in value and value.partition("://")[0].lower() not in known
    }
    exceptions = "*" if "*" in names else ",".join(names)
    return unusable | {"no_proxy": exceptions, "NO_PROXY": exceptions}


def hub_remedy(error: BaseException, alternative: str) -> str:
    """What the Hub's client said, and what to do about its real cause."""
    causes = [error]
    while len(causes) < 10 and (cause := causes[-1].__cause__ or causes[-1].__context__):
        causes.append(cause)
    on_disk = [each for each in causes if isinstance(each, OSError) and each.errno in DISK_ERRORS]
    said = " ".join(str((on_disk or causes)[0]).split())[:300].rstrip(".")
    if on_disk:
        return f"{said}. Point HF_HOME at a folder that can be written, or {alternative}."
    if any("proxy" in f"{type(each).__name__} {each}".lower() for each in causes):
        return f"{said}. Mend or unset ALL_PROXY and HTTPS_PROXY, or {alternative}."
    return f"{said}. Check the name and the connection to huggingface.co, or {alternative}."


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return int(server.getsockname()[1])


def is_listening(port: int, host: str = "127.0.0.1") -> bool:
    with suppress(OSError), socket.create_connection((host, port), timeout=2):
        return True
    return False
