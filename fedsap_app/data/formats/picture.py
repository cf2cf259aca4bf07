"""What a reader gives: a file's frames, each a picture of grey or of three channels."""

import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np
from PIL import Image

from fedsap_app.data.window import Range, Rendering

MAX_PIXELS = 80_000_000
MAX_VALUES = 10**9  # Of a stack or a volume, which is read whole.
MAX_FRAMES = 10_000
LARGE = 16_000_000  # Pixels. Such images are decoded one at a time.
ORIENTATION = 0x0112
_large_image = threading.RLock()


@dataclass(frozen=True)
class Request:
    side: int  # A JPEG may come at a fraction of its size, but no smaller than this.
    channels: tuple[int, ...] = ()  # As `data.channels`.
    full_depth: bool = True  # These two as in `Rendering`.
    whole_file: bool = True
    stack: ExitStack = field(default_factory=ExitStack)  # Closes once the file is done with.

    @classmethod
    def of(cls, side: int, rendering: Rendering) -> Self:
        return cls(side, rendering.channels, rendering.full_depth, rendering.whole_file)

    def admit(self, pixels: int, values: int = 0) -> None:
        if pixels > MAX_PIXELS:
            raise Image.DecompressionBombError
        if values > MAX_VALUES:
            raise ValueError(f"over {MAX_VALUES:,} values in one file, the limit; split it")
        if max(pixels, values // 4) > LARGE:
            self.stack.enter_context(_large_image)


@dataclass(frozen=True)
class Picture:
    """`content` is an 8-bit image, or deep values [height, width] or [height, width, channels]."""

    content: Image.Image | np.ndarray
    orientation: object = 1  # As EXIF numbers them.
    alpha: np.ndarray | None = None  # 8-bit, beside deep values.
    own_window: Range | None = None  # A DICOM file's.
    own_values: np.ndarray | None = None  # What that window is for, if a lookup table comes first.
    inverted: bool = False
    patient: str = ""

    @classmethod
    def of(cls, image: Image.Image, request: Request) -> Self:
        image.load()
        orientation = 1
        with suppress(Exception):  # Cameras write every kind of broken EXIF.
            orientation = image.getexif().get(ORIENTATION, 1)
        if image.mode.startswith(("I", "F")):
            return cls(np.asarray(image), orientation)
        has_alpha = image.mode in ("RGBA", "LA")
        if request.channels or (has_alpha and request.whole_file):
            image = image if has_alpha or image.mode == "L" else image.convert("RGB")
            return cls.of_channels(np.asarray(image), request, has_alpha, orientation=orientation)
        return cls(image, orientation)

    @classmethod
    def of_channels(
        cls, values: np.ndarray, request: Request, has_alpha: bool = False, **facts: Any
    ) -> Self:
        """From `values` [height, width, any]. With `has_alpha`, the last is tagged as opacity."""
        values, alpha = np.atleast_3d(values), None
        count, chosen = values.shape[2], np.array(request.channels, int) - 1
        if (
            has_alpha
            and count - 1 not in chosen
            and (not request.whole_file or _is_transparency(values[..., -1]))
        ):
            # Some writers leave the fourth byte empty.
            is_unused = request.whole_file and not values[..., -1].any() and values.any()
            values, alpha = values[..., :-1], None if is_unused else _opacity(values[..., -1])
        if len(chosen) and values.shape[2] > 1:
            if chosen.max() >= count:
                raise ValueError(
                    f"{count} channels, and data.channels names number {chosen.max() + 1}"
                )
            values = values[..., chosen]
        elif values.shape[2] > 3 and request.whole_file:
            raise ValueError(
                f"{count} channels; choose up to three of them, as in data.channels=1,2,3"
            )
        if values.shape[2] == 2:  # Red and green, without a level that the file does not have.
            values = np.dstack([values, values[..., 0] / 2 + values[..., 1] / 2]).astype(
                values.dtype
            )
        if values.dtype != np.uint8:
            return cls(values[..., :3], alpha=alpha, **facts)
        image = Image.fromarray(values[..., 0] if values.shape[2] == 1 else values[..., :3])
        if alpha is not None:
            image.putalpha(Image.fromarray(alpha))
        return cls(image, **facts)


class Frames(NamedTuple):
    length: int
    read: Callable[[int], Picture]


def _is_transparency(band: np.ndarray) -> bool:
    """Most of a picture is either seen or not. Infrared, tagged as opacity, is all in between."""
    sample = np.nan_to_num(band[:: len(band) // 256 + 1, :: band.shape[1] // 256 + 1])
    top = float(sample.max())
    return bool(((sample > 0.02 * top) & (sample < 0.98 * top)).mean() <= 0.5)


def _opacity(band: np.ndarray) -> np.ndarray:
    if band.dtype == np.uint8:
        return band
    alpha = np.nan_to_num(band)
    opaque = float(alpha.max()) or 1.0  # 12-bit cameras write 4095.
    return (alpha / np.float32(opaque) * 255).astype("u1")
