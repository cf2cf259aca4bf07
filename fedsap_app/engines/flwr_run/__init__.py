"""Lets `flwr run . local-simulation` work in a fresh clone.

Flower can take that connection from pyproject.toml, but then rewrites the file and replaces the
user's default connection on every run. Instead, `flwr` imports this package when it checks the
app, just before it looks the connection up. It is added only if it is asked for and missing.
Unless the user has edited it, it follows whether the machine has a GPU.
"""

import sys
from pathlib import Path

from fedsap_app.common.hardware import WORKERS_PER_GPU, count_gpus

CONNECTION = "local-simulation"
GPU_SHARES = 0.0, 1 / WORKERS_PER_GPU


def _connection(gpu_share: float) -> dict[str, object]:
    backend = {"name": "ray", "client-resources": {"num-cpus": 1, "num-gpus": gpu_share}}
    return {"address": ":local:", "options": {"num-supernodes": 20, "backend": backend}}


if CONNECTION in sys.argv and "flwr.cli.app" in sys.modules and Path(sys.argv[0]).stem == "flwr":
    from flwr.cli import flower_config

    without_gpu, with_gpu = map(_connection, GPU_SHARES)
    wanted, other = (with_gpu, without_gpu) if count_gpus() else (without_gpu, with_gpu)
    if flower_config.read_flower_config()[0].get("superlink", {}).get(CONNECTION, other) == other:
        flower_config.write_superlink_connection(
            flower_config.parse_superlink_connection(wanted, CONNECTION)
        )
