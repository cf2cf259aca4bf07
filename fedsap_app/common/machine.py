"""What this machine offers, found without importing torch: cores, memory, GPUs and the network."""

import atexit
import ctypes
import errno
import gc
import ipaddress
import math
import os
import platform
import re
import shutil
import socket
import subprocess
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

import psutil

from fedsap_app.common.errors import counted

# How many new objects start a garbage collection.
USUAL_COLLECTION = gc.get_threshold()[0]
RARE_COLLECTION = 200_000

WORKERS_PER_GPU = 4
STACKS_ANYWHERE = 2  # In a round, where `threads` is set: the numbers must not depend on the cores.
MOST_THREADS = 8  # Small batches keep no more busy.
WORKER_BYTES = 10**9  # PyTorch, resident images and a ResNet-18 in training.
CUDA_WORKER_BYTES = 2 * 10**9
RESERVED_BYTES = 2 * 10**9  # The server, Flower and Ray.
OLDEST_CARD, BLACKWELL = 5.0, 10.0  # Compute capabilities. The CUDA 12.6 build lies between.
CGROUP = Path("/sys/fs/cgroup")
DISK_ERRORS = (errno.EACCES, errno.EROFS, errno.ENOSPC, errno.EDQUOT, errno.ENOTDIR, errno.EEXIST)


def count_cores() -> int:
    """Count the cores that this process may use, within its container's quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    quota, period = _limit("cpu.max") or (cores or 1, 1)
    return min(cores or 1, math.ceil(quota / period))


def total_memory() -> int:
    return min([psutil.virtual_memory().total, *_limit("memory.max")])


def _limit(name: str) -> list[int]:
    words = (CGROUP / name).read_text().split() if (CGROUP / name).is_file() else []
    return [] if "max" in words else [int(word) for word in words]


def choose_threads(participants: int) -> int:
    """Threads for each client: one, unless there are more cores than clients that can run at once.

    Rounding depends on it, so it is the same for every engine and number of workers.
    """
    cores = count_cores()
    return min(MOST_THREADS, cores // min(cores, participants, _workers_that_fit(WORKER_BYTES)))


def _workers_that_fit(each: int) -> int:
    return max(1, (total_memory() - RESERVED_BYTES) // each)


@cache
def keep_freed_memory() -> None:
    """Have glibc reuse freed buffers of up to 32 MB, where it would hand them back to the system.

    Each client frees and allocates the same megabytes, and would pay for every page again.
    """
    if platform.libc_ver()[0] == "glibc":
        trim_threshold = -1
        mmap_threshold = -3
        ctypes.CDLL(None).mallopt(mmap_threshold, 32 * 2**20)
        ctypes.CDLL(None).mallopt(trim_threshold, 256 * 2**20)


def collect_garbage_rarely() -> None:
    """Make the garbage collector run seldom until a run opens, in a process of our own.

    Importing PyTorch makes a million objects that never go. Searching them for cycles, as they come
    and again at the exit, takes as long as the import.
    """
    gc.set_threshold(RARE_COLLECTION)
    atexit.register(gc.freeze)


def collect_garbage_as_usual() -> None:
    """End `collect_garbage_rarely`, and leave what was imported out of later collections.

    Flower's records refer to themselves, so only the collector frees the arrays of a message.
    """
    if gc.get_threshold()[0] == RARE_COLLECTION:
        gc.freeze()
        gc.set_threshold(USUAL_COLLECTION)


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


@dataclass(frozen=True)
class Gpu:
    name: str
    driver: int
    capability: float | None  # Drivers before 510 do not say.


def describe_gpu(index: int) -> Gpu | None:
    """Describe one of the GPUs that this process may use."""
    if index >= count_gpus():
        return None
    which = gpu_environment(index, count_gpus())["CUDA_VISIBLE_DEVICES"]

    def ask(field: str) -> str:
        command = ["nvidia-smi", "-i", which, f"--query-gpu={field}", "--format=csv,noheader"]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        return "" if done.returncode else done.stdout.strip()

    driver = ask("driver_version").partition(".")[0]
    capability = ask("compute_cap")
    is_number = capability.replace(".", "", 1).isdecimal()
    number = int(driver) if driver.isdecimal() else 0
    return Gpu(ask("name") or "the GPU", number, float(capability) if is_number else None)


def cuda_remedy(gpu: Gpu | None, build: str | None) -> str:
    """Say how to make PyTorch work with this GPU.

    `build` is the CUDA version that PyTorch was built for.
    """
    versions = (f"{name}=={version(name).partition('+')[0]}" for name in ("torch", "torchvision"))
    reinstall = f"pip install --force-reinstall {' '.join(versions)}"
    if build is None:
        return f"This PyTorch is a CPU build. Run: {reinstall}"
    capability, driver = (gpu.capability or 0, gpu.driver) if gpu else (0, 0)
    older = f"{reinstall} --index-url https://download.pytorch.org/whl/cu126"
    is_13 = int(build.partition(".")[0]) >= 13
    if 0 < capability < OLDEST_CARD:
        return "No build of this PyTorch supports a card before Maxwell. Set device=cpu."
    if is_13 and 0 < capability < 7.5:
        return f"Its CUDA {build} build needs a Turing card or newer. For this one, run: {older}"
    least = 580 if is_13 else 525
    if 0 < driver < least:
        other = f", or run: {older}" if driver >= 525 and capability < BLACKWELL else "."
        return f"Its CUDA {build} build needs driver {least}, not {driver}. Install that{other}"
    if not is_13 and capability >= BLACKWELL:
        return f"Its CUDA {build} build is too old for this card. With driver 580, run: {reinstall}"
    return "See with nvidia-smi whether the GPU is free and healthy."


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
    gpus: int = 0  # On this machine.

    @classmethod
    def plan(cls, clients: int, threads: int, gpus: int, wanted: int | None = None) -> "Workers":
        count = max(1, count_cores() // threads)
        count = min(count, _workers_that_fit(CUDA_WORKER_BYTES if gpus else WORKER_BYTES))
        if gpus:
            count = min(count, gpus * WORKERS_PER_GPU)
        count = min(wanted or count, clients)
        # Rounded down, so that the last worker still fits on its GPU.
        share = math.floor(1000 / math.ceil(count / gpus)) / 1000 if gpus else 0.0
        return cls(count, threads, share, gpus)

    @property
    def cores(self) -> int:
        return self.count * self.threads

    def federation_config(self, nodes: int) -> str:
        """The value for `flwr run --federation-config`."""
        return (
            f"num-supernodes={nodes} client-resources-num-cpus={self.threads} "
            f"client-resources-num-gpus={self.gpu_share} init-args-num-cpus={self.cores}"
        )

    def explain(self) -> str:
        sharing = f", sharing {counted(self.gpus, 'GPU')}" if self.gpus else ""
        machine = f"{counted(count_cores(), 'core')} and {total_memory() / 1e9:.0f} GB"
        return f"workers={self.count} and threads={self.threads}{sharing}, on {machine}"


def is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    return host.lower() == "localhost"


def proxy_variables(environment: Mapping[str, str], *addresses: str) -> dict[str, str]:
    """Return the variables that keep loopback, and any such HOST:PORT `addresses`, off a proxy.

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
