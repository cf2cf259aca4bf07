"""How Flower and Ray are started and adapted: their environments, routes and patches."""

import os
import secrets
import sys
import sysconfig
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from fedsap_app.common.errors import RunError
from fedsap_app.common.machine import proxy_variables
from fedsap_app.data.cache import cache_root

NODE_ROUTES = (
    "activate-node",
    "deactivate-node",
    "send-node-heartbeat",
    "pull-messages",
    "push-messages",
    "pull-object",
    "push-object",
    "confirm-message-received",
    "get-run",
    "get-fab",
)
LARGE_ROUTES = ("push-messages", "push-object")  # Flower cuts arrays into parts of 5 MiB.
ADMIT = "/fedsap/admit"  # On the SuperLink: whether a request's headers are a registered node's.
OWN_RAY = "local"  # The address by which Ray is told to start anew.


def patch(owner: object, name: str, make: Callable[[Any], object]) -> None:
    """Replace an attribute with what `make` makes of it. Plain assignment would miss a rename."""
    if not hasattr(owner, name):
        raise RunError(
            f"{getattr(owner, '__name__', type(owner).__name__)} has no {name}, so this is not the "
            "version of Flower or Ray that FedSAP needs. Install FedSAP again."
        )
    setattr(owner, name, make(getattr(owner, name)))


def flower_environment() -> dict[str, str]:
    """Our environment with Flower's telemetry off, and its programs on the path."""
    path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ.get("PATH", "")])
    quiet = {"FLWR_TELEMETRY_ENABLED": "0", "FLWR_DISABLE_UPDATE_CHECK": "1"}
    own = {"PATH": path, "PYTHONUNBUFFERED": "1"}
    return {**os.environ, **quiet, **proxy_variables(os.environ), **own}


def offline_environment(home: Path) -> dict[str, str]:
    """An environment in which Flower and Ray keep to `home` and to the loopback address."""
    # Without a cluster file in HOME, Ray asks cloud metadata addresses who hosts it.
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    caches = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    environment = flower_environment()
    environment.setdefault("HF_HOME", str(caches / "huggingface"))
    environment.setdefault("PYTHONUSERBASE", str(sysconfig.get_config_var("userbase")))
    return environment | {
        "HOME": str(home),
        "FLWR_HOME": str(home / "flwr"),
        "FEDSAP_CACHE": str(cache_root()),
        "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_worker_niceness": "0",  # At Ray's default of 15, any other busy process starves a run.
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    }


@contextmanager
def applied(environment: Mapping[str, str]) -> Iterator[None]:
    """Set these variables for a while.

    Flower's HTTP clients read their proxy when they are made.
    """
    before = dict(os.environ)
    os.environ.update(environment)
    try:
        yield
    finally:
        for name in os.environ.keys() - before.keys():
            del os.environ[name]
        os.environ.update(before)


def private_ray() -> dict[str, str]:
    """The variables for that. Whoever can reach Ray's ports can otherwise run any code."""
    return {
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Despite its name, this confines it to loopback.
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        "RAY_USAGE_STATS_ENABLED": "0",
    }


def drop_dashboard_and_autoscaler() -> None:
    """Keep Ray from starting two processes that slow its start. It has no setting for that."""
    from ray._private.node import Node

    for starter in "start_api_server", "start_monitor":
        patch(Node, starter, lambda _: lambda *_, **__: None)


def confine_flowers_ray() -> None:
    """Keep the Ray that `flwr run` starts private.

    Under `flwr run`, Flower loads the ClientApp just before it imports and starts Ray. A user who
    names a cluster, or has set one of the variables, keeps that choice.
    """
    is_local = os.environ.get("RAY_ADDRESS", OWN_RAY) == OWN_RAY
    if Path(sys.argv[0]).stem == "flwr-simulation" and is_local:
        for name, value in private_ray().items():
            os.environ.setdefault(name, value)
