"""Keeping a machine's programs running until it is told to stop."""

import contextlib
import ctypes
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

STOP_SECONDS = 8.0
TICK_SECONDS = 0.25
PR_SET_PDEATHSIG = 1


def spawn(
    command: Sequence[str], environment: Mapping[str, str], folder: Path, quiet: bool = False
) -> subprocess.Popen[bytes]:
    """Start a command in a process group of its own.

    It is told to end if this process is killed.
    """
    prctl = ctypes.CDLL(None).prctl if sys.platform == "linux" else None
    return subprocess.Popen(
        command,
        env=environment,
        cwd=folder,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL if quiet else None,
        stderr=subprocess.DEVNULL if quiet else None,
        process_group=0,
        preexec_fn=(lambda: prctl(PR_SET_PDEATHSIG, signal.SIGTERM, 0, 0, 0)) if prctl else None,
    )


def end(process: subprocess.Popen[bytes], seconds: float = STOP_SECONDS) -> None:
    """End a process and its helpers, which would otherwise keep its port or its locks."""
    process.terminate()
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(seconds)
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


@dataclass
class Program:
    name: str
    command: Sequence[str]
    environment: Mapping[str, str]
    folder: Path
    process: subprocess.Popen[bytes] | None = None
    started: float = 0.0
    pause: float = 0.0  # Before its next start. It grows while the program keeps ending at once.
    ended: float = 0.0

    @property
    def is_running(self) -> bool:
        return self.process is not None and self.process.poll() is None

    def start(self) -> None:
        """Start it unless it is running, or still has to pause."""
        if self.process is None and time.monotonic() >= self.ended + self.pause:
            self.process = spawn(self.command, self.environment, self.folder)
            self.started = time.monotonic()

    def reap(self) -> int | None:
        """Return its exit status, if it has just ended."""
        if self.process is None or (status := self.process.poll()) is None:
            return None
        self.stop()
        self.ended = time.monotonic()
        keeps_failing = status > 0 and self.ended - self.started < 30
        self.pause = min(2 * self.pause + 1, 30) if keeps_failing else 0
        return status

    def stop(self, seconds: float = STOP_SECONDS) -> None:
        if self.process is not None:
            end(self.process, seconds)
        self.process = None


def tell_of_end(program: Program, status: int) -> None:
    print(f"{program.name} ended with status {status}. Restarting it.", flush=True)


def stop_signal() -> threading.Event:
    """Return an event that SIGINT, SIGTERM and SIGHUP set. Under nohup, SIGHUP stays ignored."""
    stopping = threading.Event()
    for number in signal.SIGINT, signal.SIGTERM, signal.SIGHUP:
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, lambda *_: stopping.set())
    return stopping


def supervise(tend: Callable[[], None], watched: Sequence[Path], stopping: threading.Event) -> None:
    """Call `tend` until a signal comes, or the watched files have been changed."""

    def contents() -> list[bytes | None]:
        return [path.read_bytes() if path.is_file() else None for path in watched]

    before = contents()
    tend()
    while not stopping.wait(TICK_SECONDS):
        if contents() != before:
            while contents() != before and not stopping.is_set():  # Until all are written.
                before = contents()
                stopping.wait(1)
            print("This machine's settings or keys have changed. Starting anew.", flush=True)
            return
        tend()
