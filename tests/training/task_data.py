"""Images for each task, made of real handwritten digits."""

import csv

import numpy as np
from PIL import Image

from tests.support import digits

LABELS = ("rust", "miner", "phoma")  # Each is a digit in a corner of its own.
SITES = ("north", "south", "east")


def write_table(path, rows):
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    return path


def some_digit(random, *wanted):
    images, labels = digits()
    return images[random.choice(np.flatnonzero(np.isin(labels, wanted)))]


def write_leaves(root, count=70):
    """Rows with the whole truth, for images under root/leaves."""
    random, rows = np.random.default_rng(0), []
    (root / "leaves").mkdir(parents=True)
    for number in range(count * len(SITES)):
        marks = (random.random(3) < 0.35).astype(int).tolist()
        corners = [
            some_digit(random, d) * np.uint8(m) for d, m in zip((0, 8, 4), marks, strict=True)
        ]
        picture = np.block([corners[:2], [corners[2], some_digit(random, *range(10))]])
        picture = picture // 2 + random.integers(0, 30, picture.shape, np.uint8)
        Image.fromarray(picture).save(root / f"leaves/{number}.png")
        place = {"path": str(root / f"leaves/{number}.png"), "site": SITES[number % len(SITES)]}
        rows.append(place | {f"label:{name}": m for name, m in zip(LABELS, marks, strict=True)})
    return rows


def unmarked(rows, site="east"):
    return [row | ({"label:phoma": ""} if row["site"] == site else {}) for row in rows]


def write_parts(folder, count=40, seed=0, size=5):
    """CLASS/GROUP/photo. A cracked part shows a zero in one photo, which is named for it."""
    random = np.random.default_rng(seed)
    for part in range(count):
        group = folder / ("cracked" if part % 2 else "good") / f"part-{seed}-{part}"
        group.mkdir(parents=True)
        crack = int(random.integers(size)) if part % 2 else None
        for photo in range(size):
            picture = some_digit(random, 0) if photo == crack else some_digit(random, 1)
            picture = picture // 2 + random.integers(0, 30, picture.shape, np.uint8)
            Image.fromarray(picture).save(group / f"{photo}{'-crack' * (photo == crack)}.png")
    return folder
