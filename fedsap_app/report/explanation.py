"""Drawing an explanation: the image, what spoke for the answer, and similar training images."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.figure import Figure

from fedsap_app.classifier.explain import NEIGHBOURS, Explanation
from fedsap_app.common.errors import InputError
from fedsap_app.common.files import replacing
from fedsap_app.report.chart import drawing, shown
from fedsap_app.report.preview import MARK, check_picture_name


def picture_paths(images: Sequence[Path], folder: Path) -> list[Path]:
    """Where each image's picture goes. Images with the same name are numbered."""
    if folder.is_file():
        raise InputError(f"--out {folder} is a file. Give a folder for the pictures.")
    seen, paths = Counter[str](), []
    for image in images:
        if not image.is_file():
            raise InputError(f"{image} is not a file. Give one or more image files.")
        stem = image.stem.casefold()
        seen[stem] += 1
        number = f"-{seen[stem]}" if seen[stem] > 1 else ""
        paths.append(folder / f"{image.stem}-explained{number}.png")
        if paths[-1].exists():
            check_picture_name(paths[-1])
    return paths


def draw_explanation(found: Explanation, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with drawing(), replacing(path) as scratch:
        figure = Figure(figsize=(9, 7.4 if found.neighbours else 4.9), layout="constrained")
        parts: Any = figure.subfigures(2, height_ratios=(2, 1.1)) if found.neighbours else [figure]
        top, *below = parts
        plain, marked = top.subplots(1, 2)
        frame = f", frame {found.frame}" if found.frame else ""
        plain.imshow(found.pixels)
        plain.set_title(shown(found.path.name, 40) + frame)
        side, strongest = len(found.pixels), max(float(np.abs(found.evidence).max()), 1e-6)
        colours = mpl.colormaps["bwr"](np.where(found.evidence > 0, 1.0, 0.0))
        colours[..., 3] = 0.7 * (found.evidence / strongest) ** 2  # Weak evidence is mostly noise.
        marked.imshow(found.pixels.mean(2), cmap="gray", vmin=0, vmax=255)
        marked.imshow(colours, extent=(-0.5, side - 0.5, side - 0.5, -0.5))
        marked.set_title(
            f"{shown(found.label, 30)}: {found.verdict}\nRed speaks for it, and blue against"
        )
        for part in below:
            part.suptitle("The most similar training images")
            for axes, each in zip(part.subplots(1, NEIGHBOURS), found.neighbours, strict=False):
                axes.imshow(np.broadcast_to(each.pixels, (*each.pixels.shape[:2], 3)))
                axes.set_title(
                    f"{shown(each.label, 24)}\n{shown(Path(each.path).name, 24)}", size=8
                )
        for axes in figure.get_axes():
            axes.set_axis_off()
        scratch.touch(0o600)
        figure.savefig(
            scratch, format="png", dpi=120, bbox_inches="tight", metadata={"Software": MARK}
        )
