"""Running a simulation under Ray, in processes that stay on this machine and end with ours."""

import os
import subprocess
import sys
import tempfile
from collections import deque
from pathlib import Path

from pydantic import BaseModel

from fedsap_app.common.errors import InputError, RunError
from fedsap_app.common.events import Failed, Finished, Listener, from_line
from fedsap_app.common.machine import Workers
from fedsap_app.config.plugins import search_path
from fedsap_app.config.schema import Settings
from fedsap_app.federation.flower.environments import offline_environment, private_ray

LONGEST_SOCKET_FOLDER = 20  # Ray adds some 85 characters, and a socket's path holds 107.


class Job(BaseModel):
    settings: Settings
    folder: str
    resume: bool
    workers: Workers
    stacks: int

    def run(self, listener: Listener) -> None:
        short = len(tempfile.gettempdir()) <= LONGEST_SOCKET_FOLDER
        home = Path(tempfile.mkdtemp(prefix="fedsap-", dir=None if short else "/tmp"))
        (home / "job.json").write_text(self.model_dump_json(), encoding="utf-8")
        guard: list[str | Path] = [sys.executable, "-P", Path(__file__).with_name("guard.py"), home]
        others: deque[str] = deque(maxlen=30)
        with subprocess.Popen(
            [
                *guard,
                sys.executable,
                "-P",
                "-m",
                "fedsap_app.federation.engines.ray_run",
                home / "job.json",
            ],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            errors="replace",
            cwd=home,
            env=self._environment(home),
            start_new_session=True,
        ) as process:
            for line in process.stdout or ():
                event = from_line(line.rstrip("\n"))
                if isinstance(event, Finished):
                    return
                if isinstance(event, Failed):
                    raise (InputError if event.bad_input else RunError)(event.text)
                if event:
                    listener(event)
                elif line.strip():
                    others.append(line.rstrip())
        ending = f"The simulation's process ended. `fedsap resume` continues from {self.folder}"
        raise RunError("\n".join([*others, ending]))

    def _environment(self, home: Path) -> dict[str, str]:
        environment = offline_environment(home) | {"RAY_TMPDIR": str(home), "RAY_ADDRESS": "local"}
        environment |= {"RAY_DEDUP_LOGS": "0", "RAY_COLOR_PREFIX": "0"}  # Events are in them.
        environment["RAY_preload_python_modules"] = "fedsap_app.federation.engines.ray_grid"
        if self.settings.ray_address:
            environment["RAY_ADDRESS"] = self.settings.ray_address
            if (token := Path.home() / ".ray" / "auth_token").exists():  # Our HOME hides it.
                environment.setdefault("RAY_AUTH_TOKEN_PATH", str(token))
            del environment["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"]  # It confines Ray to loopback.
            environment |= {k: v for k, v in os.environ.items() if k.startswith("RAY_ENABLE_")}
        else:
            environment |= private_ray()
        return environment | (search_path() if self.settings.plugins else {})
