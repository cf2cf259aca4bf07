"""The environments in which Flower and Ray are started."""

import os
import sysconfig
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from fedsap_app.common.network import proxy_variables
from fedsap_app.data.cache import cache_root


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
    """For Flower's HTTP clients, which read their proxy from the environment when they are made."""
    before = dict(os.environ)
    os.environ.update(environment)
    try:
        yield
    finally:
        for name in os.environ.keys() - before.keys():
            del os.environ[name]
        os.environ.update(before)
