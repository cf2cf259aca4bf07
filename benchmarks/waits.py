"""The waits before a first round, a prediction and a first model, beside another checkout's.

Use an otherwise idle machine. The two take turns, and each time is a median.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import fmean, median
from unittest.mock import patch

from common import FEDSAP, SEEDS, arguments, record, summary_of, with_code
from speed import Watched

from fedsap_app.common.tensors import CPU
from fedsap_app.federation.client import enrolment, memory
from fedsap_app.models.front import has_bf16
from fedsap_app.training.inputs import load_inputs

TURNS, SITES = 5, 40
WITHOUT_BF16 = ("amazon", "dslr")  # In the mixed federation.


def seconds(command, environment, until=None):
    """To its end, or to the first line that starts with `until`."""
    started, reached = time.monotonic(), None
    words = list(map(str, command))
    with subprocess.Popen(
        words, env=os.environ | environment, stdout=subprocess.PIPE, text=True
    ) as process:
        for line in process.stdout:
            if until and not reached and line.startswith(until):
                reached = time.monotonic()
    if process.returncode:
        raise SystemExit(f"Failed: {words}")
    return (reached if until else time.monotonic()) - started


def in_turns(**contenders):
    times = [{name: run() for name, run in contenders.items()} for _ in range(TURNS)]
    return {name: round(median(turn[name] for turn in times), 2) for name in contenders}


def bare(modules):
    return lambda: seconds([sys.executable, "-c", f"import {modules}; print('in')"], {}, "in")


def start_up(options, scratch, codes):
    """The default run, until its first round begins. The imports are timed without their exit."""

    def first_round(code, engine):
        out = Path(tempfile.mkdtemp(dir=scratch))
        command = [*FEDSAP, "run", "rounds=1", "report=false", f"engine={engine}", "--out", out]
        wait = seconds(command, code, "Round 1/")
        return wait - json.loads((out / "metrics.jsonl").read_text())["seconds"]

    for code in codes.values():
        first_round(code, "inline")  # Fills the cache.
    results = in_turns(
        imports=bare("torch, flwr"),
        **{
            f"{engine} {name}": lambda code=code, engine=engine: first_round(code, engine)
            for engine in ("ray", "inline")
            for name, code in codes.items()
        },
    )
    results["ray_now_over_before"] = round(results["ray now"] / results["ray before"], 2)
    return results | {"inline_beyond_imports": round(results["inline now"] - results["imports"], 2)}


def encoding(options, scratch, codes):
    """`own-images` under Ray, with an empty cache and then a full one; and one prediction."""
    results, source = {}, Path(options.office_caltech).resolve()
    images = sorted(source.rglob("*.jpg"))
    for name, code in codes.items():
        command = [*FEDSAP, "run", "own-images", f"data.source={source}", "report=false", "--out"]
        cold, warm = (seconds([*command, scratch / f"{name}-{n}"], code) for n in ("cold", "warm"))
        figures = {"cold": cold, "warm": warm, "images_a_second": len(images) / (cold - warm)}
        results[name] = {key: round(value, 1) for key, value in figures.items()}
    ratio = results["now"]["images_a_second"] / results["before"]["images_a_second"]
    predict = in_turns(
        imports=lambda: seconds([sys.executable, "-c", "import torch"], {}),
        **{
            name: lambda name=name, code=code: seconds(
                [*FEDSAP, "predict", scratch / f"{name}-warm/clients/dslr", images[0]], code
            )
            for name, code in codes.items()
        },
    )
    predict["beyond_imports"] = round(predict["now"] - predict["imports"], 2)
    results |= {"times_faster": round(ratio, 2), "predict": predict}
    if not has_bf16(CPU):
        return results
    # The earlier checkout's cache holds the float32 features.
    os.environ["FEDSAP_CACHE"] = codes["now"]["FEDSAP_CACHE"]
    for path in Path(codes["before"]["FEDSAP_CACHE"]).glob("features-*"):
        shutil.copy(path, os.environ["FEDSAP_CACHE"])
    accuracy = {kind: accuracy_at(kind, source, scratch) for kind in ("float32", "bf16", "mixed")}
    return results | {"accuracy": accuracy}


def accuracy_at(kind, source, scratch):
    def at_its_precision(images, blueprint, *rest):
        site = Path(images.origins[0]).relative_to(source).parts[0]
        mixed = "float32" if site in WITHOUT_BF16 else "bf16"
        precision = {"precision": mixed if kind == "mixed" else kind}
        return load_inputs(images, blueprint.model_copy(update=precision), *rest)

    with (
        patch.object(enrolment, "load_inputs", at_its_precision),
        patch.object(memory, "load_inputs", at_its_precision),
    ):
        runs = [
            summary_of(
                scratch / f"{kind}-{seed}", "own-images", {"data.source": source, "seed": seed}
            )
            for seed in SEEDS
        ]
    return {
        rule: round(100 * fmean(run["accuracy"][rule] for run in runs), 2)
        for rule in ("head", "all_classes")
    }


def closing(options, scratch, codes):
    """`own-images` at many sites, from the end of the round to the end of the run.

    The closing sees only features, so the images are made small to encode them sooner.
    """
    words = [f"data.source={Path(options.cifar10).resolve()}", f"clients={SITES}", "report=false"]
    words += ["data.partition=n-way", "data.shots=10", "data.image-size=14"]
    results = {}
    for name, checkout in ("before", options.before), ("now", None):
        command = [*FEDSAP, "run", "own-images", *words, "--out", scratch / name]
        watched = Watched(command, checkout=checkout)
        results[name] = round((watched.ended - watched.rounds[-1]) / SITES, 2)
    return {"seconds_a_site": results}


PARTS = {"start-up": start_up, "encoding": encoding, "closing": closing}


def main():
    parser = arguments(__doc__)
    parser.add_argument("parts", nargs="+", choices=PARTS)
    parser.add_argument("--before", type=Path, required=True, help="the other checkout")
    parser.add_argument("--office-caltech", help="its folder, for `encoding`")
    parser.add_argument("--cifar10", help="a data.source, for `closing`")
    options = parser.parse_args()
    for part in options.parts:
        with tempfile.TemporaryDirectory() as scratch:
            codes = {
                name: with_code(checkout) | {"FEDSAP_CACHE": f"{scratch}/cache-{name}"}
                for name, checkout in (("before", options.before), ("now", None))
            }
            kind = "-bf16" if part == "encoding" and has_bf16(CPU) else ""
            record(f"waits-{part}{kind}", PARTS[part](options, Path(scratch), codes))


if __name__ == "__main__":
    main()
