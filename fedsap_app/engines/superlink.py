"""A private SuperLink for one simulation, which stays on this machine and ends with its caller."""

import os
import socket
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from fedsap_app.common.errors import RunError
from fedsap_app.common.files import PACKAGE
from fedsap_app.config.plugins import search_path
from fedsap_app.data.cache import cache_root

CONNECTION = "fedsap"
START_SECONDS = 120
LONGEST_SOCKET_FOLDER = 20  # Ray adds some 85 characters, and a socket's path holds 107.


def flower_environment() -> dict[str, str]:
    """Our environment with Flower's telemetry off, and its programs on the path."""
    path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ.get("PATH", "")])
    quiet = {"FLWR_TELEMETRY_ENABLED": "0", "FLWR_DISABLE_UPDATE_CHECK": "1"}
    return {**os.environ, **quiet, "PATH": path, "PYTHONUNBUFFERED": "1"}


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


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return int(server.getsockname()[1])


def is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextmanager
def private_superlink(
    ray_address: str | None = None, plugins: bool = False
) -> Iterator[dict[str, str]]:
    """Yield the environment in which `flwr` reaches it as `CONNECTION`."""
    short = len(tempfile.gettempdir()) <= LONGEST_SOCKET_FOLDER
    home = Path(tempfile.mkdtemp(prefix="fedsap-", dir=None if short else "/tmp"))
    port = free_port()
    environment = offline_environment(home) | {"RAY_TMPDIR": str(home), "RAY_ADDRESS": "local"}
    if ray_address:
        environment["RAY_ADDRESS"] = ray_address
        del environment["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"]  # It confines Ray to loopback.
        environment |= {k: v for k, v in os.environ.items() if k.startswith("RAY_ENABLE_")}
    environment |= search_path() if plugins else {}
    (home / "flwr").mkdir()
    (home / "flwr" / "config.toml").write_text(
        f'[superlink]\ndefault = "{CONNECTION}"\n\n'
        f'[superlink.{CONNECTION}]\naddress = "127.0.0.1:{port}"\ninsecure = true\n'
    )
    command = ["flower-superlink", "--insecure", "--simulation", "--host", "127.0.0.1"]
    command += ["--port", str(port), "--disable-runtime-dependency-installation"]
    log = home / "superlink.log"
    with log.open("wb") as output:
        guard = subprocess.Popen(
            [sys.executable, "-P", str(PACKAGE / "engines" / "guard.py"), str(home), *command],
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            cwd=home,
            env=environment,
            start_new_session=True,
        )
    try:
        give_up = time.monotonic() + START_SECONDS
        while not is_listening(port):
            if guard.poll() is not None or time.monotonic() > give_up:
                tail = log.read_text(errors="replace")[-2000:] if log.exists() else ""
                raise RunError(f"Flower's SuperLink did not start. Try engine=inline.\n{tail}")
            time.sleep(0.05)
        yield environment
    finally:
        guard.communicate()
