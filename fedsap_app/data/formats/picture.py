"""What a reader gives: a file's frames, each a picture of grey or of three channels."""

import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

MAX_PIXELS = 80_000_000
MAX_VALUES = 10**9  # Of a stack or a volume, which is read whole.
MAX_FRAMES = 10_000
LARGE = 16_000_000  # Pixels. Such images are decoded one at a time.
ORIENTATION = 0x0112
Range = tuple[float, float]

_large_image = threading.RLock()


@dataclass(frozen=True)
class Picture:
    """One frame, as an 8-bit image or as deep values [height, width, perhaps channels]."""

    content: Image.Image | np.ndarray
    orientation: object = 1  # As EXIF numbers them.
    alpha: np.ndarray | None = None  # 8-bit, beside deep values.
    backdrop: str | None = None  # The colour behind what is transparent. None suits the picture.
    own_window: Range | None = None  # A DICOM file's.
    own_values: np.ndarray | None = None  # What that window is for, if a lookup table comes first.
    inverted: bool = False
    patient: str = ""


class Frames(NamedTuple):
    length: int
    read: Callable[[int], Picture]


@dataclass(frozen=True)
class PictureMaker:
    """Turns what a format's reader has decoded into pictures, within the limits on size."""

    side: int  # A JPEG may come at a fraction of its size, but no smaller than this.
    channels: tuple[int, ...] = ()  # As `data.channels`.
    stack: ExitStack = field(default_factory=ExitStack)  # Closes once the file is done with.

    def admit(self, pixels: int, values: int = 0) -> None:
        """Refuse a file that is too large, and let a large one wait for its turn."""
        if pixels > MAX_PIXELS:
            raise Image.DecompressionBombError
        if values > MAX_VALUES:
            raise ValueError(f"over {MAX_VALUES:,} values in one file, the limit; split it")
        if max(pixels, values // 4) > LARGE:
            self.stack.enter_context(_large_image)

    def from_image(self, image: Image.Image) -> Picture:
        image.load()
        orientation = 1
        with suppress(Exception):  # Cameras write every kind of broken EXIF.
            orientation = image.getexif().get(ORIENTATION, 1)
        if image.mode.startswith(("I", "F")):
            return Picture(np.asarray(image), orientation)
        has_alpha = image.mode in ("RGBA", "LA")
        if not (self.channels or has_alpha):
            return Picture(image, orientation)
        image = image if has_alpha or image.mode == "L" else image.convert("RGB")
        return self.from_array(np.asarray(image), has_alpha, orientation=orientation)

    def from_array(self, values: np.ndarray, has_alpha: bool = False, **facts: Any) -> Picture:
        """Make a picture of `values` [height, width, any]. `has_alpha` tags the last as opacity."""
        values, alpha = self.channels_and_opacity(np.atleast_3d(values), has_alpha)
        if values.shape[2] == 2:  # Red and green, without a level that the file does not have.
            blue = values[..., 0] / 2 + values[..., 1] / 2
            values = np.dstack([values, blue]).astype(values.dtype)
        if values.dtype != np.uint8:
            return Picture(values, alpha=alpha, **facts)
        image = Image.fromarray(values[..., 0] if values.shape[2] == 1 else values)
        if alpha is not None:
            image.putalpha(Image.fromarray(alpha))
        return Picture(image, **facts)

    def channels_and_opacity(
        self, values: np.ndarray, has_alpha: bool
    ) -> tuple[np.ndarray, np.ndarray | None]:
        """Return the up to three channels that are used, and the opacity if there is one."""
        count = values.shape[2]
        alpha = None
        if has_alpha and count not in self.channels and _is_transparency(values[..., -1]):
            if values[..., -1].any() or not values.any():  # Some writers leave that byte empty.
                alpha = as_opacity(values[..., -1])
            values = values[..., :-1]
        if self.channels and values.shape[2] > 1:
            if max(self.channels) > count:
                highest = max(self.channels)
                raise ValueError(f"{count} channels, and data.channels names number {highest}")
            return values[..., np.array(self.channels) - 1], alpha
        if values.shape[2] > 3:
            raise ValueError(
                f"{count} channels; choose up to three of them, as in data.channels=1,2,3"
            )
        return values, alpha


def _is_transparency(band: np.ndarray) -> bool:
    """Tell opacity, which is mostly all or nothing, from infrared that is tagged as opacity."""
    sample = np.nan_to_num(band[:: len(band) // 256 + 1, :: band.shape[1] // 256 + 1])
    top = float(sample.max())
    return bool(((sample > 0.02 * top) & (sample < 0.98 * top)).mean() <= 0.5)


def as_opacity(band: np.ndarray) -> np.ndarray:
    if band.dtype == np.uint8:
        return band
    alpha = np.nan_to_num(band)
    opaque = float(alpha.max()) or 1.0  # 12-bit cameras write 4095.
    return (alpha / np.float32(opaque) * 255).astype("u1")
