"""How many images of public sets are taken for copies, and how many made copies are found.

It also draws a sample of the pairs in each set, as WORK/copies-NAME.png, to be looked at.
"""

import io
import time
from pathlib import Path

import numpy as np
from parts.common import arguments, record
from PIL import Image

from fedsap_app.config.keys import DataSettings
from fedsap_app.data.copies import find_copies, thumbnail
from fedsap_app.data.sources.opening import open_source

MADE, SHOWN, CELL = 200, 60, 64
random = np.random.default_rng(0)


def saved(image, quality):
    file = io.BytesIO()
    image.save(file, "JPEG", quality=quality)
    return Image.open(file)


def moved(image, share):
    room = np.multiply(image.size, share).round().astype(int)
    corner = random.integers(0, room + 1)
    return saved(image.crop((*corner, *(corner + image.size - room))), 90)


KINDS = {
    "saved again": lambda image: saved(image, 70),
    "resized": lambda image: image.resize([round(0.7 * side) for side in image.size]),
    "moved by up to 5%": lambda image: moved(image, 0.05),
    "moved by up to 10%": lambda image: moved(image, 0.1),
}


def study(name, images, work):
    thumbnails, started = np.stack([thumbnail(image) for image in images]), time.monotonic()
    sets = find_copies(thumbnails)
    result = {"images": len(images), "seconds": round(time.monotonic() - started, 1)}
    result["percent_with_a_copy"] = round(100 * np.mean(np.bincount(sets)[sets] > 1), 2)
    sheet = Image.new("RGB", (20 * CELL, 6 * CELL), "white")
    for place, row in enumerate(
        random.permutation(np.flatnonzero(sets != range(len(sets))))[:SHOWN]
    ):
        for line, each in enumerate((row, sets[row])):
            corner = place % 20 * CELL, (place // 20 * 2 + line) * CELL
            sheet.paste(images[each].convert("RGB").resize((CELL - 2, CELL - 2)), corner)
    sheet.save(work / f"copies-{name}.png")
    rows = random.permutation(len(images))[:MADE]
    large = [
        images[row] if min(images[row].size) > 64 else images[row].resize((128, 128))
        for row in rows
    ]
    for kind, make in KINDS.items():
        made = [
            thumbnail(each)
            for image in large
            for each in (make(image) if "moved" in kind else image, make(image))
        ]
        pairs = find_copies(np.concatenate([made, np.delete(thumbnails, rows, 0)[:5000]]))[
            : 2 * MADE
        ]
        result[kind] = round(100 * np.mean(pairs[::2] == pairs[1::2]), 1)
    return result


def main():
    options = arguments(__doc__, "cifar10", "mnist", "coffee").parse_args()
    options.work.mkdir(parents=True, exist_ok=True)
    results = {}
    for name in "cifar10", "mnist":
        pixels = np.load(open_source(DataSettings(source=getattr(options, name))).store)
        results[name] = study(name, [Image.fromarray(p.squeeze()) for p in pixels], options.work)
    leaves = [
        Image.open(path).convert("RGB") for path in sorted(Path(options.coffee).rglob("*.jpg"))
    ]
    results["coffee"] = study("coffee", leaves, options.work)
    record("copies", results)


if __name__ == "__main__":
    main()
