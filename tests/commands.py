"""Running `fedsap` in a process of its own, without importing PyTorch anew each time."""

import multiprocessing
import os
import subprocess
import sys
import tempfile
from pathlib import Path

FEDSAP = [sys.executable, "-m", "fedsap_app"]
_forks = multiprocessing.get_context("forkserver")
_forks.set_forkserver_preload(
    [
        "fedsap_app.federation.client.handling",
        "fedsap_app.report.page",
        "sklearn.manifold",
        "timm",
        __name__,
    ]
)


def cli(*arguments, cwd=None, env=None):
    """With `env` it starts from nothing, since libraries read theirs when they are imported."""
    words = list(map(str, arguments))
    if env is not None:
        return subprocess.run(
            [*FEDSAP, *words], capture_output=True, text=True, timeout=600, cwd=cwd, env=env
        )
    with tempfile.TemporaryDirectory() as scratch:
        outputs = Path(scratch, "stdout"), Path(scratch, "stderr")
        place = Path(cwd or Path.cwd()).absolute()
        process = _forks.Process(target=_main, args=(words, place, dict(os.environ), outputs))
        process.start()
        process.join(600)
        process.kill()
        return subprocess.CompletedProcess(words, process.exitcode, *map(Path.read_text, outputs))


def _main(words, cwd, environment, outputs):
    from fedsap_app.cli import main

    for number, path in enumerate(outputs, 1):
        os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT), number)
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(cwd)
    sys.argv = ["fedsap", *words]
    main()
