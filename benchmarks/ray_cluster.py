"""Run a simulation on an existing Ray cluster: two nodes on this machine, with a core each.

Each node has a cache of its own, which shows that it did some of the work.
"""

import contextlib
import os
import subprocess
import tempfile
from pathlib import Path

from parts.common import FEDSAP, record

from fedsap_app.common.machine import is_listening
from fedsap_app.federation.flower.environments import offline_environment

NODES = ("head", "second")
SETTINGS = ["clients=6", "rounds=3", "device=cpu", "threads=1", "report=false"]


@contextlib.contextmanager
def two_nodes(home):
    """Yield the address. `ray start` will not join a cluster that is confined to loopback."""
    os.environ.update(offline_environment(home), RAY_TMPDIR=str(home))
    from ray.cluster_utils import Cluster

    cluster, cache = Cluster(), os.environ["FEDSAP_CACHE"]
    try:
        for name in NODES:
            os.environ["FEDSAP_CACHE"] = str(home / name)
            cluster.add_node(num_cpus=1, include_dashboard=False)
        os.environ["FEDSAP_CACHE"] = cache
        yield cluster.address
    finally:
        cluster.shutdown()


def main():
    with tempfile.TemporaryDirectory(dir="/tmp") as scratch:
        home = Path(scratch)
        with two_nodes(home) as address:
            command = [*FEDSAP, "run", *SETTINGS, f"ray-address={address}", "--out", home / "run"]
            subprocess.run(command, check=True)
            survived = is_listening(int(address.rpartition(":")[2]))
        command = [*FEDSAP, "run", *SETTINGS, "engine=inline", "--out", home / "inline"]
        subprocess.run(command, check=True, capture_output=True)
        ours, inline = (
            sorted(home.glob(f"{n}/clients/*/model.safetensors")) for n in ("run", "inline")
        )
        results = {
            "nodes_that_worked": [n for n in NODES if (home / n / "arrays").exists()],
            "models": len(ours),
            "equal_to_inline": [p.read_bytes() for p in ours] == [p.read_bytes() for p in inline],
            "cluster_still_up": survived,
        }
    record("ray-cluster", results)


if __name__ == "__main__":
    main()
