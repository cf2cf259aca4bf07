"""Keeping a machine's programs running until it is told to stop."""

import contextlib
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

import psutil

RESTART_SECONDS = 5.0
STOP_SECONDS = 8.0


@dataclass
class Program:
    command: Callable[[], list[str]]
    environment: Mapping[str, str]
    folder: Path
    process: subprocess.Popen[bytes] | None = None
    start_after: float = 0.0
    helpers: tuple[psutil.Process, ...] = ()

    def tend(self) -> None:
        if self.process is None:
            if time.monotonic() >= self.start_after:
                self.process = subprocess.Popen(
                    self.command(), env=self.environment, cwd=self.folder, stdin=subprocess.DEVNULL
                )
        elif self.process.poll() is None:
            with contextlib.suppress(psutil.NoSuchProcess):
                self.helpers = tuple(psutil.Process(self.process.pid).children(recursive=True))
        else:
            name, status = Path(self.command()[0]).name, self.process.returncode
            print(f"{name} ended with status {status}. Restarting it.", flush=True)
            self.stop()
            self.start_after = time.monotonic() + RESTART_SECONDS

    def stop(self) -> None:
        """End the program, and the helpers that would otherwise keep its port or its locks."""
        if self.process is not None:
            self.process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.process.wait(STOP_SECONDS)
            self.process.kill()
            self.process.wait()
        for helper in self.helpers:
            with contextlib.suppress(psutil.NoSuchProcess):
                helper.kill()
        self.process, self.helpers = None, ()


def supervise(programs: list[Program], chore: Callable[[], None] = lambda: None) -> None:
    """Run until SIGINT or SIGTERM, doing `chore` about once a second."""
    stopping = threading.Event()
    for number in signal.SIGINT, signal.SIGTERM:
        signal.signal(number, lambda *_: stopping.set())
    try:
        while not stopping.is_set():
            for program in programs:
                program.tend()
            chore()
            stopping.wait(1)
    finally:
        for program in programs:
            program.stop()
