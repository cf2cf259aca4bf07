"""From an image to the upright 8-bit pixels that a model takes."""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from fedsap_app.data.copies import SIDE, thumbnail
from fedsap_app.data.dataset import Pixels
from fedsap_app.data.image_files import Picture, opened
from fedsap_app.data.window import Range, Rendering, to_8_bits, value_range, window_for

Shape = tuple[int, int, int]  # Height, width, channels.
UPRIGHT: dict[object, Image.Transpose] = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


@dataclass(frozen=True)
class WhiteLevel:
    """The rendering of runs and models that were stored without a window."""

    white: int | None

    def window_for(self, values: np.ndarray) -> Range:
        brightest = float(np.nan_to_num(values).max())
        if values.dtype.kind == "f" and brightest <= 1:
            return 0, 1
        least = next((n for n in (255, 4095) if brightest <= n), max(int(brightest), 65535))
        return 0, self.white or least

    def misses(self, values: Range) -> bool:
        window = (0, 1) if values[1] <= 1 else (0, self.white) if self.white else None
        return Rendering(window).misses(values)


AnyRendering = Rendering | WhiteLevel
AS_IT_COMES = Rendering()


class Probe(NamedTuple):
    """What a file holds, whatever the settings."""

    values: Range
    is_deep: bool
    own_window: Range | None
    patient: str  # A digest, so that the cache holds no patient's id.
    peak: float  # A deep image's largest value.
    thumbnail: bytes  # For finding copies.


def probe(path: Path) -> Probe:
    """Also checks that the file decodes."""
    with opened(path, 2 * SIDE) as picture:
        content = picture.content
        patient = picture.patient and hashlib.sha256(picture.patient.encode()).hexdigest()[:16]
        size = content.shape[:2] if isinstance(content, np.ndarray) else content.size[::-1]
        small = _render(picture, (min(size[0], SIDE), min(size[1], SIDE), 3), AS_IT_COMES)
        grey = thumbnail(Image.fromarray(small)).tobytes()
        if isinstance(content, np.ndarray):
            peak = float(np.nan_to_num(np.fmax.reduce(content, None), posinf=0))
            return Probe(value_range(content), True, picture.own_window, patient, peak, grey)
        return Probe((float(small.min()), float(small.max())), False, None, patient, 0.0, grey)


def decode(path: Path, shape: Shape, rendering: AnyRendering = AS_IT_COMES) -> Pixels:
    return decode_and_check(path, shape, rendering)[0]


def decode_and_check(path: Path, shape: Shape, rendering: AnyRendering) -> tuple[Pixels, bool]:
    """One file's pixels, and whether its values miss the window."""
    with opened(path, 2 * max(shape), isinstance(rendering, WhiteLevel)) as picture:
        values = picture.content
        missed = (
            isinstance(values, np.ndarray)
            and not _own_window(picture, rendering)
            and rendering.misses(value_range(values))
        )
        return _render(picture, shape, rendering), missed


def conform(
    image: Image.Image | np.ndarray, shape: Shape, rendering: AnyRendering = AS_IT_COMES
) -> Pixels:
    """The same as `decode`, for an image in memory."""
    if isinstance(image, Image.Image):
        return _render(Picture.of(image), shape, rendering)
    return _render(Picture(image if image.itemsize > 1 else _as_image(image)), shape, rendering)


def _as_image(pixels: np.ndarray) -> Image.Image:
    return Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels)


def _own_window(picture: Picture, rendering: AnyRendering) -> Range | None:
    return None if isinstance(rendering, Rendering) and rendering.is_set else picture.own_window


def _render(picture: Picture, shape: Shape, rendering: AnyRendering) -> Pixels:
    height, width, channels = shape
    image = picture.content
    if isinstance(image, np.ndarray):
        window = _own_window(picture, rendering) or (
            rendering.window_for(image)
            if isinstance(rendering, WhiteLevel)
            else rendering.window or window_for(value_range(image))
        )
        pixels = to_8_bits(image, window)
        image = _as_image(255 - pixels if picture.inverted else pixels)
        if picture.alpha is not None:
            image.putalpha(Image.fromarray(picture.alpha))
    if picture.orientation in UPRIGHT:
        image = image.transpose(UPRIGHT[picture.orientation])
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    if isinstance(rendering, Rendering) and rendering.crop:
        side = min(image.size)
        left, top = (image.width - side) // 2, (image.height - side) // 2
        image = image.crop((left, top, left + side, top + side))
    if image.mode != "L":  # Grey is resized first: a large one would take four times the memory.
        image = image.convert("L" if channels == 1 else "RGB")
    image = image.resize((width, height), Image.Resampling.BICUBIC)
    return np.asarray(image.convert("L" if channels == 1 else "RGB")).reshape(shape)
