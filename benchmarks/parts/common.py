"""What the benchmarks share: arguments, resumable runs and result files."""

import argparse
import contextlib
import json
import os
import shutil
import sys
import time
from pathlib import Path
from statistics import fmean, stdev

import psutil

import fedsap_app

RESULTS = Path(__file__).parent.parent / "results"
SEEDS = (0, 1, 2)
FEDSAP = [sys.executable, "-P", "-m", "fedsap_app"]


def arguments(description, *sources):
    parser = argparse.ArgumentParser(description=description)
    for name in sources:
        parser.add_argument(f"--{name}", required=True, help="a data.source")
    parser.add_argument("--work", type=Path, default=Path("runs/benchmarks"))
    return parser


def with_code(checkout):
    """The variables under which `FEDSAP` is that checkout's; None is this one."""
    return {"PYTHONPATH": str(Path(checkout or RESULTS.parent.parent).resolve())}


def summary_of(folder, preset, overrides):
    """Run inline, unless `folder` already holds the finished run."""
    if (folder / "summary.json").exists():
        return json.loads((folder / "summary.json").read_text())
    shutil.rmtree(folder, ignore_errors=True)
    return fedsap_app.run(
        preset,
        {"engine": "inline", "report": False, "threads": 1, **overrides},
        out=folder,
        quiet=True,
    ).summary


def spread(fractions):
    """Per-seed percentages with their mean and standard deviation."""
    values = [round(100 * fraction, 2) for fraction in fractions]
    deviation = round(stdev(values), 2) if len(values) > 1 else None
    return {"mean": round(fmean(values), 2), "sd": deviation, "seeds": values}


def record(name, results, quiet=False):
    """A list is written with an item to a line."""
    text = json.dumps(results, indent=1)
    if isinstance(results, list):
        text = "[\n" + ",\n".join(map(json.dumps, results)) + "\n]"
    RESULTS.mkdir(exist_ok=True)
    (RESULTS / f"{name}.json").write_text(text + "\n")
    if not quiet:
        print(text)


def timed_command(command, cache, log):
    """Wall seconds, and the largest resident memory of any one process below the command, in GB."""
    environment = os.environ | {"FEDSAP_CACHE": str(cache)}
    started, peak = time.monotonic(), 0
    with log.open("w") as output:
        process = psutil.Popen(list(map(str, command)), env=environment, stdout=output)
        while process.poll() is None:
            with contextlib.suppress(psutil.Error):
                family = [process, *process.children(recursive=True)]
                peak = max(peak, *(member.memory_info().rss for member in family))
            time.sleep(0.25)
    if process.returncode:
        raise SystemExit(f"The run failed; see {log}")
    return {"seconds": round(time.monotonic() - started, 1), "peak_gb": round(peak / 1e9, 2)}
