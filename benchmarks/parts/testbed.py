"""A real federation on this machine, started from what `fedsap deploy init` wrote."""

import contextlib
import os
import subprocess
import time
from pathlib import Path

import numpy as np
import psutil
import yaml
from parts.common import FEDSAP
from PIL import Image
from sklearn.datasets import load_digits

from fedsap_app.common.machine import free_port
from fedsap_app.federation.flower.environments import flower_environment

CLASSES = "data.classes=0,1,2,3,4,5,6,7,8,9"
NODE, WORKER = "fedsap_app.deploy.node", "fedsap_app.deploy.worker"
SUPERLINK = "fedsap_app.federation.flower.superlink"


def wait_for(condition, what, seconds=600):
    give_up = time.monotonic() + seconds
    while not (found := condition()):
        if time.monotonic() > give_up:
            raise SystemExit(f"FAILED: waited {seconds} seconds for {what}")
        time.sleep(0.1)
    return found


class Testbed(contextlib.ExitStack):
    """`prefix(machine)` is put before each of that machine's commands."""

    def __init__(self, root, sites, host="127.0.0.1", prefix=lambda machine: [], environment=None):
        super().__init__()
        self.root, self.sites, self.prefix = Path(root).resolve(), sites, prefix
        self.server = self.root / "server"
        self.machines, self.environment = (
            {},
            flower_environment() | {"FLWR_LOG_LEVEL": "INFO"} | (environment or {}),
        )
        options = ["--host", host, "--sites", ",".join(sites), "--out", self.root]
        options += ["--port", str(free_port()), "--control-port", str(free_port())]
        subprocess.run(
            [*FEDSAP, "deploy", "init", *options],
            check=True,
            capture_output=True,
            env=self.environment,
            cwd=self.root.parent,
        )
        digits = load_digits()
        for index, (pixels, label) in enumerate(zip(digits.images, digits.target, strict=True)):
            number = index % len(sites)
            if (label - 3 * number) % 10 < 6:
                folder = self.site(sites[number]) / "data" / str(label)
                folder.mkdir(parents=True, exist_ok=True)
                Image.fromarray((pixels * 15).astype(np.uint8)).save(folder / f"{index}.png")

    def site(self, name):
        return self.root / "sites" / name

    def set_policy(self, name, policy):
        path = self.site(name) / "site.yaml"
        path.write_text(yaml.safe_dump(yaml.safe_load(path.read_text()) | {"policy": policy}))

    def start(self, site_environment=lambda name: {}):
        self.machines["server"] = self._spawn("server", [self.server / "start.sh"], "server", {})
        self._wait_until("server", "ready")
        for name in self.sites:
            command = [self.site(name) / "start.sh"]
            self.machines[name] = self._spawn(name, command, name, site_environment(name))
        for name in self.sites:
            self._wait_until(name, "SuperNode ID")

    def _wait_until(self, machine, words):
        process = self.machines[machine]
        wait_for(lambda: words in self.log(machine) or process.poll() is not None, machine)
        if process.poll() is not None:
            raise SystemExit(f"FAILED: {self.log(machine)[-800:]}")

    def operate(self, log, *command):
        """Start an operator's command on the server."""
        return self._spawn("server", command, log, {"FLWR_HOME": str(self.server / "operator")})

    def log(self, name):
        return (self.root / f"{name}.log").read_text()

    def processes(self, machine, program):
        found = []
        for process in self.machines[machine].children(recursive=True):
            with contextlib.suppress(psutil.Error):
                if {program, f"{program}:"} & {
                    Path(w).name for w in " ".join(process.cmdline()).split()[:4]
                }:
                    found.append(process)
        return found

    def _spawn(self, machine, command, log, environment):
        with (self.root / f"{log}.log").open("w") as output:
            process = psutil.Popen(
                [*self.prefix(machine), *map(os.fspath, command)],
                env=self.environment | environment,
                cwd=self.root,
                stdout=output,
                stderr=output,
            )
        self.callback(lambda: process.poll() is None and (process.terminate(), process.wait(60)))
        return process
