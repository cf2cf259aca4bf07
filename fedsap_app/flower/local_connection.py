"""The connection of `flwr run . local-simulation`, supplied in memory.

Flower can take it from pyproject.toml, but then rewrites that file and replaces the user's default
connection on every run. One of the same name in the user's Flower config comes first.
"""

import sys
from pathlib import Path
from typing import Any

from fedsap_app.common.hardware import WORKERS_PER_GPU, count_gpus
from fedsap_app.flower.patching import patch

CONNECTION = "local-simulation"


def supply_if_asked_for() -> None:
    """In the process of `flwr`, before it looks the connection up."""
    if not (CONNECTION in sys.argv and "flwr.cli.app" in sys.modules):
        return
    if Path(sys.argv[0]).stem != "flwr":
        return
    from flwr.cli import flower_config

    resources = {"num-cpus": 1, "num-gpus": bool(count_gpus()) / WORKERS_PER_GPU}
    options = {"num-supernodes": 20, "backend": {"name": "ray", "client-resources": resources}}
    ours = {CONNECTION: {"address": ":local:", "options": options}}

    def with_ours(stored: dict[str, Any], path: Path) -> tuple[dict[str, Any], Path]:
        return stored | {"superlink": ours | stored.get("superlink", {})}, path

    patch(flower_config, "read_flower_config", lambda read: lambda: with_ours(*read()))
