"""The presets that no other benchmark runs, each shortened to a few minutes, to see that it learns.

The data sets are .npz files. The figures are of validation images.
"""

import numpy as np
from common import arguments, record

import fedsap_app
from fedsap_app.report.subject import Subject
from fedsap_app.results.folder import RunFolder

RESNET = {"clients": 4, "rounds": 5, "eval-every": 1}
SMALL = {"clients": 6, "rounds": 20, "eval-every": 1}
SSD = {"data.image-size": 16, "train.epochs": 1, "label-free.fine-tune-epochs": 0}
FIVE_WAYS = {"data.ways": ["5"]}
# The data set, the overrides, and the axes that replace a study's own.
PRESETS = {
    "study-ways-femnist": ("femnist", SMALL | {"data.shots": 50}, {"data.ways": ["3"]}),
    "study-ways-cifar100": ("cifar100", RESNET | {"data.shots": 60}, {"data.ways": ["3"]}),
    "study-ways-cifar10": ("cifar10", RESNET | {"data.shots": 60}, FIVE_WAYS),
    "study-ramps": ("cifar10", SMALL, {"fedsap.ramp": ["cosine", "constant"]}),
    "study-schedule": ("cifar10", SMALL, {"fedsap.start": ["0", "8"], "fedsap.end": ["20"]}),
    "study-scale": ("cifar10", SMALL, {"fedsap.scale": ["4", "64"]}),
    "ssd-silo": ("cifar10", SSD | {"rounds": 4}, None),
    "ssd-device": ("cifar100", SSD | {"rounds": 15}, None),
}
FEW_IMAGES = {"train": 1500, "test": 200}


def thinned(source, path):
    arrays = dict(np.load(source))
    for split, count in FEW_IMAGES.items():
        rows = np.random.default_rng(0).permutation(len(arrays[f"y_{split}"]))[:count]
        arrays |= {name: arrays[name][rows] for name in (f"x_{split}", f"y_{split}")}
    np.savez(path, **arrays)
    return path


def progress(run):
    rows = run.read_metrics()
    losses = [{k: round(v, 2) for k, v in r["train"].items() if "loss/" in k} for r in rows]
    scored = [row["validation"]["head"] for row in rows if row.get("validation")]
    return {
        "losses": [losses[0], losses[-1]],
        "validation": [round(100 * each, 1) for each in scored[:1] + scored[-1:] if each],
        "representation": run.read_summary().get("representation"),
    }


def main():
    parser = arguments(__doc__, "cifar10", "cifar100", "femnist")
    options, results = parser.parse_args(), []
    options.work.mkdir(parents=True, exist_ok=True)
    for preset, (name, overrides, axes) in PRESETS.items():
        source, out = getattr(options, name), options.work / f"preset-{preset}"
        source = source if axes else thinned(source, options.work / f"few-{name}.npz")
        settings = overrides | {"data.source": source, "data.common-per-class": 1}
        if axes:
            fedsap_app.compare(preset, settings, seeds=1, vary=axes, out=out)
            runs = {group.label: group.first for group in Subject.open(out).groups}
        else:
            if not RunFolder(out).summary.exists():
                fedsap_app.run(preset, settings | {"engine": "inline", "report": False}, out=out)
            runs = {"ssd": RunFolder(out)}
        results += [{"preset": preset, "run": name} | progress(run) for name, run in runs.items()]
        record("presets", results, quiet=True)


if __name__ == "__main__":
    main()
