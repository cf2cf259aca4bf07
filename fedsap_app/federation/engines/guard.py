"""Usage: guard.py SCRATCH_FOLDER COMMAND...

Runs the command until standard input closes, then ends every process below it and removes the
folder. The pipe closes however the launcher dies, SIGKILL included. Start it in its own session.
"""

import contextlib
import ctypes
import os
import shutil
import subprocess
import sys
import threading

import psutil

PR_SET_CHILD_SUBREAPER = 36


def descendants() -> set[psutil.Process]:
    """Our children, and those of our session whose parent has already gone."""
    me = psutil.Process()
    found = set(me.children(recursive=True))
    for process in psutil.process_iter():
        with contextlib.suppress(OSError):
            if process != me and os.getsid(process.pid) == me.pid:
                found.add(process)
    return found


def end_descendants() -> None:
    """Kill every process below this one. Checkpoints are atomic, so none needs a gentle stop."""
    while True:
        living = []
        for process in descendants():
            with contextlib.suppress(psutil.NoSuchProcess):
                if process.status() != psutil.STATUS_ZOMBIE:
                    process.kill()
                    living.append(process)
        if not living:
            break
        psutil.wait_procs(living, timeout=0.05)
    with contextlib.suppress(ChildProcessError):
        while True:
            os.wait()


def main(scratch: str, command: list[str]) -> None:
    if sys.platform == "linux":  # Adopt orphans: a container's first process may never reap them.
        ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    child = subprocess.Popen(command, stdin=subprocess.DEVNULL)
    leaving = threading.Event()

    def end_with_child() -> None:
        child.wait()
        if not leaving.is_set():
            end_descendants()
            shutil.rmtree(scratch, ignore_errors=True)
            os._exit(1)

    threading.Thread(target=end_with_child, daemon=True).start()
    sys.stdin.buffer.read()
    leaving.set()
    end_descendants()
    shutil.rmtree(scratch, ignore_errors=True)


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2:])
