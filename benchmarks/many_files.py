"""Does reading a source grow in step with its files? `inspect` on 4,000 and 40,000, cache empty."""

import os
import tempfile
import time
from pathlib import Path

import numpy as np
from common import arguments, record
from PIL import Image

import fedsap_app
from fedsap_app.config.schema import DataSettings
from fedsap_app.data.sources.opening import open_source

TABLE = {"data.labels": "t.csv", "data.columns.label": "dx"}
KINDS = {  # Where an image lies, and the settings that read it.
    "folders with masks": ("{label}/images/{row}.png", {}),
    "16-bit folders": ("site{site}/{label}/{row}.png", {}),
    "ids without zeros": ("part_{site}/{row:07}.png", TABLE | {"data.columns.path": "id"}),
    "template": ("p{patient:05}/{slice}.png", TABLE | {"data.columns.path": "p{patient}/{slice}"}),
}


def write(root, kind, pixels, labels):
    template, settings = KINDS[kind]
    lines = ["id,patient,slice,dx"]
    for row, (image, label) in enumerate(zip(pixels, labels, strict=True)):
        name = template.format(row=row, label=label, site=row % 4, patient=row // 5, slice=row % 5)
        for path in {root / name, root / name.replace("images", "masks")}:
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(image * np.uint16(16) if "16" in kind else image).save(path)
        lines.append(f"{row},{row // 5},{row % 5},{label}")
    if settings:
        (root / "t.csv").write_text("\n".join(lines))
    return settings | {"data.source": root}


def main():
    mnist = open_source(DataSettings(source=arguments(__doc__, "mnist").parse_args().mnist))
    pixels, results = np.load(mnist.store)[..., 0], {}
    fedsap_app.inspect()  # The imports are not timed.
    for kind in KINDS:
        seconds = []
        for count in 4_000, 40_000:
            with tempfile.TemporaryDirectory() as scratch:
                settings = write(Path(scratch, "set"), kind, pixels[:count], mnist.labels[:count])
                os.environ["FEDSAP_CACHE"] = str(Path(scratch, "cache"))
                started = time.monotonic()
                census = fedsap_app.inspect("own-images", settings)
                seconds.append(round(time.monotonic() - started, 2))
            assert str(census).startswith(f"{count} images, 10 classes")
        results[kind] = {"seconds": seconds, "ratio": round(seconds[1] / seconds[0], 1)}
    record("many-files", results)


if __name__ == "__main__":
    main()
