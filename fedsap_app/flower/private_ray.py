"""Keeping a Ray that is started for one simulation to this machine, and to this user."""

import os
import secrets
import sys
from pathlib import Path

from fedsap_app.flower.patching import patch

OWN_RAY = "local"  # The address by which Ray is told to start anew.


def private_ray() -> dict[str, str]:
    """The variables for that. Whoever can reach Ray's ports can otherwise run any code."""
    return {
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Despite its name, this confines it to loopback.
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        "RAY_USAGE_STATS_ENABLED": "0",
    }


def drop_dashboard_and_autoscaler() -> None:
    """Each is a process that slows the start, and Ray has no setting to do without them."""
    from ray._private.node import Node

    for starter in "start_api_server", "start_monitor":
        patch(Node, starter, lambda _: lambda *_, **__: None)


def confine_flowers_ray() -> None:
    """Under `flwr run`, Flower loads the ClientApp just before it imports and starts Ray.

    A user who names a cluster, or has set one of the variables, keeps that choice.
    """
    is_local = os.environ.get("RAY_ADDRESS", OWN_RAY) == OWN_RAY
    if Path(sys.argv[0]).stem == "flwr-simulation" and is_local:
        for name, value in private_ray().items():
            os.environ.setdefault(name, value)
