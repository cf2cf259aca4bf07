"""`own-images` where each of three Office-Caltech sites holds four of the ten classes.

The sites are amazon, dslr and webcam, with up to 30 photographs of a class. Neighbours share one
class. Every figure is counted from `Classifier.predict` on the test files.
"""

import csv
from collections import defaultdict
from pathlib import Path
from statistics import fmean

from common import SEEDS, arguments, record, spread, summary_of

from fedsap_app import Classifier

SITES, PER_CLASS = ("amazon", "dslr", "webcam"), 30
RUNS = {
    "alone": {"method": "local"},
    "federated": {},
    "epsilon 1": {"privacy.epsilon": 1},
}


def write_table(source, path):
    classes = sorted(folder.name for folder in (source / SITES[0]).iterdir())
    with path.open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["path", "label", "site"])
        for number, site in enumerate(SITES):
            for name in classes[3 * number : 3 * number + 4]:
                files = sorted((source / site / name).iterdir())[:PER_CLASS]
                writer.writerows([each, name, site] for each in files)
    return path


def tested_at(run):
    """Each site's test files, with their labels."""
    found = {}
    for site in SITES:
        with (run / "clients" / site / "images.csv").open() as file:
            rows = [row for row in csv.DictReader(file) if row["split"] == "test"]
        found[site] = {row["path"]: row["label"] for row in rows}
    return found


def predicted(run, tested):
    """The means over the sites: accuracy on own images, and balanced accuracy on everyone's."""
    truth, own, everywhere = {k: v for each in tested.values() for k, v in each.items()}, [], []
    for site in SITES:
        named = Classifier(run / "clients" / site).predict(*truth)
        right, by_class = (
            {str(p.path): p.label == truth[str(p.path)] for p in named},
            defaultdict(list),
        )
        for path, label in truth.items():
            by_class[label].append(right[path])
        own.append(fmean(right[path] for path in tested[site]))
        everywhere.append(fmean(map(fmean, by_class.values())))
    return {"own": fmean(own), "all": fmean(everywhere)}


def main():
    options = arguments(__doc__, "office-caltech").parse_args()
    work = (options.work / "few-classes").absolute()
    work.mkdir(parents=True, exist_ok=True)
    table = write_table(Path(options.office_caltech).absolute(), work / "images.csv")
    runs = RUNS | {
        "alone, epsilon 1": RUNS["alone"] | RUNS["epsilon 1"]
    }  # Noise has its own splits.
    results = {}
    for name, overrides in runs.items():
        seeds = []
        for seed in SEEDS:
            run = work / f"{name}-{seed}"
            summary = summary_of(
                run, "own-images", overrides | {"data.source": table, "seed": seed}
            )
            seeds.append(predicted(run, tested_at(run)) | {"table": summary["model"]["accuracy"]})
        results[name] = {key: spread(each[key] for each in seeds) for key in seeds[0]}
    record("few-classes", results)


if __name__ == "__main__":
    main()
