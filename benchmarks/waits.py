"""What users wait for. Use an otherwise idle machine.

python benchmarks waits PART... --data FOLDER --before CHECKOUT

The folder holds office-caltech/, mnist/ and the sets of hard_images.py. Where a part has a figure
for the other checkout, the two take turns in one run, and the figure is a median.
"""

import os
import resource
import subprocess
import sys
import tempfile
import time
from itertools import product
from pathlib import Path
from statistics import fmean, median

import numpy as np
from parts.common import (
    FEDSAP,
    SEEDS,
    arguments,
    record,
    spread,
    summary_of,
    timed_command,
    with_code,
)

import fedsap_app
from fedsap_app.data.pixels import decode

ENCODE = """
import sys, time, torch, fedsap_app
from fedsap_app.config.registry import traits_of
from fedsap_app.models.front import Front
from fedsap_app.models.planning import plan_model
from fedsap_app.models.weights import locate_weights

torch.set_num_threads(1)
settings = fedsap_app.load_settings("own-images", ["data.image-size=168", sys.argv[1]])
weights = locate_weights(name := settings.model.name[0])
blueprint = plan_model(settings.model, settings.data, traits_of("fedlda"), name, weights, None)
front, images = Front(blueprint, weights, torch.device("cpu")), torch.rand(32, 3, 168, 168)
with torch.inference_mode():
    front(images[:4])
    started = time.perf_counter()
    front(images)
print(len(images) / (time.perf_counter() - started))
"""
FEW_STEPS = """
import itertools, os, torch, fedsap_app

class FewSteps(fedsap_app.Method):
    class learner(fedsap_app.Learner):
        def train(self, weights):
            optimiser = torch.optim.SGD(self.network.train().parameters(), 0.01)
            for images, labels in itertools.islice(self.batches(), 5):
                torch.nn.functional.cross_entropy(self.network(images)[1], labels).backward()
                optimiser.step()
                optimiser.zero_grad()
            print(len(self.data.train) + len(self.data.validation), "images", flush=True)
            os._exit(0)

overrides = {"model.name": "timm/resnet18.a1_in1k", "model.frozen": False, "data.image-size": 224}
overrides |= {"method": FewSteps, "data.partition": "auto", "train.batch-size": 32, "alone": False}
fedsap_app.run(None, overrides | {"data.source": os.sys.argv[1]}, out=os.sys.argv[2], quiet=True)
"""
ONLY_AVX2 = {"ONEDNN_MAX_CPU_ISA": "AVX2", "ATEN_CPU_CAPABILITY": "avx2"}


def output_of(command, environment):
    words, environment = list(map(str, command)), os.environ | environment
    done = subprocess.run(words, env=environment, capture_output=True, text=True, check=False)
    if done.returncode not in (0, 3):  # 3 is a finding of drift.
        raise SystemExit(f"Failed: {words}\n{done.stderr}")
    return done.stdout


def seconds(command, environment):
    started = time.monotonic()
    output_of(command, environment)
    return time.monotonic() - started


def in_turns(codes, measure, turns=3):
    """The median of `measure(name, code)` for each checkout."""
    found = [{name: measure(name, code) for name, code in codes.items()} for _ in range(turns)]
    return {name: round(median(turn[name] for turn in found), 2) for name in codes}


def encoding(options, scratch, codes):
    """Images a second on one core at 168 pixels, in what `auto` takes on each processor."""
    kinds = {
        "with bf16": ("bf16", "bf16", {}),
        "with VNNI": ("float32", "int8", {}),
        "with AVX2 only": ("float32", "int8", ONLY_AVX2),
    }
    results = {}
    for kind, (before, now, limits) in kinds.items():

        def rate(name, code, precisions={"before": before, "now": now}, limits=limits):  # noqa: B006
            command = [sys.executable, "-P", "-c", ENCODE, f"model.precision={precisions[name]}"]
            return float(output_of(command, code | limits))

        results[kind] = in_turns(codes, rate)
    return results


def precision(options, scratch, codes):
    """Not a wait: the balanced accuracy of `own-images` on five sets, in float32 and in int8."""
    coffee = {"labels": "dataset.csv", "columns.path": "id", "columns.label": "predominant_stress"}
    sets = {"tiles": {}, "malaria": {}, "steel": {}, "coffee": coffee}
    sets["office-caltech"] = {"exclude": "amazon,caltech"}
    os.environ["FEDSAP_CACHE"], results = codes["now"]["FEDSAP_CACHE"], {}
    for (name, reading), kind in product(sets.items(), ("float32", "int8")):
        settings = {"data.source": options.data / name, "model.precision": kind, "alone": False}
        settings |= {f"data.{key}": value for key, value in reading.items()} | {"threads": 2}
        runs = (
            summary_of(scratch / f"{name}-{kind}-{seed}", "own-images", settings | {"seed": seed})
            for seed in SEEDS
        )
        results.setdefault(kind, {})[name] = spread(r["model"]["balanced_accuracy"] for r in runs)
    means = {kind: fmean(each["mean"] for each in results[kind].values()) for kind in results}
    return results | {"mean": {kind: round(mean, 2) for kind, mean in means.items()}}


