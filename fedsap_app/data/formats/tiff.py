"""TIFF files: photographs and scans, and the stacks and pyramids that microscopes write."""

import logging
import math
import re
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from fedsap_app.data.formats.picture import ORIENTATION, Frames, Picture, PictureMaker

MOST_BANDS = 32  # A last axis up to this long, which nothing describes, is one of bands.
SMALLEST_PAGE = 1 / 3  # Of the largest one's area. A pyramid's next level has a quarter.
BESIDE_A_SLIDE = re.compile(r"^(label|macro|thumbnail|overview)\b", re.IGNORECASE | re.MULTILINE)
logging.getLogger("tifffile").setLevel(logging.CRITICAL)  # We name what cannot be read.


def read_tiff(path: Path, maker: PictureMaker) -> Frames:
    from tifffile import TiffFile

    file = maker.stack.enter_context(TiffFile(path))
    return frames_of(_pictures(file.series), maker)


def _pictures(series: list[Any]) -> list[Any]:
    """The series to learn from: no pyramid's smaller levels, thumbnail, mask or slide's label."""

    def is_extra(each: Any) -> bool:
        page = each.keyframe
        named = BESIDE_A_SLIDE.search(f"{each.name}\n{page.description[:200]}")
        return bool(page.is_reduced or page.is_mask or named)

    def area(each: Any) -> int:
        return int(each.keyframe.imagewidth * each.keyframe.imagelength)

    kept = [each for each in series if not is_extra(each)] or series[:1]
    largest = max(map(area, kept))
    return [each for each in kept if area(each) > SMALLEST_PAGE * largest]


def frames_of(stacks: list[Any], maker: PictureMaker) -> Frames:
    """Return the frames of tifffile's series or pages."""
    places = []
    orders = []
    for number, stack in enumerate(stacks):
        order, sizes = _arrangement(stack)
        maker.admit(sizes[1] * sizes[2], stack.size)
        places += [(number, frame) for frame in range(sizes[0])]
        orders.append((order, sizes))

    @cache
    def values_of(number: int) -> np.ndarray:
        order, sizes = orders[number]
        values: np.ndarray = stacks[number].asarray().transpose(order).reshape(sizes)
        return values

    def read(frame: int) -> Picture:
        number, place = places[frame]
        return _picture(values_of(number)[place], stacks[number].keyframe, maker)

    return Frames(len(places), read)


def _arrangement(stack: Any) -> tuple[np.ndarray, list[int]]:
    """The order of axes that gives [frames, height, width, channels], and those four sizes."""
    axes = stack.axes
    shape = stack.shape
    if axes == "QYX" and shape[2] <= min(MOST_BANDS, min(shape[:2]) / 2):
        axes = "YXS"
    roles = ["YXC".find(axis.replace("S", "C")) for axis in axes]  # Frames first, as −1.
    sizes = [
        math.prod(n for n, r in zip(shape, roles, strict=True) if r == role)
        for role in range(-1, 3)
    ]
    return np.argsort(roles, kind="stable"), sizes


def _picture(values: np.ndarray, page: Any, maker: PictureMaker) -> Picture:
    from tifffile import PHOTOMETRIC

    bits = int(np.max(page.bitspersample))
    inverted = page.photometric == PHOTOMETRIC.MINISWHITE
    has_alpha = page.extrasamples in ((1,), (2,)) and values.shape[2] in (2, 4)
    if page.photometric > PHOTOMETRIC.RGB:
        values = _as_rgb(values, page)
        has_alpha = False
    elif bits < 8:
        values = values.astype(np.uint8) * np.uint8(255 // (2**bits - 1))
        bits = 8
    if inverted and values.dtype.kind == "u":
        values = values.copy()
        inverted = False
        values[..., 0] = 2**bits - 1 - values[..., 0]
    orientation = page.tags.valueof(ORIENTATION)
    return maker.from_array(values, has_alpha, orientation=orientation, inverted=inverted)


def _as_rgb(values: np.ndarray, page: Any) -> np.ndarray:
    """Convert to RGB from a palette, or from another space of colours."""
    from tifffile import COMPRESSION, PHOTOMETRIC

    if page.photometric == PHOTOMETRIC.PALETTE:
        colours = page.colormap.T if page.colormap.max() < 256 else page.colormap.T >> 8
        return np.asarray(colours[values[..., 0].astype(np.intp)], np.uint8)
    modes = {PHOTOMETRIC.SEPARATED: "CMYK", PHOTOMETRIC.YCBCR: "YCbCr", PHOTOMETRIC.CIELAB: "LAB"}
    if values.itemsize > 1 or page.photometric not in modes:
        raise ValueError(f"{page.samplesperpixel} deep channels that are neither grey nor RGB")
    mode = modes[page.photometric]
    if mode == "YCbCr" and page.compression in (COMPRESSION.JPEG, COMPRESSION.OJPEG):
        return values  # The JPEG decoder has converted it.
    bands = values[..., : Image.getmodebands(mode)]
    return np.asarray(Image.frombytes(mode, bands.shape[1::-1], bands.tobytes()).convert("RGB"))
