"""Time and memory of `own-images` on 6,250 and 25,000 image files at four sites, cache empty.

The encoder is a cheap one, so that it does not hide how everything else grows.
"""

import tempfile
from pathlib import Path

import numpy as np
from common import FEDSAP, arguments, record, timed_command
from PIL import Image

from fedsap_app.config.schema import DataSettings
from fedsap_app.data.sources.opening import open_source

ENCODER = ["model.name=timm/resnet18.a1_in1k", "data.image-size=64"]


def main():
    dataset = open_source(DataSettings(source=arguments(__doc__, "mnist").parse_args().mnist))
    pixels, results = np.load(dataset.store, mmap_mode="r"), {}
    for count in 6_250, 25_000:
        with tempfile.TemporaryDirectory() as scratch:
            root = Path(scratch)
            for row in range(count):
                folder = root / "data" / f"site{row % 4}" / str(dataset.labels[row])
                folder.mkdir(parents=True, exist_ok=True)
                Image.fromarray(pixels[row, ..., 0]).resize((160, 160)).save(folder / f"{row}.jpg")
            command = [*FEDSAP, "run", "own-images", f"data.source={root / 'data'}", *ENCODER]
            command += ["report=false", "--out", root / "run"]
            results[count] = timed_command(command, root / "cache", root / "log")
    record("scale", results)


if __name__ == "__main__":
    main()
