"""Decoding image files as cameras, scanners and microscopes write them."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from fedsap_app.common.errors import InputError
from fedsap_app.data.dataset import Pixels

MAX_PIXELS = 80_000_000
FORMATS = ("JPEG", "PNG", "BMP", "TIFF", "WEBP", "GIF")
SUFFIXES = {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".tif", ".tiff", ".webp", ".gif"}
Shape = tuple[int, int, int]  # Height, width, channels.


class UnreadableImage(InputError):
    def __init__(self, path: Path, reason: str) -> None:
        super().__init__(f"Cannot read {path}: {reason}. Replace or remove it.")
        self.reason = reason


def decode(path: Path, shape: Shape, white: int | None = None) -> Pixels:
    """One file as upright 8-bit pixels of `shape`. `white` scales images of over 8 bits."""
    with _opened(path) as image:
        # Large JPEGs decode several times faster at a fraction of their size.
        image.draft(None, (2 * max(shape), 2 * max(shape)))
        return conform(image, shape, white)


def probe(path: Path) -> int:
    """Check that a file decodes. Returns the white level that it needs, or 0 if it needs none."""
    with _opened(path) as image:
        image.draft(None, (16, 16))
        conform(image, (8, 8, 3))
        return _white_level(np.asarray(image)) if _is_deep(image) else 0


def conform(image: Image.Image, shape: Shape, white: int | None = None) -> Pixels:
    """Rotate by EXIF, reduce to 8 bits, lay transparency over white, and resize, uncropped."""
    height, width, channels = shape
    image = ImageOps.exif_transpose(image)
    if _is_deep(image):
        values = np.nan_to_num(np.asarray(image))
        needed = _white_level(values)
        scale = 255 / (white or needed) if needed else 255.0
        image = Image.fromarray(np.rint(values * scale).clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = image.convert("L" if channels == 1 else "RGB")
    return np.asarray(image.resize((width, height), Image.Resampling.BICUBIC)).reshape(shape)


def from_array(pixels: np.ndarray) -> Image.Image:
    return Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels)


def _is_deep(image: Image.Image) -> bool:
    return image.mode.startswith(("I", "F"))


def _white_level(values: np.ndarray) -> int:
    """The least depth that holds the values, as sensors put 12 bits in 16; 0 for floats in 0–1."""
    brightest = float(np.nan_to_num(values).max())
    if values.dtype.kind == "f" and brightest <= 1:
        return 0
    return next((level for level in (255, 4095) if brightest <= level), max(int(brightest), 65535))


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
