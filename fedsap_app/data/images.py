"""Decoding image files as cameras, scanners and microscopes write them."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from fedsap_app.data.dataset import Pixels
from fedsap_app.errors import InputError

MAX_PIXELS = 80_000_000
FORMATS = ("JPEG", "PNG", "BMP", "TIFF", "WEBP", "GIF")
SUFFIXES = {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".tif", ".tiff", ".webp", ".gif"}
Shape = tuple[int, int, int]  # Height, width, channels.


class UnreadableImage(InputError):
    def __init__(self, path: Path, reason: str) -> None:
        super().__init__(f"Cannot read {path}: {reason}. Replace or remove it.")
        self.reason = reason


def decode(path: Path, shape: Shape) -> Pixels:
    """One file as upright 8-bit pixels of `shape`."""
    with _opened(path) as image:
        # Large JPEGs decode several times faster at a fraction of their size.
        image.draft(None, (2 * max(shape), 2 * max(shape)))
        return conform(image, shape)


def conform(image: Image.Image, shape: Shape) -> Pixels:
    """Rotate by EXIF, reduce to 8 bits, lay transparency over white, and resize, uncropped."""
    height, width, channels = shape
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith(("I", "F")):
        image = Image.fromarray(_eight_bit(np.asarray(image)))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = image.convert("L" if channels == 1 else "RGB")
    return np.asarray(image.resize((width, height), Image.Resampling.BICUBIC)).reshape(shape)


def from_array(pixels: np.ndarray) -> Image.Image:
    return Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels)


def _eight_bit(values: np.ndarray) -> Pixels:
    """Scale by the depth in use: many sensors store 12 bits in a 16-bit file."""
    depths = (1, 255, 4095) if values.dtype.kind == "f" else (255, 4095)
    values = np.nan_to_num(values.astype(np.float32)).clip(min=0)
    brightest = float(values.max())
    white = next((depth for depth in depths if brightest <= depth), max(brightest, 65535))
    return np.rint(values * (255 / white)).astype(np.uint8)


@contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    too_large = InputError(
        f"{path} has over {MAX_PIXELS // 10**6} megapixels, the limit for one image. "
        "Shrink it, cut it into tiles or remove it."
    )
    warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)
    try:
        with Image.open(path, formats=FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                raise too_large
            yield image
    except Image.DecompressionBombError:
        raise too_large from None
    except UnidentifiedImageError:
        raise UnreadableImage(path, "not a JPEG, PNG, BMP, TIFF, WebP or GIF image") from None
    except (OSError, ValueError, SyntaxError, EOFError) as error:
        raise UnreadableImage(path, getattr(error, "strerror", None) or str(error)) from None
