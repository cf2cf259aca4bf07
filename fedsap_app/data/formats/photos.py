"""The formats that Pillow reads, and those in which it would lose the lower bits."""

from contextlib import suppress
from pathlib import Path

import numpy as np
from PIL import Image

from fedsap_app.data.formats.picture import ORIENTATION, Frames, Picture, PictureMaker

# These hold no picture to learn from, cannot be decoded, or would run another program.
NOT_READ = {"EPS", "PDF", "WMF", "MPEG", "HDF5", "GRIB", "BUFR", "IPTC", "PALM", "IM"}
NOT_READ |= {"ICO", "CUR", "ICNS"}
FORMATS = {s: name for s, name in Image.registered_extensions().items() if name not in NOT_READ}
SUFFIXES = {*FORMATS, ".heic", ".heif", ".jxl"}
# A file is tried as each of these, whatever its ending says.
USUAL = ["JPEG", "PNG", "BMP", "TIFF", "WEBP", "GIF", "PPM", "AVIF", "JPEG2000"]
WITH_FRAMES = ("GIF", "PNG", "WEBP", "AVIF", "TIFF")  # A phone's further JPEGs are depth maps.
HEIF_BRANDS = (b"ftypheic", b"ftypheix", b"ftypmif1", b"ftypmsf1", b"ftyphevc")


def open_photo(path: Path, start: bytes, suffix: str, maker: PictureMaker) -> Image.Image:
    """Open a file that begins with `start` in Pillow, without decoding it yet."""
    is_heif = start[4:12] in HEIF_BRANDS and b"avif" not in start[:32]
    formats = [n for n in (*USUAL, FORMATS.get(suffix)) if n in Image.OPEN]
    image = maker.stack.enter_context(Image.open(path, formats=_heif() if is_heif else formats))
    maker.admit(image.width * image.height)
    return image


def read_photo(path: Path, start: bytes, suffix: str, maker: PictureMaker) -> Frames:
    if suffix == ".jxl":
        return _jpeg_xl(path, maker)
    image = open_photo(path, start, suffix, maker)
    if deep := _deep_colour(path, start, image, maker):
        return Frames(1, lambda _: deep)
    return frames_of_image(image, maker)


def frames_of_image(image: Image.Image, maker: PictureMaker) -> Frames:
    def read(frame: int) -> Picture:
        if frame != image.tell() and image.format in WITH_FRAMES:
            image.seek(frame)
            maker.admit(image.width * image.height)
        image.draft(None, (maker.side, maker.side))
        return maker.from_image(image)

    return Frames(getattr(image, "n_frames", 1) if image.format in WITH_FRAMES else 1, read)


def _deep_colour(
    path: Path, start: bytes, image: Image.Image, maker: PictureMaker
) -> Picture | None:
    """Read 16-bit colour, of which Pillow would keep only the upper byte."""
    if image.format == "PNG" and start[24] == 16 and start[25]:
        from imagecodecs import png_decode

        exif = Image.Exif()
        values = png_decode(path.read_bytes())
        with suppress(Exception):
            exif.load(image.info["exif"])
        has_alpha = values.shape[-1] in (2, 4)
        return maker.from_array(values, has_alpha, orientation=exif.get(ORIENTATION))
    if image.format == "JPEG2000" and not image.mode.startswith("I") and _has_16_bits(path):
        from imagecodecs import jpeg2k_decode

        values = jpeg2k_decode(path.read_bytes())
        return maker.from_array(values, has_alpha=image.mode.endswith("A"))
    if start[:2] == b"P6" and image.tile[0].args[-1] == 65535:  # type: ignore[attr-defined]
        shape, offset = (image.height, image.width, 3), image.tile[0].offset  # type: ignore[attr-defined]
        values = np.fromfile(path, ">u2", int(np.prod(shape)), offset=offset)
        return maker.from_array(values.reshape(shape))
    return None


def _has_16_bits(jpeg_2000: Path) -> bool:
    content = jpeg_2000.read_bytes()
    size_marker = content.find(b"\xff\x4f\xff\x51")
    return content[size_marker + 42] & 0x7F == 15


def _jpeg_xl(path: Path, maker: PictureMaker) -> Frames:
    from imagecodecs import jpegxl_decode

    values = np.atleast_3d(jpegxl_decode(path.read_bytes()))
    frames = values if values.ndim == 4 else values[None]
    maker.admit(frames[0, ..., 0].size)
    has_alpha = values.shape[-1] in (2, 4)
    return Frames(len(frames), lambda n: maker.from_array(frames[n], has_alpha))


def _heif() -> list[str]:
    try:
        from pillow_heif import register_heif_opener
    except ImportError:
        raise ValueError("HEIC needs the heic extra: pip install '.[heic]'") from None
    register_heif_opener()
    return ["HEIF"]
