"""Does every site name every class? `own-images` on tiles, leaves, blood cells and steel.

Three tenths of each class's groups, chosen by their names, are the test images of every run. Each
seed deals the rest to sites in three ways, and draws the validation groups. Every figure is the
balanced accuracy of `predict` on all the test images. Only for unlike sites does it leave out a
class that the sharing minimum withholds everywhere.
"""

import csv
import hashlib
import random
import re
from collections import defaultdict
from pathlib import Path
from statistics import fmean
from typing import NamedTuple
from unittest.mock import patch

from parts.common import SEEDS, arguments, record, spread, summary_of

from fedsap_app import Classifier
from fedsap_app.models.front import Front

TEST_SHARE, VALIDATION_EVERY = 0.3, 8
LEAVES = {"0": "healthy", "1": "miner", "2": "rust", "3": "phoma", "4": "cercospora"}


class Image(NamedTuple):
    path: Path
    label: str
    group: str


def tiles(folder):
    with (folder / "labels.csv").open() as file:
        return [Image(folder / r["path"], r["label"], r["group"]) for r in csv.DictReader(file)]


def coffee(folder):
    """By the predominant stress, without the leaves on which none predominates."""
    files = {path.stem: path for path in folder.rglob("*.jpg")}
    with (folder / "dataset.csv").open() as file:
        rows = [row for row in csv.DictReader(file) if row["predominant_stress"] in LEAVES]
    return [Image(files[r["id"]], LEAVES[r["predominant_stress"]], r["id"]) for r in rows]


def malaria(folder):
    files = sorted(folder.glob("*/*.jpg"))
    return [Image(path, path.parent.name, re.match(r"C\d+", path.name)[0]) for path in files]


def steel(folder):
    return [Image(path, path.parent.name, path.stem) for path in sorted(folder.glob("*/*.jpg"))]


# The reader, the class of the site that has only one, and those of the site that has some others.
SETS = {
    "tiles": (tiles, "free", ("blowhole", "crack")),
    "coffee": (coffee, "healthy", ("miner", "rust")),
    "malaria": (malaria, "Uninfected", ("Parasitized",)),
    "steel": (steel, "crazing", ("inclusion", "patches")),
}


def groups_by_class(images):
    """Where some group has images of several classes, all groups form one list."""
    labels = defaultdict(set)
    for image in images:
        labels[image.group].add(image.label)
    is_mixed = any(len(each) > 1 for each in labels.values())
    lists = defaultdict(list)
    for group, each in labels.items():
        lists["" if is_mixed else min(each)].append(group)
    return [
        sorted(groups, key=lambda group: hashlib.sha256(group.encode()).hexdigest())
        for _, groups in sorted(lists.items())
    ]


def dealt(images, deal, only, others, seed):
    """Yields each image with its site and split. A group's turn decides among the holders."""
    draw, turns, splits = random.Random(seed), {}, {}
    for groups in groups_by_class(images):
        tested = round(TEST_SHARE * len(groups))
        rest = draw.sample(groups[tested:], len(groups) - tested)
        for turn, group in enumerate(rest + groups[:tested]):
            turns[group] = turn
            splits[group] = "val" if turn % VALIDATION_EVERY == VALIDATION_EVERY - 1 else "train"
        splits |= dict.fromkeys(groups[:tested], "test")
    for image in images:
        holders = {"one": ["all"], "like": ["a", "b", "c"], "unlike": ["every"]}[deal]
        if deal == "unlike" and image.label in (only, *others):
            holders.append("single" if image.label == only else "some")
        yield image, holders[turns[image.group] % len(holders)], splits[image.group]


def write_table(path, rows):
    with path.open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["path", "label", "group", "site", "split"])
        writer.writerows([*image, site, split] for image, site, split in rows)
    return path


def encode_each_batch_once():
    """Every model has the same frozen encoder, and is shown the same batches of test images."""
    forward, known = Front.forward, {}

    def remembered(front, images):
        key = hashlib.sha256(images.contiguous().numpy()).digest()
        if key not in known:
            known[key] = forward(front, images)
        return known[key]

    return patch.object(Front, "forward", remembered)


def balanced_accuracy(model, images, left_out):
    named = Classifier(model, device="cpu").predict(*(image.path for image in images))
    right = defaultdict(list)
    for image, prediction in zip(images, named, strict=True):
        if image.label not in left_out:
            right[image.label].append(prediction.label == image.label)
    return fmean(map(fmean, right.values()))


def withheld_everywhere(summary):
    counts = [site["class_counts"] for site in summary["per_client"].values()]
    return [name for name in summary["classes"] if not any(each.get(name) for each in counts)]


def main():
    parser = arguments(__doc__)
    parser.add_argument("--data", type=Path, required=True, help=f"holds {', '.join(SETS)}")
    parser.add_argument("--preset", default="own-images")
    parser.add_argument("--sets", nargs="+", default=list(SETS), choices=SETS)
    parser.add_argument("--deals", nargs="+", default=["one", "like", "unlike"])
    options, results = parser.parse_args(), []
    (work := options.work / "hard-images").mkdir(parents=True, exist_ok=True)
    encoding = encode_each_batch_once()
    for name, deal in ((name, deal) for name in options.sets for deal in options.deals):
        read, only, others = SETS[name]
        images, by_site, withheld = read(options.data.absolute() / name), defaultdict(list), set()
        for seed in SEEDS:
            rows = list(dealt(images, deal, only, others, seed))
            table = write_table(work / f"{name}-{deal}-{seed}.csv", rows)
            run = work / f"{table.stem}-{options.preset}"
            settings = {"data.source": table, "seed": seed, "alone": False}
            summary = summary_of(run, options.preset, settings)
            tested = [image for image, _, split in rows if split == "test"]
            withheld.update(withheld_everywhere(summary))
            left_out = withheld_everywhere(summary) if deal == "unlike" else []
            for site in summary["per_client"]:
                with encoding:
                    found = balanced_accuracy(run / "clients" / site, tested, left_out)
                by_site[site].append(found)
        figures = {site: spread(each) for site, each in by_site.items()}
        results.append({"set": name, "deal": deal, "withheld": sorted(withheld), **figures})
        record(f"hard-images-{options.preset}", results, quiet=True)
        print(results[-1], flush=True)


if __name__ == "__main__":
    main()
