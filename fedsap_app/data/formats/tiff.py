"""TIFF files with deep values, further bands or several pages, as microscopes write them."""

import logging
import math
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from fedsap_app.data.formats.picture import ORIENTATION, Frames, Picture, Request

MOST_BANDS = 32  # A last axis up to this long, which nothing describes, is one of bands.
logging.getLogger("tifffile").setLevel(logging.CRITICAL)  # We name what cannot be read.


def read_tiff(path: Path, request: Request) -> Frames | None:
    """None for one that Pillow reads rightly."""
    from tifffile import PHOTOMETRIC, TiffFile

    file = request.stack.enter_context(TiffFile(path))
    page = file.pages.first
    is_deep = np.max(page.bitspersample) > 8
    if page.photometric > PHOTOMETRIC.RGB and is_deep:
        raise ValueError(f"{page.samplesperpixel} deep channels that are neither grey nor RGB")
    if not request.whole_file:
        return _frames([(page, page.axes)], page, request) if is_deep else None
    kept = [each for each in file.series if not each.keyframe.is_reduced] or file.series
    kept = kept if kept[0].kind in ("generic", "shaped") else kept[:1]
    colours = 3 if page.photometric == PHOTOMETRIC.RGB else 1
    is_plain = len(file.pages) == 1 and kept[0].ndim <= 3 and page.samplesperpixel == colours
    is_plain &= kept[0].size == page.size and page.dtype != np.int8
    if not is_deep and (is_plain or page.photometric > PHOTOMETRIC.RGB or page.bitspersample != 8):
        return None
    return _frames([(each, each.axes) for each in kept], page, request)


def _frames(stacks: list[tuple[Any, str]], page: Any, request: Request) -> Frames:
    """`stacks` are tifffile's series or pages, each with the letters of its axes."""
    from tifffile import PHOTOMETRIC

    places, orders = [], []
    for number, (stack, axes) in enumerate(stacks):
        if axes == "QYX" and stack.shape[2] <= min(MOST_BANDS, min(stack.shape[:2]) / 2):
            axes = "YXS"
        roles = ["YXC".find(axis.replace("S", "C")) for axis in axes]  # Frames first, as −1.
        sizes = [
            math.prod(n for n, r in zip(stack.shape, roles, strict=True) if r == role)
            for role in range(-1, 3)
        ]
        request.admit(sizes[1] * sizes[2], stack.size)
        places += [(number, frame) for frame in range(sizes[0])]
        orders.append((np.argsort(roles, kind="stable"), sizes))

    @cache
    def values_of(number: int) -> np.ndarray:
        order, sizes = orders[number]
        values: np.ndarray = stacks[number][0].asarray().transpose(order).reshape(sizes)
        return values

    def read(frame: int) -> Picture:
        values = values_of(places[frame][0])[places[frame][1]]
        inverted = page.photometric == PHOTOMETRIC.MINISWHITE
        has_alpha = page.extrasamples in ((1,), (2,)) and values.shape[2] in (2, 4)
        if inverted and values.dtype.kind == "u":
            values, inverted = values.copy(), False
            values[..., 0] = 2**page.bitspersample - 1 - values[..., 0]
        orientation = page.tags.valueof(ORIENTATION)
        return Picture.of_channels(
            values, request, has_alpha, orientation=orientation, inverted=inverted
        )

    return Frames(len(places), read)
