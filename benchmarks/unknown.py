"""Rejecting images of no known class, with `own-images`. Each figure is a mean over the sites.

Known images are each site's own test images. Each seed draws the three classes that are left out.
"""

import csv
import json
import random
from pathlib import Path
from statistics import fmean

import numpy as np
from parts.common import SEEDS, arguments, record, spread, summary_of
from sklearn.metrics import roc_auc_score

from fedsap_app import load_settings
from fedsap_app.classifier.stored_model import StoredModel
from fedsap_app.data.partitions import whole
from fedsap_app.data.sources.opening import open_source
from fedsap_app.data.table import TEST
from fedsap_app.results.migrations.images import read_images

UNKNOWN_IMAGES = 300


def sample(source, wanted=lambda name: True):
    settings = load_settings(None, {"data.source": source})
    divided = whole(open_source(settings.data), "", settings)
    names = np.array(list(divided.images.classes.values()))[divided.images.labels]
    rows = np.random.default_rng(0).permutation(np.flatnonzero([wanted(name) for name in names]))
    return divided.table_of(rows[:UNKNOWN_IMAGES])


def measure(run, unknown):
    figures = []
    for number, site in enumerate(json.loads((run / "state/clients.json").read_text())):
        model = StoredModel(run / "clients" / site, device="cpu")
        own, limit = read_images(run / f"state/{number}/share.json"), model.card.unknown_beyond
        tested = own.subset(np.flatnonzero(np.equal(own.splits, TEST)).tolist())
        # From the cache, where `predict` would encode every image again for each site.
        near, far = (model.of_listed(images).distances.numpy() for images in (tested, unknown))
        auroc = roc_auc_score([0] * len(near) + [1] * len(far), [*near, *far])
        figures.append((np.mean(near <= limit), np.mean(far > limit), auroc))
    return [fmean(column) for column in zip(*figures, strict=True)]


def office_without(source, left_out, path):
    rows = [[p.absolute(), p.parent.name, p.parts[-3]] for p in sorted(Path(source).glob("*/*/*"))]
    with path.open("w", newline="") as file:
        csv.writer(file).writerows(
            [["path", "label", "site"], *(r for r in rows if r[1] not in left_out)]
        )
    return {"data.source": path}


def cifar_without(source, left_out, path):
    with np.load(source) as full:
        arrays = {}
        for split in "train", "test":
            names = full["class_names"][full[f"y_{split}"]]
            kept = ~np.isin(names, left_out)
            arrays |= {f"x_{split}": full[f"x_{split}"][kept], f"y_{split}": names[kept]}
    np.savez(path, **arrays)
    protocol = {"clients": 2, "data.partition": "n-way", "data.ways": 7, "data.shots": 20}
    return protocol | {"data.source": path, "data.image-size": 112}


def main():
    options = arguments(__doc__, "office-caltech", "cifar10").parse_args()
    work, results = options.work / "unknown", {}
    work.mkdir(parents=True, exist_ok=True)

    def case(name, seed, overrides, unknown):
        summary_of(
            work / f"{name}-{seed}", "own-images", overrides | {"seed": seed, "alone": False}
        )
        results.setdefault(name, []).append(measure(work / f"{name}-{seed}", unknown))

    for seed in SEEDS:
        case("office-digits", seed, {"data.source": options.office_caltech}, sample("digits"))
        for name, source, without, suffix in (
            ("office-left-out", options.office_caltech, office_without, "csv"),
            ("cifar10-left-out", options.cifar10, cifar_without, "npz"),
        ):
            left_out = random.Random(seed).sample(sorted(sample(source).classes.values()), 3)
            overrides = without(source, left_out, work / f"{name}-{seed}.{suffix}")
            case(name, seed, overrides, sample(source, left_out.__contains__))
    titles = "known_kept", "unknown_rejected", "auroc"
    record(
        "unknown",
        {
            name: dict(zip(titles, map(spread, zip(*rows, strict=True)), strict=True))
            for name, rows in results.items()
        },
    )


if __name__ == "__main__":
    main()
