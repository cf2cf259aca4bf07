"""Flower's own simulation, on a SuperLink that ends with the test."""

import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

from fedsap_app.common.machine import free_port, is_listening
from fedsap_app.federation.engines import guard
from fedsap_app.federation.flower.environments import offline_environment
from tests.support import wait_for

CONNECTION = "own"


@contextmanager
def private_superlink():
    """Yield the environment in which `flwr` reaches it as `CONNECTION`."""
    home, port = Path(tempfile.mkdtemp(dir="/tmp")), free_port()
    environment = offline_environment(home) | {"RAY_TMPDIR": str(home), "RAY_ADDRESS": "local"}
    (home / "flwr").mkdir()
    config = f'[superlink.{CONNECTION}]\naddress = "127.0.0.1:{port}"\ninsecure = true\n'
    (home / "flwr/config.toml").write_text(config)
    command = ["flower-superlink", "--insecure", "--simulation", "--host", "127.0.0.1"]
    command = [sys.executable, "-P", guard.__file__, home, *command, "--port", str(port)]
    options = {"cwd": home, "env": environment, "start_new_session": True}
    with subprocess.Popen(command, stdin=subprocess.PIPE, **options):
        wait_for(lambda: is_listening(port))
        yield environment
