"""Does any site lose to training alone? `own-images` on Office-Caltech, and a harmed copy of it.

Three tenths of the images, chosen by content, are the test images of every run. Each seed draws a
validation eighth and the training images from the rest. In the harmed copy webcam's images are
degraded, and two fifths of amazon's training labels name the next class instead.
"""

import csv
import io
import random
from pathlib import Path

import numpy as np
from parts.common import SEEDS, arguments, record, spread, summary_of
from PIL import Image, ImageFilter

from fedsap_app.common.files import file_digest

SHOTS = (5, 20, None)
DEGRADED, MISLABELLED, WRONG_SHARE = "webcam", "amazon", 0.4


def degraded(path, folder):
    """Grey, shrunk to 40 pixels, blurred, noisy and badly compressed."""
    target = folder / path.parent.name / f"{path.stem}.jpg"
    if not target.exists():
        image = Image.open(path).convert("L").resize((40, 40)).filter(ImageFilter.GaussianBlur(0.7))
        noise = np.random.default_rng(int(file_digest(path)[:8], 16)).normal(0, 12, (40, 40))
        compressed = io.BytesIO()
        Image.fromarray((image + noise).clip(0, 255).astype("uint8")).save(
            compressed, "JPEG", quality=30
        )
        target.parent.mkdir(parents=True, exist_ok=True)
        target.write_bytes(compressed.getvalue())
    return target


def manifest(source, work, shots, harmed, seed):
    draw, spoil, rows = random.Random(seed), random.Random(seed), []
    for folder in sorted(source.glob("*/*/")):
        site, classes = folder.parent.name, sorted(p.name for p in folder.parent.iterdir())
        files = list({file_digest(path): path for path in sorted(folder.iterdir())}.items())
        rest = [path for digest, path in files if int(digest[:8], 16) % 10 >= 3]
        draw.shuffle(rest)
        splits = {path: "test" for _, path in files if path not in rest}
        splits |= dict.fromkeys(rest[: len(rest) // 8], "val")
        splits |= dict.fromkeys(rest[len(rest) // 8 :][:shots], "train")
        for path, split in splits.items():
            label = folder.name
            if harmed and site == MISLABELLED and split != "test" and spoil.random() < WRONG_SHARE:
                label = classes[(classes.index(label) + 1) % len(classes)]
            path = degraded(path, work / "degraded") if harmed and site == DEGRADED else path
            rows.append([path.absolute(), label, site, split])
    path = work / f"{shots}-{harmed}-{seed}.csv"
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([["path", "label", "site", "split"], *rows])
    return path


def main():
    options = arguments(__doc__, "office-caltech").parse_args()
    source, work, results = Path(options.office_caltech), options.work / "trust", []
    work.mkdir(parents=True, exist_ok=True)
    for harmed, shots in ((harmed, shots) for harmed in (False, True) for shots in SHOTS):
        tables = [manifest(source, work, shots, harmed, seed) for seed in SEEDS]
        ours = [
            summary_of(work / table.stem, "own-images", {"data.source": table, "seed": seed})
            for seed, table in zip(SEEDS, tables, strict=True)
        ]
        row = {"harmed": harmed, "shots": shots}
        for name, runs in ("together", ours), ("alone", [s["alone"] for s in ours]):
            measures = "balanced_accuracy", "all_classes"
            row[name] = {each: spread(s["model"][each] for s in runs) for each in measures}
        sites = {site: [s["per_client"][site] for s in ours] for site in ours[0]["per_client"]}
        row["gain"] = {k: spread(s["gain"]["difference"] for s in v) for k, v in sites.items()}
        row["trust"] = {k: [s["per_client"][k]["choices"]["trust"] for s in ours] for k in sites}
        row["test_images"] = {site: each[0]["test_images"] for site, each in sites.items()}
        record("trust", results := [*results, row], quiet=True)


if __name__ == "__main__":
    main()
