"""Time and memory of `own-images` on 30,000 images of 1,000 classes, at one site.

The images are made up, and are encoded at 28 pixels. The features are as wide as at any size.
"""

import tempfile
from pathlib import Path

import numpy as np
from parts.common import FEDSAP, record, timed_command

CLASSES, PER_CLASS = 1000, 30


def main():
    random, labels = np.random.default_rng(0), np.arange(CLASSES).repeat(PER_CLASS)
    patterns = random.uniform(0, 255, (CLASSES, 7, 7, 3)).repeat(4, 1).repeat(4, 2)
    images = np.stack([patterns[n] + random.normal(0, 30, (28, 28, 3)) for n in labels])
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch)
        np.savez(root / "data", x_train=images.clip(0, 255).astype("uint8"), y_train=labels)
        words = [f"data.source={root / 'data.npz'}", "data.image-size=28", "engine=inline"]
        command = [*FEDSAP, "run", "own-images", *words, "--out", root / "run"]
        figures = timed_command(command, root / "cache", root / "log")
        print(*(line[:200] for line in (root / "log").read_text().splitlines()), sep="\n")
    record("many-classes", figures)


if __name__ == "__main__":
    main()
