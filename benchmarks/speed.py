"""Time FedSAP beside the baseline, on the yardstick and at scale. Use an otherwise idle machine.

A round's time is the median over all rounds but the first. Start-up is the time until the first
round begins. Memory is the peak over the whole tree of processes, with shared pages counted once,
of a reading every five seconds.
"""

import contextlib
import json
import os
import re
import shutil
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path
from statistics import median
from uuid import uuid4

import psutil
from parts.common import FEDSAP, arguments, record, with_code

from fedsap_app.common.machine import count_cores

ROUND = re.compile(r'Round \d+/|\{"round"')


class Watched:
    """Runs a command, noting when each round ends and, `every` so many seconds, its memory."""

    def __init__(self, command, every=5.0, checkout=None):
        self.started, self.memory, self.rounds, self.lines = time.monotonic(), [], [], []
        process = psutil.Popen(
            list(map(str, command)),
            stdout=subprocess.PIPE,
            text=True,
            env=os.environ | with_code(checkout),
        )
        self.done = threading.Event()
        sampler = threading.Thread(target=self._sample, args=(process, every))
        sampler.start()
        for line in process.stdout:
            self.lines.append(line)
            if ROUND.match(line):
                self.rounds.append(time.monotonic())
        self.ended = time.monotonic()
        self.done.set()
        sampler.join()
        if process.wait():
            raise SystemExit("".join(self.lines[-20:]) + f"Failed: {command}")

    def _sample(self, process, every):
        while not self.done.wait(every):
            total = 0
            with contextlib.suppress(psutil.Error):
                for member in [process, *process.children(recursive=True)]:
                    with contextlib.suppress(psutil.Error):
                        total += member.memory_full_info().pss
            self.memory.append((time.monotonic(), total / 1e9))

    def peak(self, after=0, before=float("inf")):
        """None if no reading fell in that time."""
        return max((round(gb, 2) for at, gb in self.memory if after <= at <= before), default=None)

    def figures(self, rows):
        return {
            "seconds_per_round": round(median(row["seconds"] for row in rows[1:]), 3),
            "start_up_seconds": round(self.rounds[0] - self.started - rows[0]["seconds"], 1),
            "closing_seconds": round(self.ended - self.rounds[-1], 1),
            "peak_gb": self.peak(),
        }


def baseline(options, *overrides):
    script = Path(__file__).parent / "parts" / "plain_fedproto.py"
    watched = Watched([sys.executable, script, f"data.source={options.fashion}", *overrides])
    rows = [json.loads(line) for line in watched.lines]
    return watched.figures(rows) | {"accuracy": round(rows[-1]["accuracy"], 4)}


def product(options, *overrides, checkout=None):
    out = options.work / f"speed-{uuid4().hex}"
    settings = [f"data.source={options.fashion}", "report=false", "data.common-per-class=1"]
    watched = Watched(
        [*FEDSAP, "run", "yardstick", *settings, *overrides, "--out", out], checkout=checkout
    )
    rows = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
    figures = watched.figures(rows)
    workers = re.search(r"workers=(\d+)", "".join(watched.lines))
    figures["workers"] = int(workers[1]) if workers else 1
    for part in "seconds", "evaluation_seconds", "snapshot_seconds":  # Means over the clients.
        each = median(row["train"].get(part, 0) for row in rows[1:])
        figures[f"client_{part}"] = round(each, 4)
    figures["accuracy"] = round(rows[-1]["accuracy"]["head"], 4)
    fifths = [watched.rounds[n * (len(rows) - 1) // 5] for n in range(6)]
    figures["peak_gb_by_fifth"] = [watched.peak(*span) for span in pairwise(fifths)]
    shutil.rmtree(out)
    return figures


def against(results, name):
    for figures in results.values():
        ratio = results[name]["seconds_per_round"] / figures["seconds_per_round"]
        figures[f"times_{name}"] = round(ratio, 2)


def yardstick(options):
    """The contenders take three turns, so that the machine's drift shows."""
    return {f"turn {n}": yardstick_turn(options) for n in (1, 2, 3)}


def yardstick_turn(options):
    cpu = "device=cpu", "rounds=4"
    results = {"baseline": baseline(options, *cpu), "ray": product(options, *cpu)}
    if options.before:
        results["before"] = product(options, *cpu, checkout=options.before)
    for figures in list(results.values())[1:]:
        work = figures["client_seconds"] + figures["client_evaluation_seconds"]
        busy = 20 * work / figures["workers"]
        figures["overhead"] = round(figures["seconds_per_round"] / busy - 1, 3)
    against(results, "baseline")
    return results


def side_by_side(options, common, variants):
    """Inline runs at the same time, a core each, so that the machine's drift affects them alike."""
    inline = "device=cpu", "engine=inline", "threads=1", *common
    with ThreadPoolExecutor() as threads:
        runs = threads.map(lambda variant: product(options, *inline, variant), variants)
        results = dict(zip(variants, runs, strict=True))
    against(results, variants[0])
    return results


def separation(options):
    return side_by_side(options, ["rounds=5"], ["method=fedproto", "method=fedsap"])


def together(options):
    short = "rounds=4", "eval-every=9", "model.name=cnn", "data.spread=2"
    return side_by_side(options, short, ["together=1", "together=null"])


def population(options):
    """Fifty clients train in a round, each on the same number of images."""
    common = "device=cpu", "data.ways=2", "data.shots=3", "eval-every=1000", "model.name=cnn"
    sizes = {
        f"{clients} clients": [f"clients={clients}", f"participation={50 / clients}"]
        for clients in (100, 10_000)
    }
    results = {name: product(options, *common, "rounds=10", *size) for name, size in sizes.items()}
    ratio = (
        results["10000 clients"]["seconds_per_round"] / results["100 clients"]["seconds_per_round"]
    )
    return results | {"times_longer": round(ratio, 2)}


def answers(options):
    results = {}
    for words, status in (["--help"], 0), (["run", "train.lrr=1"], 2), (["compare", "seed=x"], 2):
        times = []
        for _ in range(5):
            started = time.monotonic()
            assert subprocess.run([*FEDSAP, *words], capture_output=True).returncode == status
            times.append(time.monotonic() - started)
        results[" ".join(words)] = round(median(times), 2)
    return results


PARTS = {part.__name__: part for part in (yardstick, separation, together, population, answers)}


def main():
    parser = arguments(__doc__, "fashion")
    parser.add_argument("parts", nargs="+", choices=PARTS)
    parser.add_argument("--before", type=Path, help="another checkout, to time beside this one")
    options = parser.parse_args()
    for part in options.parts:
        record(f"speed-{part}", PARTS[part](options) | {"cores": count_cores()})


if __name__ == "__main__":
    main()
