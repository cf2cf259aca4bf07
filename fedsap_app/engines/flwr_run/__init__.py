"""Lets `flwr run . local-simulation` work in a fresh clone.

Flower can take that connection from pyproject.toml, but then rewrites the file and replaces the
user's default connection on every run. Instead, `flwr` imports this package when it checks the
app, just before it looks the connection up. It is added only if it is asked for and missing.
"""

import sys
from pathlib import Path

CONNECTION = "local-simulation"
OPTIONS = {"num-supernodes": 20, "backend": {"client-resources": {"num-cpus": 1, "num-gpus": 0.0}}}

if CONNECTION in sys.argv and "flwr.cli.app" in sys.modules and Path(sys.argv[0]).stem == "flwr":
    from flwr.cli import flower_config

    if CONNECTION not in flower_config.read_flower_config()[0].get("superlink", {}):
        fields = {"address": ":local:", "options": OPTIONS}
        connection = flower_config.parse_superlink_connection(fields, CONNECTION)
        flower_config.write_superlink_connection(connection)
