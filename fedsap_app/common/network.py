"""Loopback, and keeping proxies away from it."""

import ipaddress
import socket
from collections.abc import Mapping
from contextlib import suppress


def is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    return host.lower() == "localhost"


def direct_to_loopback(environment: Mapping[str, str], *addresses: str) -> dict[str, str]:
    """The variables to set besides. They also cover those HOST:PORT `addresses` on loopback."""
    hosts = [address.rpartition(":")[0].strip("[]") for address in addresses]
    given = environment.get("no_proxy") or environment.get("NO_PROXY") or ""
    names = [*given.split(","), "localhost", "127.0.0.1", "::1", *filter(is_loopback, hosts)]
    names = list(dict.fromkeys(filter(None, map(str.strip, names))))
    return dict.fromkeys(("no_proxy", "NO_PROXY"), "*" if "*" in names else ",".join(names))


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return int(server.getsockname()[1])


def is_listening(port: int, host: str = "127.0.0.1") -> bool:
    with suppress(OSError), socket.create_connection((host, port), timeout=2):
        return True
    return False