def comparison(options, scratch, codes):
    """Processor seconds for eight runs of the default preset."""

    def processor_seconds(name, code):
        before = resource.getrusage(resource.RUSAGE_CHILDREN)
        words = ["--methods", "fedsap,fedproto,fedavg", "--seeds", "2", "rounds=5"]
        output_of([*FEDSAP, "compare", *words, "--out", tempfile.mkdtemp(dir=scratch)], code)
        after = resource.getrusage(resource.RUSAGE_CHILDREN)
        return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime

    return in_turns(codes, processor_seconds, turns=1)


def predict(options, scratch, codes):
    """Seconds for one image, with the model that each checkout's `own-images` makes."""
    source = options.data / "office-caltech/dslr"
    for name, code in codes.items():
        words = ["own-images", f"data.source={source}", "engine=inline", "report=false"]
        output_of([*FEDSAP, "run", *words, "--out", scratch / name], code)
    image = min(source.rglob("*.jpg"))
    return in_turns(
        codes,
        lambda name, code: seconds([*FEDSAP, "predict", scratch / name / "clients/0", image], code),
        turns=5,
    )


def start_up(options, scratch, codes):
    """Seconds for the default run with one round and no report."""
    command = [*FEDSAP, "run", "rounds=1", "report=false"]

    def with_engine(engine):
        return lambda name, code: seconds(
            [*command, f"engine={engine}", "--out", tempfile.mkdtemp(dir=scratch)], code
        )

    return {engine: in_turns(codes, with_engine(engine)) for engine in ("inline", "ray")}


def streaming(options, scratch, codes):
    """Five steps of a ResNet-18 at one site with MNIST's images at 224 pixels, which is 9 GB."""
    command = [sys.executable, "-P", "-c", FEW_STEPS, options.data / "mnist", scratch / "run"]
    found = timed_command(command, scratch / "cache", scratch / "log")
    return found | {"trained on": (scratch / "log").read_text().strip()}


def interfaces(options, scratch, codes):
    """Seconds for each command and public function, at a small site and at a large one."""
    office = options.data / "office-caltech"
    return {
        name: _times(office / name, office / "webcam", scratch / name, codes["now"])
        for name in ("dslr", "caltech")
    }


def _times(source, others, scratch, code):
    run, images = scratch / "run", sorted(source.rglob("*.jpg"))
    model, data = run / "clients/0", ["own-images", f"data.source={source}"]
    commands = {
        "inspect": ["inspect", *data],
        "run": ["run", *data, "--out", run],
        "run, features cached": ["run", *data, "--out", scratch / "again"],
        "resume": ["resume", run],
        "report": ["report", run],
        "compare": [
            "compare",
            *data,
            "--methods",
            "fedlda",
            "--seeds",
            "1",
            "--out",
            scratch / "c",
        ],
        "predict, one image": ["predict", model, images[0]],
        "evaluate": ["evaluate", model, model / "images.csv", "--split", "test"],
        "review": ["review", model, "--html", scratch / "review.html"],
        "explain, one image": ["explain", model, images[0], "--out", scratch / "why"],
        "drift, 295 images": ["drift", model, others],
        "export": ["export", model, "--onnx", scratch / "model.onnx"],
    }
    times = {name: seconds([*FEDSAP, *words], code) for name, words in commands.items()}
    arrays = [decode(path, (64, 64, 3)) for path in images]
    pairs = {"site": list(zip(arrays, np.arange(len(arrays)) % 2, strict=True))}
    classifier = fedsap_app.Classifier(model)
    functions = {
        "load_settings": lambda: fedsap_app.load_settings("own-images"),
        "Classifier": lambda: fedsap_app.Classifier(model),
        "probabilities, a tenth": lambda: classifier.probabilities(arrays[::10]),
        "save_datasets": lambda: fedsap_app.save_datasets(scratch / "set.npz", pairs),
    }
    for name, function in functions.items():
        started = time.monotonic()
        function()
        times[name] = time.monotonic() - started
    return {"images": len(images)} | {name: round(each, 2) for name, each in times.items()}


PARTS = {
    part.__name__.replace("_", "-"): part
    for part in (encoding, precision, comparison, predict, start_up, streaming, interfaces)
}


def main():
    parser = arguments(__doc__)
    parser.add_argument("parts", nargs="+", choices=PARTS)
    parser.add_argument("--data", type=lambda text: Path(text).resolve(), required=True)
    parser.add_argument("--before", type=Path, help="the other checkout")
    options = parser.parse_args()
    checkouts = ({"before": options.before} if options.before else {}) | {"now": None}
    for part in options.parts:
        with tempfile.TemporaryDirectory() as scratch:
            codes = {
                name: with_code(checkout) | {"FEDSAP_CACHE": f"{scratch}/cache-{name}"}
                for name, checkout in checkouts.items()
            }
            record(f"waits-{part}", PARTS[part](options, Path(scratch), codes))


if __name__ == "__main__":
    main()
