"""Several labels, one answer for a group, operating points, and sites that took no part."""

import csv
from collections import Counter, defaultdict
from pathlib import Path
from statistics import fmean

import numpy as np
from parts.common import SEEDS, arguments, record, spread, summary_of
from PIL import Image

from fedsap_app import Classifier

DISEASES = ("miner", "rust", "phoma", "cercospora")
FARMS = ("a", "b", "c", "d")  # The last never marks phoma.
CASE = 10


def write_table(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    return str(path)


def read_table(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def splits_of(run):
    lists = run.glob("clients/*/images.csv")
    return {row["path"]: row["split"] for each in lists for row in read_table(each)}


def coffee(source, work, seed, preset):
    leaves, random = read_table(source / "dataset.csv"), np.random.default_rng(seed)
    truth = [
        {"path": str(source / "leaf" / f"{leaf['id']}.jpg"), "site": FARMS[place % len(FARMS)]}
        | {f"label:{name}": leaf[name] for name in DISEASES}
        for leaf, place in zip(leaves, random.permutation(len(leaves)), strict=True)
    ]
    marked = [row | ({"label:phoma": ""} if row["site"] == FARMS[-1] else {}) for row in truth]
    usual = {"data.task": "multi-label", "target.sensitivity": 0.9, "seed": seed}
    farms = {"data.source": write_table(work / "farms.csv", marked)}
    summary = summary_of(work / "farms", preset, usual | farms)
    splits = splits_of(work / "farms")
    marked, truth = ([row | {"split": splits[row["path"]]} for row in t] for t in (marked, truth))
    table = write_table(work / "pooled.csv", [row | {"site": "all"} for row in marked])
    summary_of(work / "pooled", "own-images", usual | {"data.source": table})
    pooled = Classifier(work / "pooled/clients/all")
    tables = (write_table(work / f"{f}.csv", [r for r in marked if r["site"] == f]) for f in FARMS)
    unmarked = Classifier(work / "farms/clients" / FARMS[-1])
    phoma = unmarked.evaluate(write_table(work / "truth.csv", truth), "test").per_class["phoma"]
    return {
        "auroc": summary["model"]["auroc"],
        "auroc_alone": summary["alone"]["model"]["auroc"],
        "auroc_pooled": fmean(pooled.evaluate(table, "test").auroc for table in tables),
        "auroc_unseen": summary["unseen"]["auroc"],
        "sensitivity": summary["model"]["sensitivity"],
        "specificity": summary["model"]["specificity"],
        "sensitivity_alone": summary["alone"]["model"]["sensitivity"],
        "unmarked_auroc": phoma.auroc,
        "unmarked_sensitivity": phoma.sensitivity,
    }


def mugs(source, work, seed, preset):
    """Every second case has one or two mugs, while they last. No photo is in two cases."""
    random, rows = np.random.default_rng(seed), []
    for site in sorted(path for path in source.iterdir() if path.is_dir()):
        photos = sorted(site.glob("*/*"))
        wanted, rest = (
            list(random.permutation([str(p) for p in photos if (p.parent.name == "mug") == side]))
            for side in (True, False)
        )
        for case in range(len(rest) // CASE):
            found = [wanted.pop() for _ in range(case % 2 * random.integers(1, 3)) if wanted]
            facts = {"label": "mug" if found else "none", "site": site.name, "group": case}
            paths = [*found, *(rest.pop() for _ in range(CASE - len(found)))]
            rows += [{"path": path, **facts} for path in paths]
    settings = {"data.source": write_table(work / "cases.csv", rows), "seed": seed}
    summary = summary_of(work / "groups", preset, settings | {"data.unit": "group"})
    return {"auroc": summary["model"]["auroc"], "auroc_alone": summary["alone"]["model"]["auroc"]}


def cifar_files(source, folder, random):
    """Rows for three sites, each with ten cases of every class."""
    arrays, rows = np.load(source), []
    images, labels = arrays["x_train"], arrays["y_train"].flatten()
    folder.mkdir(parents=True, exist_ok=True)
    for label in np.unique(labels):
        chosen = random.permutation(np.flatnonzero(labels == label)[: 30 * CASE])
        for place, index in enumerate(chosen):
            if not (path := folder / f"{index}.png").exists():
                Image.fromarray(images[index]).save(path)
            case = {"site": place // CASE % 3, "group": f"{label}-{place // CASE}"}
            rows.append({"path": str(path), "label": str(label), **case})
    return rows


def cifar(source, work, seed, preset):
    rows = cifar_files(source, work.parent / "images", np.random.default_rng(seed))
    settings = {"data.source": write_table(work / "cases.csv", rows), "seed": seed}
    summary = summary_of(work / "groups", preset, settings | {"data.unit": "group"})
    single, votes = summary_of(work / "images", preset, settings), []
    assert splits_of(work / "groups") == splits_of(work / "images")
    for model in (work / "images/clients").iterdir():
        tested = [row for row in read_table(model / "images.csv") if row["split"] == "test"]
        cases = defaultdict(Counter)
        for row, named in zip(
            tested, Classifier(model).predict(*(r["path"] for r in tested)), strict=True
        ):
            cases[row["group"], row["label"]][named.label] += 1
        votes.append(fmean(c.most_common(1)[0][0] == label for (_, label), c in cases.items()))
    return {
        "accuracy": summary["model"]["accuracy"],
        "majority_vote": fmean(votes),
        "single_images": single["model"]["accuracy"],
    }


def unseen(source, work, seed, preset):
    """Against a run in which the site has no labels, and so only receives the model."""
    summary = summary_of(work / "all", preset, {"data.source": str(source), "seed": seed})
    splits, found = splits_of(work / "all"), {}
    rows = [
        {
            "path": path,
            "label": Path(path).parent.name,
            "site": Path(path).parts[-3],
            "split": split,
        }
        for path, split in splits.items()
    ]
    for site, figures in summary["per_client"].items():
        without = [row | ({"label": ""} if row["site"] == site else {}) for row in rows]
        table = write_table(work / f"without-{site}.csv", without)
        summary_of(work / site, preset, {"data.source": table, "seed": seed})
        own = write_table(work / f"{site}.csv", [row for row in rows if row["site"] == site])
        real = Classifier(work / site / "clients" / site).evaluate(
            own, "test", include_training=True
        )
        found[f"{site}_at_home"] = figures["model"]["accuracy"]
        found |= {f"{site}_unseen": figures["unseen"]["accuracy"], f"{site}_real": real.accuracy}
    return found


def main():
    parser = arguments(__doc__, "coffee", "office", "cifar10")
    parser.add_argument("--preset", default="own-images")
    parser.add_argument("--only", nargs="+", help="run these parts, and record nothing")
    given, results = parser.parse_args(), {}
    sources = {coffee: given.coffee, mugs: given.office, unseen: given.office, cifar: given.cifar10}
    for part, source in sources.items():
        if part.__name__ in (given.only or [part.__name__]):
            work = given.work.resolve() / "tasks" / given.preset / part.__name__
            each = [part(Path(source).resolve(), work / str(s), s, given.preset) for s in SEEDS]
            results[part.__name__] = {key: spread([seed[key] for seed in each]) for key in each[0]}
            print(part.__name__, results[part.__name__], flush=True)
    if not given.only:
        record("tasks", results, quiet=True)


if __name__ == "__main__":
    main()
