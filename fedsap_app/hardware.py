"""What this machine offers, found without importing torch."""

import math
import os
import shutil
import subprocess
from dataclasses import dataclass

WORKERS_PER_GPU = 4


def count_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def count_gpus() -> int:
    """NVIDIA GPUs that this process may use."""
    program = shutil.which("nvidia-smi")
    if program is None:
        return 0
    listed = subprocess.run([program, "-L"], capture_output=True, text=True, check=False).stdout
    present = sum(line.startswith("GPU ") for line in listed.splitlines())
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is None:
        return present
    return min(present, sum(entry.strip() not in ("", "-1") for entry in visible.split(",")))


def gpu_environment(slot: int, gpus: int) -> dict[str, str]:
    """Our environment, with one of the GPUs visible, in turn by `slot`."""
    if not gpus:
        return dict(os.environ)
    visible = os.environ.get("CUDA_VISIBLE_DEVICES") or ",".join(map(str, range(gpus)))
    return {**os.environ, "CUDA_VISIBLE_DEVICES": visible.split(",")[slot % gpus].strip()}


@dataclass(frozen=True)
class Workers:
    """How Ray's workers divide the machine."""

    count: int
    threads: int
    gpu_share: float

    @classmethod
    def plan(cls, clients: int, threads: int, gpus: int, wanted: int | None = None) -> "Workers":
        count = max(1, count_cores() // threads)
        if gpus:
            count = min(count, gpus * WORKERS_PER_GPU)
        count = min(wanted or count, clients)
        # Rounded down, so that the last worker still fits on its GPU.
        share = math.floor(1000 / math.ceil(count / gpus)) / 1000 if gpus else 0.0
        return cls(count, threads, share)

    def federation_config(self, nodes: int) -> str:
        """The value for `flwr run --federation-config`."""
        return (
            f"num-supernodes={nodes} client-resources-num-cpus={self.threads} "
            f"client-resources-num-gpus={self.gpu_share} "
            f"init-args-num-cpus={self.count * self.threads}"
        )
